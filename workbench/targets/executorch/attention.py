"""The KV cache of an exported program, on ExecuTorch's own attention kernels. Tensors are [1, T, H, E]."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


class FloatAttention(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: int, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        llama = torch.ops.llama
        llama.update_cache(keys, self.keys, start)
        llama.update_cache(values, self.values, start)
        return llama.custom_sdpa(queries, self.keys, self.values, start, mask, 0.0, mask is None, scale)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, zero points and scales, per token and head."""
    kernels = torch.ops.quantized_decomposed
    scales, zeros = kernels.choose_qparams_per_token_asymmetric(x, torch.int8)
    return kernels.quantize_per_token(x, scales, zeros, -128, 127, torch.int8), zeros.to(torch.int8), scales.float()


class _Int8Cache(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.codes = nn.Buffer(torch.zeros(shape, dtype=torch.int8))
        self.zeros = nn.Buffer(torch.zeros(*shape[:-1], 1, dtype=torch.int8))
        self.scales = nn.Buffer(torch.zeros(*shape[:-1], 1))

    def forward(self, x: Tensor, start: int) -> tuple[Tensor, ...]:
        held = self.codes, self.zeros, self.scales
        for new, cache in zip(_quantize(x), held, strict=True):
            torch.ops.llama.update_cache(new, cache, start)
        return held


class Int8Attention(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.keys, self.values = _Int8Cache(shape), _Int8Cache(shape)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: int, mask: Tensor | None, scale: float
    ) -> Tensor:
        q, k, v = _quantize(queries), self.keys(keys, start), self.values(values, start)
        kernel = torch.ops.llama.custom_quantized_sdpa
        return kernel(q[0], k[0], v[0], start, mask, 0.0, mask is None, scale, *q[1:], *k[1:], *v[1:])


@dataclass
class OneCall:
    """One call's view of the cache, as the decoder expects it."""

    attention: nn.Module
    start: int
    mask: Tensor | None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return self.attention(queries, keys, values, self.start, self.mask, scale)
