"""The formats that runtimes define, against the `gguf` package's and torchao's."""

import gguf
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import workbench as wb
from workbench.formats import parse_format, spell_in_full
from workbench.formats.blocks import LAYOUTS
from workbench.formats.codes import round_activations
from workbench.formats.rounding import round_weight
from workbench.methods.gptq.solver import Solver
from workbench.stages.quantized import FakeQuantizedLinear
from workbench.targets.gguf.packing import pack
from workbench.targets.gguf.types import stored_as

GGML = [name for name, layout in LAYOUTS.items() if layout.family == "ggml"]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def awkward_weight():
    """Rows of very different sizes, with one of zeros, one of one sign, and one with an outlier."""
    weight = 0.05 * normal(24, 512) * (1.5 * normal(24, 1, seed=1)).exp()
    weight[0], weight[1], weight[2, 7] = 0, weight[1].abs(), 9
    return weight


def inputs():
    return normal(2000, 512, seed=2) @ (torch.eye(512) + 0.2 * normal(512, 512, seed=3))


def rounded(how, weight, format):
    if how in ("nearest", "searched"):
        return round_weight(weight, format, int(how == "searched"))
    x, two_sided = inputs(), torch.eye(12).repeat(2, 1, 1) + 0.5 if how == "two-sided" else None
    return Solver(x.T @ x, None, wb.GPTQ(refit=0 if how == "no trials" else 0.5), [format]).quantize(
        weight, format, covariances=two_sided
    )


def unpacked(codes):
    type = stored_as(codes.format, codes.values.shape[1])
    packed = pack(codes, type)
    assert 8 * packed.numel() == type.stored_bits(*codes.values.shape)
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[type.name.upper()]))


@pytest.mark.parametrize("how", ["nearest", "searched", "no trials", "two-sided"])
@pytest.mark.parametrize("name", GGML)
def test_llama_cpps_dequantizer_gives_our_weights(name, how):
    weight = awkward_weight()
    codes = rounded(how, weight, wb.Blocks(name))
    ours = codes.dequantize()
    assert ((unpacked(codes) - ours).abs() <= 1e-6 * ours.abs().amax(1, keepdim=True)).all()
    if how in ("nearest", "searched"):  # GPTQ moves errors to where they cost less
        assert ((ours - weight).norm(dim=1) <= 3.5 / 2**codes.format.bits * weight.norm(dim=1) + 1e-4).all()
    assert FakeQuantizedLinear(codes, None, None).effective_weight().equal(ours)


@pytest.mark.parametrize("format", [wb.Int(4, 32), wb.Int(3, 64), wb.Int(4), wb.Int(5, 128), wb.Int(8, 32), wb.Int(8)])
def test_plain_integers_fit_llama_cpps_types(format):
    codes = round_weight(awkward_weight(), format)
    torch.testing.assert_close(unpacked(codes), codes.dequantize(), atol=4e-6, rtol=2**-11 * (format == wb.Int(8)))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1"])
def test_nearest_is_the_reference_quantizers_rounding_and_the_search_is_better(name):
    weight, kind = normal(32, 256), gguf.GGMLQuantizationType[name.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    nearest, searched = (round_weight(weight, wb.Blocks(name), each).dequantize() for each in (0, 1))
    assert (nearest == theirs).float().mean() > 0.3 and (nearest - theirs).abs().median() < 1e-6
    assert (searched - weight).norm() < 0.98 * (theirs - weight).norm()


@pytest.mark.parametrize("name", [*GGML, "nvfp4", "mxfp4", "affine3-g64"])
def test_gptq_beats_the_search_which_beats_nearest(name):
    weight, x, format = normal(24, 512), inputs(), wb.Blocks(name)
    gptq, searched, nearest = (
        (x @ (rounded(how, weight, format).dequantize() - weight).T).norm() for how in ("gptq", "searched", "nearest")
    )
    assert gptq < 0.9 * searched < 0.9 * 1.01 * nearest
    assert parse_format(spell_in_full(format)) == format


def torchaos(name, x):
    if name == "mxfp4":
        return MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().amax())).dequantize(torch.float32)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_fp4_is_torchaos(name):
    weight = awkward_weight().bfloat16().float()  # which makes ties
    is_same = round_weight(weight, wb.Blocks(name)).dequantize().isclose(torchaos(name, weight), rtol=1e-6, atol=0)
    assert is_same.float().mean() >= (1 if name == "mxfp4" else 0.99)  # its reciprocal breaks some ties otherwise
    tokens = weight[1:]
    by_token = torch.cat([torchaos(name, each) for each in tokens.split(1)])
    is_same = round_activations(tokens[None], wb.Blocks(name))[0].isclose(by_token, rtol=1e-6, atol=0)
    assert is_same.float().mean() >= (1 if name == "mxfp4" else 0.99)
