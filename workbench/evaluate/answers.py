"""What a stage writes for some prompts, measured against what the float model writes."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.base.errors import UserError
from workbench.base.store import Arrays
from workbench.data.cells import some_of
from workbench.data.prompts import Prompts, Question, read_prompts
from workbench.data.text import BUILTIN
from workbench.evaluate.engines import Engine
from workbench.evaluate.evaluator import Evaluator
from workbench.measure.requests import Prompt, Query, Request, shared_length
from workbench.quantize.model import Quantized

_RUN = 4  # tokens, in the runs whose repetition is counted
_WITHOUT_SPACES = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # Thai to Burmese, Khmer, Japanese, Chinese
_USUAL_CONTEXT = 2048  # as of an export
_LEAST_ROOM = 16  # for an answer, in tokens


@dataclass
class Written:
    """One stage's answers. `scores` has a value for each prompt, or NaN where one has none."""

    tokens: list[list[int]]
    texts: list[str]
    scores: Arrays


def repetition(tokens: list[int]) -> float:
    """The share of its runs of four tokens that have come before in it."""
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _words(text: str) -> str:
    """Without case, and without the punctuation around words. Signs stay, as in -4.5 and C++."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").replace("_", " ")
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain)
    marks = "".join({each for each in plain if unicodedata.category(each).startswith("M")})  # Hindi's vowels, say
    letter = rf"[\w{marks}]"
    return " ".join(re.findall(rf"(?<!\w)-?\d+(?:[.,]\d+)*|{letter}+[+#]*(?!{letter})|{letter}+", plain))


def matches(answer: str, expected: str) -> tuple[bool, bool]:
    """Whether it is the expected answer, and whether it contains that as whole words."""
    got, want = _words(answer), _words(expected)
    if not want or _WITHOUT_SPACES.search(expected):
        return (got == want if want else answer.strip() == expected), expected in answer
    return got == want, f" {want} " in f" {got} "


class Interview:
    """The same prompts, put to any stage of a study's model. Creating one reads and checks them."""

    def __init__(self, evaluator: Evaluator, prompts: Prompts, models: list[Quantized], context: int | None) -> None:
        if evaluator.checkpoint.released:
            raise UserError(
                "Answers are compared with the float model's. Add this checkpoint to a study of its source."
            )
        evaluator.check_not_learned(prompts.text.file("evaluation") if prompts.text else None, models)
        self.evaluator, self.name, self.max_tokens = evaluator, prompts.name, prompts.max_tokens
        self.tokenizer, self.ends = evaluator.checkpoint.tokenizer, evaluator.checkpoint.special_tokens["eos_ids"]
        self.context = min(context or _USUAL_CONTEXT, evaluator.checkpoint.architecture.max_context)
        questions, self.notes = read_prompts(prompts)
        asked, refused = list[tuple[Question, Prompt]](), list[str]()
        for each in questions:
            try:
                asked.append((each, self._prompt(each)))
            except UserError:
                if prompts.source != BUILTIN or len(each.chat.turns) == 1:  # some of ours are chats
                    raise
                refused.append(each.place)
        self.notes += [f"Left out, as chats that this model cannot take: {some_of(refused)}."] if refused else []
        is_short = [prompt.limit >= min(_LEAST_ROOM, prompts.max_tokens) for _, prompt in asked]
        if too_long := [each.place for (each, _), fits in zip(asked, is_short, strict=True) if not fits]:
            self.notes.append(f"Left out, as too long for a context of {self.context}: {some_of(too_long)}.")
        if sum(is_short) < 2:
            raise UserError(f"Fewer than 2 prompts leave room for an answer in a context of {self.context} tokens.")
        self.questions = [each for (each, _), fits in zip(asked, is_short, strict=True) if fits]
        self.prompts = [prompt for (_, prompt), fits in zip(asked, is_short, strict=True) if fits]

    def _prompt(self, question: Question) -> Prompt:
        try:
            tokens = Query.of(self.tokenizer, question.chat.turns, tools=question.chat.tools).tokens
        except UserError as error:
            raise UserError(f"In {question.place}: {error}") from None
        return Prompt(tokens, min(self.max_tokens, self.context - len(tokens)), self.ends)

    @cached_property
    def of_float(self) -> list[list[int]]:
        return self.evaluator.stage(None, "float").generate(self.prompts)

    def ask(self, engine: Engine) -> Written:
        reference, written = self.evaluator.stage(None, "float"), engine.generate(self.prompts)
        texts = [str(self.tokenizer.decode(each, skip_special_tokens=True)) for each in written]
        pairs = list(zip(self.prompts, self.of_float, written, strict=True))
        # The choice to stop counts too. Which token stands for it does not change the KL.
        requests = [Request(p.tokens, (theirs + self.ends[:1])[: p.limit]) for p, theirs, _ in pairs]
        found = [
            np.max([matches(text, one) for one in each.expected], 0) if each.expected else np.full(2, np.nan)
            for each, text in zip(self.questions, texts, strict=True)
        ]
        scores = {
            "answer_kl": engine.divergences(requests, reference),
            "stopped": [len(ours) < prompt.limit for prompt, _, ours in pairs],
            "repetition": [*map(repetition, written)],
            "answer_tokens": [*map(len, written)],
            "identical": [ours == theirs for _, theirs, ours in pairs],
            "departs_at": [np.nan if ours == theirs else shared_length(ours, theirs) for _, theirs, ours in pairs],
            "exact": [each for each, _ in found],
            "contains": [each for _, each in found],
        }
        return Written(written, texts, {name: np.array(each, float) for name, each in scores.items()})
