"""One recipe on one model: its stages, their parity, and its exports."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis.accuracy import Entry, tabulate
from workbench.api.chat import Asked, Chat, Reply, Sampling, Speaker, Stream
from workbench.api.export import Export
from workbench.base.arguments import checked
from workbench.base.errors import NativeError, UserError, unknown
from workbench.base.files import check_new_folder, user_path
from workbench.base.store import Arrays
from workbench.checks.answers import compare_answers
from workbench.checks.diagnosis import Diagnoser
from workbench.checks.outliers import find_outliers
from workbench.checks.parity import check_parity
from workbench.checks.trial import try_first_shard
from workbench.data.prompts import PromptsLike, as_prompts
from workbench.data.tasks import Tasks, as_tasks
from workbench.display.accuracy import Accuracy
from workbench.display.answers import Answers, SideBySide
from workbench.display.blocks import Block, Lead, Note, Table, View
from workbench.display.card import model_card
from workbench.display.diagnosis import Diagnosis
from workbench.display.methods import Outliers, Sensitivity, Training
from workbench.display.trial import Trial
from workbench.display.views import Parity, beside_float
from workbench.evaluate.answers import Interview
from workbench.evaluate.engines import Engine
from workbench.evaluate.evaluator import Evaluator
from workbench.evaluate.tasks import score_tasks
from workbench.measure.statistics import difference
from workbench.methods.mixed_precision import describe_choice, mixed_for
from workbench.model.peft import write_adapters
from workbench.quantize import notes
from workbench.quantize.model import Quantized
from workbench.quantize.saved import check_savable, save_result
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import Recipe
from workbench.runtimes.launch import cannot_run
from workbench.targets import TARGETS, find_target, own_formats
from workbench.targets.checkpoints import CheckpointTarget
from workbench.targets.exporting import check_origin, shipped_tokenizer, write_export
from workbench.targets.folder import check_destination, copy_export, sole_writer
from workbench.targets.target import Lengths, Target

if TYPE_CHECKING:
    from torch import nn


@checked
@dataclass(frozen=True, repr=False)
class Result(View):
    _model: Quantized
    _evaluator: Evaluator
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
        """The size of its weights, or that of its files if `best` or the recipe gave it a target such as gguf."""
        model = self._model
        if not self._shipped_mb and (target := own_formats(self.recipe.target)):
            return find_target(target).planned_mb(self.plan, model.checkpoint, model.store)
        return self._shipped_mb or model.weights_mb

    @property
    def settings(self) -> str:
        """Its recipe, in words."""
        return str(self.recipe)

    def _origin(self) -> dict[str, Any]:
        return self._model.origin() | {"seeds": self.recipe.seeds}

    def _last_stage(self) -> tuple[str, Engine]:
        return "convert", self._evaluator.stage(self._model, "convert")

    def scores(self, stage: str | Export = "convert") -> Arrays:
        """Per-token "kl", "nll" and "top1", each [windows, tokens]. An `Export` stands for the device stage."""
        self._model.check_text()
        self._evaluator.check_resources([self._model])
        if not isinstance(stage, Export):
            return self._evaluator.scores(self._model, stage)
        runtime = self._exported(stage)._runtime
        return self._evaluator.device_scores(self._model, runtime, runtime.usual_tokens)

    def module(self, stage: str = "convert") -> nn.Module:
        """The whole model at the float, prepare or convert stage: tokens [B, T] to logits [B, T, V]."""
        from torch import nn

        decoder = self._evaluator.stage(self._model, stage).layers().runnable.whole()
        for parameter in (*decoder.layers.parameters(), *decoder.head.parameters()):
            parameter.requires_grad_(type(parameter) is nn.Parameter)  # torchao's tensors take no gradient
        return decoder

    def row(self) -> dict[str, Any]:
        """The convert stage's figures."""
        row = self._evaluator.row(self._model, "convert", self.scores(), self.mb)
        return row | {"notes": " ".join(self.notes()) or None}

    def notes(self) -> list[str]:
        """Which rotations and formats were applied, how training went, and what merging cost."""
        found = self._model.notes()
        if apart := self._model.unmerged():
            score, unit = ("nll", "the loss per token") if self.plan.is_tuned else ("kl", "KL")
            change = difference(self.scores(), Result(apart, self._evaluator).scores(), score)
            found.append(notes.of_merging(apart.weights_mb - self._model.weights_mb, change, unit))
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
        return find_outliers(self._model)

    def sensitivity(self) -> Sensitivity:
        """Each layer's predicted KL, and the format that the size budget gave it."""
        if not self.recipe.mixes:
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
        evaluator, known = self._evaluator, [*self._evaluator.stages, *(["device"] if target else [])]
        asked = [stages] if isinstance(stages, str) else list(stages or known)
        for stage in set(asked) - set(known):
            raise unknown("stage", stage, known)
        if target in evaluator.stages:
            raise UserError(f"{target!r} is a stage, and not a target. Write stages=[{target!r}].")
        backend = self.check(target)[0] if isinstance(target, str) else None
        scorers, unavailable = (
            evaluator.read_tasks(as_tasks(tasks, limit, seed), [self._model]),
            backend and cannot_run(backend),
        )
        runtime = self._exported(target)._runtime if target and not unavailable else None
        if runtime and (unavailable := runtime.missing()):
            runtime = None
        entries: list[Entry] = []
        remarks = [f"The device stage is unavailable. {unavailable}"] if unavailable else []
        for stage in (each for each in known if each in asked and (runtime or each != "device")):
            try:
                outcomes = score_tasks(scorers, evaluator.engine(self._model, stage, runtime))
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

    def answers(self, prompts: PromptsLike = "builtin", target: str | Export | None = None) -> Answers:
        """What it writes, against what the float model writes. A target or an `Export` adds the device stage."""
        evaluator, asked, model = self._evaluator, as_prompts(prompts), self._model
        context = self.check(target)[1].context if isinstance(target, str) else target and target._runtime.context
        interview = Interview(evaluator, asked, [model], context or None)
        engines: dict[tuple[str, str], Engine] = {(self.name, "float"): evaluator.stage(None, "float")}
        model.check_text()
        stage, engine = self._last_stage()
        engines[self.name, stage] = engine
        if target:
            engines[self.name, "device"] = evaluator.engine(model, "device", self._exported(target)._runtime)
        return compare_answers(interview, engines, "stage", along=[*engines.values()][-1])

    def _speaker(self, stage: str | Export) -> Speaker:
        if isinstance(stage, Export):
            return self._exported(stage)._speaker
        checkpoint, engine = self._evaluator.checkpoint, self._evaluator.stage(self._model, stage)
        ends = checkpoint.special_tokens["eos_ids"]
        return Speaker(checkpoint.tokenizer, engine.context, ends, lambda: nullcontext(engine.writer()))

    def generate(
        self,
        prompt: Asked,
        stage: str | Export = "convert",
        *,
        chat: bool = True,
        stream: Stream = False,
        **sampling: Any,
    ) -> Reply:
        """As `Export.generate`, at the float, prepare or convert stage."""
        if isinstance(stage, Export):
            return self._exported(stage).generate(prompt, chat=chat, stream=stream, **sampling)
        options, speaker = Sampling(**sampling), self._speaker(stage)
        return speaker.generate(speaker.query(prompt, chat), options, stream)

    def chat(self, system: str | None = None, stage: str | Export = "convert", **sampling: Any) -> Chat:
        """A conversation of several turns. `sampling` is as for `generate`."""
        options = Sampling(**sampling)
        return Chat(self._speaker(stage), system, options)

    def side_by_side(self, prompt: Asked, stage: str | Export = "convert", **sampling: Any) -> SideBySide:
        """The float model's answer beside this one's."""
        prompt = prompt if isinstance(prompt, str) else list(prompt)
        name = f"{self.name} ({stage if isinstance(stage, str) else 'device'})"
        answers = {"Float": self.generate(prompt, "float", **sampling), name: self.generate(prompt, stage, **sampling)}
        return SideBySide(prompt if isinstance(prompt, str) else str(prompt[-1].get("content")), dict(answers))

    def lm(self, stage: str | Export = "convert") -> Any:
        """The stage, or an `Export`, as a model for lm-evaluation-harness."""
        from workbench.evaluate.harness import StageLM

        if isinstance(stage, Export):
            return StageLM(self._evaluator.engine(self._model, "device", self._exported(stage)._runtime))
        return StageLM(self._evaluator.engine(self._model, stage))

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
        stages, on_device = self._evaluator.stages, isinstance(stage, Export) or stage in TARGETS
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
        diagnoser = Diagnoser(self._evaluator, self._model, name, against, export._runtime if export else None)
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
        has_qat = recipe.adapter and recipe.adapter.trains_codes
        if recipe.rotation or recipe.scaling or recipe.transform or recipe.checkpoint or has_qat:
            raise UserError(
                "These adapters fit weights that were rotated, scaled or trained, which PEFT's format cannot hold. "
                "Export the result, or train on a plain backbone."
            )
        check_new_folder(folder)
        write_adapters(
            folder, self._model.adapters(), plan.ranks, self._evaluator.checkpoint.label, plan.architecture.path
        )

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
        self._evaluator.check_resources([self._model])
        shipped_tokenizer(self._model, backend)  # it can be refused, and takes no compute
        if self.recipe.mixes and self.plan:
            self.check(target, **settings)  # again, now that the formats are chosen
        plain = replace(self, _shipped_mb=None)  # a card that held the files' size would change that size
        extra: list[Any] = []
        if isinstance(backend, CheckpointTarget):
            extra.append(model_card(plain.row(), str(self.recipe), backend, backend.caveat(self.plan)))
        extra += [self._model.input_peaks()] if backend.reads_input_peaks(self.plan) else []
        return Export(write_export(self._model, backend, lengths, *extra), store=self._evaluator.store.root)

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
        if isinstance(target, str):
            backend, lengths = self.check(target, context=context, prefill=prefill, **options)
        self._model.check_text()
        if isinstance(target, str):
            if unavailable := cannot_run(backend):
                return check_parity(self._evaluator, self._model, unavailable, lengths.context, tokens)
            target = self.export(target, context=context, prefill=prefill, **options)
        runtime = self._exported(target)._runtime
        return check_parity(self._evaluator, self._model, (runtime, target.mb), runtime.context, tokens)

    def trial(self, *, context: int | None = None, prefill: int | None = None, **options: Any) -> Trial:
        """Lower only the first Qualcomm shard, check it on the emulator, and estimate what the whole would cost."""
        return try_first_shard(self._model, *self.check("qnn", context=context, prefill=prefill, **options))

    def _exported(self, target: str | Export, context: int | None = None) -> Export:
        if not isinstance(target, Export):
            return self.export(target, context=context)
        check_origin(target.folder, self._model)
        return target

    def blocks(self) -> list[Block]:
        reason, evaluator = (self.reason or "").splitlines(), self._evaluator
        rows = [self.row()]
        if "float" in evaluator.stages and (self._model.draft.is_quantized or rows[0]["stage"] == "device"):
            rows.insert(0, evaluator.row(self._model, "float", self.scores("float")) | {"recipe": "Float model"})
        notes = [f"{self.name}: {self.settings}.", *reason[1:], *self.notes()]
        return [*map(Lead, reason[:1]), *beside_float(rows), *map(Note, notes)]


class Added(list[Result], View):
    """Results that show only their recipes, since their figures would have to be computed."""

    __repr__ = View.__repr__

    def blocks(self) -> list[Block]:
        rows = [{"Recipe": each.name, "Settings": each.settings} for each in self]
        return [Table(rows, left=2), Note("Nothing has been computed. `run` or `compare` does that.")] if rows else []


def _accuracy(entries: list[Entry], remarks: list[str], *faults: str) -> Accuracy:
    rows, items, sentences = tabulate(entries, in_sequence=True)
    return Accuracy(rows, items, [*faults, *sentences], "stage", remarks)
