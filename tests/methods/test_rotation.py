"""Rotations and channel scales: they must change no float logit, and must help once the model is rounded."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag, hadamard

import workbench as wb
from tests import tiny
from workbench.measure.statistics import difference
from workbench.methods.rotation.learning import cayley
from workbench.methods.scaling.scales import Readers
from workbench.model.architecture import Link
from workbench.stages.hadamard import block_hadamard, flat_orthogonal

W4A4KV4 = wb.Recipe(weights=wb.Int(4, 32), activations=wb.Int(4), kv_cache=wb.Int(4))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("widths", [{}, {"hidden_size": 120, "intermediate_size": 75}], ids=["even", "odd"])
def test_float_logits_are_those_of_transformers(family, widths, tmp_path):
    oracle, tokens = tiny.make_model(family, **widths), tiny.random_tokens(2, 40)
    recipes = {
        "hadamard": wb.Recipe(rotation=wb.QuaRot()),
        "random, scaled": wb.Recipe(rotation=wb.QuaRot(matrices="random"), scaling=wb.SmoothQuant()),
        "online, scaled": wb.Recipe(rotation=wb.OnlineHadamard(block=16), scaling=wb.SmoothQuant(alpha=0.8)),
        "learned": W4A4KV4.replace(weights=wb.Int(4), rotation=wb.SpinQuant(steps=2), scaling=wb.AWQ(grid=3)),
    }
    study = wb.Study(tiny.save(oracle, tmp_path), calibration=wb.Text(windows=4))
    for result in study.add(recipes):
        rotated = result._model.basis()
        assert not rotated.weight("model.layers.1.self_attn.v_proj").allclose(
            oracle.model.layers[1].self_attn.v_proj.weight
        )
        logits = rotated.network.whole()(tokens)
        torch.testing.assert_close(logits, oracle(tokens).logits, atol=2e-4, rtol=0)


def test_says_which_rotations_it_applied(study, tmp_path):
    spin = wb.PRESETS["int4-rtn"].replace(rotation=wb.SpinQuant(steps=2), kv_cache=wb.Int(8))
    assert "Rotations: R1 (learned), R2 (learned), R3 (online), R4 (online)." in str(study.add({"a": spin})[0])
    gemma = wb.Study(tiny.save(tiny.make_model("gemma3_text"), tmp_path))
    (notes,) = gemma.add({"a": wb.Recipe(rotation=wb.QuaRot())})[0].notes()
    assert notes.startswith("Rotations: R2 (fixed), R4 (online). No R1: rotating this model's residual")


def test_an_online_transform_keeps_to_its_block(study):
    (result,) = study.add({"a": wb.Recipe(weights="mxfp4", rotation=wb.OnlineHadamard(block=32))})
    assert set(result.plan.hadamards.values()) == {32}


def test_a_tied_table_stays_tied(study):
    plain, rotated = study.add({"plain": "int4-rtn", "rotated": wb.PRESETS["int4-rtn"].replace(rotation="quarot")})
    model = rotated.module("prepare")
    assert model.embed.weight.equal(model.head.lm_head.weight)
    assert rotated.mb - plain.mb == pytest.approx(4 * 64 * 64 / 1e6)


@given(st.integers(1, 200))
def test_starting_and_learned_matrices_are_orthogonal_at_any_width(size):
    generator = torch.Generator().manual_seed(size)
    start = flat_orthogonal(size, generator)
    assert start.abs().max() <= (2 / size) ** 0.5 + 1e-6
    turned = start @ cayley(torch.randn(size, size, generator=generator))
    torch.testing.assert_close(turned @ turned.T, torch.eye(size), atol=1e-4, rtol=0)


@given(block=st.integers(1, 9).map(lambda power: 2**power))
def test_block_transform_is_sylvesters(block):
    x = torch.randn(2, 5, 3 * block, dtype=torch.float32)
    matrix = torch.tensor(block_diag(*[hadamard(block) / block**0.5] * 3), dtype=torch.float32)
    torch.testing.assert_close(block_hadamard(x, block), x @ matrix, atol=1e-5, rtol=0)


def test_at_w4a4kv4_learned_beats_fixed_which_beats_none(tmp_path):
    model = tiny.make_model()
    model.model.embed_tokens.weight[:, :3] += torch.tensor([1.0, -0.7, 0.5])  # outlier channels, as in real models
    rotations = {"none": None, "fixed": wb.QuaRot(), "learned": wb.SpinQuant(windows=32)}
    recipes = {name: W4A4KV4.replace(rotation=each, rounding=wb.GPTQ()) for name, each in rotations.items()}
    study = wb.Study(tiny.save(model, tmp_path), evaluation=wb.Text(windows=64)).run(recipes)
    assert difference(study["none"].scores(), study["fixed"].scores(), "kl").low > 0
    assert difference(study["fixed"].scores(), study["learned"].scores(), "kl").low > 0
    first = study["learned"].outliers().rows[0]
    assert first["after"] < 0.6 * first["before"]


@pytest.mark.parametrize(
    ("recipe", "scaling"),
    [
        (wb.Recipe(weights=wb.Int(3, 32)), wb.AWQ()),
        (wb.Recipe(weights=wb.Int(8), activations=wb.Int(8)), wb.SmoothQuant()),
        (wb.Recipe(weights=wb.Int(8), activations=wb.Int(8)), wb.OutlierScaling()),
    ],
)
def test_scaling_helps_where_channels_differ_and_adds_no_bytes(recipe, scaling, tmp_path):
    model = tiny.make_model()
    for block in model.model.layers:
        block.mlp.up_proj.weight[::16] *= 30
        block.mlp.down_proj.weight[:, ::16] /= 10
        block.mlp.up_proj.weight[1], block.mlp.up_proj.bias[1] = 0, 0  # a dead channel
    study = wb.Study(tiny.save(model, tmp_path)).run({"plain": recipe, "scaled": recipe.replace(scaling=scaling)})
    assert study["scaled"].row()["kl"] < 0.7 * study["plain"].row()["kl"]
    assert study["scaled"].mb == study["plain"].mb


def test_outlier_scaling_takes_the_root_of_the_excess_and_leaves_other_channels_alone():
    inputs = torch.ones(1, 4, 8)
    inputs[0, 0, 5], inputs[0, :, 6], inputs[0, :, 7] = 3200, 3, 0  # massive on one token, a little large, and dead
    readers = Readers(None, Link("norm", 8, 8), {}, [inputs])
    assert wb.OutlierScaling().of_input(readers).tolist() == pytest.approx([1, 1, 1, 1, 1, 20, 1, 1])


@pytest.mark.parametrize("change", [{"activations": wb.Int(4)}, {"kv_cache": wb.Int(4)}])
def test_four_bit_activations_and_caches_are_studied_and_not_exported(study, change):
    study.run({"plain": "int8", "narrow": wb.PRESETS["int8"].replace(**change)})
    assert study["narrow"].row()["kl"] > 5 * study["plain"].row()["kl"]
    assert study["narrow"].scores("prepare")["kl"].mean() == pytest.approx(study["narrow"].row()["kl"], rel=0.05)
    with pytest.raises(wb.UserError, match=r"XNNPACK cannot run .*int4"):
        study["narrow"].export("xnnpack")
