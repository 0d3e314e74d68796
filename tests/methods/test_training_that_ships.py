"""Adapters that start from a fit, adapters inside the rounding, trained scales, and a table that is the head too."""

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.formats.rounding import round_weight
from workbench.methods.gptq.low_rank import with_adapter
from workbench.methods.gptq.solver import Solver
from workbench.methods.gptq.two_sided import shrunk

RTN, GPTQ = wb.PRESETS["int4-rtn"], wb.PRESETS["int4-gptq"]


@pytest.mark.parametrize("rows", [24, 96])
def test_the_fit_leaves_exactly_the_smaller_singular_values(rows):
    generator = torch.Generator().manual_seed(0)
    weight, x, g = (torch.randn(*each, generator=generator) for each in ((rows, 64), (500, 64), (2, 99, rows // 2)))
    x, codes, covariances = x * torch.logspace(-1, 1, 64), round_weight(weight, wb.Int(3, 32)), g.mT @ g
    start = with_adapter(codes, weight, Solver(x.T @ x, None, wb.GPTQ(damping=1e-9)), covariances, 4).nested
    left, error = torch.linalg.cholesky(torch.block_diag(*shrunk(covariances))).T, weight - codes.dequantize()
    best = torch.linalg.svdvals(left @ error @ x.T)[4:].norm()
    assert float((left @ (error - start["B"] @ start["A"]) @ x.T).norm()) == pytest.approx(float(best), rel=1e-3)


def test_on_gptq_adapters_gain_before_any_training(study):
    plain, fitted = study.add({"gptq": GPTQ, "qlora": GPTQ.replace(adapter=wb.QLoRA(rank=8, steps=1))})
    assert fitted.row()["kl"] < 0.75 * plain.row()["kl"]
    assert "fitted to the rounding errors" in fitted.row()["notes"]


@torch.no_grad()
def on_validation_text(study, result):
    _, windows = study._evaluator.texts.for_distillation(result.plan, 8)
    want, got = (result.module(each)(torch.from_numpy(windows.tokens)).log_softmax(-1) for each in ("float", "convert"))
    return float((want.exp() * (want - got)).sum(-1).mean())


@pytest.mark.parametrize(
    "adapter", [wb.QLoRA(steps=24, batch=4, merge=True), wb.QLoRA(steps=0, qat_steps=40, batch=4, qat_scales=True)]
)
def test_the_model_that_ships_is_the_one_that_was_validated(adapter, study):
    plain, trained = study.add({"plain": RTN, "trained": RTN.replace(adapter=adapter)})
    validations = [row["validation"] for row in trained.training().rows if row["validation"]]
    assert on_validation_text(study, trained) == pytest.approx(min(validations), rel=5e-3)
    assert min(validations) < 0.95 * validations[0] and trained.mb == plain.mb
    before, after = (each._model.codes()("model.layers.0.mlp.up_proj") for each in (plain, trained))
    assert not before.values.equal(after.values) and before.scales.equal(after.scales) != adapter.qat_scales
    assert after.scales.bfloat16().float().equal(after.scales)


def test_spinquant_learns_only_where_it_pays_unless_it_is_told_to(study):
    preset = wb.PRESETS["spinquant"]
    recipes = [preset, preset.replace(activations=wb.Int(4)), preset.replace(rotation=wb.SpinQuant(steps=8))]
    plans = [result.plan for result in study.add(dict(zip("abc", recipes, strict=True)))]
    assert [plan.recipe.rotation.learns(plan) for plan in plans] == [False, True, True]


def test_a_tied_table_is_rounded_for_the_heads_inputs(tmp_path):
    model = tiny.make_model()
    model.model.norm.weight[:4] *= 12  # real heads read a few large channels too
    study, tables = wb.Study(tiny.save(model, tmp_path)), wb.Recipe(embedding="int4-g32", head="int4-g32")
    study.run({str(each): tables.replace(rounding=wb.GPTQ(loss_aware=each)) for each in (False, True)})
    assert study["True"].row()["kl"] < 0.85 * study["False"].row()["kl"]
