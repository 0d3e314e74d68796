"""One way to ask any stage for scores, likelihoods and text. Answers are stored in rounds, so a task resumes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from workbench.base.errors import UserError
from workbench.base.keys import digest, version_of
from workbench.base.progress import progress_bar, track
from workbench.base.store import Arrays, Store
from workbench.data.windows import Windows
from workbench.measure.requests import Prompt, Request
from workbench.model.checkpoint import Checkpoint
from workbench.runtimes.launch import DECODED_AT_THE_END, Runtime

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.stages.layers import FloatLayers

_PROMPTS_PER_ROUND = 64
_HIDDEN_VALUES_PER_ROUND, _PROGRAM_TOKENS_PER_ROUND = 2**26, 2**15


@dataclass
class Engine(ABC):
    """`key` stands for the stage's weights and arithmetic. Longer inputs than `context` lose their beginning."""

    name: str
    key: str
    context: int
    checkpoint: Checkpoint
    store: Store

    @property
    @abstractmethod
    def _tokens_per_round(self) -> int: ...

    @abstractmethod
    def _logits(self, windows: Windows) -> Generator[Tensor, None, None]:
        """[n, V] at a time, for every token in order."""

    @abstractmethod
    def _likelihoods(self, requests: list[Request]) -> Arrays: ...

    @abstractmethod
    def _logits_along(self, requests: list[Request]) -> Generator[Tensor, None, None]:
        """[n, V] at a time, for every token of the continuations in order."""

    @abstractmethod
    def _generate(self, prompts: list[Prompt]) -> list[list[int]]: ...

    def _key(self, *parts: object) -> str:
        return digest(self.key, version_of(".evaluate.engines", ".evaluate.inference", ".measure"), parts)

    def has_scores(self, windows: Windows, reference: StageEngine | None) -> bool:
        return self.store.has("scores", self._key(windows.key, reference and reference.key))

    def scores(self, windows: Windows, reference: StageEngine | None) -> Arrays:
        """Per-token KL from the reference, negative log-likelihood and top-1 agreement, each [windows, tokens].

        Where only some tokens count, the others are masked.
        """

        def compute() -> Arrays:
            from workbench.measure.metrics import score_windows

            wanted = reference.as_reference(windows) if reference else None
            # Closing ends a child process at once, even while a notebook holds on to an interrupt's traceback.
            with closing(self._logits(windows)) as logits:
                return score_windows(logits, wanted, windows.tokens)

        scores = self.store.arrays("scores", self._key(windows.key, reference and reference.key), compute)
        if windows.counted is None:
            return scores
        return {name: np.ma.array(each, mask=~windows.counted[:, : each.shape[1]]) for name, each in scores.items()}

    def likelihoods(self, requests: list[Request]) -> Arrays:
        """Each continuation's "logprob", and 1 in "greedy" where the stage would have written it."""
        fitted = [self._fit(request) for request in requests]
        order = sorted(range(len(fitted)), key=lambda index: fitted[index].inputs)  # shared beginnings come together
        rounds = list(self._rounds([fitted[index] for index in order]))
        found = [
            self.store.arrays("likelihoods", self._key(each), partial(self._likelihoods, each))
            for each in (track(rounds, self.name, "round") if len(rounds) > 1 else rounds)
        ]
        return {name: np.concatenate([each[name] for each in found])[np.argsort(order)] for name in found[0]}

    def divergences(self, requests: list[Request], reference: StageEngine) -> np.ndarray:
        """The mean KL from the reference along each continuation."""

        def compute() -> Arrays:
            from workbench.measure.metrics import divergences

            with closing(self._logits_along(requests)) as logits:
                found = divergences(logits, reference.along(requests))
            lengths = np.array([len(each.continuation) for each in requests])
            return {"kl": np.add.reduceat(found, lengths.cumsum() - lengths) / lengths}

        if self.key == reference.key:
            return np.zeros(len(requests))
        return self.store.arrays("likelihoods", self._key("kl", requests, reference.key), compute)["kl"]

    def _fit(self, request: Request) -> Request:
        room = self.context + 1 - len(request.continuation)
        if room < 1 or not request.continuation:
            raise UserError(
                f"An answer has {len(request.continuation)} tokens. Each needs from 1 to the context, {self.context}."
            )
        return request._replace(context=request.context[-room:])

    def _rounds(self, requests: list[Request]) -> Iterator[list[Request]]:
        start, tokens = 0, 0
        for index, request in enumerate(requests):
            is_new = index == 0 or request.context != requests[index - 1].context
            if tokens >= self._tokens_per_round and (is_new or len(request.context) == 1):
                yield requests[start:index]
                start, tokens = index, 0
            tokens += len(request.continuation) + is_new * len(request.context)
        yield requests[start:]

    def generate(self, prompts: list[Prompt]) -> list[list[int]]:
        """The new tokens after each prompt."""
        for prompt in prompts:
            if not (prompt.tokens and 0 < prompt.limit < self.context):
                raise UserError(
                    f"Cannot write {prompt.limit} tokens after {len(prompt.tokens)} in a context of {self.context}. "
                    "Give a prompt that is not empty, and a larger context or a lower limit (lm-eval's max_gen_toks)."
                )
        fitted = [prompt._replace(tokens=prompt.tokens[prompt.limit - self.context :]) for prompt in prompts]
        written = []
        for start in range(0, len(fitted), _PROMPTS_PER_ROUND):
            each = fitted[start : start + _PROMPTS_PER_ROUND]
            key = self._key(each, self.checkpoint.tokenizer_key)
            written += self.store.json("generations", key, partial(self._generate, each))
        return written


@dataclass
class StageEngine(Engine):
    layers: Callable[[], FloatLayers]

    @property
    def _tokens_per_round(self) -> int:
        return _HIDDEN_VALUES_PER_ROUND // self.checkpoint.architecture.width

    def _hidden(self, windows: Windows, keep: bool) -> np.ndarray:
        """What the head reads, [N, T, D]. Keeping this in place of logits is what keeps scoring small."""
        from workbench.evaluate.inference import hidden_states

        def compute() -> Arrays:
            return {"hidden": hidden_states(self.layers(), windows.tokens, f"{self.name}: running")}

        key = self._key(windows.key)
        is_kept = keep or self.store.has("references", key)
        return (self.store.arrays("references", key, compute) if is_kept else compute())["hidden"]

    def as_reference(self, windows: Windows) -> Callable[[int, int], Tensor]:
        """Its logits for a run of the windows' tokens."""
        from workbench.evaluate.inference import logits_of

        return logits_of(self.layers, self._hidden(windows, keep=True))

    def _logits(self, windows: Windows) -> Generator[Tensor, None, None]:
        from workbench.evaluate.inference import LOGITS_AT_ONCE, logits_of

        logits = logits_of(self.layers, self._hidden(windows, keep=False))
        size = LOGITS_AT_ONCE // self.checkpoint.architecture.vocabulary
        for start in track(range(0, windows.tokens.size, size), f"{self.name}: scoring", "batch"):
            yield logits(start, start + size)

    def along(self, requests: list[Request]) -> Callable[[int, int], Tensor]:
        """Its logits for a run of the continuations' tokens."""
        from workbench.evaluate.inference import hidden_along, logits_of

        def compute() -> Arrays:
            return {
                "hidden": hidden_along(self.layers(), requests, f"{self.name}: reading answers").cpu().numpy()[None]
            }

        return logits_of(self.layers, self.store.arrays("references", self._key(requests), compute)["hidden"])

    def _logits_along(self, requests: list[Request]) -> Generator[Tensor, None, None]:
        from workbench.evaluate.inference import LOGITS_AT_ONCE

        logits, size = self.along(requests), LOGITS_AT_ONCE // self.checkpoint.architecture.vocabulary
        for start in range(0, sum(len(each.continuation) for each in requests), size):
            yield logits(start, start + size)

    def writer(self) -> Callable[[Prompt], Generator[int, None, None]]:
        """Gives a prompt's new tokens as they come. It holds the whole model."""
        from workbench.evaluate.inference import writer

        return writer(self.layers())

    def _likelihoods(self, requests: list[Request]) -> Arrays:
        from workbench.evaluate.inference import likelihoods

        return likelihoods(self.layers(), requests, f"{self.name}: answering")

    def _generate(self, prompts: list[Prompt]) -> list[list[int]]:
        from workbench.evaluate.inference import generate

        return generate(self.layers(), prompts, self.checkpoint.tokenizer.decode, f"{self.name}: writing")


@dataclass
class ProgramEngine(Engine):
    runtime: Runtime

    @property
    def _tokens_per_round(self) -> int:
        return _PROGRAM_TOKENS_PER_ROUND

    def _logits(self, windows: Windows) -> Generator[Tensor, None, None]:
        import torch

        tokens = windows.tokens
        wait = self.runtime.expected_time([*map(len, tokens)], DECODED_AT_THE_END * len(tokens))
        with (
            closing(self.runtime.run("stream_logits", tokens)) as chunks,
            progress_bar(f"{self.name}: scoring{wait}", "token", tokens.size) as bar,
        ):
            for chunk in chunks:
                yield torch.from_numpy(chunk)
                bar.update(len(chunk))

    def _logits_along(self, requests: list[Request]) -> Generator[Tensor, None, None]:
        import torch

        with closing(self.runtime.run("logits_along", requests)) as chunks:
            yield from map(torch.from_numpy, track(chunks, f"{self.name}: reading answers", "answer", len(requests)))

    def _likelihoods(self, requests: list[Request]) -> Arrays:
        fed = [*{tuple(each.context) for each in requests}, *(each.continuation[:-1] for each in requests)]
        description = f"{self.name}: answering{self.runtime.expected_time([*map(len, fed)], 0)}"
        with closing(self.runtime.run("likelihoods", requests)) as answers:
            logprob, greedy = np.array(list(track(answers, description, "choice", len(requests)))).T
        return {"logprob": logprob, "greedy": greedy}

    def _generate(self, prompts: list[Prompt]) -> list[list[int]]:
        return self.runtime.generate(prompts, f"{self.name}: writing")
