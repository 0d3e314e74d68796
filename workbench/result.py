"""One recipe on one model: its stages, their parity, and its exports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis.parity import judge, stage_changes
from workbench.display.blocks import Block, Facts, Lead, View
from workbench.display.views import Parity, quality_facts
from workbench.errors import NativeError, UserError
from workbench.export import Export
from workbench.formats import FP8, Int
from workbench.measure.statistics import summarize
from workbench.model.plan import Plan
from workbench.pipeline import STAGES, Pipeline
from workbench.recipe import Recipe, as_recipe
from workbench.runtimes.launch import describe_host, describe_runtime
from workbench.store import Arrays
from workbench.targets import find_target
from workbench.targets.folder import check_destination, copy_export
from workbench.targets.xnnpack import XNNPACK, Lengths

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, repr=False)
class Result(View):
    name: str
    plan: Plan
    _pipeline: Pipeline
    reason: str | None = None  # why `Study.best` chose it

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def mb(self) -> float:
        """Codes, scales and zero points, and the float tensors at the checkpoint's precision."""
        return self.plan.stored_bits(self._pipeline.checkpoint.float_bits) / 8e6

    def scores(self, stage: str = "convert") -> Arrays:
        """Per-token "kl", "nll" and "top1", each [windows, tokens]."""
        return self._pipeline.scores(self.plan, self.name, stage)

    def module(self, stage: str = "convert") -> nn.Module:
        """The whole model at the float, prepare or convert stage: tokens [B, T] to logits [B, T, V]."""
        from workbench.model.decoder import Decoder

        return Decoder(self.plan.architecture, self._pipeline.layers(self.plan, self.name, stage))

    def row(self) -> dict[str, Any]:
        """The convert stage's figures."""
        return self._row("convert", self.scores(), self.mb)

    def _row(self, stage: str, scores: Arrays, mb: float) -> dict[str, Any]:
        pipeline, (windows, length) = self._pipeline, scores["kl"].shape
        schemes = [] if stage == "float" else self.plan.schemes.values()
        return {
            "recipe": self.name,
            "stage": stage,
            **summarize(scores),
            "mb": mb,
            "bits_per_weight": mb * 8e6 / self.plan.parameters,
            "flow": "quantize_",
            "emulated": any(isinstance(a, FP8) or (a and not isinstance(w, Int)) for w, a in schemes),
            "model": pipeline.checkpoint.label,
            "calibration": str(pipeline.calibration) if self.plan.needs_calibration and stage != "float" else None,
            "evaluation": pipeline.evaluation.name,
            "windows": windows,
            "window_tokens": length,
        }

    def check(self, target: str, *, context: int | None = None, prefill: int | None = None) -> tuple[XNNPACK, Lengths]:
        """Refuse, before any compute, a target or lengths that this recipe and model cannot have."""
        backend = find_target(target)
        if refusal := backend.refusal(self.plan):
            raise UserError(f"Recipe {self.name!r}: {refusal}")
        return backend, Lengths.choose(self.plan.architecture.max_context, context, prefill)

    def export(
        self, target: str, out: str | Path | None = None, *, context: int | None = None, prefill: int | None = None
    ) -> Export:
        """Write a program to the folder `out`. Without one, it stays in the store."""
        backend, lengths = self.check(target, context=context, prefill=prefill)
        if missing := backend.missing():
            raise UserError(missing)
        destination = None if out is None else Path(out).expanduser()
        if destination:
            check_destination(destination)
        stored = self._pipeline.export(self.plan, self.name, backend, lengths)
        if destination:
            copy_export(stored, destination)
        return Export(destination or stored, store=self._pipeline.store.root)

    def parity(self, target: str | Export, *, context: int | None = None, prefill: int | None = None) -> Parity:
        """Score float, prepare, convert and device on the same tokens. Pass an `Export` to check those very files."""
        pipeline = self._pipeline
        if isinstance(target, Export) and (context or prefill):
            raise UserError("An export's context and prefill lengths are fixed. Leave them out, or name a target.")
        name = target.manifest["target"] if isinstance(target, Export) else target
        backend, lengths = self.check(name, context=context, prefill=prefill)
        pipeline.check_data(self.plan)
        if isinstance(target, Export):
            self._check_origin(target)
        limit = target.manifest["context"] if isinstance(target, Export) else lengths.context
        length = min(limit, pipeline.evaluation.tokens.shape[1])

        scores = {stage: _first_tokens(self.scores(stage), length) for stage in STAGES}
        float_mb = self.plan.parameters * pipeline.checkpoint.float_bits / 8e6
        rows = [self._row(stage, scores[stage], float_mb if stage == "float" else self.mb) for stage in STAGES]
        unavailable, failed = backend.missing(), False
        if not unavailable:
            export = target if isinstance(target, Export) else self.export(name, context=context, prefill=prefill)
            try:
                scores["device"] = pipeline.device_scores(export.folder, self.name, length)
            except NativeError as error:
                unavailable, failed = str(error), True
            else:
                where = {"runtime": describe_runtime(), "host": describe_host()}
                rows.append(self._row("device", scores["device"], export.mb) | where)
        if unavailable:
            rows.append(dict.fromkeys(rows[0]) | {"recipe": self.name, "stage": "device", "unavailable": unavailable})

        changes, verdict = stage_changes(scores), judge(scores, device_failed=failed)
        for row in rows:
            row |= changes[row["stage"]].columns("kl_added") if row["stage"] in changes else {}
            row["blamed"] = row["stage"] == verdict.blamed
        return Parity(rows, *verdict)

    def _check_origin(self, export: Export) -> None:
        """Another model's or recipe's file would look like a fault of the device stage."""
        manifest = export.manifest
        recorded = manifest | {"recipe": as_recipe(manifest["recipe"]).model_dump(mode="json")}
        for field, value in self._pipeline.origin(self.plan).items():
            if recorded[field] != value:
                raise UserError(
                    f"{export.folder} differs from this result in its {field.removesuffix('_hash')}. It was made "
                    f"from {manifest['model']} with {manifest['name']}, calibrated on "
                    f"{manifest['calibration'] or 'nothing'}. "
                    "Use the same, or export again."
                )

    def blocks(self) -> list[Block]:
        facts = Facts({"Recipe": f"{self.name}: {self.recipe}"} | quality_facts(self.row()))
        return [Lead(self.reason), facts] if self.reason else [facts]


def _first_tokens(scores: Arrays, length: int) -> Arrays:
    """Attention is causal, so these are the scores that shorter windows would have had."""
    return {name: values[:, : length - 1 if name == "nll" else length] for name, values in scores.items()}
