"""Write a Vulkan program."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.formats import Int
from workbench.formats.codes import Codes
from workbench.stages.layers import Linear
from workbench.stages.quantized import Slices, torchao_tensor
from workbench.targets.executorch.attention import CachedAttention
from workbench.targets.executorch.kernels import load_kernels
from workbench.targets.executorch.layers import ExportLayers
from workbench.targets.executorch.whole import WholeModel, write_whole
from workbench.targets.job import Job
from workbench.targets.target import Target

_INT8_OUTPUTS = 16384  # the widest texture. For up to four times that, the runtime asks for a shader that it lacks.


class _Int8Linear(nn.Module):
    """Vulkan's only int8 product. It lowers torchao's int8 tensors too, and then aborts on loading them."""

    def __init__(self, codes: Codes, bias: Tensor | None) -> None:
        super().__init__()
        self.values, self.scales = nn.Buffer(codes.values), nn.Buffer(codes.scales[:, 0].contiguous())
        self.zeros = nn.Buffer(torch.zeros(len(codes.values), dtype=torch.int64))
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
        product = F.linear(x, dequantize(self.values, self.scales, self.zeros, 0, -128, 127, torch.int8))
        return product if self.bias is None else product + self.bias


class _Norm(nn.Module):
    """Spelled as the backend's fused kernel expects it. nn.RMSNorm would leave an operator on the CPU."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Buffer(gain), eps

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.weight


class VulkanLayers(ExportLayers):
    has_hadamard_kernel = False

    def quantized(self, codes: Codes, bias: Tensor | None) -> nn.Module:
        if codes.format == Int(8):
            starts = range(0, len(codes.values), _INT8_OUTPUTS)
            biases = [None] * len(starts) if bias is None else bias.split(_INT8_OUTPUTS)
            slices = list(map(_Int8Linear, (codes.rows(start, start + _INT8_OUTPUTS) for start in starts), biases))
            return Slices(slices) if len(slices) > 1 else slices[0]
        return Linear(torchao_tensor(codes, int8_activations=any(each for _, each in self.plan.schemes.values())), bias)

    def factor(self, weight: Tensor | Codes) -> nn.Module:
        """In float, since its int8 kernel has not been tried at an adapter's few channels."""
        return Linear(weight.dequantize() if isinstance(weight, Codes) else weight, None)

    def norm(self, name: str) -> nn.Module:
        return _Norm(self.tensor(f"{name}.weight"), self.architecture.norm_eps)


class VulkanAttention(CachedAttention):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, start: int, mask: Any, scale: Any) -> Tensor:
        factor = scale * queries.shape[-1] ** 0.5  # the kernel always divides by the root of the head size
        return super().forward(queries if abs(factor - 1) < 1e-6 else queries * factor, keys, values, start, None, None)


def write_program(job: Job, target: Target, folder: Path) -> Iterator[dict[str, Any]]:
    load_kernels()
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    partitioner = VulkanPartitioner({"require_dynamic_shapes": True})
    yield write_whole(WholeModel(job, VulkanLayers, VulkanAttention), job, partitioner, folder)
