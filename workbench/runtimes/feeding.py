"""Logits, likelihoods and text from any program that can be fed tokens."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.measure.metrics import score_targets
from workbench.measure.requests import Prompt, Request, shared_length, write
from workbench.model.tokenizer_files import load_tokenizer
from workbench.runtimes.launch import DECODED_AT_THE_END
from workbench.targets.folder import read_manifest


class Program(ABC):
    """`start` is the position of the first token. Whatever was fed before that position stays in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, (manifest := read_manifest(folder))
        self.context, self.prefill, self.vocabulary = manifest["context"], manifest["prefill"], manifest["vocabulary"]
        self._rewinds_within, self._fed = manifest.get("rewinds_within", self.context), list[int]()
        self.latest_text: list[int] = []  # that `generate` fed it

    @abstractmethod
    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        """Logits [T, V] for up to `prefill` tokens, or only for the last of them."""

    def check_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise UserError(
                f"The context is full: {tokens} tokens do not fit in {self.context}. "
                "Shorten the text, or export with a larger context."
            )

    def _calls(self, tokens: Sequence[int], start: int) -> Iterator[Tensor]:
        self.check_room(start + len(tokens))
        if 0 < start < len(self._fed) > self._rewinds_within:  # a ring or a recurrent state has moved on
            self.feed(self._fed[:start], 0)
        for offset in range(0, len(tokens), self.prefill):
            self._fed[start + offset :] = chunk = tokens[offset : offset + self.prefill]
            yield self._call(chunk, start + offset)

    def feed(self, tokens: Sequence[int], start: int) -> Tensor:
        """The logits [V] after the last token."""
        for logits in self._calls(tokens, start):
            last = logits[-1]
        return last

    def each(self, tokens: Sequence[int], start: int) -> Iterator[Tensor]:
        """The logits [V] after every token."""
        return (self.feed([token], position) for position, token in enumerate(tokens, start))

    def window(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """Logits for every position, a chunk [T, V] at a time, through both prefill and decode.

        Prefill gives logits for its last token only. So a chunk is decoded token by token up to there, and then
        prefilled whole, which overwrites its part of the cache: later tokens are decoded on top of prefill, as in use.
        """
        size = min(max(self.prefill, 32), 128, len(tokens) // 2)
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            logits = torch.empty(len(chunk), self.vocabulary)
            decoded = chunk if self.prefill == 1 else chunk[:-1]
            for offset, row in enumerate(self.each(decoded, start)):
                logits[offset] = row
            if self.prefill > 1:
                logits[-1] = self.feed(chunk, start)
            yield logits


class WholeChunks(Program):
    """A program that gives logits for every token of a call, as Qualcomm's do."""

    def each(self, tokens: Sequence[int], start: int) -> Iterator[Tensor]:
        return (row for logits in self._calls(tokens, start) for row in logits)

    def window(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """A decode step can take as long as a whole prefill, so only the last few tokens get one."""
        split = len(tokens) - DECODED_AT_THE_END
        yield from self._calls(tokens[:split], 0)
        for position in range(split, len(tokens)):
            yield from self._calls(tokens[position : position + 1], position)


def dequantize(codes: np.ndarray, encoding: Sequence[float] | None) -> Tensor:
    values = torch.from_numpy(codes.astype(np.float32))
    return values.sub_(encoding[1]).mul_(encoding[0]) if encoding else values


Opener = Callable[[], Program]


def time_round(program: Program, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    prompt = [index % program.vocabulary for index in range(1, prompt_tokens + 1)]
    began = time.perf_counter()
    logits = program.feed(prompt, 0)
    prefilled = time.perf_counter()
    token = int(logits.numpy().argmax())
    first = time.perf_counter()
    for position in range(len(prompt), len(prompt) + new_tokens):
        token = int(program.feed([token], position).numpy().argmax())
    return {"prefill_s": prefilled - began, "first_token_s": first - began, "decode_s": time.perf_counter() - first}


def time_rounds(program: Program, prompt_tokens: int, new_tokens: int, rounds: int) -> Iterator[dict[str, float]]:
    """After one round to warm up."""
    time_round(program, prompt_tokens, new_tokens)
    return (time_round(program, prompt_tokens, new_tokens) for _ in range(rounds))


def stream_logits(open_program: Opener, windows: np.ndarray) -> Iterator[np.ndarray]:
    program = open_program()
    for window in windows.tolist():
        yield from (chunk.numpy() for chunk in program.window(window))


def _read_context(program: Program, request: Request, previous: Request) -> Tensor:
    """The logits [V] after it. What the cache already holds is reused."""
    start = min(shared_length(previous.inputs, request.context), len(request.context) - 1)
    return program.feed(request.context[start:], start).clone()


def likelihoods(open_program: Opener, requests: list[Request]) -> Iterator[tuple[float, float]]:
    """Each continuation's log-probability, and 1 if it is the greedy one."""
    program, previous = open_program(), Request([], [])
    for request in requests:
        context, continuation = request
        if context != previous.context:
            first = _read_context(program, request, previous)
        later = program.each(continuation[:-1], len(context))
        steps = zip(chain([first], later), torch.tensor(continuation).split(1), strict=True)
        logprobs, greedy = torch.cat([score_targets(logits[None], target) for logits, target in steps], 1)
        yield float(logprobs.double().sum()), float(greedy.min())
        previous = request


def logits_along(open_program: Opener, requests: list[Request]) -> Iterator[np.ndarray]:
    """For each request, the logits [T, V] before each token of its continuation."""
    program, previous = open_program(), Request([], [])
    for request in requests:
        later = program.each(request.continuation[:-1], len(request.context))
        yield torch.stack([_read_context(program, request, previous), *map(torch.clone, later)]).numpy()
        previous = request


def converse(open_program: Opener, prompt: Prompt, is_kept: bool) -> Iterator[int]:
    """One reply's tokens. A child process can keep the program, and what that has read, for the next."""
    opener = partial(_kept, open_program) if is_kept else open_program
    yield from (token for _, token in generate(opener, [prompt]))


@lru_cache(maxsize=1)
def _kept(open_program: Opener) -> Program:
    return open_program()


def generate(open_program: Opener, prompts: list[Prompt]) -> Iterator[tuple[int, int]]:
    """Each prompt's number with each of its new tokens. Writing also stops at the end of the context."""
    program = open_program()
    tokenizer = cache(partial(load_tokenizer, program.folder))

    def read(texts: dict[int, list[int]]) -> Tensor:
        (text,) = texts.values()
        start = min(shared_length(program.latest_text, text), len(text) - 1)
        program.latest_text = text
        return program.feed(text[start:], start)[None]

    for number, prompt in enumerate(prompts):
        fitting = prompt._replace(limit=max(1, min(prompt.limit, program.context + 1 - len(prompt.tokens))))
        yield from write(read, {number: fitting}, lambda tokens: tokenizer().decode(tokens))
