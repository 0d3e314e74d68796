"""Attention's one seam. Exported programs bring their own cache; these serve PyTorch."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_MASKED_AT_ONCE = 512  # queries


class Cache(Protocol):
    start: int  # the position of the next token

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Remember these keys and values, and attend to the past. All are [B, T, H, E]."""
        ...


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which key positions [S] each query position [T] may see: [T, S]."""
    seen = queries[:, None] >= keys
    return seen & (queries[:, None] - window < keys) if window else seen


class NoCache:
    """Whole sequences in one call."""

    def __init__(self, window: int | None) -> None:
        self.window, self.start = window, 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        new, total = queries.shape[1], keys.shape[1]
        unwindowed = total <= (self.window or total)
        is_causal = unwindowed and new == total
        if is_causal or (unwindowed and new == 1):
            return _attend(queries, keys, values, scale, None, is_causal)
        positions, outputs = torch.arange(total, device=keys.device), []
        for start in range(total - new, total, _MASKED_AT_ONCE):  # so that no mask is the context squared
            stop = start + _MASKED_AT_ONCE
            seen = slice(max(0, start + 1 - (self.window or total)), stop)
            mask = visible(positions[start:stop], positions[seen], self.window)
            asking = queries[:, start - total + new : stop - total + new]
            outputs.append(_attend(asking, keys[:, seen], values[:, seen], scale, mask))
        return torch.cat(outputs, 1)


class KVCache(NoCache):
    """A sequence of up to `context` tokens, in several calls."""

    def __init__(self, window: int | None, context: int) -> None:
        super().__init__(window)
        self.context = context

    def remember(self, keys: Tensor, values: Tensor) -> None:
        batch, new, heads, size = keys.shape
        if self.start == 0:
            self.past = keys.new_empty(2, batch, heads, self.context, size).transpose(2, 3)
        self.past[:, :, self.start : self.start + new] = torch.stack([keys, values])
        self.start += new

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        self.remember(keys, values)
        return super().attend(queries, self.past[0, :, : self.start], self.past[1, :, : self.start], scale)


class Branching:
    """A tree of sequences that share their beginnings, laid out depth first. A token sees its ancestors.

    `ends` [T] is where each token's descendants end.
    """

    def __init__(self, window: int | None, positions: Tensor, ends: Tensor) -> None:
        self.window, self.positions, self.ends, self.start = window, positions, ends, 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if self.positions[-1] == len(self.positions) - 1:  # no branches, so no need of a mask
            return NoCache(self.window).attend(queries, keys, values, scale)
        return _attend(queries, keys, values, scale, self.mask())

    def mask(self) -> Tensor:
        order = torch.arange(len(self.positions), device=self.positions.device)
        mask = visible(order, order, None) & (order[:, None] < self.ends)
        return mask & visible(self.positions, self.positions, self.window) if self.window else mask


class EndToEnd:
    """Separate runs of tokens in one row, each with its own cache. Unlike a batch, it needs no padding."""

    def __init__(self, caches: Sequence[Cache], sizes: list[int]) -> None:
        self.caches, self.sizes, self.start = caches, sizes, 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        runs = zip(self.caches, *(x.split(self.sizes, 1) for x in (queries, keys, values)), strict=True)
        return torch.cat([cache.attend(q, k, v, scale) for cache, q, k, v in runs], 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool = False) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True).transpose(
        1, 2
    )
