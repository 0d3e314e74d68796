"""Large models, Ray and torchrun."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

import workbench as wb
from tests import tiny

TRAIN = """
import sys, workbench as wb
recipe = wb.PRESETS["int4-rtn"].replace(activations=None, adapter=wb.QLoRA(rank=4, steps=8, batch=3))
wb.Study(sys.argv[1], store=sys.argv[2]).run({"tuned": recipe}).compare()
"""


def test_slices_of_a_large_matrix_give_what_the_whole_does(tmp_path, monkeypatch):
    folder = tiny.save(tiny.make_model("mistral", num_hidden_layers=1), tmp_path / "model")
    recipe, tokens = wb.PRESETS["int4-weight-only"].replace(rounding=wb.GPTQ(windows=4)), tiny.random_tokens(2, 9)
    whole = wb.Study(folder).add({"a": recipe})[0].module()(tokens)
    for module in ("methods.gptq.solver", "stages.quantized"):
        monkeypatch.setattr(f"workbench.{module}._WEIGHTS_AT_ONCE", 4096)
    sliced = wb.Study(folder, store=tmp_path).add({"a": recipe})[0]
    assert len(sliced.module().head.lm_head) == 5
    for stage in ("prepare", "convert"):
        torch.testing.assert_close(sliced.module(stage)(tokens), whole, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "small", "message"),
    [("psutil.virtual_memory", {"total": 1e8}, "GB of memory"), ("shutil.disk_usage", {"free": 10}, "Make room")],
)
def test_what_cannot_fit_is_refused_first(llama, tmp_path, monkeypatch, name, small, message):
    study = wb.Study(llama, store=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(name, lambda *_: SimpleNamespace(**small))
        with pytest.raises(wb.UserError, match=message):
            study.run(["int4-gptq"])
    assert not list(tmp_path.glob("*/codes"))

    study.run(["int4-rtn"])
    on_disk = sum(file.stat().st_size for kind in ("codes", "references") for file in tmp_path.glob(f"*/{kind}/*/*"))
    assert study.estimate().rows[0]["disk_gb"] * 1e9 == pytest.approx(on_disk, rel=0.05)


def test_a_sweep_on_ray_equals_the_serial_one_though_a_worker_is_killed(llama, tmp_path):
    pytest.importorskip("ray")
    driver, listening = os.getpid(), tmp_path / "listening"

    def dies_once(weight, name):
        if os.getpid() != driver and name.endswith("layers.1.mlp.up_proj"):
            with suppress(FileExistsError), listening.open("x") as file:
                ours = [each.net_connections() for each in psutil.Process(driver).children(recursive=True)]
                print(*{each.laddr.ip for found in ours for each in found if each.status == "LISTEN"}, file=file)
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
        return weight

    base = wb.PRESETS["int4-gptq"].replace(rounding=wb.GPTQ(windows=4), transform=dies_once)
    grid, text = {"weights.group": [16, 32, 128]}, wb.Text(windows=4)
    serial = wb.Study(llama, evaluation=text, store=tmp_path / "serial").sweep(base, grid)
    cluster = wb.Ray(workers=2, threads=1)
    assert (
        wb.Study(llama, evaluation=text, store=tmp_path / "ray", cluster=cluster).sweep(base, grid).rows == serial.rows
    )
    assert set() < set(listening.read_text().split()) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_two_processes_train_as_one_does(llama, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAIN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, script, llama, tmp_path / "two"], check=True, env=environment, timeout=200)
    trained = len(list(tmp_path.glob("two/*/tensors/*/history.json")))
    recipe = wb.PRESETS["int4-rtn"].replace(activations=None, adapter=wb.QLoRA(rank=4, steps=8, batch=3))
    one, two = (
        wb.Study(llama, store=tmp_path / name).add({"a": recipe})[0]._model.adapters() for name in ("one", "two")
    )
    assert len(list(tmp_path.glob("two/*/tensors/*/history.json"))) == trained == 1
    assert all(each.any() for each in two.values())
    torch.testing.assert_close(two, one, atol=2e-5, rtol=1e-3)
