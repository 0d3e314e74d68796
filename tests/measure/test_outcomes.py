"""Seeded simulations of what the intervals and the paired test promise."""

import numpy as np
import pytest
from scipy import stats

from workbench.measure.outcomes import Outcome, change, flip_interval, share_interval
from workbench.measure.statistics import mean_interval

TRIALS = 4000


def covered(intervals, truth):
    return np.mean([each.low <= truth <= each.high for each in intervals])


def paired(lost, gained, count):
    before = np.arange(count) < lost
    after = (np.arange(count) >= lost) & (np.arange(count) < lost + gained)
    return change(*(Outcome("", "", "share", values.astype(float), [], count) for values in (before, after)))


@pytest.mark.parametrize("count", [10, 100, 2000])
def test_accuracy_intervals_cover_95_percent(count):
    rng = np.random.default_rng(0)
    truths = rng.uniform(0.05, 0.95, TRIALS)
    hits = [covered([share_interval(int(rng.binomial(count, p)), count)], p) for p in truths]
    assert 0.94 <= np.mean(hits) <= 0.965
    want = stats.binomtest(3, count).proportion_ci(method="wilson")
    assert share_interval(3, count)[1:] == pytest.approx((want.low, want.high))


@pytest.mark.parametrize(("count", "most"), [(10, 1), (100, 0.975), (2000, 0.96)])
def test_paired_intervals_cover_95_percent_or_on_few_items_more(count, most):
    draws = np.random.default_rng(0).multinomial(count, [0.08, 0.04, 0.88], TRIALS)
    assert 0.94 <= covered([flip_interval(lost, gained, count) for lost, gained, _ in draws], -0.04) <= most


def test_intervals_of_kl_and_of_word_perplexity_cover_about_95_percent():
    rng = np.random.default_rng(0)
    assert 0.925 <= covered(map(mean_interval, rng.gamma(10, 0.01, (TRIALS, 16))), 0.1) <= 0.96
    words = rng.integers(500, 9000, (TRIALS, 60)).astype(float)
    nats = words * rng.normal(3, 0.3, words.shape)
    outcomes = (Outcome("", "", "perplexity", a, [], 60, weights=b) for a, b in zip(nats, words, strict=True))
    assert 0.935 <= covered([each.interval() for each in outcomes], np.exp(3)) <= 0.96


def test_the_paired_test_is_mcnemars_and_rarely_cries_wolf():
    assert paired(9, 2, 50).p_value == pytest.approx(stats.binomtest(2, 11).pvalue)
    draws = np.random.default_rng(0).multinomial(300, [0.05, 0.05, 0.9], 1000)
    assert np.mean([paired(lost, gained, 300).verdict in ("worse", "better") for lost, gained, _ in draws]) <= 0.05


def test_verdicts():
    assert paired(3, 0, 10).verdict == paired(0, 0, 10).verdict == "too few to tell"  # 0.5 to 0.2, and no change
    assert (paired(30, 5, 500).verdict, paired(5, 30, 500).verdict, paired(9, 9, 5000).verdict) == (
        "worse",
        "better",
        "same",
    )


def test_a_real_but_negligible_change_is_the_same():
    nats = np.arange(1.0, 9)
    before, after = (Outcome("", "", "perplexity", each, [], 8, False) for each in (nats, nats * 1.000001))
    assert (change(before, after).p_value < 0.05, change(before, after).verdict) == (True, "same")


def test_the_items_needed_do_tell():
    needed = paired(7, 3, 100).needed
    draws = np.random.default_rng(0).multinomial(needed, [0.07, 0.03, 0.9], 500)
    assert 0.72 <= np.mean([paired(lost, gained, needed).verdict == "worse" for lost, gained, _ in draws]) <= 0.9
