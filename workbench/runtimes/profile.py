"""From a runtime's raw timings to rows."""

import re
from bisect import bisect_right
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

import numpy as np

from workbench.base.progress import track
from workbench.measure.statistics import mean_interval
from workbench.runtimes.launch import Host, Runtime

_ENCLOSING = ("ETVK_EXECUTE", "ETVK_COMPUTE_GRAPH_EXECUTE")  # Vulkan's events that hold its other ones
_DELEGATE_OVERHEAD = "delegate overhead"  # set-up, and operators too quick for XNNPACK's microsecond clock


def profile(runtime: Runtime, prompt_tokens: int, new_tokens: int, rounds: int) -> dict[str, Any]:
    with closing(runtime.measure(prompt_tokens, new_tokens, rounds)) as messages:
        loaded, *timings, last = track(messages, "Profiling", "round", total=rounds + 2)
    seconds = {name: np.array([timing[name] for timing in timings]) for name in timings[0]}
    speed = (
        mean_interval(prompt_tokens / seconds["prefill_s"]).clipped(0).columns("prefill_tok_s")
        | mean_interval(new_tokens / seconds["decode_s"]).clipped(0).columns("decode_tok_s")
        | mean_interval(1000 * seconds["first_token_s"]).clipped(0).columns("first_token_ms")
        | {"fastest_prefill_tok_s": prompt_tokens / float(seconds["prefill_s"].min())}
        | {"fastest_decode_tok_s": new_tokens / float(seconds["decode_s"].min())}
        | {"peak_mb": last["peak_mb"], **loaded}
        | {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "rounds": rounds}
        | {name: runtime.describe()[name] for name in ("runtime", "host")}
        | {"on_phone": not isinstance(runtime, Host)}
        | {"measured": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"}
    )
    starts = runtime.manifest.get("first_instructions", {"model": 0})
    events = [row for phase, calls in last["trace"].items() for row in _event_rows(phase, calls, starts)]
    return {"speed": speed, "events": events}


def _event_rows(phase: str, calls: list[list[tuple[Any, ...]]], starts: dict[str, int]) -> list[dict[str, Any]]:
    """Milliseconds by layer and operator: for the whole prompt in prefill, and for one token in decode."""
    layers, firsts = list(starts), list(starts.values())
    totals: dict[tuple[str, str, bool], np.ndarray] = defaultdict(lambda: np.zeros(len(calls)))
    for call, events in enumerate(calls):
        for name, instruction, in_delegate, start, end in events:
            layer, elapsed = layers[bisect_right(firsts, instruction) - 1], (end - start) / 1e6
            if name in _ENCLOSING:
                continue
            if in_delegate:
                shader = re.search(r'"kernel_name":\s*"([^"]+)"', name)
                totals[layer, shader[1] if shader else name.partition(" #")[0], True][call] += elapsed
                totals[layer, _DELEGATE_OVERHEAD, True][call] -= elapsed
            elif name == "DELEGATE_CALL":
                totals[layer, _DELEGATE_OVERHEAD, True][call] += elapsed
            elif name != "Method::execute" and (kernel := re.match(r"(?:native_call_|\w+::)(\w+)", name)):
                totals[layer, kernel[1], False][call] += elapsed
    combine: Any = np.median if phase == "decode" else np.sum  # one interrupted step must not look like a slow layer
    return [
        {"phase": phase, "layer": layer, "operator": name, "delegated": delegated, "ms": max(float(combine(ms)), 0)}
        for (layer, name, delegated), ms in totals.items()
    ]
