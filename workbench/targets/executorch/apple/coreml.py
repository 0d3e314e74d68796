"""Write a Core ML program: fp16, one token a call, with the cache as the model's state."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.targets.executorch.whole import WeightOnlyLayers, WholeModel, write_whole
from workbench.targets.job import Job
from workbench.targets.target import Target


class _HalfSafeNorm(nn.Module):
    """Divides by the largest value first: the square of anything over 256 overflows fp16, and activations get there."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.root_eps = nn.Buffer(gain), eps**0.5

    def forward(self, x: Tensor) -> Tensor:
        largest = x.abs().amax(-1, keepdim=True).clamp(min=self.root_eps)
        x, floor = x / largest, torch.full_like(largest, self.root_eps) / largest
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + floor * floor) * self.weight


class CoreMLLayers(WeightOnlyLayers):
    def norm(self, name: str) -> nn.Module:
        return _HalfSafeNorm(self.tensor(f"{name}.weight"), self.architecture.norm_eps)


class StateAttention(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        _, context, heads, size = shape
        self.keys, self.values = (nn.Buffer(torch.zeros(1, heads, context, size)) for _ in range(2))

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        self.keys[:, :, start] = keys.transpose(1, 2)
        self.values[:, :, start] = values.transpose(1, 2)
        sharing = (queries * scale).view(1, keys.shape[2], -1, keys.shape[3])  # the heads of one key act as its tokens
        scores = torch.where(mask, sharing @ self.keys.transpose(2, 3), torch.finfo(torch.float16).min)
        return (scores.softmax(-1) @ self.values).view(queries.shape)


def write_program(job: Job, target: Target, folder: Path) -> Iterator[dict[str, Any]]:
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS18)
    yield write_whole(
        WholeModel(job, CoreMLLayers, StateAttention), job, CoreMLPartitioner(compile_specs=specs), folder
    )
