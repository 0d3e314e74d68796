"""Static ranges and two-level scales, which need no Qualcomm library."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from workbench.evaluate.inference import generate, likelihoods
from workbench.formats.rounding import round_weight
from workbench.measure.requests import Prompt, Request
from workbench.methods.gptq.solver import Solver
from workbench.targets.executorch.qnn.static import runnable_part
from workbench.toolkit.inputs import gram

BLOCKS = wb.Int(4, 32, two_level=True)


@given(st.integers(0, 1000), st.sampled_from(["nearest", "hqq", "gptq"]))
def test_two_level_scales_survive_executorchs_own_rounding_of_them(seed, method):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(6, 128, generator=generator) * (3 * torch.randn(128, generator=generator)).exp()
    weight[0], weight[1, :32] = 0, 0
    solver = Solver(gram([torch.randn(200, 128, generator=generator)]), None, wb.GPTQ())
    codes = solver.quantize(weight, BLOCKS) if method == "gptq" else round_weight(weight, BLOCKS, 6 * (method == "hqq"))
    unit = codes.scales.amax(1, keepdim=True) / 16
    assert ((codes.scales / unit).round().clamp(1, 16) * unit).equal(codes.scales)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2", "granite"])
def test_sixteen_bits_keep_transformers_logits_with_any_cache(family, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "workbench.targets.executorch.qnn.static._QUERIES_AT_ONCE", 7 if family == "gemma3_text" else 512
    )
    layers = {"num_hidden_layers": 2} | (
        {} if family == "granite" else {"layer_types": tiny.MIXED_LAYERS["layer_types"][:2]}
    )
    oracle = tiny.make_model(family, **layers)
    study = wb.Study(tiny.save(oracle, tmp_path))
    (result,), tokens = study.add("16a8w"), torch.from_numpy(study._evaluator.texts.evaluation.tokens[:2, :24])
    want, prepared, module = oracle(tokens).logits, result.module("prepare")(tokens), result.module()
    got = module(tokens)
    assert 0 < (got - prepared).norm() < 0.5 * (prepared - want).norm() < 0.05 * want.norm()
    assert "quantized_decomposed.quantize_per_tensor" in module.layers[0].graph.code

    if family == "gemma3_text":
        layers, (first, second) = result._model.layers("convert"), tokens.tolist()
        requests = [Request(first[:12], first[12:20]), Request(first[:12], second[:5]), Request(second[:3], second[3:])]
        whole = [module(torch.tensor([each.inputs]))[0, len(each.context) - 1 :].log_softmax(-1) for each in requests]
        sums = [float(w[range(len(w)), r.continuation].sum()) for w, r in zip(whole, requests, strict=True)]
        assert likelihoods(layers, requests, "")["logprob"] == pytest.approx(sums, abs=0.05)
        (new,) = generate(layers, [Prompt(first[:10], 6, [])], str, "")
        assert module(torch.tensor([first[:10] + new]))[0, 9:-1].argmax(-1).tolist() == new


def test_one_huge_channel_is_blamed_on_convert_and_on_its_layer(tmp_path):
    model = tiny.make_model("mistral", num_hidden_layers=2)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight[5] *= 1000
    mlp.down_proj.weight[:, 5] /= 1000
    study = wb.Study(tiny.save(model, tmp_path), evaluation=wb.Text(windows=6))
    (result,) = study.add({"static": wb.PRESETS["8a8w"].replace(rotation=None)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QNN_SDK_ROOT", str(tmp_path))
        parity = result.parity("qnn")
    assert (parity.blamed, parity.rows[0]["flow"]) == ("convert", "pt2e")
    assert "static activation ranges" in parity.verdict
    assert "libQnnHtp.so" in parity.rows[-1]["unavailable"] or "x86-64" in parity.rows[-1]["unavailable"]
    diagnosis = result.diagnose()
    assert diagnosis.rows[0]["kl_activations"] > diagnosis.rows[0]["kl_weights"]
    assert study.add({"next": diagnosis.suggestion})[0].recipe.activations == wb.Static(16)
    assert {row["layer"] for row in diagnosis.rows[:2]} == {
        f"model.layers.1.mlp.{name}_proj" for name in ("up", "down")
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activations": "static16"}, "need integer weights"),
        ({"weights": "int8", "activations": "static12"}, "8 or 16"),
        ({"weights": "int8", "activations": "int8", "kv_cache": "static8"}, "needs static activations"),
        ({"preset": "16a8w", "kv_cache": "int8"}, r"Static\(8\)"),
        ({"preset": "16a8w", "embedding": "int8-asym"}, "int8 or float"),
        ({"preset": "16a8w", "adapter": "qlora"}, "merge=True"),
        ({"preset": "16a8w", "weights": "static16"}, "not a number format"),
    ],
)
def test_recipes_that_cannot_be_static(study, fields, message):
    with pytest.raises(wb.UserError, match=message):
        study.add({"bad": fields})


def test_a_converted_block_is_freed_once_later_ones_are_built(one_block):
    layers = wb.Study(one_block).add("16a8w")[0]._model.layers("convert")
    first, _ = (weakref.ref(runnable_part(layers, "model.layers.0").graph) for _ in range(2))
    gc.collect()
    assert first() is None


def test_a_saved_result_keeps_its_ranges_whatever_the_text(one_block, tmp_path):
    (result,), tokens = wb.Study(one_block).add("8a8w"), tiny.random_tokens(1, 12)
    result.save(tmp_path / "saved")
    (other := tmp_path / "other.txt").write_text(" ".join(tiny.sentences(200)))
    study = wb.Study(one_block, calibration=wb.Text(other, windows=2))
    assert study.load(tmp_path / "saved").module()(tokens).equal(want := result.module()(tokens))
    assert not study.add({"again": "8a8w"})[0].module()(tokens).equal(want)


def test_merged_adapters_reach_a_static_graph(one_block):
    recipe = wb.PRESETS["16a8w"].replace(weights=wb.Int(4), adapter=wb.QLoRA(rank=2, steps=2, merge=True))
    (row,) = wb.Study(one_block, evaluation=wb.Text(windows=2)).run({"merged": recipe}).compare().rows
    assert 0 < row["kl"] < 0.1
