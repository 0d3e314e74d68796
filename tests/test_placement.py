"""Where tensors are, checked without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests import stand_in_device, tiny, tiny_architectures
from workbench.model import resident, weight_files
from workbench.stages import storage
from workbench.toolkit import backprop

TEXTS = {"calibration": wb.Text(windows=2, length=32), "evaluation": wb.Text(windows=2, length=32)}
INT4, TRAINING = wb.PRESETS["int4-rtn"], {"rank": 2, "steps": 1}
TWO_SIDED = wb.GPTQ(loss_aware=True, two_sided=True)
CASES = [
    ("llama", INT4.replace(rounding=TWO_SIDED, rotation=wb.SpinQuant(steps=1), max_mb=0.2)),
    ("llama", INT4.replace(rounding=wb.HQQ(), scaling=wb.AWQ(), adapter=wb.QLoRA(**TRAINING), kv_cache=wb.Int(8))),
    ("llama", wb.Recipe(weights=wb.NF4(32), adapter=wb.QLoRA(**TRAINING, qat_steps=1, checkpointing=True, merge=True))),
    ("qwen3_moe", wb.Recipe(weights=wb.FP8(), rounding=wb.GPTQ())),
]


def run_on_the_stand_in(folder):
    _registered = stand_in_device.register()
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=stand_in_device.NAME) + torch.ones(2)
    for kind, recipe in CASES:
        cpu, placed = (
            wb.Study(folder / kind, device=device, **TEXTS).add({"it": recipe})[0]
            for device in ("cpu", stand_in_device.NAME)
        )
        assert placed.row()["kl"] == pytest.approx(cpu.row()["kl"], rel=0.2), recipe
    task = "data/tasks/everyday.csv"
    assert placed.tasks(task, limit=4).rows[0] == pytest.approx(cpu.tasks(task, limit=4).rows[0])


def test_no_step_mixes_the_devices_tensors_with_the_cpus(tmp_path):
    tiny.save(tiny.make_model(num_hidden_layers=1), tmp_path / "llama")
    tiny.save(tiny_architectures.make_model("qwen3_moe"), tmp_path / "qwen3_moe")
    subprocess.run([sys.executable, "-m", "tests.test_placement", tmp_path], check=True)


@pytest.mark.parametrize("what", ["weights", "codes"])
def test_what_fits_on_the_device_is_read_once_and_gives_the_same(llama, tmp_path, monkeypatch, what):
    def run(free):
        monkeypatch.setattr(resident, "free_bytes", lambda device: free)
        reads.clear()
        texts = TEXTS | {"calibration": wb.Text(windows=12, length=32)}
        (result,) = wb.Study(llama, store=tmp_path / str(free), **texts).add({"it": recipe})
        return result.row()["kl"], len(reads)

    owner, name = (weight_files.WeightFiles, "read") if what == "weights" else (storage, "safe_open")
    recipe = (
        INT4.replace(rounding=wb.GPTQ(loss_aware=True))
        if what == "weights"
        else INT4.replace(adapter=wb.QLoRA(steps=8))
    )
    reads, read = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: reads.append(given) or read(*given))
    monkeypatch.setattr(backprop, "_CHECKPOINTING_FROM", 0)
    (plain, every_time), (kept, once) = run(0), run(2**30)
    assert kept == plain
    assert once < every_time / 2
    assert not resident._SHELVES


def test_only_half_of_the_free_memory_is_kept(monkeypatch):
    def upload(name):
        resident.uploaded(name, lambda: reads.append(name) or {"bytes": torch.zeros(400, dtype=torch.uint8)}, "cpu")

    reads = []
    monkeypatch.setattr(resident, "free_bytes", lambda device: 3000)
    with resident.resident("cpu", reserved=1000):
        for name in "abcabc":
            upload(name)
    upload("a")
    assert "".join(reads) == "abcca"


if __name__ == "__main__":
    run_on_the_stand_in(Path(sys.argv[1]))
