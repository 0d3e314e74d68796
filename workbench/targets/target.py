"""What every backend has to say about itself."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from copy import copy
from dataclasses import asdict, dataclass, fields
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from workbench.base.arguments import checking
from workbench.base.errors import UserError
from workbench.base.isolation import stream, stream_warm, warm_up
from workbench.base.store import Store
from workbench.formats import Format, Int
from workbench.model.architecture import HEAD, Architecture
from workbench.model.checkpoint import Checkpoint
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import Recipe, is_auto, is_fast, with_fused_methods
from workbench.targets.folder import read_manifest
from workbench.targets.readme import README, Call, Example
from workbench.targets.text_check import transformers_fault

if TYPE_CHECKING:
    from workbench.targets.job import Job

EXECUTORCH_VERSION = "1.7.0"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_WHY_ON_CPU = {
    "embedding.*|flip": "{0} has no lookup in a table of this format",
    "gated_delta_rule": "{0} has no recurrent state, so it runs in ExecuTorch's own kernel",
    "custom_.*sdpa|update_cache.*|index_select|choose_qparams.*|quantize_per_token": "{0} has no attention with a "
    "cache, so it runs in ExecuTorch's own kernels",
    "fast_hadamard_transform": "{0} has no Hadamard transform, and a matrix of this size would be slower",
    "arange|sym_size|_local_scalar_dense|_to_copy|et_view|view_copy|select_copy|unsqueeze_copy|add|sub|eq|ge|le|lt|"
    "gt|remainder|bitwise_and|where|scalar_tensor|cos|sin": "it works on positions or shapes, which {0} leaves to "
    "the runtime",
}


class Lengths(NamedTuple):
    context: int  # the size of the KV cache
    prefill: int  # the most tokens in one call

    @property
    def longest_prompt(self) -> int:
        """That a runner may hand over without cutting it up. A program for one token is fed token by token."""
        return self.context if self.prefill == 1 else self.prefill

    @classmethod
    def choose(cls, limit: int, context: int | None, prefill: int | None) -> "Lengths":
        context = min(2048, limit) if context is None else context
        prefill = context if prefill is None else prefill  # with less, the runner never finds its context full
        if not 16 <= context <= limit:
            raise UserError(f"A context of {context} is outside this model's range. Choose from 16 to {limit}.")
        if not 4 <= prefill <= context:
            raise UserError(f"A prefill length of {prefill} does not fit. Choose from 4 to the context, {context}.")
        return cls(context, prefill)


class Size(NamedTuple):
    """Bounds on the exported files, in MB."""

    least: float
    most: float


@dataclass(frozen=True)
class Target(ABC):
    """Its fields are its options. The `write_program` of its `writer` module runs in a child process."""

    name: ClassVar[str]
    title: ClassVar[str]
    delegate: ClassVar[str]  # the name under which ExecuTorch's runtime registers it
    writer: ClassVar[str]  # a module in workbench.targets
    runs_on: ClassVar[str] = ""  # where to turn when this machine's runtime lacks it
    lowers_warm: ClassVar[bool] = False  # whether one process may lower for it again and again
    float_bytes: ClassVar[int] = 4
    is_a_checkpoint: ClassVar[bool] = False  # its files hold the source's settings, and no compiled program
    why_not_timed: ClassVar[str] = ""
    paces: ClassVar[Mapping[str, float]] = {}  # decode time by format, over the quickest's, where a mix must heed it

    def with_options(self, **options: Any) -> Self:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - {field.name for field in fields(self)}:
            raise UserError(f"The target {self.name} has no option `{name}`. Leave it out.")
        checking(type(self).__init__)(changed := copy(self), **asdict(self) | given)
        return changed

    def missing(self) -> str | None:
        """Why nothing can be exported on this machine, if that is so."""
        found = metadata.version("executorch").partition("+")[0] if find_spec("executorch") else "none"
        if found == EXECUTORCH_VERSION:
            return None
        return f"Found executorch: {found}. For {self.title}, run: pip install executorch=={EXECUTORCH_VERSION}"

    def why_not_run(self) -> str | None:
        """Why no machine can run its files, if that is so."""
        return None

    def environment(self, store: Store) -> dict[str, str]:
        """For the child processes that lower and run its programs."""
        return {}

    def start_writer(self) -> None:
        if self.lowers_warm:
            warm_up(f"workbench.targets.{self.writer}")

    def write(self, job: "Job", folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        """Yields after each part, and last of all what the manifest says about the program."""
        writer = f"workbench.targets.{self.writer}:write_program"
        if self.lowers_warm:
            return stream_warm(writer, job, self, folder, *extra)
        return stream(writer, job, self, folder, *extra, environment=self.environment(job.store))

    def write_tokenizer(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Any]:
        """Returns what the manifest says about it."""
        checkpoint.save_tokenizer(folder)
        source = checkpoint.tokenizer
        return {"adds_start_token": source.encode("a")[:1] != source.encode("a", add_special_tokens=False)[:1]}

    def tokenizer_fault(self, source: Any, folder: Path) -> str | None:
        """How the folder's tokenizer, in this target's runtime, departs from the source's in transformers."""
        return transformers_fault(source, folder)

    def end_tokens(self, folder: Path) -> list[int]:
        """Those on which the runtime stops."""
        return list(read_manifest(folder)["eos_ids"])

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        """What an app has to do, or to have, to run the export rightly."""
        return []

    def app_files(self, manifest: dict[str, Any]) -> list[str]:
        return [name for name in manifest["files"] if name != README]

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        """How each runtime is given the example, for the export's README."""
        return []

    def toolchain(self) -> str | None:
        """Whatever decides a program's bytes or results, besides ExecuTorch."""
        return None

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        return Lengths.choose(architecture.max_context, context, prefill)

    def why_on_cpu(self, operator: str) -> str:
        """Why an operator, such as "aten::cos", is not delegated."""
        known = (why for names, why in _WHY_ON_CPU.items() if re.fullmatch(names, operator.rpartition("::")[2]))
        return next(known, "{0} does not take it with these arguments").format(self.title)

    @abstractmethod
    def refusal(self, plan: Plan) -> str | None:
        """Why this plan cannot be exported exactly, if that is so."""

    def caveat(self, plan: Plan) -> str | None:
        """How its arithmetic departs from the convert stage's."""
        return None

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        """Than the convert stage does, so that it can be better with no fault."""
        return False

    def reads_input_peaks(self, plan: Plan) -> bool:
        """Whether `write` needs the largest input of each layer on calibration text."""
        return False

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        """The least that one layer's weights take in the files, in the plan's format or in another."""
        weights, (rows, columns) = weights or plan.schemes[layer].weights, plan.shapes[layer]
        return (weights.stored_bits(rows, columns) / 8 if weights else self.float_bytes * rows * columns) / 1e6

    def formats_of_auto(self, architecture: Architecture) -> dict[str, Any] | None:
        """The fields that `auto` has for this target, if XNNPACK's will not do."""
        return None

    def formats_of_fast(self, architecture: Architecture) -> dict[str, Any] | None:
        """The same for `fast`."""
        return self.formats_of_auto(architecture)

    def fit(self, recipe: Recipe, architecture: Architecture) -> Recipe:
        """What a recipe that names this target stands for."""
        if is_fast(recipe) and (formats := self.formats_of_fast(architecture)):
            return with_fused_methods(recipe).replace(**{"head": "auto"} | formats)
        if is_auto(recipe) and (formats := self.formats_of_auto(architecture)):
            return with_fused_methods(recipe).replace(**formats)
        return recipe

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        """The formats that `max_mb` can give a layer."""
        return []

    def stored_with(self, plan: Plan, layer: str) -> str:
        """The same name for all the layers that must have one format."""
        return layer

    def split_refusal(self, plan: Plan) -> str | None:
        first: dict[str, str] = {}
        for layer, scheme in plan.schemes.items():
            if scheme != plan.schemes[other := first.setdefault(self.stored_with(plan, layer), layer)]:
                return f"In {self.title}, {other} and {layer} must have one format. Give both the same."
        return None

    def planned_mb(self, plan: Plan, checkpoint: Checkpoint, store: Store) -> float:
        """The size that `max_mb` keeps to."""
        return self.size(plan).most

    def is_packed(self, plan: Plan, layer: str) -> bool:
        """Whether it is stored as codes. A quantized layer that is not is stored rounded, and widened again."""
        return bool(plan.schemes[layer].weights)

    def matrices_mb(self, plan: Plan, checkpoint: Checkpoint) -> float:
        """With those in float at the source's precision."""
        in_float = (layer for layer in _stored(plan) if not self.is_packed(plan, layer))
        wider = checkpoint.float_bits / 8 - self.float_bytes
        return Target.size(self, plan).least + wider * sum(math.prod(plan.shapes[each]) for each in in_float) / 1e6

    def size(self, plan: Plan) -> Size:
        """Only an export tells the size exactly, since a compiler adds its own code and padding."""
        return Size(sum(self.layer_mb(plan, layer) for layer in _stored(plan)), math.inf)


def _stored(plan: Plan) -> list[str]:
    return [layer for layer in plan.shapes if not (layer == HEAD and plan.shares_head)]


def needs_an_online_step(plan: Plan, target: Target) -> str | None:
    """The refusal of a runtime that runs the source's own graph, with nothing added."""
    if plan.static or plan.recipe.kv_cache:
        return f"{target.title} has no static activations, and chooses its own KV cache. Leave those out."
    if plan.hadamards or plan.has_bridge:
        fused = "('R2',)" if plan.tied else "('R1', 'R2')"
        return (
            f"{target.title} runs no online rotations. Give auto the target {target.name}, "
            f"or use only fused rotations: use={fused}."
        )
    if plan.adapters:
        return f"{target.title} has no place for adapters beside the weights. Set `merge=True`."
    return None


def is_symmetric(weights: Format | None, *bits: int) -> bool:
    """With one level of scales."""
    return isinstance(weights, Int) and weights.bits in bits and not (weights.has_zero_point or weights.two_level)
