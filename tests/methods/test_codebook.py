"""Formats of a user's own, and NF4, which is one of that kind."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.formats.rounding import round_weight

FP4_LEVELS = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
FP4 = wb.Codebook("fp4", FP4_LEVELS, group=32)


@pytest.mark.parametrize("levels", [[-1, 1], [-127, -50, 1, 113], np.linspace(-1, 2, 256), torch.tensor(FP4_LEVELS)])
def test_each_weight_gets_the_nearest_level_and_none_is_clipped(levels):
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    codes, table = round_weight(weight, wb.Codebook("mine", levels, group=16)), torch.as_tensor(levels).float()
    scaled = weight / (scales := codes.scales.repeat_interleave(16, 1))
    assert codes.dequantize().equal(table[(scaled[..., None] - table).abs().argmin(-1)] * scales)
    assert (scaled / scaled.clamp(table[0], table[-1])).max() < 1.01  # the scales are rounded to bf16
    assert scales.equal(scales.bfloat16().float())


def test_the_levels_of_fp4_round_as_torchaos_fp4_does():
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, f32_to_f4_unpacked

    x = 3 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert FP4.nearest(x, None).equal(f4_unpacked_to_f32(f32_to_f4_unpacked(x)))


@pytest.mark.parametrize("format", [FP4, wb.NF4(32)], ids=str)
def test_better_methods_give_better_models_of_the_same_size(study, format):
    plain, tokens = wb.Recipe(weights=format), tiny.random_tokens(1, 20)
    methods = {"nearest": wb.Nearest(), "hqq": wb.HQQ(), "gptq": wb.GPTQ()}
    nearest, hqq, gptq = study.add({name: plain.replace(rounding=each) for name, each in methods.items()})
    assert gptq.row()["kl"] < 0.8 * nearest.row()["kl"]
    assert nearest.mb == hqq.mb == gptq.mb
    layer = "model.layers.0.mlp.up_proj"
    first, second = (
        each._model.codes()(layer).dequantize() - each._model.work.source().weight(layer) for each in (hqq, nearest)
    )
    assert first.norm() < second.norm()
    torch.testing.assert_close(gptq.module("convert")(tokens), gptq.module("prepare")(tokens), atol=2e-4, rtol=0)


def test_it_has_its_declared_size_and_its_files_need_no_code(study, llama, tmp_path):
    ternary = wb.Codebook("ternary", [-1, 0, 1], group=32, bits=1.6)
    recipe = wb.Recipe(weights=FP4, rotation=wb.SpinQuant(steps=2, windows=2), overrides={"down_proj": ternary})
    (result,) = study.add({"mine": recipe})
    (four,) = study.add({"int4": recipe.replace(weights=wb.Int(4, 32), overrides=(), embedding=None, head=None)})
    assert 8e6 * (four.mb - result.mb) == pytest.approx(3 * 64 * 96 * (4 - 1.6), abs=3)
    assert "fp4-g32 weights" in str(result.recipe)
    recipe.save(tmp_path / "mine.toml")
    assert wb.Recipe.load(tmp_path / "mine.toml") == recipe
    result.save(tmp_path / "saved")
    assert wb.Study(llama, store=tmp_path / "store").load(tmp_path / "saved").row()["kl"] == result.row()["kl"]
    with pytest.raises(wb.UserError, match=r"XNNPACK cannot run .* fp4-g32"):
        result.export("xnnpack")
    assert wb.Recipe(weights="ternary-g32: 1.6 bits: -1 0 1").weights == ternary


def test_other_levels_under_one_name_give_other_results(study):
    formats = {"fine": FP4, "coarse": FP4.replace(levels=[-6, -2, 2, 6])}
    fine, coarse = (each.row()["kl"] for each in study.add({n: wb.Recipe(weights=f) for n, f in formats.items()}))
    assert coarse > 2 * fine


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("mine", [0, 1, 2]), "below and above zero"),
        (("mine", [-1, 0, 1], 32, 1.5), "1.59 or more"),
        (("mine", [-1, float("nan"), 1]), "levels"),
        (("mine", range(-200, 200)), "levels"),
        (("mine", 4), "list of numbers"),
        (("mine", []), "levels"),
        (("int4", [-1, 1]), "built-in"),
        (("My format", [-1, 1]), "name"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(wb.UserError, match=words):
        wb.Codebook(*arguments)
