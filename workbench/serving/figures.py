"""One set of columns for every benchmark, from our own timings or from vLLM's result files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.base.values import Row
from workbench.measure.statistics import mean_interval

PERCENTILES = (50, 90, 99)


class Timing(NamedTuple):
    """Of one request, or of one whole batch."""

    first_s: float
    total_s: float
    input_tokens: int
    output_tokens: int


def _spread(name: str, seconds: Sequence[float]) -> Row:
    ms = 1000 * np.array(seconds)
    percentiles = {f"{name}_p{each}_ms": float(np.percentile(ms, each)) for each in PERCENTILES}
    return mean_interval(ms).clipped(0).columns(f"{name}_ms") | percentiles if len(ms) > 1 else {}


def of_requests(timings: Sequence[Timing]) -> Row:
    """Time per output token leaves out the first, as in vLLM."""
    per_token = [(t.total_s - t.first_s) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    row = _spread("ttft", [t.first_s for t in timings]) | _spread("tpot", per_token)
    return row | _spread("latency", [t.total_s for t in timings])


def of_totals(timings: Sequence[Timing], seconds: float) -> Row:
    inputs, outputs = (sum(getattr(t, name) for t in timings) for name in ("input_tokens", "output_tokens"))
    return {
        "requests_s": len(timings) / seconds,
        "output_tok_s": outputs / seconds,
        "total_tok_s": (inputs + outputs) / seconds,
    }


def of_vllm(result: Row) -> Row:
    """Raises KeyError for a file that is none of the three."""
    if "avg_latency" in result:
        return {"kind": "latency", "latency_ms": 1000 * float(result["avg_latency"])} | _spread(
            "latency", result["latencies"]
        )
    if "requests_per_second" in result:
        return {
            "kind": "throughput",
            "requests_s": float(result["requests_per_second"]),
            "total_tok_s": float(result["tokens_per_second"]),
        }
    row = {"kind": "serve", "request_rate": float(result["request_rate"])}
    if failed := result["num_prompts"] - result["completed"]:
        reason = next(filter(None, result.get("errors", [])), "").strip().rpartition("\n")[2]
        return row | {
            "status": "failed",
            "detail": f"{failed} of {result['num_prompts']} requests failed. {reason}".strip(),
        }
    rates = {"requests_s": "request", "output_tok_s": "output", "total_tok_s": "total_token"}
    row |= {ours: float(result[f"{theirs}_throughput"]) for ours, theirs in rates.items()}
    for ours, theirs in {"ttft": "ttft", "tpot": "tpot", "latency": "e2el"}.items():
        names = {f"{ours}_ms": "mean", f"{ours}_p50_ms": "median", f"{ours}_p90_ms": "p90", f"{ours}_p99_ms": "p99"}
        row |= {name: float(result[key]) for name, each in names.items() if (key := f"{each}_{theirs}_ms") in result}
    return row
