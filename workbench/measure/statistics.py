"""Intervals. Tokens in a window depend on each other, so the window is the sample."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.base.store import Arrays

TOO_FEW = "too few to tell"
SMALL_KL, LARGE_KL = 0.05, 0.2  # rules of thumb, in nats per token
_WIDEST_RATIO = 10  # between the ends of an interval that still says something about a perplexity


class Interval(NamedTuple):
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.mean, f"{name}_low": self.low, f"{name}_high": self.high}

    def clipped(self, least: float, most: float = np.inf) -> "Interval":
        return Interval(*(float(np.clip(value, least, most)) for value in self))

    def spell(self, spec: str = ".3g", unit: str = "") -> str:
        return f"{self.mean:{spec}}{unit} (95% interval {self.low:{spec}} to {self.high:{spec}})"

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def mean_interval(samples: np.ndarray) -> Interval:
    """Student's t, which keeps its coverage on a handful of samples where a bootstrap does not."""
    from scipy.special import stdtrit  # as slow to import as all else that a short command needs

    with np.errstate(invalid="ignore"):
        mean = float(samples.mean())
        margin = float(stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / np.sqrt(len(samples)))
    return Interval(mean, mean - margin, mean + margin)


def as_perplexity(loss: Interval) -> Interval:
    """No perplexity is below 1."""
    with np.errstate(over="ignore"):
        return Interval(*map(float, np.exp(loss.clipped(0))))


def is_too_wide(low: float, high: float) -> bool:
    """Of an interval on a perplexity, or on the ratio of two."""
    return high > _WIDEST_RATIO * low


def by_window(per_token: np.ndarray) -> np.ndarray:
    """A sample for each window. Their mean is that of all the tokens that are not masked."""
    counted = ~np.ma.getmaskarray(per_token)
    if counted.all():
        return np.asarray(per_token).mean(axis=1, dtype=np.float64)
    # The ratio estimator, linearized, since the windows then count different numbers of tokens.
    sums, counts = np.asarray(per_token).sum(axis=1, dtype=np.float64, where=counted), counted.sum(1)
    mean = sums.sum() / counts.sum()
    with np.errstate(invalid="ignore"):
        return mean + (sums - mean * counts) / counts.mean()


def difference(first: Arrays, second: Arrays, score: str) -> Interval:
    """How much more of a score `first` has than `second`, paired window by window."""
    return mean_interval(by_window(first[score]) - by_window(second[score]))


def summarize(scores: Arrays) -> dict[str, float | None]:
    """KL and top-1 are None where there was no float model to compare with."""

    def columns(name: str, most: float) -> Mapping[str, float | None]:
        if name not in scores:
            return dict.fromkeys(Interval(0, 0, 0).columns(name))
        return mean_interval(by_window(scores[name])).clipped(0, most).columns(name)

    perplexity = as_perplexity(mean_interval(by_window(scores["nll"])))
    return {**columns("kl", np.inf), **perplexity.columns("perplexity"), **columns("top1", 1)}
