"""A recipe's steps in order: rotate, scale, choose formats, round, train and merge. The methods do the work.

Each step's key covers only what decides it, so recipes that start alike share their first steps.
torch is imported only to compute something new, so that stored results come back at once.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.base.keys import digest, version_of
from workbench.data.overlap import Traces
from workbench.formats import Format
from workbench.methods import mixed_precision
from workbench.model.architecture import EMBEDDING
from workbench.quantize import notes
from workbench.quantize.model import Quantized
from workbench.recipes.plan import Plan
from workbench.toolkit.workspace import History, Step, Workspace, under_torchrun

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.formats.codes import Codes
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes

_SHARED_CALIBRATION_BYTES = 2**30


class Builder(Quantized):
    def __init__(self, work: Workspace, plan: Plan | None = None) -> None:
        adapter = work.draft.recipe.adapter
        super().__init__(work, adapter.files() if adapter else [])
        self._plan = plan if self.recipe.mixes else self.draft

    # The steps

    def _rotations(self) -> Step[Path]:
        assert self.recipe.rotation
        return self.recipe.rotation.fused(self.work)

    def _rotated(self) -> Step[FloatLayers]:
        return Step(self.work.key(self.recipe.rotation and self._rotations().key, self.draft.tied), self.rotated)

    def _scales(self) -> Step[Path]:
        assert self.recipe.scaling
        return self.recipe.scaling.scales(self.work, self._rotated())

    def _basis(self) -> Step[FloatLayers]:
        """The float model, rotated, scaled and transformed."""
        recipe = self.recipe
        key = digest(self._rotated().key, recipe.scaling and self._scales().key, self.draft.hadamards)

        def get() -> FloatLayers:
            from workbench.quantize.proof import check_same_logits

            if recipe.rotation or recipe.scaling:
                self.store.json("proofs", key, lambda: check_same_logits(self.work.source(), self.equivalent()))
            return self.basis()

        return Step(digest(key, recipe.transform and recipe.transform.model_dump()), get)

    def _mix(self) -> Step[dict[str, Format]]:
        return mixed_precision.mix(self.work, mixed_precision.sensitivity(self.work, self._basis()))

    def _rounded(self) -> Step[StoredCodes]:
        rounding = self.recipe.rounding
        text = self.work.calibration.key if rounding.reads_text else None
        settings = self.plan.describe(), rounding.model_dump(exclude={"windows"}), self.plan.fitted_ranks
        key = digest(self._basis().key, text, *settings)
        return Step(key, lambda: _round([self])[0])

    def _backbone(self) -> Step[StoredCodes]:
        adapter = self.recipe.adapter
        return adapter.backbone(self.work, self.plan, self._basis(), self._rounded()) if adapter else self._rounded()

    def _adapters(self) -> Step[dict[str, Tensor]]:
        backbone, ranks = self._backbone(), self.draft.ranks
        if self.recipe.adapter and ranks:
            return self.recipe.adapter.adapters(self.work, self._basis(), backbone)
        released = [f"{layer}.{factor}" for layer in ranks for factor in "AB"]
        return Step(backbone.key, lambda: {name: self.checkpoint.released_tensor(name) for name in released})

    def _merged(self) -> Step[StoredCodes]:
        def get() -> StoredCodes:
            from workbench.methods.adapters.merging import merge
            from workbench.methods.adapters.training import merged_codes
            from workbench.stages.quantized import PreparedLayers

            if (job := self._stored_codes(key)).is_whole:
                return job
            if self.draft.merges_exactly:
                job.fill(partial(merged_codes, self.basis(), self._backbone().get(), self.adapters()))
            else:
                adapters = {name: each.to(self.device) for name, each in self.adapters().items()}
                backbone = PreparedLayers(self.basis(), self.plan, self._backbone().get())
                merge(backbone, adapters, job, self.work.tokens(), f"{self.name}: merging")
            return job

        return Step(key := digest("merged", self._adapters().key, self.work.calibration.key), get)

    def _stored_codes(self, key: str) -> StoredCodes:
        from workbench.stages.storage import StoredCodes

        return StoredCodes(self.plan, self.store, key, self.device)

    # What they give

    @property
    def key(self) -> str:
        if under_torchrun():  # later steps ask for this key before they take a lock, and training can be under none
            self.histories()
        key = (self._merged() if self.draft.merges else self._adapters()).key
        key = digest(key, self.draft.int8_adapters) if self.draft.int8_adapters else key
        if not (static := self.draft.static):
            return key
        text, code = self.work.texts.for_ranges().key, version_of(".targets.executorch", "torchao")
        return digest(key, str(static), str(self.recipe.kv_cache), text, code)

    @property
    def basis_key(self) -> str:
        return self._basis().key

    @property
    def plan(self) -> Plan:
        self._plan = self._plan or Plan(self.recipe, self.draft.architecture, self._mix().get())
        return self._plan

    def has_plan(self) -> bool:
        return self._plan is not None or self.store.has("mixes", self._mix().key)

    def plan_so_far(self) -> Plan:
        """Computes nothing. A layer has the last of its choices. XNNPACK's is int8, which the most targets take."""
        if self.has_plan():
            return self.plan
        last = {layer: each[-1] for layer, each in mixed_precision.choices(self.draft).items()}
        return Plan(self.recipe, self.draft.architecture, last)

    def has_begun(self) -> bool:
        """Whether some of its codes are already in the store."""
        return self.has_plan() and self._stored_codes(self._rounded().key).has(EMBEDDING)

    def rotations(self) -> Path:
        return self._rotations().get()

    def scales(self) -> Path:
        return self._scales().get()

    def sensitivity(self) -> dict[str, dict[str, float]]:
        return mixed_precision.sensitivity(self.work, self._basis()).get()

    def codes(self) -> StoredCodes:
        return (self._merged() if self.draft.merges else self._backbone()).get()

    def adapters(self) -> dict[str, Tensor]:
        return self._adapters().get()

    def unmerged(self) -> Builder | None:
        if not (self.recipe.adapter and self.draft.merges) or self.draft.static or self.draft.merges_exactly:
            return None
        recipe = self.recipe.replace(adapter=self.recipe.adapter.replace(merge=False))
        draft, plan = (Plan(recipe, self.plan.architecture, chosen) for chosen in (None, self.plan.chosen))
        draft.fitted_ranks = plan.fitted_ranks = {}  # so that they are the very adapters that were merged
        return Builder(replace(self.work, draft=draft), plan)

    def histories(self) -> dict[str, History]:
        runs = {"Rotations": self._rotations().history} if self.recipe.rotation else {}
        if self.recipe.adapter:
            runs |= {"QAT": self._backbone().history, "Adapters": self._adapters().history}
        return {what: history() for what, history in runs.items() if history}

    def notes(self) -> list[str]:
        found = notes.of_plan(self.plan) + [notes.of_training(*run) for run in self.histories().items()]
        if self.recipe.min_decode_tok_s and self.plan.chosen:
            rate = mixed_precision.predicted_rate(self.draft, self.plan.chosen)
            found.append(f"By the timings of its formats, it should decode {rate:.0f} tokens a second.")
        found += self.recipe.rounding.remarks(self.work, self._rounded())
        examples = self.recipe.adapter and self.recipe.adapter.examples(self.work.texts)
        return [*found, examples["note"]] if examples else found

    def calibrated_on(self) -> tuple[str | None, str | None]:
        return next(((str(windows), windows.key) for windows in self.work.texts.seen_by(self.draft)), (None, None))

    def adapter_inputs_key(self) -> str | None:
        return self.recipe.adapter.inputs_key(self.work) if self.recipe.adapter else None

    def traces(self) -> Traces:
        return self.work.texts.traces(self.draft)


def round_together(models: list[Builder]) -> None:
    """Round the recipes that can share a pass of the float model, as many at a time as memory allows."""
    alike = defaultdict(list)
    for model in models:
        if model.recipe.rounding.shares_passes:
            alike[model.recipe.rounding.method, model._basis().key, model.work.calibration.key].append(model)
    for group in alike.values():
        architecture, tokens = group[0].draft.architecture, group[0].work.calibration.tokens.size
        size = max(1, _SHARED_CALIBRATION_BYTES // (4 * tokens * (architecture.widest_input + 4 * architecture.width)))
        for start in range(0, len(group), size):
            _round(group[start : start + size])


def _round(models: list[Builder]) -> list[StoredCodes]:
    first, jobs = models[0], [each._stored_codes(each._rounded().key) for each in models]
    with ExitStack() as locks:  # each block is fitted to those before it, so all must come from one process
        for key in sorted({job.key for job in jobs if not job.is_whole}):
            locks.enter_context(first.store.locked("codes", key))
        pending = {job.key: (each, job) for each, job in zip(models, jobs, strict=True) if not job.is_whole}
        for each, _ in pending.values():
            if each.recipe.adapter:
                each.recipe.adapter.check_files(each.draft)
        if pending and first.draft.released:
            jobs[0].fill(partial(_released_codes, first))
        elif pending:
            description = f"{', '.join(each.name for each, _ in pending.values())}: quantizing"
            first.recipe.rounding.fill(first.work, first._basis(), [job for _, job in pending.values()], description)
    return jobs


def _released_codes(model: Builder, layer: str) -> Codes:
    from workbench.formats.codes import Codes

    format, read = model.plan.schemes[layer].weights, model.checkpoint.released_tensor
    assert format is not None
    return Codes(format, read(f"{layer}.weight"), read(f"{layer}.scales"), None)
