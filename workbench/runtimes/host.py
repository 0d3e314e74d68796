"""ExecuTorch's runtime on this machine. Everything here runs in a child process."""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.errors import UserError
from workbench.measure.metrics import score_targets
from workbench.measure.requests import Prompt, Request, Writing, shared_length
from workbench.model.checkpoint import load_tokenizer
from workbench.targets.folder import PROGRAM, WEIGHTS, read_manifest
from workbench.targets.kernels import load_kernels

_TRACED_STEPS = 8


def start_runtime() -> Any:
    load_kernels()
    from executorch.runtime import Runtime

    return Runtime.get()


class Program:
    def __init__(self, folder: Path, trace: bool = False) -> None:
        manifest = read_manifest(folder)
        self.context, self.prefill, self.vocabulary = manifest["context"], manifest["prefill"], manifest["vocabulary"]
        self.program = start_runtime().load_program(folder / PROGRAM, data_path=folder / WEIGHTS, enable_etdump=trace)
        self.method = self.program.load_method("forward")

    def feed(self, tokens: Sequence[int], start: int) -> torch.Tensor:
        """The logits [V] after tokens that begin at position `start`, fed in chunks of the prefill length."""
        if start + len(tokens) > self.context:
            raise UserError(
                f"The context is full: {start + len(tokens)} tokens do not fit in {self.context}. "
                "Shorten the text, or export with a larger context."
            )
        for offset in range(0, len(tokens), self.prefill):
            chunk = torch.tensor([tokens[offset : offset + self.prefill]])
            (logits,) = self.method.execute([chunk, torch.tensor([start + offset])])
        return torch.as_tensor(logits[0])


def stream_logits(folder: Path, windows: np.ndarray) -> Iterator[np.ndarray]:
    """Logits for every position of every window, a chunk [T, V] at a time, through both prefill and decode.

    Prefill gives logits for its last token only. So a chunk is decoded token by token up to there, and then
    prefilled whole, which overwrites its part of the cache: later tokens are decoded on top of prefill, as in use.
    """
    program = Program(folder)
    size = min(program.prefill, windows.shape[1] // 2)
    for window in windows.tolist():
        for start in range(0, len(window), size):
            chunk = window[start : start + size]
            logits = np.empty((len(chunk), program.vocabulary), np.float32)
            for offset, token in enumerate(chunk[:-1]):
                logits[offset] = program.feed([token], start + offset).numpy()
            logits[-1] = program.feed(chunk, start).numpy()
            yield logits


def likelihoods(folder: Path, requests: list[Request]) -> Iterator[tuple[float, float]]:
    """Each continuation's log-probability, and 1 if it is the greedy one. What the cache already holds is reused."""
    program, previous = Program(folder), Request([], [])
    for request in requests:
        context, continuation = request
        if context != previous.context:
            start = min(shared_length(previous.inputs, context), len(context) - 1)
            first = program.feed(context[start:], start).clone()
        later = (program.feed([token], position) for position, token in enumerate(continuation[:-1], len(context)))
        steps = zip(chain([first], later), torch.tensor(continuation).split(1), strict=True)
        logprobs, greedy = torch.cat([score_targets(logits[None], target) for logits, target in steps], 1)
        yield float(logprobs.double().sum()), float(greedy.min())
        previous = request


def generate(folder: Path, prompts: list[Prompt]) -> Iterator[tuple[int, int]]:
    """Each prompt's number with each of its new tokens. Writing also stops at the end of the context."""
    program, tokenizer, held = Program(folder), cache(partial(load_tokenizer, folder)), list[int]()
    for index, prompt in enumerate(prompts):
        writing = Writing(prompt, lambda tokens: tokenizer().decode(tokens))
        start = min(shared_length(held, prompt.tokens), len(prompt.tokens) - 1)
        logits, held = program.feed(prompt.tokens[start:], start), prompt.tokens
        for written, position in enumerate(range(len(held), program.context + 1)):
            goes_on = writing.step(logits)
            yield from ((index, token) for token in writing.tokens[written:])
            if not goes_on or position == program.context:
                break
            logits = program.feed(writing.tokens[-1:], position)


def measure(folder: Path, prompt_tokens: int, new_tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Yields the load time, each round's times after one round to warm up, and then memory and a trace."""
    from workbench.targets.internals import thread_count

    start_runtime()
    baseline, began = peak_bytes(), time.perf_counter()
    program = Program(folder)
    yield {"load_s": time.perf_counter() - began, "threads": thread_count()}

    prompt = [index % program.vocabulary for index in range(1, prompt_tokens + 1)]
    _run(program, prompt, new_tokens)
    for _ in range(rounds):
        yield _run(program, prompt, new_tokens)
    peak = peak_bytes() - baseline
    del program
    yield {"peak_mb": peak / 1e6, "trace": _trace(folder, prompt, min(new_tokens, _TRACED_STEPS))}


def _run(program: Program, prompt: list[int], new_tokens: int) -> dict[str, float]:
    began = time.perf_counter()
    logits = program.feed(prompt, 0)
    prefilled = time.perf_counter()
    token = int(logits.numpy().argmax())
    first = time.perf_counter()
    for position in range(len(prompt), len(prompt) + new_tokens):
        token = int(program.feed([token], position).numpy().argmax())
    return {"prefill_s": prefilled - began, "first_token_s": first - began, "decode_s": time.perf_counter() - first}


def _trace(folder: Path, prompt: list[int], steps: int) -> dict[str, list[list[tuple[Any, ...]]]]:
    """ETDump's events for each call. Tracing slows a program down, so it has a run of its own."""
    from workbench.targets.internals import read_etdump

    program = Program(folder, trace=True)
    _run(program, prompt, 1)
    _run(program, prompt, steps)
    with tempfile.TemporaryDirectory() as scratch:
        program.program.write_etdump_result_to_file(f"{scratch}/etdump", f"{scratch}/debug")
        calls = [list(map(tuple, events)) for events in read_etdump(Path(scratch, "etdump"))]
    chunks = -(-len(prompt) // program.prefill)
    return {"prefill": calls[-steps - chunks : -steps], "decode": calls[-steps:]}


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would report the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
