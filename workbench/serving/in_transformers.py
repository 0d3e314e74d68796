"""The three benchmarks in transformers, with `transformers serve` as the server."""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from workbench.base.errors import NativeError, UserError
from workbench.base.isolation import stream
from workbench.base.values import Row
from workbench.model.tokenizer_files import load_tokenizer
from workbench.serving.definitions import Test
from workbench.serving.figures import of_requests, of_totals
from workbench.serving.server import serve


class Work(NamedTuple):
    kind: str
    input_tokens: int
    output_tokens: int
    batch_size: int
    repeats: int  # of rounds for latency, and otherwise of prompts
    warmups: int
    concurrency: int


def work_of(test: Test) -> Work:
    """What a test leaves out has vLLM's default."""
    options = test.options
    if (dataset := options.get("dataset_name", "random")) != "random":
        raise UserError(f"Only vLLM draws prompts from {dataset}. Install it, or use dataset_name random.")
    if (options | test.server).get("tensor_parallel_size", 1) != 1:
        raise UserError("Only vLLM runs a model on several GPUs. Install it, or set tensor_parallel_size to 1.")

    def count(default: int, *names: str, least: int = 1) -> int:
        value = next((options[name] for name in names if name in options), default)
        if not str(value).isdecimal() or int(value) < least:
            raise UserError(f"`{names[-1]}` must be a whole number of {least} or more, not {value!r}.")
        return int(value)

    is_latency = test.kind == "latency"
    return Work(
        test.kind,
        count(32 if is_latency else 1024, "random_input_len", "input_len"),
        count(128, "random_output_len", "output_len", least=2),
        count(8, "batch_size" if is_latency else "max_num_seqs"),
        count(30, "num_iters", least=2) if is_latency else count(1000, "num_prompts", least=2),
        count(10, "num_iters_warmup", least=0) if is_latency else 1,
        count(0, "max_concurrency", least=0),
    )


def check_server() -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn", "openai"))):
        raise UserError("transformers' server needs more packages. Run: pip install 'quant-workbench[serving]'")


def offline(source: str, device: str, works: list[Work]) -> Iterator[Row]:
    """One process loads the model once for all of them."""
    with closing(stream("workbench.serving.offline:measure", source, device, works)) as rows:
        yield from rows


def server_command(source: str, device: str) -> list[str]:
    """Without continuous batching, it runs one request at a time."""
    return [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", source, "--device", device]


def _requests(source: str, work: Work) -> list[Row]:
    tokenizer = load_tokenizer(source)
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    drawn = np.random.default_rng(0).choice(ordinary, (work.repeats, work.input_tokens))
    # Random tokens split differently once they are text, so each prompt is cut to length again.
    again = tokenizer(tokenizer.batch_decode(drawn), add_special_tokens=False, verbose=False).input_ids
    fixed = {"model": source, "max_tokens": work.output_tokens, "temperature": 0, "stream": True}
    fixed |= {"generation_config": json.dumps({"min_new_tokens": work.output_tokens})}
    fixed |= {"stream_options": {"include_usage": True}}
    return [fixed | {"prompt": tokenizer.decode(each[: work.input_tokens])} for each in again]


def online(source: str, device: str, test: Test, timeout: float) -> Iterator[Row]:
    from workbench.serving.load import send  # every command would wait for aiohttp's import

    work = work_of(test)
    with ThreadPoolExecutor(1) as thread:
        made = thread.submit(_requests, source, work)  # importing transformers takes seconds on both sides
        with serve(server_command(source, device), timeout) as server:
            bodies = made.result()
            try:
                send(server.port, bodies[:1], np.inf, timeout)
                for rate in test.rates:
                    timings, seconds = send(server.port, bodies, rate, timeout, work.concurrency)
                    yield of_requests(timings) | of_totals(timings, seconds)
            except NativeError:
                server.check_alive(within=0.5)  # a server that dies closes its connections first
                raise
