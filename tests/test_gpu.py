"""A GPU gives what the CPU gives."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.methods.gptq.solver import Solver

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TEXTS = {"calibration": wb.Text(windows=16), "evaluation": wb.Text(windows=8)}
INT4 = wb.PRESETS["int4-rtn"]
RECIPES = {name: each for name, each in wb.PRESETS.items() if name != "float" and not name[0].isdigit()} | {
    "mixed": wb.PRESETS["auto"].replace(max_mb=0.24),
    "awq": INT4.replace(scaling=wb.AWQ()),
    "smoothquant": INT4.replace(scaling=wb.SmoothQuant()),
    "nf4": wb.Recipe(weights=wb.NF4(), rounding=wb.GPTQ()),
    "w4a4kv4": INT4.replace(activations=wb.Int(4), kv_cache=wb.Int(4), rotation=wb.SpinQuant(steps=8)),
    "qat": INT4.replace(adapter=wb.QLoRA(steps=8, qat_steps=8, checkpointing=True)),
    "merged": INT4.replace(adapter=wb.QLoRA(steps=8, merge=True)),
}


def on_both(model, recipe):
    return (wb.Study(model, device=device, **TEXTS).add({"it": recipe})[0] for device in ("cpu", "cuda"))


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    """Of widths that llama.cpp's K-quants take."""
    model = tiny.make_model(num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    return tiny.save(model, tmp_path_factory.mktemp("wider"))


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe(name, wide, wider):
    cpu, gpu = on_both(wider if name.endswith("_k") else wide, RECIPES[name])
    assert gpu.row()["kl"] == pytest.approx(cpu.row()["kl"], rel=0.2)


@pytest.mark.parametrize("kind", tiny_architectures.ARCHITECTURES)
def test_each_architecture(kind, tmp_path):
    model = tiny.save(tiny_architectures.make_model(kind), tmp_path)
    recipe = wb.Recipe(weights=wb.Int(4, 32), rounding=wb.GPTQ(loss_aware=True), adapter=wb.QLoRA(rank=4, steps=4))
    cpu, gpu = on_both(model, recipe)
    assert np.abs(gpu.scores("float")["nll"] - cpu.scores("float")["nll"]).max() < 1e-3
    assert gpu.row()["kl"] == pytest.approx(cpu.row()["kl"], rel=0.3)


@pytest.mark.parametrize("format", [wb.Int(4, 32), wb.Int(3, 32, symmetric=False), wb.FP8(), wb.NF4(32)], ids=str)
def test_gptq_gives_the_cpus_codes(format):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2000, 224, generator=generator) @ torch.randn(224, 224, generator=generator)
    for weight in torch.randn(2, 64, 224, generator=generator):
        cpu, gpu = (
            Solver((x.T @ x).to(device), None, wb.GPTQ(), [format])
            .quantize(weight.to(device), format)
            .dequantize()
            .cpu()
            for device in ("cpu", "cuda")
        )
        assert torch.isclose(cpu, gpu, rtol=1e-3).float().mean() > 0.9


def test_scores_are_fp32_again_after_calibrating_in_tf32(llama):
    cpu, gpu = on_both(llama, wb.PRESETS["int4-gptq"])
    gpu._model.codes()
    assert np.abs(gpu.scores("float")["nll"] - cpu.scores("float")["nll"]).max() < 1e-4
    x = torch.full((256, 256), 1 + 2**-16, device="cuda")  # TF32 would read this as 1
    assert (x @ torch.eye(256, device="cuda")).equal(x)


def test_grouped_attention_does_not_need_the_square_of_the_length(tmp_path):
    model = tiny.save(tiny.make_model(max_position_embeddings=8192), tmp_path)
    module = wb.Study(model, device="cuda").add("int8")[0].module("float")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        module(tiny.random_tokens(1, 8192).cuda())
    assert torch.cuda.max_memory_allocated() - before < 4 * 8192**2  # one head's scores


def test_tasks_diagnosis_outliers_and_a_saved_result(llama, tmp_path):
    cpu, gpu = on_both(llama, INT4)
    task = "data/tasks/everyday.csv"
    assert gpu.tasks(task, limit=20).rows[0] == pytest.approx(cpu.tasks(task, limit=20).rows[0])
    assert gpu.diagnose().rows[0]["layer"] == cpu.diagnose().rows[0]["layer"]
    assert len(gpu.outliers().rows) == len(cpu.outliers().rows)
    gpu.save(tmp_path / "saved")
    loaded = wb.Study(llama, **TEXTS).load(tmp_path / "saved")
    assert loaded.row()["kl"] == pytest.approx(gpu.row()["kl"], rel=0.02)
