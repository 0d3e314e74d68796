"""A stage's results on a task's items, their interval, and the paired test between two stages."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import bdtr, stdtr

from workbench.measure.statistics import TOO_FEW, Interval, as_perplexity, mean_interval

_Z, _Z_POWER = 1.959964, 0.841621  # 95% confidence, and 80% power
MARGIN = 0.01  # the smallest change that matters: a point of accuracy, or 1% of any other figure


@dataclass
class Outcome:
    """`values` are per item: 0 or 1 for a "share", nats for a "perplexity", over `weights` words, or any "mean".

    A metric of the whole "corpus", such as BLEU, has no values, and brings its own `figure`.
    """

    task: str
    metric: str
    kind: Literal["share", "mean", "perplexity", "corpus"]
    values: np.ndarray
    items: list[dict[str, Any]]  # "item", "question", "right" and "answer"
    available: int
    higher_is_better: bool = True
    weights: np.ndarray | None = None
    figure: Interval | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    def interval(self) -> Interval:
        if self.figure:
            return self.figure
        if self.kind == "share":
            return share_interval(int(self.values.sum()), len(self.values))
        found = mean_interval(self.samples(self.values))
        return as_perplexity(found) if self.kind == "perplexity" else found

    def samples(self, values: np.ndarray) -> np.ndarray:
        """Values whose mean is sum(values) / sum(weights), and whose spread is that ratio's to first order."""
        if self.weights is None:
            return values
        ratio = values.sum() / self.weights.sum()
        return ratio + (values - ratio * self.weights) / self.weights.mean()


class Change(NamedTuple):
    """From one stage to another on the same items. A perplexity's change is relative."""

    interval: Interval
    p_value: float
    verdict: str
    needed: int | None  # items, where these are too few
    resolved: float  # the size of change that so many would show
    lost: int | None = None
    gained: int | None = None


def share_interval(right: int, count: int) -> Interval:
    """Wilson's interval, which keeps its coverage on few items and near 0 or 1."""
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    share = right / count
    return Interval(share, min(share, max(centre - margin, 0)), max(share, min(centre + margin, 1)))


def flip_interval(lost: int, gained: int, count: int) -> Interval:
    """Bonett and Price's interval for paired shares: one more flip each way keeps it honest when there are few."""
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return Interval((gained - lost) / count, up - down - margin, up - down + margin).clipped(-1, 1)


def change(before: Outcome, after: Outcome) -> Change:
    count, lost, gained = len(after.values), None, None
    differences = after.samples(after.values - before.values)
    if before.kind == after.kind == "share":
        lost, gained = int((differences < 0).sum()), int((differences > 0).sum())
        interval, margin, variance = flip_interval(lost, gained, count), MARGIN, (lost + gained + 1) / (count + 2)
        p_value = min(1.0, 2 * float(bdtr(min(lost, gained), lost + gained, 0.5)))  # McNemar's exact test
    else:
        interval, variance = mean_interval(differences), float(differences.var(ddof=1))
        margin = MARGIN * (1 if after.kind == "perplexity" else abs(float(before.values.mean())) or 1)
        t = abs(interval.mean) / math.sqrt(variance / count) if variance else math.inf if interval.mean else 0
        p_value = 2 * float(stdtr(count - 1, -t))

    # A handful of items that show no change leave room for a large one, which is the first thing to rule out.
    needed, resolved = None, max(abs(interval.mean), (interval.high - interval.low) / 8, margin)
    if not math.isfinite(interval.mean):
        verdict = "worse"
    elif -margin <= interval.low and interval.high <= margin:
        verdict = "same"
    elif p_value < 0.05:
        verdict = "better" if (interval.mean > 0) == after.higher_is_better else "worse"
    else:
        enough = max((_Z + _Z_POWER) ** 2 * variance / resolved**2, 2 * count)
        verdict, needed = TOO_FEW, int(float(f"{enough:.2g}"))
    if after.kind == "perplexity":
        with np.errstate(over="ignore"):
            interval = Interval(*map(float, np.expm1(interval)))
    return Change(interval, p_value, verdict, needed, resolved, lost, gained)
