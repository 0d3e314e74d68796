"""A study's scores and exports, and the key under which the store keeps each result.

torch is imported only to compute something new, so that stored results come back at once.
"""

from __future__ import annotations

import json
import os
import shutil
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from workbench.analysis.mixing import check_budget
from workbench.analysis.resources import Needs, estimate
from workbench.base import __version__
from workbench.base.errors import UserError, first_line, unknown
from workbench.base.files import check_room, user_path, without_folder
from workbench.base.keys import MODEL_CODE, digest, version_of
from workbench.base.progress import track
from workbench.base.store import Arrays, Store
from workbench.data.tasks import Task
from workbench.data.text import Text
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.recipes.formats import FP8, Int
from workbench.recipes.options import GPTQ
from workbench.recipes.recipe import RELEASED, Recipe
from workbench.runtimes.launch import Runtime, default_device
from workbench.steps.builder import Builder
from workbench.steps.engines import Engine, ProgramEngine, StageEngine
from workbench.steps.exam import Exam, Examiner
from workbench.steps.saved import RECORD, SavedBuilder
from workbench.steps.texts import Texts
from workbench.targets.folder import MANIFEST, MANIFEST_FORMAT, libraries, list_files, lowering_version, model_files
from workbench.targets.target import Lengths, Target

if TYPE_CHECKING:
    from workbench.methods.layers import FloatLayers
    from workbench.steps.scoring import Reference

STAGES = ("float", "prepare", "convert")
_SHARED_CALIBRATION_BYTES = 2**30


class Pipeline:
    def __init__(self, model: str | Path, calibration: Text, evaluation: Text, store: Store, device: str) -> None:
        texts = calibration.files("calibration") + evaluation.files("evaluation")  # refused before any download
        self.device, self.checkpoint = _resolve_device(device), Checkpoint(model, store)
        self.store = store.serving(texts + self.checkpoint.files, model=self.checkpoint.label)
        self.texts = Texts(self.checkpoint, calibration, evaluation, self.store)

    def builder(self, name: str, recipe: Recipe) -> Builder:
        """Check a recipe against the model."""
        checkpoint = own = self.checkpoint
        if recipe.checkpoint and (folder := user_path(recipe.checkpoint)).joinpath(RECORD).exists():
            if recipe != Recipe(checkpoint=recipe.checkpoint):
                raise UserError("A saved result is used as it is. Leave out the recipe's other options.")
            return SavedBuilder(name, folder.resolve(), own, self.texts, self.store, self.device)
        if recipe.checkpoint not in (None, RELEASED):
            checkpoint = Checkpoint(str(recipe.checkpoint), self.store)
        if recipe.checkpoint and not checkpoint.released:
            raise UserError(
                f"{checkpoint.name} is not a saved result, or one of Meta's INT4_EO8 checkpoints. "
                "Name a preset or a recipe file."
            )
        if checkpoint.architecture.matrices() != own.architecture.matrices():
            raise UserError(
                f"{checkpoint.name} does not have the shapes of {own.name}. Add it to a study of its source."
            )
        if own.released and not recipe.checkpoint:
            raise UserError(f"{own.name} has no float weights. Run the recipe {RELEASED!r}, or study its source model.")
        plan = Plan(recipe, checkpoint.architecture, released=checkpoint.released)
        check_budget(plan)
        return Builder(name, plan, checkpoint, self.texts, self.store, self.device)

    @property
    def stages(self) -> tuple[str, ...]:
        return STAGES[1:] if self.checkpoint.released else STAGES

    def _check_stage(self, stage: str) -> None:
        if stage not in self.stages:
            raise unknown("stage", stage, self.stages)

    def _scores_key(self, *parts: Any) -> str:
        code = version_of(*MODEL_CODE, ".steps.scoring", ".measure", "torchao")
        return digest(self.checkpoint.key, self.device, self.texts.evaluation.key, code, *parts)

    def _stage_key(self, model: Builder, stage: str) -> str:
        is_float = stage == "float" or model.draft.is_source
        return self._scores_key() if is_float else self._scores_key(model.key, stage, self._on_gpu(model.plan, stage))

    def _on_gpu(self, plan: Plan, stage: str) -> list[str]:
        """The layers that run in a GPU's own kernels, which depends on the card and on what is installed."""
        if self.device == "cpu" or stage != "convert":
            return []
        from workbench.methods.gpu import uses_gpu_kernel

        return [layer for layer in plan.schemes if uses_gpu_kernel(plan, layer, self.device)]

    def calibrate_together(self, models: list[Builder]) -> None:
        """Round the GPTQ recipes that are still to be scored in groups, each of which shares a float pass."""
        alike = defaultdict(list)
        for model in models:
            if isinstance(model.recipe.rounding, GPTQ) and not (
                self.is_scored(model) or isinstance(model, SavedBuilder)
            ):
                alike[model.pass_key()].append(model)
        architecture = self.checkpoint.architecture
        for group in alike.values():
            tokens = self.texts.for_rounding(group[0].draft).tokens.size
            size = max(
                1, _SHARED_CALIBRATION_BYTES // (4 * tokens * (architecture.widest_input + 2 * architecture.width))
            )
            for start in range(0, len(group), size):
                group[start].rounded(*group[start + 1 : start + size])

    def is_scored(self, model: Builder) -> bool:
        """Asking computes nothing."""
        return model.has_plan() and self.store.has("scores", self._stage_key(model, "convert"))

    def is_emulated(self, plan: Plan, stage: str) -> bool:
        """Whether our own code rounds any activations, for want of a kernel."""
        layers = set() if stage in ("float", "device") else plan.schemes.keys() - self._on_gpu(plan, stage)
        schemes = (plan.schemes[layer] for layer in layers)
        return any(isinstance(a, FP8) or a == Int(4) or (a and not isinstance(w, Int)) for w, a in schemes)

    def needs(self, model: Builder) -> Needs:
        calibration = self.texts.for_rounding(model.draft).tokens.size if model.recipe.rounds_on_text else 0
        return estimate(model.draft, calibration, self.texts.evaluation.tokens.size)

    def check_resources(self, models: list[Builder]) -> None:
        """Refuse what this machine cannot hold."""
        for model in models:
            if isinstance(model, SavedBuilder) or self.is_scored(model):
                continue
            needs, memory = self.needs(model), _total_memory(self.device)
            if needs.memory > memory:
                raise UserError(
                    f"Recipe {model.name!r} needs about {needs.memory / 1e9:.1f} GB of memory, and there are "
                    f"{memory / 1e9:.1f}. Use fewer calibration windows, GPTQ(refit=0) or HQQ(), or a larger machine."
                )
            if not model.has_begun():
                check_room(self.store.root, needs.disk, f"Recipe {model.name!r}")

    def layers(self, model: Builder, stage: str) -> FloatLayers:
        self._check_stage(stage)
        return self._source if stage == "float" else model.layers(stage)

    @cached_property
    def _source(self) -> FloatLayers:
        from workbench.methods.layers import FloatLayers

        return FloatLayers(self.checkpoint, self.device)

    def _reference(self) -> Reference | None:
        from workbench.steps.scoring import Reference, hidden_states

        if self.checkpoint.released:
            return None

        def compute() -> Arrays:
            return {"hidden": hidden_states(self._source, self.texts.evaluation.tokens, "float: running")}

        return Reference(self._source, self.store.arrays("references", self._scores_key(), compute)["hidden"])

    def scores(self, model: Builder, stage: str) -> Arrays:
        """Per-token KL, negative log-likelihood and top-1 agreement, each [windows, tokens]."""
        self._check_stage(stage)
        is_float, name = stage == "float" or model.draft.is_source, model.name

        def compute() -> Arrays:
            from workbench.steps.scoring import hidden_states, score_stage

            tokens, reference = self.texts.evaluation.tokens, self._reference()
            layers = self._source if is_float else model.layers(stage)
            hidden = (
                reference.hidden
                if reference and is_float
                else hidden_states(layers, tokens, f"{name}: running {stage}")
            )
            return score_stage(layers, hidden, reference, tokens, f"{name}: scoring {stage}")

        return (self.store if is_float else model.store).arrays("scores", self._stage_key(model, stage), compute)

    def device_scores(self, runtime: Runtime, name: str, windows: int, length: int) -> Arrays:
        """The same, from the files in an export folder, over the first `length` tokens of the first windows."""

        def compute() -> Arrays:
            from workbench.steps.scoring import score_program

            tokens = self.texts.evaluation.tokens[:windows, :length]
            return score_program(runtime, self._reference(), tokens, f"{name}: scoring device")

        return self.store.arrays("scores", self._scores_key(runtime.key, windows, length), compute)

    def engine(self, model: Builder | None, stage: str, runtime: Runtime | None = None) -> Engine:
        """With an export, every stage gets that export's context, so that all read the same tokens."""
        context = runtime.context if runtime else self.checkpoint.architecture.max_context
        shared = context, self.checkpoint, model.store if model else self.store
        if model and runtime and stage == "device":
            store = model.store.serving(model_files(runtime.folder))
            return ProgramEngine(f"{model.name}, device", runtime.key, context, self.checkpoint, store, runtime)
        self._check_stage(stage)
        code = version_of(*MODEL_CODE, "torchao")
        if model is None or stage == "float" or model.draft.is_source:
            return StageEngine("float", digest(self.checkpoint.key, self.device, code), *shared, lambda: self._source)
        key = digest(model.key, stage, code, self._on_gpu(model.plan, stage))
        return StageEngine(f"{model.name}, {stage}", key, *shared, partial(model.layers, stage))

    def exams(self, tasks: list[Task], models: list[Builder]) -> list[Examiner]:
        """Every task is read before any is scored."""
        learned_from = [Text(model.draft.data) for model in models if model.draft.data]
        learned_from += [self.texts.sources["calibration"] for model in models if model.calibrated_on()[0]]
        exams: list[Examiner] = []
        for task in tasks:
            file = task.parts()[1]
            if file and any(user_path(text.source).resolve() == file.resolve() for text in learned_from):
                raise UserError(f"{file} is also text that a recipe learned from, which would flatter it. Use another.")
            if task.in_harness:
                from workbench.steps.harness import HarnessExam

                exams.append(HarnessExam(task))
            else:
                exams.append(Exam(task, self.checkpoint, self.store))
        return exams

    def tokenizer_for(self, model: Builder, target: Target) -> Path:
        """A folder with the tokenizer as the target ships it, in "files", and what the manifest says about it."""
        checkpoint = model.checkpoint

        def write(folder: Path) -> None:
            (folder / "files").mkdir()
            (folder / MANIFEST).write_text(json.dumps(target.write_tokenizer(checkpoint, folder / "files")))

        kind = type(target).write_tokenizer.__qualname__, getattr(target, "own_tokenizer", None)
        code = version_of(".targets", ".model", "transformers", "tokenizers", *libraries())
        key = digest(checkpoint.tokenizer_key, checkpoint.architecture.vocabulary, kind, code)
        return self.store.folder("tokenizers", key, write)

    def export(self, model: Builder, target: Target, lengths: Lengths, *extra: Any) -> Path:
        """The export folder, in the store. `extra` goes to the target's `write_program`."""
        checkpoint, name, tokenizer = model.checkpoint, model.name, self.tokenizer_for(model, target)
        manifest = {
            "format": MANIFEST_FORMAT,
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "name": without_folder(name),
            **model.origin(),
            "calibration": model.calibrated_on()[0],
            "target": target.name,
            "options": asdict(target),
            "vocabulary": checkpoint.architecture.vocabulary,
            **lengths._asdict(),
            **checkpoint.special_tokens,
            **json.loads((tokenizer / MANIFEST).read_text()),
            "versions": {"quant-workbench": __version__}
            | {library: metadata.version(library) for library in libraries()},
            "architecture": checkpoint.architecture.record(),
        }

        def write(folder: Path) -> None:
            from workbench.targets.lowering.job import Job

            check_room(self.store.root, 1e6 * target.size(model.plan).least, "The export")
            job = Job(model.layers("convert", "cpu"), lengths, checkpoint.special_tokens, model.store, program_key)
            with closing(target.write(job, folder, *extra)) as steps:
                *_, layout = track(steps, f"{name}: exporting", "block", total=len(checkpoint.architecture.parts))
            shutil.copytree(tokenizer / "files", folder, dirs_exist_ok=True)
            written = manifest | {"files": list_files(folder)} | layout
            (folder / MANIFEST).write_text(json.dumps({"notes": target.app_notes(written)} | written, indent=2) + "\n")

        program_key = digest(model.key, target.name, asdict(target), target.toolchain(), lengths, lowering_version())
        if target.is_a_checkpoint:  # torchao's removes its shards when it has used them, so no two may share them
            program_key = digest(program_key, checkpoint.settings_key, manifest, checkpoint.tokenizer_key, extra)
        return model.store.folder("exports", digest(program_key, manifest, tokenizer.name, extra), write)


def _total_memory(device: str) -> int:
    if not device.startswith("cuda"):
        return psutil.virtual_memory().total
    import torch

    return torch.cuda.mem_get_info(device)[1]


def _resolve_device(device: str) -> str:
    if device == "cpu":
        return device
    import torch

    device = default_device() if device == "auto" else device
    try:
        if device == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"The device {device!r} is not available ({first_line(error)}). Use 'cpu' or 'auto'.") from None
    return device
