"""Vulkan, Core ML and MLX. The stock wheel runs none of them, so what is lowered is also run in PyTorch."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.runtimes.launch import cannot_run
from workbench.targets import TARGETS, find_target
from workbench.targets.executorch.apple import coreml, mlx
from workbench.targets.executorch.kernels import load_kernels
from workbench.targets.executorch.vulkan import write as vulkan
from workbench.targets.executorch.whole import WeightOnlyLayers, WholeModel
from workbench.targets.job import Job

RECIPE = wb.PRESETS["int4-weight-only"].replace(rounding=wb.Nearest(), rotation=wb.QuaRot())
PARTS = {
    "vulkan": (vulkan.VulkanLayers, vulkan.VulkanAttention),
    "coreml": (coreml.CoreMLLayers, coreml.StateAttention),
    "mlx": (WeightOnlyLayers, mlx.MLXAttention),
}


def whole(result, target):
    load_kernels()
    mlx.load_backend(result._evaluator.store)
    lengths = result.check(target)[1]
    return WholeModel(Job(result._model.layers("convert"), lengths, {}, result._evaluator.store, ""), *PARTS[target])


@pytest.mark.parametrize("target", PARTS)
@pytest.mark.parametrize("family", ["granite", "llama", "gemma3_text"])
def test_the_module_that_is_lowered_computes_the_convert_stage(family, target, tmp_path):
    study = wb.Study(tiny.save(tiny.make_model(family, intermediate_size=256), tmp_path))
    (result,), tokens = study.add({"recipe": RECIPE}), tiny.random_tokens(1, 24)
    if (family, target) == ("gemma3_text", "vulkan"):
        with pytest.raises(wb.UserError, match="no sliding window"):
            result.export(target)
        return
    model, want, start = whole(result, target), result.module()(tokens)[0], 0
    for chunk in tokens.split(1 if target == "coreml" else [11, 1, 1, 10, 1], 1):
        got, start = model(chunk, torch.tensor([start])), start + chunk.shape[1]
        torch.testing.assert_close(got[0], want[start - 1], atol=2e-4, rtol=0)


def test_core_mls_norm_survives_fp16():
    x = torch.randn(3, 576, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1], [1e-3], [0]])
    x[0, 7] = 30_000
    want = torch.nn.functional.rms_norm(x, [576], eps=1e-5)
    got = coreml._HalfSafeNorm(torch.ones(576), 1e-5).half()(x.half())
    torch.testing.assert_close(got.float(), want, atol=2e-3, rtol=3e-3)


@pytest.mark.parametrize("target", PARTS)
def test_lowers_to_one_delegate_with_every_linear_layer(target, one_block):
    (result,) = wb.Study(one_block, evaluation=wb.Text(windows=2)).add("int4-weight-only")
    export = result.export(target, context=64)
    left = {row["operator"]: row["why"] for row in export.not_delegated()}
    assert left == ({"embedding_byte": "Vulkan has no lookup in a table of this format"} if target == "vulkan" else {})
    assert export.manifest["delegate_calls"] == 1

    parity = result.parity(export)
    if cannot_run(find_target(target)):
        assert f"has no {find_target(target).title} runtime" in parity.rows[-1]["unavailable"]
        with pytest.raises(wb.UserError, match="runtime"):
            export.generate("Hi")
    else:
        assert np.allclose(result.scores(export)["kl"], result.scores()["kl"], atol=1e-3)


def test_mps_explains_itself():
    with pytest.raises(wb.UserError, match=r"removed its MPS backend\. Use mlx"):
        find_target("mps")


def test_the_manuals_tables_of_recipes_and_targets_are_true(tmp_path):
    study = wb.Study(tiny.save(tiny.make_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1), tmp_path))
    manual = (Path(__file__).parents[2] / "docs/backends.md").read_text(encoding="utf-8")
    stated = {}
    for table in re.findall(r"^\| Recipe .*?\n\n", manual, re.S | re.M):
        header, _, *rows = table.strip().splitlines()
        for presets, *cells in (row.strip("| ").split(" | ") for row in rows):
            takers = {t for t, cell in zip(re.findall("`(.*?)`", header), cells, strict=True) if cell == "yes"}
            for preset in re.findall("`(.*?)`", presets):
                stated.setdefault(preset, set()).update(takers)
    plans = {result.name: result._model.draft for result in study.add(list(wb.PRESETS))}
    assert stated == {name: {t for t in TARGETS if not TARGETS[t].refusal(plan)} for name, plan in plans.items()}
