import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.formats.rounding import round_weight
from workbench.stages import speed
from workbench.stages.layers import Linear
from workbench.stages.quantized import torchao_tensor

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")


@pytest.fixture
def weight(monkeypatch):
    """Large enough for oneDNN, on any processor that has it."""
    monkeypatch.setattr(speed, "_PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    return torch.randn(2048, 1024) / 32


@pytest.mark.parametrize("shape", [(1, 3), (2, 64), (3, 43), (70,)])
@pytest.mark.parametrize("kind", ["float", "with a bias", wb.Int(4, 32), wb.FP8(), wb.NF4()], ids=str)
def test_onednn_gives_torchs_product(weight, shape, kind):
    x, bias = torch.randn(*shape, 2048)[..., ::2], torch.randn(2048) if kind == "with a bias" else None
    if not isinstance(kind, str):
        weight = torchao_tensor(round_weight(weight, kind), int8_activations=True)
    for given in (x, x.contiguous()):
        torch.testing.assert_close(Linear(weight, bias)(given), F.linear(given, weight, bias), atol=2e-5, rtol=0)


def test_onednn_runs_and_passes_gradients(weight):
    x, gradient = torch.randn(1, 70, 1024, requires_grad=True), torch.randn(1, 70, 2048)
    with torch.enable_grad(), torch.profiler.profile() as profile:
        Linear(weight.requires_grad_(), None)(x).backward(gradient)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    torch.testing.assert_close((x.grad, weight.grad), (gradient @ weight, gradient[0].T @ x[0]))


@pytest.mark.parametrize("strict", [False, True])
def test_a_users_trace_sees_a_plain_linear_layer(weight, strict):
    traced = torch.export.export(Linear(weight, None), (torch.ones(1, 64, 1024),), strict=strict)
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [torch.ops.aten.linear.default]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU's OpenMP")
@pytest.mark.parametrize(("chosen", "spins"), [({}, "3000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_waiting_threads_soon_sleep_unless_the_user_has_chosen(chosen, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    shown = subprocess.run(
        [sys.executable, "-c", "import workbench, torch"],
        env=environment | chosen | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr
