"""Our codes in the torchao tensors that have GPU kernels."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.quiet import quiet_imports
from workbench.formats import FP8, GPU_SCHEMES, Int, Scheme
from workbench.formats.codes import Codes
from workbench.model.architecture import HEAD
from workbench.recipes.plan import Plan


def missing_kernel(scheme: Scheme, device: str) -> str | None:
    """What a scheme of `GPU_SCHEMES` needs that this device lacks."""
    generation = torch.cuda.get_device_capability(device) if device.startswith("cuda") else (0, 0)
    if scheme.activations == FP8() and generation < (8, 9):
        return "fp8 activations need an NVIDIA GPU of compute capability 8.9 or more."
    if scheme.weights and scheme.weights.group and not (generation[0] == 9 and _has_mslk()):
        return "torchao's int4 kernel needs a Hopper GPU, and mslk from PyTorch's package index."
    return None


def _has_mslk() -> bool:
    """The package of that name on PyPI is empty."""
    return bool(find_spec("mslk") and find_spec("mslk.quantize"))


def uses_gpu_kernel(plan: Plan, layer: str, device: str) -> bool:
    """Whether the convert stage runs fp8 or int4 in the kernel that a server would."""
    scheme, fits = plan.schemes[layer], layer != HEAD and not any(size % 16 for size in plan.shapes[layer])
    is_served = device.startswith("cuda") and fits and scheme in GPU_SCHEMES and scheme.weights != Int(8)
    return is_served and not missing_kernel(scheme, device)


def gpu_config(scheme: Scheme) -> Any:
    with quiet_imports():
        from torchao import quantization as ao

    if scheme.weights == FP8():
        dynamic = scheme.activations
        return (
            ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
            if dynamic
            else ao.Float8WeightOnlyConfig()
        )
    if scheme.weights and scheme.weights.group:
        return ao.Int4WeightOnlyConfig(group_size=scheme.weights.group)
    if scheme.activations:
        return ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC, version=2)
    return ao.Int8WeightOnlyConfig(version=2)


def gpu_tensor(codes: Codes, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """What `gpu_config` would make, but of these codes. vLLM copies it into one that it made so, and checks them."""
    with quiet_imports():
        from torchao import quantization as ao
        from torchao.quantization.quantize_ import workflows

    values, scales, block = (
        codes.values,
        codes.scales,
        [1] * (codes.values.ndim - 1),
    )  # a bank of experts has three axes
    block.append(codes.format.group or values.shape[-1])
    if scheme.weights == FP8():
        if not scheme.activations:
            return ao.Float8Tensor(values, scales, block, dtype=dtype)
        rounding = workflows.QuantizeTensorToFloat8Kwargs(torch.float8_e4m3fn, ao.PerRow())
        return ao.Float8Tensor(values, scales, block, gpu_config(scheme).mm_config, rounding, dtype=dtype)
    if codes.format.group:  # two's complement, with the first of each pair in the low half
        by_group = scales.T.to(torch.bfloat16).contiguous()
        packed = (values[:, 0::2] & 15 | values[:, 1::2] << 4).contiguous()
        return ao.Int4Tensor(packed, by_group, torch.zeros_like(by_group), block, values.shape)
    rounding = scheme.activations and workflows.QuantizeTensorToInt8Kwargs(ao.PerRow(), ao.MappingType.ASYMMETRIC)
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    return ao.Int8Tensor(values, scales, block, dtype, zeros, act_quant_kwargs=rounding)


class KernelLinear(nn.Module):
    """The kernels take and give bf16."""

    def __init__(self, codes: Codes, scheme: Scheme, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(gpu_tensor(codes, scheme, torch.bfloat16), requires_grad=False)
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        product = nn.functional.linear(x.bfloat16(), self.weight).to(x.dtype)
        return product if self.bias is None else product + self.bias
