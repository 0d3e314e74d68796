import numpy as np
import pytest
import torch
from scipy import stats

import workbench as wb
from tests import tiny
from workbench.measure.statistics import difference, mean_interval


def test_figures_equal_those_from_full_logits_and_transformers_loss(llama):
    study = wb.Study(llama, evaluation="builtin")
    unquantized, result = study.add(["float", "int4-rtn"])
    tokens = torch.from_numpy(study._evaluator.texts.evaluation.tokens)
    oracle, logits = tiny.make_model()(tokens, labels=tokens), result.module()(tokens)
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (oracle.logits, logits))
    )
    nll = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    row = result.row()
    assert row["kl"] == pytest.approx(kl.mean().item(), rel=1e-3)
    assert row["perplexity"] == pytest.approx(nll.exp().item(), rel=1e-3)
    assert row["top1"] == pytest.approx((logits.argmax(-1) == oracle.logits.argmax(-1)).float().mean().item())
    assert unquantized.row()["perplexity"] == pytest.approx(oracle.loss.exp().item(), rel=1e-4)
    assert (unquantized.row()["kl"], unquantized.row()["top1"]) == (0, 1)


def test_paired_interval_equals_scipys():
    rng = np.random.default_rng(0)
    first = rng.gamma(2, size=(9, 1)) + rng.random((9, 30))
    second = first - 0.02 + 0.05 * rng.standard_normal((9, 30))
    want = stats.ttest_rel(first.mean(1), second.mean(1)).confidence_interval()
    got = difference({"kl": first}, {"kl": second}, "kl")
    assert (got.low, got.high) == pytest.approx(tuple(want))
    assert got.excludes_zero


def test_intervals_cover_skewed_means():
    samples = np.random.default_rng(0).gamma(8, size=(2000, 16))
    assert 0.93 < np.mean([low < 8 < high for _, low, high in map(mean_interval, samples)]) < 0.97
