"""Is a benchmark row worse than its baseline, by more than noise?"""

import math
import os
from typing import Any

import numpy as np

from workbench.base.values import Row
from workbench.checks.parity.verdict import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE
from workbench.measure.statistics import mean_interval

IDENTITY = ("model", "recipe", "target", "context", "prefill")
_SIZE_TOLERANCE = 0.005
_SPEED_CONDITIONS = ("host", "threads", "prompt_tokens", "new_tokens")
COMPARED = ("kl", "by_window", "evaluation_hash", "mb", "prefill_tok_s", "decode_tok_s", *_SPEED_CONDITIONS)


def identity(row: Row) -> tuple[Any, ...]:
    return tuple(os.path.normpath(str(row.get(name))) for name in IDENTITY)  # "./model/" is "model"


def quality_regressions(row: Row, baseline: Row) -> list[str]:
    """By KL, paired by window, or by the loss where there is no float model."""
    if row["evaluation_hash"] != baseline["evaluation_hash"]:
        return ["it was scored on other tokens than the baseline, so its quality cannot be compared"]
    now, before = (np.array(each["by_window"].split(), float) for each in (row, baseline))
    change, name = mean_interval(now - before), "loss" if row["kl"] is None else "KL"
    tolerance = 0.01 if row["kl"] is None else max(RELATIVE_TOLERANCE * before.mean(), ABSOLUTE_TOLERANCE)
    # Damage can hit a few windows so hard that the interval spans zero.
    is_worse = change.mean > tolerance and (change.low > 0 or change.mean > 5 * tolerance)
    return (
        [f"{name} rose from {before.mean():.4g} to {now.mean():.4g}"]
        if is_worse or not math.isfinite(now.mean())
        else []
    )


def size_regressions(row: Row, baseline: Row) -> list[str]:
    is_larger = row["mb"] > baseline["mb"] * (1 + _SIZE_TOLERANCE)
    return [f"size rose from {baseline['mb']:.4g} to {row['mb']:.4g} MB"] if is_larger else []


def speed_is_comparable(row: Row, baseline: Row) -> bool:
    return all(row[name] == baseline[name] for name in _SPEED_CONDITIONS)


def speed_regressions(row: Row, baseline: Row, tolerance: float) -> list[str]:
    """Noise only ever slows a round down, so even the fastest must fall short of the baseline's mean."""
    return [
        f"{phase} fell from {baseline[f'{phase}_tok_s']:.0f} to {row[f'{phase}_tok_s']:.0f} tokens/s"
        for phase in ("prefill", "decode")
        if speed_is_comparable(row, baseline)
        and row[f"fastest_{phase}_tok_s"] < (1 - tolerance) * baseline[f"{phase}_tok_s"]
    ]
