"""Latency and throughput in transformers' `generate`. Runs in a child process."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from workbench.base.values import Row
from workbench.runtimes.pretrained import load_model
from workbench.serving.figures import Timing, of_requests, of_totals
from workbench.serving.in_transformers import Work


class _Clock:
    """`generate` hands it the prompt, and then each step's tokens once they have reached the CPU."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _batch(model: Any, size: int, work: Work) -> Timing:
    tokens = torch.randint(model.config.get_text_config().vocab_size, (size, work.input_tokens), device=model.device)
    clock, lengths = _Clock(), {"min_new_tokens": work.output_tokens, "max_new_tokens": work.output_tokens}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, streamer=clock, **lengths)
    began, _, first, *_, last = clock.times
    return Timing(first - began, last - began, work.input_tokens, len(clock.times) - 2)


@torch.no_grad()
def measure(source: str, device: str, works: list[Work]) -> Iterator[Row]:
    model = load_model(source, device)
    torch.manual_seed(0)
    for work in works:
        for _ in range(work.warmups):
            _batch(model, work.batch_size, work)
        if work.kind == "latency":
            timings = [_batch(model, work.batch_size, work) for _ in range(work.repeats)]
            yield of_requests(timings) | of_totals(timings * work.batch_size, sum(each.total_s for each in timings))
        else:
            sizes = [len(each) for each in torch.arange(work.repeats).split(work.batch_size)]
            timings = [_batch(model, size, work) for size in sizes]
            requests = [each for each, size in zip(timings, sizes, strict=True) for _ in range(size)]
            yield of_totals(requests, sum(each.total_s for each in timings))
