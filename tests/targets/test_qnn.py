"""Qualcomm programs, on Qualcomm's own emulator."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.targets import find_target
from workbench.targets.executorch.qnn import HTP_VERSIONS

emulated = pytest.mark.skipif(bool(find_target("qnn").missing()), reason="needs the qnn extra")
BLOCK64 = wb.PRESETS["16a4w-block64"]


def add(tmp_path, recipe, family="llama", **changes):
    types = {"layer_types": tiny.MIXED_LAYERS["layer_types"][:2]} if "layer_types" in tiny.FAMILIES[family] else {}
    model = tiny.make_model(family, **{"num_hidden_layers": 2} | types | changes)
    return wb.Study(tiny.save(model, tmp_path), evaluation=wb.Text(windows=2)).add({"recipe": recipe})[0]


def errors(result, export, length):
    """By position: the emulator's distance from convert, over convert's typical distance from float, or over 1."""
    tokens = result._evaluator.texts.evaluation.tokens[:, :length]
    got = np.concatenate(list(export._runtime.run("stream_logits", tokens)))
    want, exact = (result.module(stage)(torch.from_numpy(tokens)).flatten(0, 1) for stage in ("convert", "float"))
    return (torch.from_numpy(got) - want).norm(dim=1) / (want - exact).norm(dim=1).median().clamp(min=1)


@emulated
def test_block_scales_rotations_and_overrides_at_a_real_width_and_prefill_length(tmp_path):
    """The width and the length are among those at which Qualcomm's compiler goes wrong on the plainer graph."""
    sizes = {"hidden_size": 576, "head_dim": 16, "intermediate_size": 128, "max_position_embeddings": 256}
    recipe = BLOCK64.replace(overrides={"o_proj": wb.Int(4), "down_proj": wb.Int(8)}, rounding=wb.GPTQ(windows=4))
    result = add(tmp_path, recipe, num_hidden_layers=1, **sizes)
    assert errors(result, result.export("qnn", prefill=78), 130).max() < 0.1


@emulated
def test_shards_a_window_and_an_8_bit_cache_up_to_the_end_of_the_context(tmp_path):
    result = add(tmp_path, wb.PRESETS["16a4w"].replace(kv_cache=wb.Static(8)), "gemma3_text")
    export = result.export("qnn", context=32, prefill=7, shards=2, soc="sm8750")
    assert errors(result, export, 32).max() < 0.25
    assert {dtype for name, dtype in export.manifest["inputs"].items() if " " in name} == {"uint8"}
    assert export.not_delegated() == []
    with pytest.raises(wb.UserError, match="says nothing about a chip"):
        export.profile()

    (row,) = result.trial(context=32, prefill=7, shards=2, soc="SM8750").rows
    assert (row["blocks"], row["shards"]) == (1, 2)
    assert row["worst_error"] < 0.03


@emulated
def test_kv_mode_decodes_every_token_in_fp16(tmp_path):
    result = add(tmp_path, "float", "granite")
    assert errors(result, result.export("qnn", context=16, prefill=1), 16).max() < 0.03


@emulated
def test_parity_at_8_bits_states_its_time_first(tmp_path, capfd):
    *_, convert, device = add(tmp_path, "8a8w", "qwen2").parity("qnn", tokens=64).rows
    assert (device["windows"], device["window_tokens"], convert["window_tokens"]) == (2, 32, 32)
    assert "emulator for SM8650" in device["runtime"]
    assert convert["kl"] / 2 < device["kl"] < 3 * convert["kl"]
    assert "s on the emulator." in capfd.readouterr().err


def test_the_chips_are_executorchs():
    from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

    assert {soc.name: int(each.htp_info.htp_arch) for soc, each in _soc_info_table.items()} == HTP_VERSIONS


@pytest.mark.parametrize(
    ("recipe", "target", "options", "message"),
    [
        ("int4-gptq", "qnn", {}, "needs static activations"),
        ("16a8w", "xnnpack", {}, "Use the target qnn"),
        ({"preset": "16a8w", "weights": "int4-g32"}, "qnn", {}, "int4-block64"),
        ({"preset": "8a8w", "weights": "int4-block32"}, "qnn", {}, r"need Static\(16\)"),
        ({"preset": "int4-rtn", "weights": "int4-block32"}, "xnnpack", {}, "cannot run"),
        ("16a8w", "qnn", {"soc": "SM8450"}, r"kv_cache=Static\(8\)"),
        ("16a8w", "qnn", {"soc": "SM8651"}, "Unknown chip"),
        ("16a8w", "qnn", {"shards": "2"}, "`shards` must be a whole number"),
        ("16a8w", "qnn", {"shards": 9}, "from 1 to 3"),
        ("16a8w", "qnn", {"prefill": 64}, r"1 \(kv mode\) to 32"),
        ("int8", "xnnpack", {"soc": "SM8650"}, "has no option"),
    ],
)
def test_refuses_before_any_compute(llama, tmp_path, recipe, target, options, message):
    (result,) = wb.Study(llama, store=tmp_path).add({"bad": recipe})
    with pytest.raises(wb.UserError, match=message):
        result.export(target, **options)
    assert not list(tmp_path.glob("*/codes"))
