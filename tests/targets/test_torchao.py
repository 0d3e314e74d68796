"""Hugging Face checkpoints, in plain transformers, and as vLLM's loader reads them."""

import importlib
import json
import sys

import pytest
import torch
import transformers
from safetensors import safe_open
from torchao.core.config import config_from_dict
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
from torchao.quantization import quantize_

import workbench as wb
from tests import tiny
from workbench.formats import Scheme
from workbench.runtimes.pretrained import PretrainedProgram
from workbench.stages.gpu import missing_kernel

FLOAT_TABLES = {"embedding": None, "head": None}
FUSED_ONLY = wb.QuaRot(use=("R1", "R2"))
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def add(tmp_path, recipe, family="llama", device="cpu", **changes):
    folder = tiny.save(tiny.make_model(family, **changes), tmp_path / "model")
    return wb.Study(folder, evaluation=wb.Text(windows=2), device=device).add({"recipe": recipe})[0]


def as_vllm_reads(folder):
    """File by file, each with its own metadata."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            found, leftover = unflatten_tensor_state_dict({k: file.get_tensor(k) for k in file.keys()}, file.metadata())  # noqa: SIM118
        assert not leftover
        tensors |= found
    return tensors, json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("gemma3_text", wb.PRESETS["fp8-weight-only"].replace(rotation=FUSED_ONLY)),
        ("gemma3_text", wb.PRESETS["int8"].replace(**FLOAT_TABLES)),
        ("llama", wb.Recipe(weights=wb.Int(8), rotation=FUSED_ONLY, overrides={"layers.1.mlp": None})),
        ("granite", wb.Recipe(weights=wb.FP8(), rounding=wb.GPTQ(windows=2), scaling=wb.SmoothQuant())),
        ("qwen2", wb.Recipe(rotation=FUSED_ONLY)),
    ],
)
def test_plain_transformers_gives_the_convert_stages_logits(family, recipe, tmp_path):
    result, tokens = add(tmp_path, recipe, family), tiny.random_tokens(3, 40)
    export = result.export("torchao", tmp_path / "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(export.folder, output_loading_info=True)
    assert not any(report.values())
    got, want, exact = model(tokens).logits, result.module()(tokens), result.module("float")(tokens)
    if recipe.activations:  # a flipped rounding moves the tokens after it
        assert (got - want).norm() < 0.5 * (want - exact).norm()
    else:
        torch.testing.assert_close(got, want, atol=3e-4, rtol=0)
    assert f"{result.row()['kl']:.4f}" in (export.folder / "README.md").read_text()
    assert str(tmp_path) not in (export.folder / "README.md").read_text() + (export.folder / "config.json").read_text()


def with_outliers(dtype):
    """As in trained models, a few activations are far larger than the rest, and all of one sign."""
    model = tiny.make_model(num_hidden_layers=2, hidden_size=128, intermediate_size=1024, tie_word_embeddings=False)
    with torch.no_grad():
        for block in model.model.layers:
            block.mlp.gate_proj.bias[0], block.mlp.up_proj.bias[0] = 40, 40
            block.mlp.down_proj.weight.add_(0.05)[:, 0] *= 0.01
        model.model.layers[1].mlp.down_proj.weight[7, 0] = 0.6
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "recipe",
    [wb.PRESETS["int8"].replace(**FLOAT_TABLES), wb.Recipe(weights=wb.Int(8), **FLOAT_TABLES), "fp8-weight-only"],
    ids=["int8", "int8-weight-only", "fp8-weight-only"],
)
def test_a_16_bit_source_keeps_the_convert_stages_quality_in_the_type_that_a_server_loads(recipe, dtype, tmp_path):
    (result,) = wb.Study(tiny.save(with_outliers(dtype), tmp_path), evaluation=wb.Text(windows=2)).add({"r": recipe})
    export, tokens = result.export("torchao"), tiny.random_tokens(4, 64)
    served = transformers.AutoModelForCausalLM.from_pretrained(export.folder)
    with torch.no_grad():
        exact, converted = (result.module(stage)(tokens) for stage in ("float", "convert"))
        in_16_bits = with_outliers(dtype).bfloat16()(tokens).logits
        got = served(tokens).logits
    allowance = 0 if result.recipe.activations else (in_16_bits - exact).norm()
    assert (got - exact).norm() < 1.05 * (converted - exact).norm() + allowance
    assert f"--dtype {str(served.dtype).removeprefix('torch.')}" in " ".join(str(export).split())
    if result.recipe.activations:
        assert PretrainedProgram(export.folder).feed(tokens[0].tolist(), 0).allclose(got[0, -1], atol=1e-4)


def test_the_device_stage_reloads_a_bf16_multimodal_source_as_text(tmp_path):
    text = tiny.COMMON | tiny.FAMILIES["gemma3_text"]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    tiny.save(tiny.randomize(transformers.Gemma3ForConditionalGeneration(config)).bfloat16(), tmp_path)
    (result,) = wb.Study(tmp_path, evaluation=wb.Text(windows=2)).add("fp8-weight-only")
    *_, convert, device = result.parity("torchao").rows
    assert device["kl"] == pytest.approx(convert["kl"], rel=1e-3)
    assert device["runtime"].startswith("transformers")


@pytest.mark.parametrize("preset", ["int8", "fp8-weight-only"])
def test_vllm_can_copy_our_tensors_into_its_own_fused_layer(preset, tmp_path):
    result = add(tmp_path, wb.PRESETS[preset].replace(overrides={"layers.0.mlp": None}))
    tensors, config = as_vllm_reads(result.export("torchao").folder)
    assert "model.layers.0.mlp.gate_up_proj" in config["modules_to_not_convert"]
    quantize_(
        fused := torch.nn.Sequential(torch.nn.Linear(64, 192, bias=False)),
        config_from_dict(config["quant_type"]["default"]),
    )
    for index, name in enumerate(f"model.layers.1.mlp.{each}_proj" for each in ("gate", "up")):
        rows = fused[0].weight.data.narrow(0, 96 * index, 96)
        rows.copy_(tensors[f"{name}.weight"])
        assert rows.dequantize().equal(result._model.codes()(name).dequantize())
    assert type(tensors["model.embed_tokens.weight"]) is torch.Tensor


def test_int4_holds_our_gptq_codes_in_the_kernels_packing(tmp_path):
    result = add(tmp_path, wb.PRESETS["int4-server"].replace(rounding=wb.GPTQ(windows=2)), **WIDE)
    tensors, config = as_vllm_reads((export := result.export("torchao")).folder)
    layer = "model.layers.0.mlp.down_proj"
    stored = tensors[f"{layer}.weight"].narrow(0, 64, 64)  # torchao's own slicing, which knows the layout
    nibbles = torch.stack([stored.qdata & 15, stored.qdata >> 4 & 15], -1).flatten(1)
    weight = ((nibbles ^ 8) - 8).view(64, -1, 128) * stored.scale.T.float()[..., None] + stored.zero_point.T[..., None]
    assert weight.flatten(1).equal(result._model.codes()(layer).dequantize()[64:])
    assert (type(stored).__name__, config_from_dict(config["quant_type"]["default"]).group_size) == ("Int4Tensor", 128)
    if not torch.cuda.is_available():
        assert "Hopper" in result.parity(export).rows[-1]["unavailable"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("int4-gptq", "no kernel"),
        ("int4-weight-only", "groups are 128 or 256"),
        ({"preset": "int8", "rotation": "quarot"}, "only fused rotations"),
        ({"preset": "int8", "adapter": "qlora"}, "merge=True"),
        ({"preset": "int8", "overrides": {"k_proj": "float"}}, "as one layer"),
        ({"preset": "fp8-weight-only", "overrides": {"down_proj": "int8"}}, "one format"),
    ],
)
def test_refuses_what_a_stock_loader_cannot_run(study, recipe, message):
    with pytest.raises(wb.UserError, match=message):
        study.add({"bad": recipe})[0].export("torchao")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", ["fp8", "int4-server", "int8"])
def test_on_a_gpu_convert_and_device_run_the_real_kernels(preset, tmp_path):
    recipe = wb.PRESETS[preset].replace(**FLOAT_TABLES)
    if missing := missing_kernel(Scheme(recipe.weights, recipe.activations), "cuda"):
        pytest.skip(missing)
    _, prepare, convert, device = add(tmp_path, recipe, device="auto", **WIDE).parity("torchao").rows
    assert not convert["emulated"] and not device.get("unavailable"), device.get("unavailable")
    assert convert["kl"] == pytest.approx(prepare["kl"], rel=0.2, abs=1e-3)
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.2, abs=1e-3)


def test_loading_a_model_never_asks_the_hub_for_kernels(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda model, **options: asked.append(model))
    result = add(tmp_path, wb.PRESETS["fp8-weight-only"], intermediate_size=80)  # new to the store
    PretrainedProgram(result.export("torchao").folder)
    assert not asked
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert asked  # as transformers does unless it is told not to


def test_the_empty_mslk_of_pypi_is_no_kernel(tmp_path, monkeypatch):
    (tmp_path / "mslk").mkdir()
    (tmp_path / "mslk/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    try:
        assert "PyTorch's package index" in missing_kernel(Scheme(wb.Int(4, 128)), "cuda")
        (tmp_path / "mslk/quantize.py").touch()
        importlib.invalidate_caches()
        assert missing_kernel(Scheme(wb.Int(4, 128)), "cuda") is None
    finally:
        sys.modules.pop("mslk", None)
