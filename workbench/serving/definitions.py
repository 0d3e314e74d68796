"""Benchmark tests, in the terms of vLLM's own commands. They are read from pytorch-integration-testing's files."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, first_line, unknown
from workbench.base.files import MAX_SETTINGS_MB, check_size, user_path

Options = dict[str, Any]
# Where and how the benchmark itself runs is ours to set, so that a file cannot open a port or run a model's code.
_NOT_FROM_FILES = {"host", "port", "base_url", "uds", "config", "output_json", "result_dir", "result_filename"}
_NOT_FROM_FILES |= {"trust_remote_code"}
# Many files set the first for models that do not need it. vLLM no longer has the other two, and would refuse them.
_IGNORED = ("trust_remote_code", "swap_space", "disable_log_requests")


@dataclass(frozen=True)
class Test:
    """`options` go to `vllm bench <kind>`, and `server` to `vllm serve`. `rates` are requests per second."""

    name: str
    kind: str
    options: Options
    server: Options = field(default_factory=dict)
    rates: tuple[float, ...] = ()

    @property
    def model(self) -> str | None:
        return self.server.get("model") or self.options.get("model")


def standard_tests(
    batch_sizes: Sequence[int], rates: Sequence[float], input_tokens: int, output_tokens: int, prompts: int, rounds: int
) -> list[Test]:
    counts = [*batch_sizes, input_tokens, output_tokens - 1, prompts - 1, rounds - 1]
    if not all(isinstance(each, int) and each > 0 for each in counts) or not all(rate > 0 for rate in rates):
        raise UserError(
            "Give whole, positive sizes and positive rates, with 2 or more output tokens, prompts and rounds."
        )
    sizes = {"input_len": input_tokens, "output_len": output_tokens}
    drawn = {"dataset_name": "random", "num_prompts": prompts} | {f"random_{name}": n for name, n in sizes.items()}
    repeats = {"num_iters_warmup": 1, "num_iters": rounds}
    tests = [Test("latency", "latency", sizes | repeats | {"batch_size": size}) for size in batch_sizes]
    tests += [Test("throughput", "throughput", drawn | {"max_num_seqs": size}) for size in batch_sizes]
    return tests + ([Test("serving", "serve", drawn, {}, tuple(map(float, rates)))] if rates else [])


def read_tests(files: Iterable[str | Path], pattern: str = "*") -> list[Test]:
    entries = [(entry, file) for file in files for entry in _entries(user_path(file))]
    if not (chosen := [each for each in entries if fnmatchcase(str(each[0]["test_name"]), pattern)]):
        raise unknown("test", pattern, [str(entry["test_name"]) for entry, _ in entries])
    tests = []
    for entry, file in chosen:
        test, limits = _parse(entry, file), entry.get("max_concurrency_list")
        tests += [
            replace(test, name=f"{test.name}_concurrency_{limit}", options=test.options | {"max_concurrency": limit})
            for limit in (limits if isinstance(limits, list) else [])
        ] or [test]
    return tests


def _entries(path: Path) -> list[Options]:
    try:
        entries = json.loads(check_size(path, MAX_SETTINGS_MB).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {first_line(error)}.") from None
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) and "test_name" in e for e in entries)):
        raise UserError(f"{path} is not a list of tests, each with a `test_name`.")
    return entries


def _parse(entry: Options, file: str | Path) -> Test:
    name = str(entry["test_name"])

    def options(section: str) -> Options:
        if not isinstance(given := entry.get(section), dict):
            raise UserError(f"The test {name} in {file} has no `{section}`. Add them.")
        found = {key.replace("-", "_"): value for key, value in given.items()}
        found = {key: value for key, value in found.items() if key not in _IGNORED}
        for key, value in found.items():
            if isinstance(value, list) and any(str(each).startswith("-") for each in value):
                raise UserError(f"The test {name} in {file} has a flag among the values of `{key}`. Remove it.")
            if any(each.startswith(key) for each in _NOT_FROM_FILES):  # vLLM accepts a flag's beginning
                raise UserError(f"The test {name} in {file} sets `{key}`, which a file may not. Remove it.")
        if path := found.pop("dataset", None):  # vLLM has dropped this spelling
            found |= {"dataset_name": "sharegpt", "dataset_path": path}
        return found

    if "qps_list" in entry or name.startswith("serving"):
        try:
            rates = tuple(map(float, entry["qps_list"]))
        except (KeyError, TypeError, ValueError):
            rates = ()
        if not rates or not all(0 < rate <= math.inf for rate in rates):
            raise UserError(f'The test {name} in {file} needs a `qps_list` of positive numbers or "inf".')
        return Test(name, "serve", options("client_parameters"), options("server_parameters"), rates)
    if (kind := name.partition("_")[0]) not in ("latency", "throughput"):
        raise UserError(f"The name of the test {name} in {file} must start with latency_, throughput_ or serving_.")
    return Test(name, kind, options("parameters"))
