"""A GGUF file in llama.cpp, on the CPU and with its default settings. Everything here runs in a child process."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import psutil
import torch
from torch import Tensor

from workbench.base.isolation import peak_bytes
from workbench.measure.requests import Prompt, Query
from workbench.runtimes.feeding import WholeChunks, generate, time_rounds
from workbench.targets.folder import model_files
from workbench.targets.gguf.library import Model

Pieces = list[bytes]  # the text of each token, which can be a part of a character
THREADS = min(psutil.cpu_count(logical=False) or 1, os.process_cpu_count() or 1)


class LlamaCppProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model, settings = Model(model_files(folder)[0]), llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = self.context, self.prefill, self.prefill
        settings.n_threads = settings.n_threads_batch = THREADS
        self.state: Any = llama_cpp.llama_init_from_model(self.model.handle, settings)
        if not self.state:
            raise SystemExit("llama.cpp cannot run this file.")
        self.memory: Any = llama_cpp.llama_get_memory(self.state)
        self.batch, self.read = llama_cpp.llama_batch_init(self.prefill, 0, 1), list[int]()

    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        return self._read(tokens, start, len(tokens))

    def feed(self, tokens: Sequence[int], start: int) -> Tensor:
        self.check_room(start + len(tokens))
        return self._read(tokens, start, 1)[0]

    def _read(self, tokens: Sequence[int], start: int, wanted: int) -> Tensor:
        """The logits after the last `wanted` tokens. A recurrent state cannot be cut back, so it reads all again."""
        if start < len(self.read) and not (start and llama_cpp.llama_memory_seq_rm(self.memory, 0, start, -1)):
            llama_cpp.llama_memory_clear(self.memory, True)
            tokens, start = [*self.read[:start], *tokens], 0
        self.read[start:], batch, found = tokens, self.batch, []
        for first in range(start, len(self.read), self.prefill):
            batch.n_tokens = len(positions := range(first, min(first + self.prefill, len(self.read))))
            for index, position in enumerate(positions):
                batch.token[index], batch.pos[index] = self.read[position], position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
                batch.logits[index] = position >= len(self.read) - wanted
            if status := llama_cpp.llama_decode(self.state, batch):
                raise SystemExit(f"llama_decode failed with status {status}.")
            if rows := sum(batch.logits[: batch.n_tokens]):
                logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.state), (rows, self.model.size))
                found.append(torch.from_numpy(logits.copy()))
        whole = torch.cat(found) if len(found) > 1 else found[0]
        if missing := self.vocabulary - self.model.size:  # other tools drop the rows that no token has
            return torch.nn.functional.pad(whole, (0, missing), value=-1e4)
        return whole


def measure(folder: Path, prompt_tokens: int, new_tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    baseline, began = peak_bytes(), time.perf_counter()
    program = LlamaCppProgram(folder)
    yield {"load_s": time.perf_counter() - began, "threads": THREADS}
    yield from time_rounds(program, prompt_tokens, new_tokens, rounds)
    yield {"peak_mb": (peak_bytes() - baseline) / 1e6, "trace": {}}


def _write(program: LlamaCppProgram, query: Query, limit: int) -> Pieces:
    """With llama.cpp's own tokenizer and end tokens."""
    model, written, start = program.model, list[bytes](), 0
    unread = model.tokenize(query.text, query.is_chat)
    while len(written) < limit and start + len(unread) <= program.context:
        token = int(program.feed(unread, start).argmax())
        if model.ends(token):
            break
        written.append(model.piece(token))
        start, unread = start + len(unread), [token]
    return written


def write(folder: Path, queries: list[tuple[Query, int]]) -> Iterator[Pieces]:
    program = LlamaCppProgram(folder)
    return (_write(program, *each) for each in queries)


def write_both_ways(folder: Path, queries: list[tuple[Query, int]]) -> Iterator[tuple[Pieces, Pieces]]:
    """From the text, and from the tokens that transformers reads in it."""
    program = LlamaCppProgram(folder)
    for query, limit in queries:
        written, program.latest_text = _write(program, query, limit), []
        fed = generate(lambda: program, [Prompt(query.tokens, limit, program.manifest["eos_ids"])])
        yield written, [program.model.piece(token) for _, token in fed]
