"""From the output of ExecuTorch's LLM runners to a row for each run.

A runner reports a run twice, as JSON on standard output and as lines on standard error. A log can hold either or both,
in any order and with any prefix, so they are found anywhere in a line and matched by their figures.
"""

import math
import re
from bisect import bisect
from dataclasses import dataclass
from typing import Any

_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_REPORT = re.compile(r"PyTorchObserver\s*\{([^}\n]*\}?)")
_PAIR = re.compile(rf'"(\w+)\\?"\s*:\s*{_NUMBER}(?=\s*[,}}])')  # a line that was cut short keeps its whole pairs
_COUNTS = re.compile(r"Prompt Tokens:\s*(\d+)\s+Generated Tokens:\s*(\d+)")
_RSS = re.compile(rf"RSS after [\w ]+:\s*{_NUMBER} MiB")
_THREADS = re.compile(r"num threads = (\d+)")
# Each duration's label in the lines, and its first and last timestamp in the JSON.
_DURATIONS = {
    "load": ("Model Load Time", "model_load_start_ms", "model_load_end_ms"),
    "inference": ("Total inference time", "inference_start_ms", "inference_end_ms"),
    "prefill": ("Prompt evaluation", "inference_start_ms", "prompt_eval_end_ms"),
    "decode": (r"Generated \d+ tokens", "prompt_eval_end_ms", "inference_end_ms"),
    "first token": ("Time to first generated token", "inference_start_ms", "first_token_ms"),
    "sampling": (r"Sampling time over \d+ tokens", None, "aggregate_sampling_time_ms"),
}
_DAY, _YEAR, _CLOCK_STEP = 86_400, 365.25 * 86_400, 0.002  # seconds


@dataclass
class _Run:
    position: int
    tokens: tuple[int, int]  # of the prompt, and generated
    seconds: dict[str, float]

    def agrees_with(self, other: "_Run") -> bool:
        shared = self.seconds.keys() & other.seconds.keys()
        same = (math.isclose(self.seconds[name], other.seconds[name], abs_tol=_CLOCK_STEP) for name in shared)
        return self.tokens == other.tokens and all(same)


def _from_lines(text: str) -> list[_Run]:
    starts, runs = list(_COUNTS.finditer(text)), []
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
        block = text[start.end() : end]
        found = {name: re.search(rf"{each[0]}:\s*{_NUMBER} \(seconds", block) for name, each in _DURATIONS.items()}
        seconds = {name: float(match[1]) for name, match in found.items() if match}
        runs.append(_Run(start.start(), (int(start[1]), int(start[2])), seconds))
    return runs


def _from_json(text: str) -> list[_Run]:
    runs = []
    for report in _REPORT.finditer(text):
        values: dict[str | None, float] = {None: 0} | {name: float(each) for name, each in _PAIR.findall(report[1])}
        if {"prompt_tokens", "generated_tokens"} <= values.keys():
            unit = values.get("SCALING_FACTOR_UNITS_PER_SECOND") or 1000
            spans = {name: ends for name, (_, *ends) in _DURATIONS.items() if set(ends) <= values.keys()}
            seconds = {name: (values[last] - values[first]) / unit for name, (first, last) in spans.items()}
            runs.append(_Run(report.start(), (int(values["prompt_tokens"]), int(values["generated_tokens"])), seconds))
    return runs


def _impossible(seconds: dict[str, float]) -> dict[str, float]:
    found = {name: value for name, value in seconds.items() if not 0 <= value <= _DAY}
    whole = math.inf if "inference" in found else seconds.get("inference", math.inf)
    return found | {name: value for name, value in seconds.items() if name != "load" and value > whole + _CLOCK_STEP}


def _spell(seconds: float) -> str:
    return f"{seconds / _YEAR:.0f} years" if abs(seconds) > 2 * _YEAR else f"{seconds:g} s"


def parse_log(text: str) -> list[dict[str, Any]]:
    """A figure that the log lacks, or that cannot be true, is None. "flags" says which were left out."""
    runs = _from_lines(text)
    unmatched = list(runs)
    for report in _from_json(text):
        if twin := next((run for run in unmatched if run.agrees_with(report)), None):
            unmatched.remove(twin)
            twin.seconds |= report.seconds
        else:
            runs.append(report)
    runs.sort(key=lambda run: run.position)

    positions, memory = [run.position for run in runs], [0.0] * (len(runs) + 1)
    for match in _RSS.finditer(text):  # they come before the report of their run
        index = bisect(positions, match.start())
        memory[index] = max(memory[index], float(match[1]) * 2**20 / 1e6)
    threads = [(-1, None), *((match.start(), int(match[1])) for match in _THREADS.finditer(text))]
    rows = []
    for run, rss in zip(runs, memory, strict=False):
        impossible = _impossible(run.seconds)
        seconds = {name: value for name, value in run.seconds.items() if name not in impossible}
        flags = [
            f"The {name} time, {_spell(value)}, is impossible, and is left out." for name, value in impossible.items()
        ]
        rows.append(
            {
                f"{phase}_tok_s": count / seconds[phase] if count and seconds.get(phase) else None
                for phase, count in zip(("prefill", "decode"), run.tokens, strict=True)
            }
            | {
                f"{name.replace(' ', '_')}_ms": 1000 * seconds[name] if name in seconds else None
                for name in ("first token", "sampling")
            }
            | {"load_s": seconds.get("load"), "peak_mb": rss or None}
            | dict(zip(("prompt_tokens", "new_tokens"), run.tokens, strict=True))
            | {"threads": threads[bisect(threads, run.position, key=lambda each: each[0]) - 1][1]}
            | {"flags": " ".join(flags) or None}
        )
    return rows
