"""Attention's one seam. Exported programs bring their own cache; these two serve PyTorch."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Cache(Protocol):
    start: int  # the position of the next token

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Remember these keys and values, and attend to the past. All are [B, T, H, E]."""
        ...


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which key positions [S] each query position [T] may see: [T, S]."""
    distance = queries[:, None] - keys[None, :]
    return (distance >= 0) & (distance < window) if window else distance >= 0


class NoCache:
    """Whole sequences in one call."""

    def __init__(self, window: int | None) -> None:
        self.window, self.start = window, 0

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        new, total = queries.shape[1], keys.shape[1]
        unwindowed = total <= (self.window or total)
        is_causal = unwindowed and new == total
        positions = torch.arange(total, device=keys.device)
        mask = None if is_causal or (unwindowed and new == 1) else visible(positions[-new:], positions, self.window)
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2)


class KVCache(NoCache):
    """A sequence of up to `context` tokens, in several calls."""

    def __init__(self, window: int | None, context: int) -> None:
        super().__init__(window)
        self.context = context

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        batch, new, heads, size = keys.shape
        if self.start == 0:
            self.past = keys.new_empty(2, batch, heads, self.context, size).transpose(2, 3)
        self.past[:, :, self.start : self.start + new] = torch.stack([keys, values])
        self.start += new
        return super().attend(queries, self.past[0, :, : self.start], self.past[1, :, : self.start], scale)
