"""compressed-tensors folders in plain transformers, and mlx-lm folders in mlx-lm."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.targets.checkpoints.mlx_lm.families import FAMILIES

TEXTS = {"calibration": wb.Text(windows=16), "evaluation": wb.Text(windows=6)}
BLOCKS_ONLY = {"embedding": None, "head": None}
INT4 = wb.Recipe(weights=wb.Int(4, 32), **BLOCKS_ONLY)
MIXED = INT4.replace(
    overrides={"layers.0.self_attn": "int8-g32", "down_proj": "nvfp4", "layers.1.self_attn.o_proj": None}
)


def open_study(model, folder):
    return wb.Study(tiny.save(model, folder / "model"), **TEXTS)


def assert_close(got, want, share=1e-4):
    torch.testing.assert_close(got, want, atol=share * float(want.abs().max()), rtol=0)


def in_transformers(export):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(export.folder, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False)


def tensor_names(export):
    return json.loads((export.folder / "model.safetensors.index.json").read_text())["weight_map"]


@pytest.mark.parametrize(
    ("kind", "recipe", "share"),
    [
        ("llama", INT4.replace(rounding=wb.GPTQ(), rotation=wb.QuaRot(use=["R2"]), scaling=wb.AWQ()), 1e-4),
        ("llama", INT4.replace(weights="int4-g32-asym"), 1e-4),
        ("llama", wb.Recipe(weights="int4-g32"), 1e-4),
        ("llama", wb.Recipe(weights="fp8"), 1e-4),
        ("llama", wb.Recipe(weights="mxfp4"), 0.05),  # FP4 runs in bf16
        ("llama", wb.Recipe(weights="nvfp4", rounding=wb.GPTQ()), 0.05),
        ("llama", MIXED, 0.05),
        ("mixtral", INT4, 0.02),  # which it widens in bf16
        ("qwen3_moe", INT4.replace(overrides={"experts": "int8"}), 1e-4),
        ("qwen3_moe", INT4.replace(overrides={"experts": "mxfp4"}), 0.05),
        ("qwen3_5_moe_text", wb.Recipe(weights="fp8"), 1e-4),
        ("granitemoe", INT4.replace(overrides={"experts": None}), 1e-4),
        ("phi3", INT4, 1e-4),
        ("gpt2", INT4, 1e-4),
    ],
)
def test_transformers_computes_with_our_codes(kind, recipe, share, tmp_path):
    model = tiny.make_model() if kind == "llama" else tiny_architectures.make_model(kind)
    (result,), tokens = open_study(model, tmp_path).add({"served": recipe}), tiny.random_tokens(2, 30)
    export = result.export("compressed-tensors")
    assert_close(in_transformers(export)(tokens).logits.float(), result.module()(tokens).detach(), share)
    assert kind in ("gpt2", "granitemoe") or export.mb < 0.6 * 4e-6 * model.num_parameters()
    if kind == "mixtral":  # as it was published, and as vLLM reads it
        assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_packed" in tensor_names(export)


def test_a_multimodal_model_keeps_its_towers(tmp_path):
    model, tokens = tiny_architectures.with_a_tower("mistral3"), tiny.random_tokens(2, 30) % 300
    (result,) = open_study(model, tmp_path).add({"int4": INT4})
    served = transformers.AutoModelForImageTextToText.from_pretrained(result.export("compressed-tensors").folder)
    assert_close(served(input_ids=tokens).logits.detach(), result.module()(tokens).detach())
    assert all(served.state_dict()[name].equal(each) for name, each in model.state_dict().items() if "vis" in name)


@pytest.mark.parametrize("preset", ["int8", "fp8", "nvfp4", "mxfp4"])
def test_rounded_activations_cost_in_transformers_what_they_do_at_convert(preset, llama):
    """Not with GPTQ, which on a vocabulary this small learns each token's very rounding errors."""
    (result,) = wb.Study(llama, **TEXTS).add({preset: wb.PRESETS[preset].replace(rounding="nearest", **BLOCKS_ONLY)})
    *_, convert, device = result.parity("compressed-tensors").rows
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.1)
    assert "compressed-tensors" in device["runtime"] and not device["tokenizer_fault"]


def test_fused_layers_share_nvfp4s_scales(llama):
    export = wb.Study(llama, **TEXTS).add("nvfp4")[0].export("compressed-tensors")
    with safe_open(export.folder / "model-00002-of-00005.safetensors", "pt") as file:
        for role in ("weight_global_scale", "input_global_scale"):
            assert len({float(file.get_tensor(f"model.layers.0.self_attn.{each}_proj.{role}")) for each in "qkv"}) == 1


@pytest.mark.parametrize(("target", "max_mb"), [("compressed-tensors", 0.2), ("mlx-lm", 0.095)])
def test_auto_mixes_the_targets_formats_within_its_budget(target, max_mb, llama):
    (result,) = wb.Study(llama, **TEXTS).add({"auto": wb.PRESETS["auto"].replace(target=target, max_mb=max_mb)})
    assert len({weights for weights, _ in result.plan.schemes.values() if weights}) > 1
    *_, convert, device = result.parity(target).rows
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.1)
    assert 0.7 * max_mb < device["mb"] <= max_mb


@pytest.mark.parametrize(
    ("target", "kind", "recipe", "words"),
    [
        ("compressed-tensors", "granitemoe", INT4, "published as one tensor"),
        ("compressed-tensors", "mixtral", "nvfp4", "misread experts in nvfp4"),
        ("compressed-tensors", "phi3", "q4_0", "no kernel for"),
        ("compressed-tensors", "smollm3", INT4.replace(overrides={"k_proj": "int8"}), "must have one format"),
        ("compressed-tensors", "phi3", "spinquant", "no online rotations"),
        ("mlx-lm", "gpt2", INT4, "of type 'gpt2'"),
        ("mlx-lm", "phi3", "fp8", "fp8 weights"),
    ],
)
def test_refusals(target, kind, recipe, words, tmp_path):
    (result,) = open_study(tiny_architectures.make_model(kind), tmp_path).add({"refused": recipe})
    with pytest.raises(wb.UserError, match=words):
        result.check(target)


@pytest.mark.parametrize("kind", FAMILIES)
def test_mlx_lm_computes_with_our_codes(kind, tmp_path):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    model = tiny.make_model(kind) if kind in tiny.FAMILIES else tiny_architectures.make_model(kind)
    formats = {"layers.0.*_proj": "affine3-g32", "layers.1.*.down_proj": "affine5-g32", "o_proj": "int4-g32"}
    recipe = wb.Recipe(weights="affine4-g32", overrides={} if kind == "lfm2" else formats, rounding=wb.HQQ())
    (result,) = open_study(model, tmp_path).add({"mixed": recipe})
    export = result.export("mlx-lm")
    assert ("keep to 8 tokens" in str(export)) == (kind in ("qwen2", "mistral"))
    tokens = tiny.random_tokens(1, min(40, export.manifest["context"]))
    theirs, tokenizer = mlx_lm.load(str(export.folder))
    theirs.set_dtype(mx.float32)
    assert_close(torch.from_numpy(np.array(theirs(mx.array(tokens.tolist())))), result.module()(tokens).detach(), 1e-3)
    assert tokenizer.eos_token_ids == {1}
