"""The KV cache of an exported program, on ExecuTorch's own attention kernels. Tensors are [1, T, H, E]."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.targets.executorch.decoder import visible

Held = tuple[Tensor, ...]  # keys or values: floats alone, or int8 codes with their zero points and scales


class Ring(NamedTuple):
    """One call's use of a cache that holds only a window W. A token's slot is its position modulo W.

    Attention reads the old slots followed by the new tokens, so a call can have any length.
    """

    mask: Tensor  # [T, W + T]
    new: Tensor  # [T], the new tokens' places among those
    slots: Tensor  # [1, T]


def additive(seen: Tensor) -> Tensor:
    return torch.where(seen, 0.0, -torch.inf)


def ring_at(positions: Tensor, window: int) -> Ring:
    before, positions = positions.view(-1)[:1] - 1, positions.view(-1)
    held = before - (before + window - torch.arange(window)) % window  # each slot's position, or below 0
    keys = torch.cat([held, positions])
    mask = additive(visible(positions, keys, window) & (keys >= 0))
    return Ring(mask, positions - before + (window - 1), (positions % window).view(1, -1))


def quantize(x: Tensor) -> Held:
    """Per token and head."""
    kernels = torch.ops.quantized_decomposed
    scales, zeros = kernels.choose_qparams_per_token_asymmetric(x, torch.int8)
    return kernels.quantize_per_token(x, scales, zeros, -128, 127, torch.int8), zeros.to(torch.int8), scales.float()


def empty_cache(shape: tuple[int, ...], is_int8: bool) -> Held:
    if not is_int8:
        return (torch.zeros(shape),)
    by_head = (*shape[:-1], 1)
    return torch.zeros(shape, dtype=torch.int8), torch.zeros(by_head, dtype=torch.int8), torch.zeros(by_head)


class Cache(nn.Module):
    """Of one layer's keys, or of its values. A call stores the new ones, and gives all that attention reads."""

    def __init__(self, shape: tuple[int, ...], is_int8: bool) -> None:
        super().__init__()
        self.is_int8 = is_int8
        for index, tensor in enumerate(empty_cache(shape, is_int8)):
            self.register_buffer(f"held{index}", tensor)

    def forward(self, x: Tensor, start: int, ring: Ring | None) -> Held:
        llama, read = torch.ops.llama, []
        for new, held in zip(quantize(x) if self.is_int8 else [x], self.buffers(), strict=True):
            read.append(both := torch.cat([held, new], 1) if ring else held)
            if ring:  # taken from `both`, so that no reordering can put this write before that read
                llama.update_cache_with_indices(both.index_select(1, ring.new), held, 0, ring.slots)
            else:
                llama.update_cache(new, held, start)
        return tuple(read)


def attend(queries: Tensor, keys: Held, values: Held, start: int, mask: Tensor | None, scale: float | None) -> Tensor:
    llama, options = torch.ops.llama, (start, mask, 0.0, mask is None, scale)
    if len(keys) == 1:
        return llama.custom_sdpa(queries, *keys, *values, *options)
    codes, *grid = quantize(queries)
    return llama.custom_quantized_sdpa(codes, keys[0], values[0], *options, *grid, *keys[1:], *values[1:])


def attend_plainly(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """Without the fused kernel. Heads that share a key take turns, so that no reshape has two lengths to infer."""
    (_, _, heads, size), kv_heads, outputs = queries.shape, keys.shape[2], []
    keys, values = keys.view(-1, kv_heads, size).permute(1, 2, 0), values.view(-1, *values.shape[2:]).transpose(0, 1)
    for each in (queries * scale).view(-1, kv_heads, heads // kv_heads * size).transpose(0, 1).split(size, -1):
        scores = torch.bmm(each, keys)
        scores = (scores * (1 / cap)).tanh() * cap if cap else scores
        outputs.append(torch.bmm((scores + mask).softmax(-1), values))
    return torch.cat(outputs, -1).transpose(0, 1).contiguous().view(1, -1, heads, values.shape[2])


class CachedAttention(nn.Module):
    def __init__(self, shape: tuple[int, ...], is_int8: bool = False) -> None:
        super().__init__()
        self.keys, self.values = Cache(shape, is_int8), Cache(shape, is_int8)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: int, mask: Tensor | Ring | None, scale: float | None
    ) -> Tensor:
        ring, mask = (mask, mask.mask) if isinstance(mask, Ring) else (None, mask)
        return attend(queries, self.keys(keys, start, ring), self.values(values, start, ring), start, mask, scale)


@dataclass
class OneCall:
    """One call's view of the cache, as the decoder expects it."""

    attention: nn.Module
    start: int
    mask: Tensor | Ring | None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return self.attention(queries, keys, values, self.start, self.mask, scale)
