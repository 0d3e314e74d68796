"""One recipe on one model: its stages, their parity, and its exports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis import notes
from workbench.analysis.accuracy import Entry, tabulate
from workbench.analysis.mixing import describe_choice, mixed_for
from workbench.analysis.parity import judge, stage_changes, with_text
from workbench.api.export import Export
from workbench.base.arguments import checked
from workbench.base.errors import NativeError, UserError, unknown
from workbench.base.files import check_new_folder, user_path
from workbench.base.store import Arrays
from workbench.data.tasks import Tasks, as_tasks
from workbench.display.accuracy import Accuracy
from workbench.display.blocks import Block, Facts, Lead, Note, View
from workbench.display.card import model_card
from workbench.display.diagnosis import Diagnosis
from workbench.display.methods import Outliers, Sensitivity, Training
from workbench.display.trial import Trial
from workbench.display.views import Parity, quality_facts
from workbench.measure.statistics import difference, summarize
from workbench.model.peft import write_adapters
from workbench.model.plan import Plan
from workbench.recipes.options import QLoRA
from workbench.recipes.recipe import Recipe, as_recipe
from workbench.runtimes.launch import cannot_run
from workbench.steps.builder import Builder
from workbench.steps.diagnosis import Diagnoser
from workbench.steps.exam import take_all
from workbench.steps.pipeline import Pipeline
from workbench.steps.saved import SavedBuilder, check_savable, save_result
from workbench.steps.shipped_text import check_text
from workbench.steps.trial import try_first_shard
from workbench.targets import TARGETS, find_target
from workbench.targets.folder import check_destination, copy_export, sole_writer
from workbench.targets.qnn import QNN
from workbench.targets.target import Lengths, Target

if TYPE_CHECKING:
    from torch import nn


@checked
@dataclass(frozen=True, repr=False)
class Result(View):
    _model: Builder
    _pipeline: Pipeline
    reason: str | None = None  # why `Study.best` chose it
    left_out: dict[str, str] = field(default_factory=dict, compare=False)  # and why it passed over other recipes
    _shipped_mb: float | None = None  # on the target that it was chosen for

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def recipe(self) -> Recipe:
        return self._model.recipe

    @property
    def plan(self) -> Plan:
        """Every layer's formats. With a size budget, the first use measures what it takes to choose them."""
        return self._model.plan

    @property
    def mb(self) -> float:
        """The size of its weights, or that of its files if `best` chose it for a target."""
        return self._shipped_mb or self._weights_mb

    @property
    def _weights_mb(self) -> float:
        """Codes, scales and zero points, and the float tensors at the checkpoint's precision."""
        return self.plan.stored_bits(self._model.checkpoint.float_bits) / 8e6

    def scores(self, stage: str | Export = "convert") -> Arrays:
        """Per-token "kl", "nll" and "top1", each [windows, tokens]. An `Export` stands for the device stage."""
        self._model.check_text()
        self._pipeline.check_resources([self._model])
        if not isinstance(stage, Export):
            return self._pipeline.scores(self._model, stage)
        runtime = self._exported(stage)._runtime
        return self._pipeline.device_scores(runtime, self.name, *self._extent(runtime.context, runtime.usual_tokens))

    def _extent(self, context: int, tokens: int | None) -> tuple[int, int]:
        """The windows, and the tokens of each, that hold `tokens` in all. Intervals need two windows."""
        windows, length = self._pipeline.texts.evaluation.tokens.shape
        if tokens is None:
            return windows, min(context, length)
        length = min(context, length, -(-tokens // 2))
        return min(windows, -(-tokens // length)), length

    def module(self, stage: str = "convert") -> nn.Module:
        """The whole model at the float, prepare or convert stage: tokens [B, T] to logits [B, T, V]."""
        from torch import nn

        decoder = self._pipeline.layers(self._model, stage).network.whole()
        for parameter in (*decoder.layers.parameters(), *decoder.head.parameters()):
            parameter.requires_grad_(type(parameter) is nn.Parameter)  # torchao's tensors take no gradient
        return decoder

    def row(self) -> dict[str, Any]:
        """The convert stage's figures."""
        return self._row("convert", self.scores(), self.mb) | {"notes": " ".join(self.notes()) or None}

    def notes(self) -> list[str]:
        """Which rotations and formats were applied, how training went, and what merging cost."""
        if isinstance(self._model, SavedBuilder):
            return list(self._model.record["notes"])
        found = notes.of_plan(self.plan) + [notes.of_training(*run) for run in self._model.histories().items()]
        found += notes.of_moved_codes(self._model.moved_codes())
        if isinstance(self.recipe.adapter, QLoRA) and self.recipe.adapter.data:
            found.append(self._pipeline.texts.examples(self.recipe.adapter)["note"])
        if self.recipe.adapter and self.plan.merges and not self.plan.static:  # which cannot run them apart
            recipe = self.recipe.replace(adapter=self.recipe.adapter.replace(merge=False))
            apart = Result(self._model.with_recipe(recipe), self._pipeline)
            score, unit = ("nll", "the loss per token") if self.plan.is_tuned else ("kl", "KL")
            change = difference(self.scores(), apart.scores(), score)
            found.append(notes.of_merging(apart.mb - self._weights_mb, change, unit))
        return found

    def training(self) -> Training:
        """The learning curves of its rotations, QAT and adapters."""
        self._model.check_text()
        if not (runs := self._model.histories()):
            raise UserError(f"{self.name!r} trains nothing. Give its recipe SpinQuant() or QLoRA().")
        rows = [{"trained": what, **row} for what, run in runs.items() for row in run["rows"]]
        return Training(rows, {what: run | {"summary": notes.of_training(what, run)} for what, run in runs.items()})

    def outliers(self) -> Outliers:
        """How far activations stand out at each layer's input, before and after the rotations and scaling."""
        if self.plan.released:
            raise UserError(f"{self.name!r} has no float weights, so there is no 'before' to compare with.")
        before, after = self._model.outliers().values()
        kinds = {layer: layer.rpartition(".")[2] for layer in before}
        kinds = {layer: {"q_proj": "q, k, v", "gate_proj": "gate, up"}.get(kind, kind) for layer, kind in kinds.items()}
        rows = [{"layer": name, "input": kinds[name], "before": before[name], "after": after[name]} for name in before]
        return Outliers(rows)

    def sensitivity(self) -> Sensitivity:
        """Each layer's predicted KL, and the format that the size budget gave it."""
        if not self.recipe.max_mb:
            raise UserError(f"{self.name!r} mixes no formats. Give its recipe `max_mb`.")
        return Sensitivity(describe_choice(self.plan, self._model.sensitivity()))

    def tasks(
        self,
        tasks: Tasks,
        target: str | Export | None = None,
        *,
        limit: int | None = None,
        seed: int | None = None,
        stages: Iterable[str] | None = None,
    ) -> Accuracy:
        """Score tasks at each stage, on the same items. A target or an `Export` adds the device stage."""
        pipeline, known = self._pipeline, [*self._pipeline.stages, *(["device"] if target else [])]
        asked = [stages] if isinstance(stages, str) else list(stages or known)
        for stage in set(asked) - set(known):
            raise unknown("stage", stage, known)
        if target in pipeline.stages:
            raise UserError(f"{target!r} is a stage, and not a target. Write stages=[{target!r}].")
        backend = self.check(target)[0] if isinstance(target, str) else None
        exams, unavailable = (
            pipeline.exams(as_tasks(tasks, limit, seed), [self._model]),
            backend and cannot_run(backend),
        )
        runtime = self._exported(target)._runtime if target and not unavailable else None
        if runtime and (unavailable := runtime.missing()):
            runtime = None
        entries: list[Entry] = []
        remarks = [f"The device stage is unavailable. {unavailable}"] if unavailable else []
        for stage in (each for each in known if each in asked and (runtime or each != "device")):
            try:
                outcomes = take_all(exams, pipeline.engine(self._model, stage, runtime))
            except NativeError as error:
                if not entries:
                    raise
                return _accuracy(entries, [], f"The device stage is at fault: the exported file does not run. {error}")
            entries.append(Entry(stage, {"recipe": self.name, "stage": stage}, outcomes))
            if runtime and stage == "device":
                remarks.append("Device: {runtime} on {host}.".format(**runtime.describe()))
        if not entries:
            raise UserError(str(unavailable))
        return _accuracy(entries, remarks)

    def lm(self, stage: str | Export = "convert") -> Any:
        """The stage, or an `Export`, as a model for lm-evaluation-harness."""
        from workbench.steps.harness import StageLM

        if isinstance(stage, Export):
            return StageLM(self._pipeline.engine(self._model, "device", self._exported(stage)._runtime))
        return StageLM(self._pipeline.engine(self._model, stage))

    def diagnose(
        self,
        stage: str | Export = "convert",
        against: str | None = None,
        *,
        windows: int = 4,
        context: int | None = None,
        prompts: Iterable[str] | None = None,
    ) -> Diagnosis:
        """Which layers and tokens tell a stage from an earlier one. A target or an `Export` is the device stage."""
        stages, on_device = self._pipeline.stages, isinstance(stage, Export) or stage in TARGETS
        if self._model.draft.released and "float" in stages:
            stages = stages[1:]  # its layers are rotated in a way that the source's cannot be
        name, against = "device" if on_device else str(stage), against or stages[0]
        if name not in stages[1:] and not on_device:
            raise unknown("stage to diagnose:", name, [*stages[1:], *TARGETS])
        if against not in (earlier := stages if on_device else stages[: stages.index(name)]):
            raise unknown(f"stage before {name}:", against, earlier)
        if on_device and (stage.manifest["target"] if isinstance(stage, Export) else stage) != "xnnpack":
            raise UserError("Only XNNPACK's files can be read back by layer. Diagnose convert, and check with parity.")
        if windows < 2:
            raise UserError("A diagnosis needs 2 windows or more, for its intervals.")
        limit = self._model.draft.architecture.max_context
        context = Lengths.choose(
            stage.manifest["context"] if isinstance(stage, Export) else limit, context, None
        ).context
        self._model.check_text()
        export = self._exported(stage, context) if on_device else None
        diagnoser = Diagnoser(self._pipeline, self._model, name, against, export._runtime if export else None)
        texts = None if prompts is None else [prompts] if isinstance(prompts, str) else list(prompts)
        return diagnoser.run(windows, context, texts)

    def save(self, folder: str | Path) -> None:
        """Write the quantized model to a new folder, which a study of the same model takes as a recipe."""
        check_savable(self._model, path := user_path(folder))
        self._model.check_text()
        save_result(self._model, self.notes(), path)

    def save_adapters(self, folder: str | Path) -> None:
        """Write the adapters, as they were before any merging, to a new folder in PEFT's format."""
        plan, folder = self._model.draft, user_path(folder)
        if not plan.ranks:
            raise UserError(f"{self.name!r} has no adapters. Give its recipe QLoRA().")
        recipe = self.recipe
        has_qat = isinstance(recipe.adapter, QLoRA) and recipe.adapter.qat_steps
        if recipe.rotation or recipe.scaling or recipe.transform or recipe.checkpoint or has_qat:
            raise UserError(
                "These adapters fit weights that were rotated, scaled or trained, which PEFT's format cannot hold. "
                "Export the result, or train on a plain backbone."
            )
        check_new_folder(folder)
        write_adapters(
            folder, self._model.adapters(), plan.ranks, self._pipeline.checkpoint.label, plan.architecture.path
        )

    def _row(self, stage: str, scores: Arrays, mb: float) -> dict[str, Any]:
        pipeline, (windows, length) = self._pipeline, scores["nll"].shape
        return {
            "recipe": self.name,
            "stage": stage,
            **summarize(scores),
            "mb": mb,
            "bits_per_weight": mb * 8e6 / self.plan.parameters,
            "fine_tuned": self.plan.is_tuned and stage != "float",
            "flow": "pt2e" if self.plan.static else "quantize_",
            "emulated": pipeline.is_emulated(self.plan, stage),
            "model": pipeline.checkpoint.label,
            "calibration": None if stage == "float" else self._model.calibrated_on()[0],
            "evaluation": pipeline.texts.evaluation.name,
            "windows": windows,
            "window_tokens": length + 1,
        }

    def check(
        self, target: str, *, context: int | None = None, prefill: int | None = None, **options: Any
    ) -> tuple[Target, Lengths]:
        """Refuse, before any compute, a target or lengths that this recipe and model cannot have."""
        backend = find_target(target).with_options(**options)
        if refusal := backend.refusal(self._model.plan_so_far()):
            raise UserError(f"Recipe {self.name!r}: {refusal}")
        return backend, backend.lengths(self._model.draft.architecture, context, prefill)

    def export(
        self,
        target: str,
        out: str | Path | None = None,
        *,
        context: int | None = None,
        prefill: int | None = None,
        **options: Any,
    ) -> Export:
        """Write a program to the folder `out`. Without one, it stays in the store. `options` are the target's own."""
        store, destination = self._model.store, None if out is None else user_path(out)
        if destination:
            check_destination(destination, store)
        stored = self._stored_export(target, context=context, prefill=prefill, **options)
        if (budget := self.recipe.max_mb) and stored.mb > budget:
            raise UserError(
                f"On {target}, {self.name!r} takes {stored.mb:.4g} MB, and its `max_mb` is {budget:g}. "
                f"The formats are mixed for {mixed_for(self.plan).title}, so give it a lower `max_mb`."
            )
        if not destination:
            return stored
        with sole_writer(destination) as scratch:
            copy_export(stored.folder, destination, scratch, store)
            return Export(destination, store=store.root)

    def _stored_export(self, target: str, **settings: Any) -> Export:
        backend, lengths = self.check(target, **settings)
        if missing := backend.missing():
            raise UserError(missing)
        self._pipeline.check_resources([self._model])
        self._pipeline.tokenizer_for(self._model, backend)  # it can be refused, and takes no compute
        if self.recipe.max_mb and self.plan:
            self.check(target, **settings)  # again, now that the formats are chosen
        plain = replace(self, _shipped_mb=None)  # a card that held the files' size would change that size
        card = [model_card(plain.row(), str(self.recipe), backend.caveat(self.plan))] if target == "torchao" else []
        return Export(self._pipeline.export(self._model, backend, lengths, *card), store=self._pipeline.store.root)

    def parity(
        self,
        target: str | Export,
        *,
        context: int | None = None,
        prefill: int | None = None,
        tokens: int | None = None,
        **options: Any,
    ) -> Parity:
        """Score float, prepare, convert and device on the same tokens. Pass an `Export` to check those very files.

        That is all of the evaluation text, or its first `tokens`, which on an emulator are 256.
        """
        if tokens is not None and tokens < 32:
            raise UserError(f"{tokens} tokens are too few to compare stages on. Use 32 or more.")
        if isinstance(target, Export) and (context or prefill or any(options.values())):
            raise UserError("An export's lengths and options are fixed. Leave them out, or name a target.")
        export, unavailable, failed = None, None, False
        if isinstance(target, str):
            backend, lengths = self.check(target, context=context, prefill=prefill, **options)
            unavailable = cannot_run(backend)
        self._model.check_text()
        if isinstance(target, Export):
            export = self._exported(target)
        elif not unavailable:
            export = self.export(target, context=context, prefill=prefill, **options)
        runtime = export and export._runtime
        if runtime and not (unavailable := runtime.missing()):
            tokens = tokens or runtime.usual_tokens
        extent, pipeline = self._extent(runtime.context if runtime else lengths.context, tokens), self._pipeline

        scores = {stage: _first_tokens(self.scores(stage), *extent) for stage in pipeline.stages}
        float_mb = self.plan.parameters * pipeline.checkpoint.float_bits / 8e6
        rows = [self._row(stage, scores[stage], float_mb if stage == "float" else self._weights_mb) for stage in scores]
        if export and runtime and not unavailable:
            try:
                scores["device"] = pipeline.device_scores(runtime, self.name, *extent)
            except NativeError as error:
                unavailable, failed = str(error), True
            else:
                rows.append(
                    self._row("device", scores["device"], export.mb)
                    | runtime.describe()
                    | {"caveat": runtime.target.caveat(self.plan)}
                )
        if unavailable:
            rows.append(dict.fromkeys(rows[0]) | {"recipe": self.name, "stage": "device", "unavailable": unavailable})

        text = check_text(self._model.checkpoint, runtime, not unavailable, self._model.store) if runtime else {}
        rows[-1] |= text
        changes = stage_changes(scores) if "float" in scores else {}
        may_improve = bool(runtime and runtime.target.rounds_fewer_activations(self.plan))
        verdict = judge(scores, failed, self.plan.is_tuned, bool(self.plan.static), may_improve)
        if verdict.blamed == "device" and export and "architecture" not in export.manifest:
            doubt = "This export does not record its config.json, so an edit of the model's since then looks the same."
            verdict = verdict._replace(sentence=f"{verdict.sentence} {doubt}")
        verdict = with_text(verdict, text.get("tokenizer_fault"), text.get("runner_fault"))
        for row in rows:
            row |= changes[row["stage"]].columns("kl_added") if row["stage"] in changes else {}
            row["blamed"] = row["stage"] == ("device" if verdict.blamed == "tokenizer" else verdict.blamed)
        return Parity(rows, *verdict)

    def trial(self, *, context: int | None = None, prefill: int | None = None, **options: Any) -> Trial:
        """Lower only the first Qualcomm shard, check it on the emulator, and estimate what the whole would cost."""
        backend, lengths = self.check("qnn", context=context, prefill=prefill, **options)
        assert isinstance(backend, QNN)
        if missing := backend.missing():
            raise UserError(missing)
        self._model.check_text()
        return try_first_shard(self._pipeline, self._model, backend, lengths)

    def _exported(self, target: str | Export, context: int | None = None) -> Export:
        if not isinstance(target, Export):
            return self.export(target, context=context)
        self._check_origin(target)
        return target

    def _check_origin(self, export: Export) -> None:
        """Another model's or recipe's file would look like a fault of the device stage."""
        manifest = export.manifest
        recorded = manifest | {"recipe": as_recipe(manifest["recipe"]).model_dump(mode="json")}
        for name, value in self._model.origin().items():
            if recorded.get(name) != value:
                raise UserError(
                    f"{export.folder} differs from this result in its {name.removesuffix('_hash')}. It was made "
                    f"from {manifest['model']} with {manifest['name']}, calibrated on "
                    f"{manifest['calibration'] or 'nothing'}. "
                    "Use the same, or export again."
                )
        if setting := self._model.draft.architecture.first_difference(manifest.get("architecture", {})):
            raise UserError(
                f"{export.folder} was made when the model's config.json was different, in its {setting}. "
                "Use the config that it had then, or export again."
            )

    def blocks(self) -> list[Block]:
        reason, row = (self.reason or "").splitlines(), self.row()
        facts = Facts({"Recipe": f"{self.name}: {self.recipe}"} | quality_facts(row))
        return [*map(Lead, reason[:1]), facts, *map(Note, [*reason[1:], *self.notes()])]


def _accuracy(entries: list[Entry], remarks: list[str], *faults: str) -> Accuracy:
    rows, items, sentences = tabulate(entries, in_sequence=True)
    return Accuracy(rows, items, [*faults, *sentences], "stage", remarks)


def _first_tokens(scores: Arrays, windows: int, length: int) -> Arrays:
    """Attention is causal, so these are the scores that shorter windows would have had."""
    return {name: values[:windows, : length - 1 if name == "nll" else length] for name, values in scores.items()}
