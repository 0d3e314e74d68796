"""A study's text: what calibrates, what trains and validates, what scores, and that the last is kept apart."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.base.errors import UserError
from workbench.base.store import Store
from workbench.data.default_text import with_chats
from workbench.data.examples import read_examples
from workbench.data.overlap import TokenTrace, Traces
from workbench.data.text import BUILTIN, DEFAULT, Role, Text
from workbench.data.windows import DEFAULT_WINDOWS, Share, WindowReader, Windows
from workbench.model.checkpoint import Checkpoint
from workbench.model.tokenizer_files import has_chat_template
from workbench.recipes.plan import Plan

_MOST_OVERLAP = 0.25  # common sentences repeat, so some overlap is natural
_VALIDATION_WINDOWS, _RANGE_WINDOWS = 4, 8


class Texts:
    def __init__(self, checkpoint: Checkpoint, calibration: Text, evaluation: Text, store: Store) -> None:
        self.checkpoint = checkpoint
        given: dict[Role, Text] = {"calibration": calibration, "evaluation": evaluation}
        self.sources = {
            role: each.replace(source=BUILTIN) if each.source == DEFAULT else each for role, each in given.items()
        }
        is_chat = has_chat_template(checkpoint.tokenizer_folder)
        self._with_chats = {
            role for role, each in given.items() if is_chat and each.source == DEFAULT and not each.split
        }
        self._reader = WindowReader(
            store, lambda: checkpoint.tokenizer, checkpoint.tokenizer_key, checkpoint.architecture.max_context
        )
        self._calibrations: dict[Text, Windows] = {}
        self._checked: set[Plan] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Or each of Ray's jobs would carry every recipe's plan."""
        return vars(self) | {"_checked": set()}

    @cached_property
    def evaluation(self) -> Windows:
        return self._with_any_chats(self._read(self.sources["evaluation"], "evaluation", "last quarter"), "evaluation")

    def long_evaluation(self, windows: int, length: int) -> Windows:
        """The evaluation text in windows of `length` tokens, or as long as the text allows."""
        usual = self.evaluation.tokens.shape[1]
        while True:
            try:
                text = self.sources["evaluation"].replace(windows=windows, length=length)
                return self._read(text, "evaluation", "last quarter")
            except UserError:
                if length <= usual:
                    raise
                length = max(length // 2, usual)

    def calibration(self, windows: int | None = None, seed: int | None = None) -> Windows:
        """As many windows as the study's text says, or else as a method asks for."""
        text = self.sources["calibration"]
        count = text.windows or max(2, windows or DEFAULT_WINDOWS["calibration"])
        text = text.replace(windows=count, seed=text.seed if seed is None else seed)
        if text not in self._calibrations:
            self._calibrations[text] = self._with_any_chats(
                self._read(text, "calibration", "first three quarters"), "calibration"
            )
        return self._calibrations[text]

    def for_rounding(self, plan: Plan) -> Windows:
        return plan.recipe.rounding.calibration(self)

    def for_ranges(self) -> Windows:
        return self.calibration(_RANGE_WINDOWS)

    def for_distillation(self, plan: Plan, windows: int) -> tuple[Windows, Windows]:
        """Windows to train on and to validate on. Only the built-in corpus has a split for the second."""
        text, training = self.sources["calibration"], self.calibration(windows)
        if text.source == BUILTIN and not text.split:
            return training, self._read(
                text.replace(split="validation", windows=_VALIDATION_WINDOWS), "calibration", "all"
            )
        # Hold out what GPTQ has not seen, if the text is long enough, since the rest would flatter the start.
        rounded_on, trained_on = ({*map(bytes, each.tokens)} for each in (self.for_rounding(plan), training))
        wider = text.replace(windows=len(rounded_on) + len(trained_on) + _VALIDATION_WINDOWS)
        pool = self._read(wider, "calibration", "first three quarters").tokens
        ranked = sorted(pool, key=lambda window: (bytes(window) in rounded_on, bytes(window) in trained_on))
        held_out = np.array(ranked[: min(_VALIDATION_WINDOWS, max(1, len(pool) // 4))])
        kept = [window for window in training.tokens if not (window == held_out).all(1).any()]
        if not kept:
            raise UserError(f"{training.name} repeats itself, which leaves nothing to train on. Give more varied text.")
        return replace(training, tokens=np.array(kept)), replace(training, tokens=held_out)

    def examples(self, text: Text, tokens: int) -> dict[str, Any]:
        return read_examples(self._reader, text, tokens)

    def seen_by(self, plan: Plan) -> list[Windows]:
        """The calibration text that a plan reads, the largest reading first."""
        recipe, seen = plan.recipe, []
        if recipe.rounding.reads_text or recipe.scaling or recipe.mixes or plan.merges:
            seen.append(self.for_rounding(plan))
        if plan.static:
            seen.append(self.for_ranges())
        seen += [windows for method in recipe.methods for windows in method.trains_on(plan, self)]
        return sorted(seen, key=lambda windows: -len(windows.tokens))

    def traces(self, plan: Plan) -> Traces:
        """Of every text that a plan learns from. All of it counts, also the part that no window or step reached."""
        origins = {windows.origin: "calibration" for windows in self.seen_by(plan) if windows.origin}
        if (adapter := plan.recipe.adapter) and adapter.own_text and (examples := adapter.examples(self)):
            highest = max(max(each["tokens"]) for each in examples["training"] + examples["validation"])
            self.checkpoint.check_vocabulary(highest)
            origins[adapter.own_text, "calibration", "all"] = "training"
        return [(role, self._reader.sentences(*origin).trace) for origin, role in origins.items()]

    def check(self, plan: Plan, traces: Callable[[], Traces]) -> None:
        """Refuse evaluation text that the plan has learned from, as its `traces` show."""
        if plan in self._checked:
            return
        evaluation = self.evaluation
        assert evaluation.origin
        for role, trace in traces():
            if isinstance(trace, TokenTrace):
                share = trace.share_of(evaluation.tokens)
            else:
                share = self._reader.sentences(*evaluation.origin).share_in(trace)
            if share > _MOST_OVERLAP:
                raise UserError(
                    f"{share:.0%} of the evaluation text ({evaluation.name}) is also {role} text, "
                    "which would flatter the recipes that learn from it. Evaluate on other text."
                )
        self._checked.add(plan)

    def _with_any_chats(self, prose: Windows, role: Role) -> Windows:
        windows = with_chats(self._reader, prose, role) if role in self._with_chats else prose
        self.checkpoint.check_vocabulary(windows.tokens.max())
        return windows

    def _is_same(self, learned: Text, scored: Text) -> bool:
        files = learned.file("calibration"), scored.file("evaluation")
        if files[0] and files[1]:
            return files[0].samefile(files[1])
        if (learned.source, learned.subset) != (scored.source, scored.subset):
            return False
        return self._reader.read(learned, "calibration").name == self._reader.read(scored, "evaluation").name

    def _read(self, text: Text, role: Role, share: Share) -> Windows:
        """One text in both roles is divided between them."""
        windows = self._reader.read(text, role, share if self._is_same(*self.sources.values()) else "all")
        self.checkpoint.check_vocabulary(windows.tokens.max())
        return windows
