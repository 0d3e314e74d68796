"""A study's model and text. It opens each recipe, and gives an `Engine` for each of its stages."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.base.errors import UserError, first_line, unknown
from workbench.base.files import user_path
from workbench.base.keys import MODEL_CODE, digest, version_of
from workbench.base.store import Arrays, Store
from workbench.base.values import Row
from workbench.data.tasks import Task
from workbench.data.text import Text
from workbench.evaluate.engines import Engine, ProgramEngine, StageEngine
from workbench.evaluate.tasks import ChoiceTask, TaskScorer
from workbench.formats import FP8, Int
from workbench.measure.statistics import summarize
from workbench.methods.mixed_precision import check_budget
from workbench.model.checkpoint import Checkpoint
from workbench.quantize.builder import Builder
from workbench.quantize.model import Quantized
from workbench.quantize.resources import check_resources
from workbench.quantize.saved import RECORD, Saved
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import RELEASED, Recipe
from workbench.runtimes.launch import Runtime, default_device
from workbench.targets import find_target
from workbench.targets.folder import model_files
from workbench.toolkit.texts import Texts
from workbench.toolkit.workspace import Workspace

if TYPE_CHECKING:
    from workbench.stages.layers import FloatLayers

STAGES = ("float", "prepare", "convert")


class Evaluator:
    def __init__(self, model: str | Path, calibration: Text, evaluation: Text, store: Store, device: str) -> None:
        texts = calibration.files("calibration") + evaluation.files("evaluation")  # refused before any download
        self.device, self.checkpoint = _resolve_device(device), Checkpoint(model, store)
        self.store = store.serving(texts + self.checkpoint.files, model=self.checkpoint.label)
        self.texts = Texts(self.checkpoint, calibration, evaluation, self.store)

    def open(self, name: str, recipe: Recipe) -> Quantized:
        """Check a recipe against the model."""
        checkpoint = own = self.checkpoint
        if recipe.checkpoint and (folder := user_path(recipe.checkpoint)).joinpath(RECORD).exists():
            if recipe != Recipe(checkpoint=recipe.checkpoint):
                raise UserError("A saved result is used as it is. Leave out the recipe's other options.")
            return Saved(name, folder.resolve(), own, self.texts, self.store, self.device)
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
        recipe = find_target(recipe.target).fit(recipe, checkpoint.architecture) if recipe.target else recipe
        plan = Plan(recipe, checkpoint.architecture, released=checkpoint.released)
        check_budget(work := Workspace(name, plan, checkpoint, self.texts, self.store, self.device))
        return Builder(work)

    def unfinished(self, models: list[Quantized]) -> list[Builder]:
        return [model for model in models if isinstance(model, Builder) and not self.is_scored(model)]

    def check_resources(self, models: list[Quantized]) -> None:
        for model in self.unfinished(models):
            check_resources(model)

    # Stages

    @property
    def stages(self) -> tuple[str, ...]:
        return STAGES[1:] if self.checkpoint.released else STAGES

    def _source(self) -> FloatLayers:
        from workbench.stages.layers import FloatLayers

        return FloatLayers(self.checkpoint, self.device)

    def stage(self, model: Quantized | None, stage: str, context: int | None = None) -> StageEngine:
        """One that runs in PyTorch."""
        if stage not in self.stages:
            raise unknown("stage", stage, self.stages)
        code, context = version_of(*MODEL_CODE, "torchao"), context or self.checkpoint.architecture.max_context
        if model is None or stage == "float" or model.draft.is_source:
            key = digest(self.checkpoint.key, self.device, code)
            return StageEngine("float", key, context, self.checkpoint, self.store, self._source)
        key, layers = digest(model.key, stage, code, self._on_gpu(model.plan, stage)), partial(model.layers, stage)
        return StageEngine(f"{model.name}, {stage}", key, context, self.checkpoint, model.store, layers)

    def engine(self, model: Quantized, stage: str, runtime: Runtime | None = None) -> Engine:
        """With an export, every stage gets that export's context, so that all read the same tokens."""
        if not (runtime and stage == "device"):
            return self.stage(model, stage, runtime.context if runtime else None)
        store = model.store.serving(model_files(runtime.folder))
        return ProgramEngine(f"{model.name}, device", runtime.key, runtime.context, self.checkpoint, store, runtime)

    def _on_gpu(self, plan: Plan, stage: str) -> list[str]:
        """The layers that run in a GPU's own kernels, which depends on the card and on what is installed."""
        if self.device == "cpu" or stage != "convert":
            return []
        from workbench.stages.gpu import uses_gpu_kernel

        return [layer for layer in plan.schemes if uses_gpu_kernel(plan, layer, self.device)]

    # Scores

    @property
    def _reference(self) -> StageEngine | None:
        return None if self.checkpoint.released else self.stage(None, "float")

    def scores(self, model: Quantized, stage: str) -> Arrays:
        return self.stage(model, stage).scores(self.texts.evaluation, self._reference)

    def is_scored(self, model: Quantized) -> bool:
        """Asking computes nothing."""
        return model.has_plan() and self.stage(model, "convert").has_scores(self.texts.evaluation, self._reference)

    def device_scores(self, model: Quantized, runtime: Runtime, tokens: int | None) -> Arrays:
        """From the files in an export folder, over all the evaluation text or its first `tokens`."""
        first = self.texts.evaluation.first(*self.extent(runtime.context, tokens))
        return self.engine(model, "device", runtime).scores(first, self._reference)

    def extent(self, context: int, tokens: int | None) -> tuple[int, int]:
        """The windows, and the tokens of each, that hold `tokens` in all. Intervals need two windows."""
        windows, length = self.texts.evaluation.tokens.shape
        if tokens is None:
            return windows, min(context, length)
        length = min(context, length, -(-tokens // 2))
        return min(windows, -(-tokens // length)), length

    def row(self, model: Quantized, stage: str, scores: Arrays, mb: float | None = None) -> Row:
        """By default with the size of the stage's weights."""
        plan, (windows, length) = model.plan, scores["nll"].shape
        mb = mb or (plan.parameters * self.checkpoint.float_bits / 8e6 if stage == "float" else model.weights_mb)
        ours = set() if stage in ("float", "device") else plan.schemes.keys() - self._on_gpu(plan, stage)
        schemes = (plan.schemes[layer] for layer in ours)
        return {
            "recipe": model.name,
            "stage": stage,
            **summarize(scores),
            "mb": mb,
            "bits_per_weight": mb * 8e6 / plan.parameters,
            "fine_tuned": plan.is_tuned and stage != "float",
            "flow": "pt2e" if plan.static else "quantize_",
            # Our own code rounds these activations, for want of a kernel.
            "emulated": any(isinstance(a, FP8) or a == Int(4) or (a and not isinstance(w, Int)) for w, a in schemes),
            "model": self.checkpoint.label,
            "calibration": None if stage == "float" else model.calibrated_on()[0],
            "evaluation": self.texts.evaluation.name,
            "windows": windows,
            "window_tokens": length + 1,
        }

    def check_not_learned(self, file: Path | None, models: list[Quantized]) -> None:
        adapters = [model.recipe.adapter for model in models if model.recipe.adapter]
        learned_from = [adapter.own_text for adapter in adapters if adapter.own_text]
        learned_from += [self.texts.sources["calibration"] for model in models if model.calibrated_on()[0]]
        if file and any(user_path(text.source).resolve() == file.resolve() for text in learned_from):
            raise UserError(f"{file} is also text that a recipe learned from, which would flatter it. Use another.")

    def read_tasks(self, tasks: list[Task], models: list[Quantized]) -> list[TaskScorer]:
        """Every task is read before any is scored."""
        scorers: list[TaskScorer] = []
        for task in tasks:
            self.check_not_learned(task.parts()[1], models)
            if task.in_harness:
                from workbench.evaluate.harness import HarnessTask

                scorers.append(HarnessTask(task))
            else:
                scorers.append(ChoiceTask(task, self.checkpoint, self.store))
        return scorers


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
