"""The pieces of a model of the Llama kind, from our own decoder. They need no import of transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.architecture import EMBEDDING, HEAD
from workbench.targets.executorch.attention import CachedAttention, OneCall, Ring, ring_at
from workbench.targets.executorch.decoder import Block, Embed, Head, Rope
from workbench.targets.executorch.layers import ExportLayers, TanhGELU, Weights
from workbench.targets.executorch.xnnpack.pieces import INPUTS, Pieces, Signal, first_position


class _EmbedPiece(nn.Module):
    """It also computes, once, what all the blocks of each attention kind share."""

    def __init__(self, layers: ExportLayers, rings: list[int | None]) -> None:
        super().__init__()
        self.embed, self.kinds, self.rings = (
            Embed(layers.architecture, layers),
            layers.architecture.attention_kinds,
            rings,
        )

    def forward(self, tokens: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        positions = position + torch.arange(tokens.shape[1])
        outputs = [self.embed(tokens)]
        for kind, size in zip(self.kinds, self.rings, strict=True):
            rope = Rope.at(positions, kind)
            outputs += [rope.cos, rope.sin, *(ring_at(positions, size) if size else ())]
        return tuple(outputs)


class _BlockPiece(nn.Module):
    def __init__(self, layers: ExportLayers, name: str, context: int, ring: int | None) -> None:
        super().__init__()
        a, plan = layers.architecture, layers.plan
        self.block, self.is_last, self.context = Block(a, name, layers), name == plan.architecture.blocks[-1], context
        if a.activation == "gelu_pytorch_tanh":
            self.block.mlp.activation = TanhGELU()
        self.cache = CachedAttention((1, ring or context, a.kv_heads, a.head_dim), bool(plan.recipe.kv_cache))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, *ring: Tensor) -> Tensor:
        call = OneCall(self.cache, first_position(position, self.context), Ring(*ring) if ring else None)
        return self.block(x, call, Rope(cos, sin), last_only=self.is_last)


class _HeadPiece(Head):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.view(1, -1))


class LlamaPieces(Pieces):
    @property
    def _rings(self) -> list[int | None]:
        return [self.ring_size(kind.window) for kind in self.plan.architecture.llama.attention_kinds]

    def _of_kind(self, kind: int) -> list[Signal]:
        size, ring = self.plan.architecture.llama.head_dim, self._rings[kind]
        signals = [Signal(f"{name}{kind}", lambda count: (count, 1, size)) for name in ("cos", "sin")]
        if ring:
            signals += [
                Signal(f"mask{kind}", lambda count: (count, count + ring)),
                Signal(f"new{kind}", lambda count: (count,), torch.long),
                Signal(f"slots{kind}", lambda count: (1, count), torch.long),
            ]
        return signals

    def reads(self, part: str) -> list[Signal]:
        a = self.plan.architecture.llama
        if part in (EMBEDDING, HEAD):
            return INPUTS if part == EMBEDDING else [Signal("last", lambda _: (1, 1, a.width))]
        return [Signal("hidden", lambda count: (1, count, a.width)), INPUTS[1], *self._of_kind(a.attention_kind(part))]

    def writes(self, part: str) -> list[str]:
        if part == EMBEDDING:
            return ["hidden", *(each.name for kind in range(len(self._rings)) for each in self._of_kind(kind))]
        # A runner samples from the last token only.
        return [{HEAD: "logits", self.plan.architecture.blocks[-1]: "last"}.get(part, "hidden")]

    def graph(self, part: str) -> Any:
        a = self.plan.architecture.llama
        role = part if part in (EMBEDDING, HEAD) else (a.attention_kind(part), self.writes(part))
        return role, a.model_dump(exclude={"layer_kinds"})

    def build(self, part: str, weights: Weights) -> nn.Module:
        layers = ExportLayers(self.plan, weights)
        if part in (EMBEDDING, HEAD):
            return _EmbedPiece(layers, self._rings) if part == EMBEDDING else _HeadPiece(layers.architecture, layers)
        return _BlockPiece(layers, part, self.lengths.context, self._rings[layers.architecture.attention_kind(part)])

    def uses_length(self, part: str) -> bool:
        return part == EMBEDDING

    def rewinds_within(self) -> int:
        return min(size or self.lengths.context for size in self._rings)
