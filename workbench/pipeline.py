"""What a study computes, and the key under which the store keeps each result.

torch is imported only to compute something new, so that stored results come back at once.
"""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import __version__
from workbench.data.text import Role, Text
from workbench.data.windows import Share, WindowReader, Windows, overlap
from workbench.errors import UserError, first_line, unknown
from workbench.isolation import stream
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.progress import track
from workbench.runtimes.launch import runtime_key
from workbench.store import Arrays, Store, digest, version_of
from workbench.targets.folder import MANIFEST, MANIFEST_FORMAT, files_key, lowering_version
from workbench.targets.xnnpack import XNNPACK, Lengths

if TYPE_CHECKING:
    from workbench.methods.quantize import StoredCodes
    from workbench.methods.stages import FloatLayers

STAGES = ("float", "prepare", "convert")
_SHARED_CALIBRATION_BYTES = 2**30
_MOST_OVERLAP = 0.25  # templates and boilerplate repeat, so some overlap is natural


class Pipeline:
    def __init__(self, model: str | Path, calibration: Text, evaluation: Text, store: Store, device: str) -> None:
        self.texts: dict[Role, Text] = {"calibration": calibration, "evaluation": evaluation}
        self._files = [text.file(role) for role, text in self.texts.items()]
        self.store, self.device = store, _resolve_device(device)
        self.checkpoint = Checkpoint(model, store)

    @cached_property
    def calibration(self) -> Windows:
        return self._read("calibration", "first three quarters")

    @cached_property
    def evaluation(self) -> Windows:
        return self._read("evaluation", "last quarter")

    def _read(self, role: Role, share: Share) -> Windows:
        """One text in both roles is divided between them."""
        checkpoint, (first, second) = self.checkpoint, self.texts.values()
        reader = WindowReader(
            self.store, lambda: checkpoint.tokenizer, checkpoint.tokenizer_key, checkpoint.architecture.max_context
        )
        if self._files[0] and self._files[1]:
            is_shared = self._files[0].samefile(self._files[1])
        elif (first.source, first.subset) == (second.source, second.subset):
            is_shared = len({reader.read(text, each).name for each, text in self.texts.items()}) == 1  # the same split
        else:
            is_shared = False
        windows = reader.read(self.texts[role], role, share if is_shared else "all")
        if windows.tokens.max() >= checkpoint.architecture.vocabulary:
            raise UserError(
                f"The tokenizer of {checkpoint.name} has more tokens than its embedding. Use the model's own."
            )
        return windows

    def check_data(self, plan: Plan) -> None:
        """Read all the text that scoring this plan needs, so that bad text is refused before any compute."""
        evaluation = self.evaluation
        if plan.needs_calibration and (share := overlap(evaluation, self.calibration)) > _MOST_OVERLAP:
            raise UserError(
                f"{share:.0%} of the evaluation text ({evaluation.name}) is also calibration text, "
                "which would flatter calibrated recipes. Evaluate on other text."
            )

    def _key(self, *parts: Any) -> str:
        return digest(self.checkpoint.key, self.device, version_of(".formats", ".model", ".methods", "torch"), *parts)

    def _codes_key(self, plan: Plan) -> str:
        return self._key(plan.describe(), self.calibration.key if plan.needs_calibration else None)

    def _scores_key(self, *parts: Any) -> str:
        return self._key(self.evaluation.key, version_of(".scoring", ".measure", "torchao"), *parts)

    def _stage_key(self, plan: Plan, stage: str) -> str:
        is_float = stage == "float" or not plan.is_quantized
        return self._scores_key() if is_float else self._scores_key(self._codes_key(plan), stage)

    def codes(self, plan: Plan, name: str) -> StoredCodes:
        return self._quantize([plan], name)[0]

    def _quantize(self, plans: list[Plan], name: str) -> list[StoredCodes]:
        from workbench.methods.quantize import StoredCodes, quantize

        jobs = [StoredCodes(plan, self.store, self._codes_key(plan), self.device) for plan in plans]
        tokens = self.calibration.tokens if plans[0].needs_calibration else None
        quantize(self.checkpoint, jobs, tokens, f"{name}: quantizing")
        return jobs

    def calibrate_together(self, plans: dict[str, Plan]) -> None:
        """Quantize the calibrated plans that are still to be scored in groups, each of which shares a float pass."""
        names = [name for name, plan in plans.items() if plan.needs_calibration]
        names = [
            name for name in names if not self.store.path("scores", self._stage_key(plans[name], "convert")).exists()
        ]
        if len(names) < 2:
            return
        architecture = self.checkpoint.architecture
        stream_bytes = 4 * self.calibration.tokens.size * (architecture.mlp_width + 2 * architecture.width)
        size = max(1, _SHARED_CALIBRATION_BYTES // stream_bytes)
        for start in range(0, len(names), size):
            group = names[start : start + size]
            self._quantize([plans[name] for name in group], ", ".join(group))

    def layers(self, plan: Plan, name: str, stage: str) -> FloatLayers:
        from workbench.methods.stages import ConvertedLayers, PreparedLayers

        _check_stage(stage)
        if stage == "float":
            return self._source
        kind = PreparedLayers if stage == "prepare" else ConvertedLayers
        return kind(self.checkpoint, self.device, plan, self.codes(plan, name))

    @cached_property
    def _source(self) -> FloatLayers:
        from workbench.methods.stages import FloatLayers

        return FloatLayers(self.checkpoint, self.device)

    def _reference(self) -> np.ndarray:
        from workbench.scoring import hidden_states

        def compute() -> Arrays:
            return {"hidden": hidden_states(self._source, self.evaluation.tokens, "float: running")}

        return self.store.arrays("references", self._scores_key(), compute)["hidden"]

    def scores(self, plan: Plan, name: str, stage: str) -> Arrays:
        """Per-token KL, negative log-likelihood and top-1 agreement, each [windows, tokens]."""
        _check_stage(stage)
        is_float = stage == "float" or not plan.is_quantized

        def compute() -> Arrays:
            from workbench.scoring import hidden_states, score_stage

            self.check_data(plan)
            tokens, reference = self.evaluation.tokens, self._reference()
            layers = self._source if is_float else self.layers(plan, name, stage)
            hidden = reference if is_float else hidden_states(layers, tokens, f"{name}: running {stage}")
            return score_stage(layers, hidden, self._source, reference, tokens, f"{name}: scoring {stage}")

        return self.store.arrays("scores", self._stage_key(plan, stage), compute)

    def device_scores(self, folder: Path, name: str, length: int) -> Arrays:
        """The same, from the files in an export folder, over the first `length` tokens of each window."""

        def compute() -> Arrays:
            from workbench.scoring import score_program

            tokens, reference = self.evaluation.tokens[:, :length], self._reference()[:, :length]
            return score_program(folder, self._source, reference, tokens, f"{name}: scoring device")

        return self.store.arrays(
            "scores", self._scores_key(files_key(folder, self.store), length, runtime_key()), compute
        )

    def origin(self, plan: Plan) -> dict[str, Any]:
        """What an export was made from, as its manifest records it."""
        return {
            "recipe": plan.recipe.model_dump(mode="json"),
            "weights_hash": self.checkpoint.weights_key,
            "calibration_hash": self.calibration.key if plan.needs_calibration else None,
        }

    def export(self, plan: Plan, name: str, target: XNNPACK, lengths: Lengths) -> Path:
        """The export folder, in the store."""
        checkpoint = self.checkpoint
        manifest = {
            "format": MANIFEST_FORMAT,
            "model": checkpoint.label,
            "revision": checkpoint.revision,
            "name": name,
            **self.origin(plan),
            "calibration": str(self.calibration) if plan.needs_calibration else None,
            "target": target.name,
            "vocabulary": checkpoint.architecture.vocabulary,
            **lengths._asdict(),
            **checkpoint.special_tokens,
            "versions": {"quant-workbench": __version__}
            | {library: metadata.version(library) for library in ("torch", "torchao", "executorch")},
        }

        def write(folder: Path) -> None:
            codes, parts = replace(self.codes(plan, name), device="cpu"), len(plan.architecture.parts)
            steps = stream("workbench.targets.lowering:write_program", checkpoint, codes, lengths, manifest, folder)
            *_, layout = track(steps, f"{name}: exporting", "block", total=parts)
            checkpoint.save_tokenizer(folder)
            files = {"files": sorted(file.name for file in folder.iterdir())}
            (folder / MANIFEST).write_text(json.dumps(manifest | files | layout, indent=2) + "\n")

        key = digest(self._codes_key(plan), manifest, checkpoint.tokenizer_key, lowering_version())
        return self.store.folder("exports", key, write)


def _check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise unknown("stage", stage, STAGES)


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
