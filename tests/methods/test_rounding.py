import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor, MappingType, PerRow
from torchao.quantization.quant_primitives import _choose_qparams_and_quantize_scale_only_hqq as torchao_hqq

import workbench as wb
from workbench.formats.codes import round_activations
from workbench.formats.rounding import round_weight
from workbench.stages.quantized import FakeQuantizedLinear, torchao_tensor
from workbench.targets.executorch.layers import packed_values, unpacked_values


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
def test_nearest_matches_torchao(bits, symmetric):
    weight, mapping = normal(40, 96), MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
    want = IntxUnpackedToInt8Tensor.from_hp(weight, (1, 96), getattr(torch, f"int{bits}"), mapping_type=mapping)
    got = round_weight(weight, wb.Int(bits, symmetric=symmetric))
    assert got.scales.equal(want.scale if bits == 8 else want.scale.bfloat16().float())
    on_our_grid = {"custom_scale": got.scales, "custom_zero_point": want.zero_point if got.zeros is None else got.zeros}
    want = IntxUnpackedToInt8Tensor.from_hp(
        weight, (1, 96), want.target_dtype, intx_choose_qparams_algorithm=None, **on_our_grid
    )
    assert (got.dequantize() - weight).abs().le(0.76 * got.scales).all()
    # A row's extreme value lies on a tie, which torchao breaks after multiplying by a reciprocal.
    is_extreme = weight.abs() == weight.abs().amax(1, keepdim=True)
    assert got.values[~is_extreme].equal(want.qdata[~is_extreme])


def test_fp8_matches_torchao():
    weight = normal(40, 96)
    want = Float8Tensor.from_hp(weight, granularity=PerRow()).dequantize()
    torch.testing.assert_close(round_weight(weight, wb.FP8()).dequantize(), want)
    torch.testing.assert_close(round_activations(weight, wb.FP8()), want)


def test_hqq_is_as_good_as_torchaos_and_better_than_nearest():
    weight = normal(256, 256)
    values, scales = torchao_hqq(weight, [1, 32], -8, 7)
    theirs = (values * scales.repeat_interleave(32, 1) - weight).norm()
    nearest, ours = (
        (round_weight(weight, wb.Int(4, 32), steps).dequantize() - weight).norm() for steps in (0, wb.HQQ().iterations)
    )
    assert ours < 0.97 * nearest
    assert ours < 1.01 * theirs


@given(
    format=st.just(wb.FP8())
    | st.builds(wb.Int, st.integers(2, 8), st.sampled_from([None, 16]), symmetric=st.booleans()),
    magnitude=st.sampled_from([1e-12, 1e-3, 1.0, 1e4]),
    iterations=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_prepare_and_convert_hold_the_same_weights(format, magnitude, iterations, seed):
    weight = (normal(6, 32, seed=seed) * magnitude).bfloat16().float()
    weight[0], weight[1], weight[2] = 0, magnitude, torch.arange(-7.5, 8.5, 0.5).clamp(max=7.5)  # the last on ties
    codes = round_weight(weight, format, iterations)
    assert codes.dequantize().isfinite().all()
    assert not codes.dequantize()[0].any()
    assert (codes.scales >= torch.finfo(torch.bfloat16).tiny).all()
    assert not format.group or codes.scales.equal(codes.scales.bfloat16().float())
    assert FakeQuantizedLinear(codes, None, None).effective_weight().equal(torchao_tensor(codes, False).dequantize())


def test_int8_activations_match_torchao_bit_for_bit():
    x, codes = normal(3, 50, 64) * normal(3, 50, 1, seed=1).exp(), round_weight(normal(8, 64), wb.Int(4, 32))
    x[0, 0], x[0, 1] = 0, x[0, 1].abs()
    want = torch.nn.functional.linear(x, torchao_tensor(codes, int8_activations=True))
    assert FakeQuantizedLinear(codes, None, wb.Int(8))(x).equal(want)


def test_prepare_passes_gradients_to_weights_and_inputs():
    layer = FakeQuantizedLinear(round_weight(normal(8, 64), wb.Int(4, 32)), None, wb.Int(8)).requires_grad_()
    with torch.enable_grad():
        layer(x := normal(5, 64).requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(5, 64))
    torch.testing.assert_close(layer.weight.grad, round_activations(x, wb.Int(8)).sum(0).expand(8, 64))


@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([4, 8]), st.integers(0, 99))
def test_packing_for_xnnpack_is_executorchs_and_loses_nothing(rows, groups, bits, seed):
    from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor

    codes = round_weight(normal(rows, 32 * groups, seed=seed), wb.Int(bits, 32))
    packed = packed_values(codes)
    assert unpacked_values(packed).equal(codes.values)
    assert packed.equal(NodeVisitor.convert_to_qc4w(codes.values) if bits == 4 else codes.values)
