"""The base of a target that another package or a notebook adds. Users know it as `wb.Target`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from workbench.base.errors import UserError
from workbench.base.snapshots import take_snapshot
from workbench.formats import Format, span, spell_format
from workbench.model.architecture import Architecture
from workbench.recipes.plan import Plan
from workbench.targets import target
from workbench.targets.folder import MANIFEST, list_files
from workbench.targets.target import Lengths, Size

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.base.store import Store
    from workbench.model.checkpoint import Checkpoint
    from workbench.targets.custom.model import QuantizedModel
    from workbench.targets.job import Job


class Target(target.Target):
    """Set `name` and `formats`, and write `save`. With `load`, it also has a device stage."""

    formats: ClassVar[Sequence[Format]] = ()  # of weights, besides float
    activations: ClassVar[Sequence[Format]] = ()  # the same
    extra_mb: ClassVar[float] = 0.0  # the most that its files hold beside the tensors
    delegate, is_a_checkpoint = "", True
    why_not_timed = "A target of your own cannot be timed here. Time its files in their own runtime."

    def __init_subclass__(cls) -> None:
        cls.name = cls.title = vars(cls).get("name", cls.__name__).lower()

    @abstractmethod
    def save(self, model: QuantizedModel, folder: Path) -> None:
        """Write the model's files. The tokenizer and the manifest are added afterwards."""

    def load(self, folder: Path) -> Callable[[Tensor], Tensor]:
        """From those files alone, a function from tokens [1, T] to logits [1, T, V]."""
        raise NotImplementedError

    def refusal(self, plan: Plan) -> str | None:
        if plan.static or plan.recipe.kv_cache or plan.hadamards or plan.has_bridge:
            return f"{self.title} runs no static activations, quantized KV cache or online rotations. Leave those out."
        if plan.adapters:
            return f"{self.title} has no place for adapters beside the weights. Set `merge=True`."
        for layer, (weights, activations) in plan.schemes.items():
            if weights not in (None, *self.formats) or activations not in (None, *self.activations):
                return (
                    f"{self.title} cannot run {layer} with {spell_format(weights)} weights and "
                    f"{spell_format(activations)} activations. Use weights in {_listed(self.formats)}, "
                    f"and activations in {_listed(self.activations)}."
                )
        return None

    def missing(self) -> str | None:
        return None

    def why_not_run(self) -> str | None:
        has_load = type(self).load is not Target.load
        return None if has_load else f"The target {self.name} has no `load`, so its files cannot be run here."

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        return [each for each in self.formats if plan.shapes[layer][1] % span(each) == 0]

    def size(self, plan: Plan) -> Size:
        return Size(0, math.inf)  # its files may be compressed, or padded

    def planned_mb(self, plan: Plan, checkpoint: Checkpoint, store: Store) -> float:
        return super().size(plan).least + self.float_bytes * plan.architecture.float_values / 1e6 + self.extra_mb

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        if context or prefill:
            raise UserError(f"The target {self.name} has no context or prefill length. Leave them out.")
        return Lengths(architecture.max_context, architecture.max_context)

    def toolchain(self) -> str:
        """Its code, with the helpers and variables that it uses, so that an edit in a notebook exports again."""
        return take_snapshot(self.save)[1]

    def write(self, job: Job, folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        from workbench.targets.custom.model import QuantizedModel

        self.save(QuantizedModel(job.layers), folder)
        if not (files := list_files(folder)) or MANIFEST in files:
            raise UserError(f"The target {self.name} must write its files into the folder, and none named {MANIFEST}.")
        yield {"cpu_operators": {}, "model_files": files}


def _listed(formats: Sequence[Format]) -> str:
    return " or ".join([*map(str, formats), "float"])
