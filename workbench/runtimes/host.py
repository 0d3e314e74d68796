"""ExecuTorch's runtime on this machine. Everything here runs in a child process."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.base.isolation import peak_bytes
from workbench.runtimes.etdump import read_etdump
from workbench.runtimes.feeding import Program, time_round, time_rounds
from workbench.targets.executorch.kernels import load_program, start_runtime
from workbench.targets.folder import program_files

_TRACED_STEPS = 8


def backends() -> Iterator[str]:
    yield from start_runtime()._get_registered_backend_names()


class HostProgram(Program):
    def __init__(self, folder: Path, trace: bool = False) -> None:
        super().__init__(folder)
        self.program = load_program(*program_files(folder), trace)
        self.method = self.program.load_method("forward")

    def _call(self, tokens: Sequence[int], start: int) -> torch.Tensor:
        return self.method([torch.tensor([tokens]), torch.tensor([start])])[0].float()


def measure(folder: Path, prompt_tokens: int, new_tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    """Yields the load time, each round's times after one round to warm up, and then memory and a trace."""
    threads = start_runtime()._threadpool_get_thread_count()
    baseline, began = peak_bytes(), time.perf_counter()
    program = HostProgram(folder)
    yield {"load_s": time.perf_counter() - began, "threads": threads}

    yield from time_rounds(program, prompt_tokens, new_tokens, rounds)
    peak = peak_bytes() - baseline
    del program
    yield {"peak_mb": peak / 1e6, "trace": _trace(folder, prompt_tokens, min(new_tokens, _TRACED_STEPS))}


def _trace(folder: Path, prompt_tokens: int, steps: int) -> dict[str, list[list[tuple[Any, ...]]]]:
    """ETDump's events for each call. Tracing slows a program down, so it has a run of its own."""
    program = HostProgram(folder, trace=True)
    time_round(program, prompt_tokens, 1)
    time_round(program, prompt_tokens, steps)
    with tempfile.TemporaryDirectory() as scratch:
        program.program.write_etdump_result_to_file(f"{scratch}/etdump", f"{scratch}/debug")
        calls = [list(map(tuple, events)) for events in read_etdump(Path(scratch, "etdump"))]
    chunks = -(-prompt_tokens // program.prefill)
    return {"prefill": calls[-steps - chunks : -steps], "decode": calls[-steps:]}
