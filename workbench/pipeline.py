"""A study's scores and exports, and the key under which the store keeps each result.

torch is imported only to compute something new, so that stored results come back at once.
"""

from __future__ import annotations

import json
from collections import defaultdict
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import __version__
from workbench.analysis.mixing import check_budget
from workbench.builder import Builder
from workbench.data.text import Text
from workbench.errors import UserError, WorkbenchError, first_line, unknown
from workbench.isolation import stream
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.options import GPTQ
from workbench.progress import track
from workbench.recipe import RELEASED, Recipe
from workbench.runtimes.launch import runtime_key
from workbench.store import Arrays, Store, digest, version_of
from workbench.targets.folder import MANIFEST, MANIFEST_FORMAT, files_key, lowering_version
from workbench.targets.xnnpack import XNNPACK, Lengths
from workbench.texts import Texts

if TYPE_CHECKING:
    from workbench.methods.layers import FloatLayers
    from workbench.scoring import Reference

STAGES = ("float", "prepare", "convert")
_SHARED_CALIBRATION_BYTES = 2**30


class Pipeline:
    def __init__(self, model: str | Path, calibration: Text, evaluation: Text, store: Store, device: str) -> None:
        calibration.file("calibration"), evaluation.file("evaluation")  # a wrong path is refused before any download
        self.store, self.device = store, _resolve_device(device)
        self.checkpoint = Checkpoint(model, store)
        self.texts = Texts(self.checkpoint, calibration, evaluation, store)

    def builder(self, name: str, recipe: Recipe) -> Builder:
        """Check a recipe against the model."""
        checkpoint = own = self.checkpoint
        if recipe.checkpoint not in (None, RELEASED):
            checkpoint = Checkpoint(str(recipe.checkpoint), self.store)
        if recipe.checkpoint and not checkpoint.released:
            raise UserError(
                f"{checkpoint.name} is not one of Meta's INT4_EO8 checkpoints. Name a preset or a recipe file."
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
        code = version_of(".formats", ".model", ".methods", ".scoring", ".measure", "torch", "torchao")
        return digest(self.checkpoint.key, self.device, self.texts.evaluation.key, code, *parts)

    def _stage_key(self, model: Builder, stage: str) -> str:
        return self._scores_key() if stage == "float" or model.draft.is_source else self._scores_key(model.key, stage)

    def calibrate_together(self, models: list[Builder]) -> None:
        """Round the GPTQ recipes that are still to be scored in groups, each of which shares a float pass."""
        alike = defaultdict(list)
        for model in models:
            is_scored = self.store.path("scores", self._stage_key(model, "convert")).exists()
            if isinstance(model.recipe.rounding, GPTQ) and not is_scored:
                alike[model.pass_key()].append(model)
        architecture = self.checkpoint.architecture
        for group in alike.values():
            tokens = self.texts.for_rounding(group[0].draft).tokens.size
            size = max(1, _SHARED_CALIBRATION_BYTES // (4 * tokens * (architecture.mlp_width + 2 * architecture.width)))
            for start in range(0, len(group), size):
                group[start].rounded(*group[start + 1 : start + size])

    def layers(self, model: Builder, stage: str) -> FloatLayers:
        self._check_stage(stage)
        return self._source if stage == "float" else model.layers(stage)

    @cached_property
    def _source(self) -> FloatLayers:
        from workbench.methods.layers import FloatLayers

        return FloatLayers(self.checkpoint, self.device)

    def _reference(self) -> Reference | None:
        from workbench.scoring import Reference, hidden_states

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
            from workbench.scoring import hidden_states, score_stage

            tokens, reference = self.texts.evaluation.tokens, self._reference()
            layers = self._source if is_float else model.layers(stage)
            hidden = (
                reference.hidden
                if reference and is_float
                else hidden_states(layers, tokens, f"{name}: running {stage}")
            )
            return score_stage(layers, hidden, reference, tokens, f"{name}: scoring {stage}")

        return self.store.arrays("scores", self._stage_key(model, stage), compute)

    def device_scores(self, folder: Path, name: str, length: int) -> Arrays:
        """The same, from the files in an export folder, over the first `length` tokens of each window."""

        def compute() -> Arrays:
            from workbench.scoring import score_program

            return score_program(
                folder, self._reference(), self.texts.evaluation.tokens[:, :length], f"{name}: scoring device"
            )

        return self.store.arrays(
            "scores", self._scores_key(files_key(folder, self.store), length, runtime_key()), compute
        )

    def origin(self, model: Builder) -> dict[str, Any]:
        """What an export was made from, as its manifest records it. Exports travel, so it holds no paths."""
        seen = self.texts.seen_by(model.draft)
        return {
            "recipe": model.recipe.with_paths(lambda path: Path(path).name).model_dump(mode="json"),
            "weights_hash": model.checkpoint.weights_key,
            "calibration_hash": seen[0].key if seen else None,
            "adapters_hash": model.adapter_inputs_key(),
        }

    def export(self, model: Builder, target: XNNPACK, lengths: Lengths) -> Path:
        """The export folder, in the store."""
        checkpoint, name = model.checkpoint, model.name
        manifest = {
            "format": MANIFEST_FORMAT,
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "name": name,
            **self.origin(model),
            "calibration": next(map(str, self.texts.seen_by(model.draft)), None),
            "target": target.name,
            "vocabulary": checkpoint.architecture.vocabulary,
            **lengths._asdict(),
            **checkpoint.special_tokens,
            "versions": {"quant-workbench": __version__}
            | {library: metadata.version(library) for library in ("torch", "torchao", "executorch")},
        }

        def write(folder: Path) -> None:
            layers, parts = model.layers("prepare", "cpu"), len(checkpoint.architecture.parts)
            steps = stream("workbench.targets.lowering:write_program", layers, self.store, lengths, manifest, folder)
            *_, layout = track(steps, f"{name}: exporting", "block", total=parts)
            size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            if size > (model.recipe.max_mb or size):
                raise WorkbenchError(f"The export took {size:.3f} MB, more than was planned. Lower `max_mb` a little.")
            checkpoint.save_tokenizer(folder)
            files = {"files": sorted(file.name for file in folder.iterdir())}
            (folder / MANIFEST).write_text(json.dumps(manifest | files | layout, indent=2) + "\n")

        key = digest(model.key, manifest, checkpoint.tokenizer_key, lowering_version())
        return self.store.folder("exports", key, write)


def _resolve_device(device: str) -> str:
    if device == "cpu":
        return device
    import torch

    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    try:
        torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"The device {device!r} is not available ({first_line(error)}). Use 'cpu' or 'auto'.") from None
    return device
