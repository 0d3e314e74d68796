"""The decoder cut into pieces that are lowered apart and joined by named tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.llama_kind import LlamaKind
from workbench.recipes.plan import Plan
from workbench.targets.executorch.attention import FloatAttention, Int8Attention, OneCall
from workbench.targets.executorch.decoder import Block, Embed, Head, Rope, visible
from workbench.targets.executorch.layers import ExportLayers, TanhGELU, Weights
from workbench.targets.target import Lengths


class Piece(nn.Module):
    """A part of the program. It reads and writes named tensors, by which the pieces are joined."""

    reads: list[str]
    writes: list[str]
    uses_length = False  # whether any operator takes the number of tokens as an argument


def _signals(architecture: LlamaKind, kind: int, lengths: Lengths) -> list[str]:
    """What the first piece computes once for all the blocks of one attention kind."""
    window = architecture.attention_kinds[kind].window
    return [f"cos{kind}", f"sin{kind}"] + ([f"mask{kind}"] if window and window < lengths.context else [])


class EmbedPiece(Piece):
    uses_length = True

    def __init__(self, architecture: LlamaKind, layers: ExportLayers, lengths: Lengths) -> None:
        super().__init__()
        self.embed, self.kinds, self.context = (
            Embed(architecture, layers),
            architecture.attention_kinds,
            lengths.context,
        )
        signals = [name for kind in range(len(self.kinds)) for name in _signals(architecture, kind, lengths)]
        self.reads, self.writes = ["tokens", "position"], ["hidden", *signals]

    def forward(self, tokens: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        positions = position + torch.arange(tokens.shape[1])
        outputs = [self.embed(tokens)]
        for index, kind in enumerate(self.kinds):
            rope = Rope.at(positions, kind)
            outputs += [rope.cos, rope.sin]
            if f"mask{index}" in self.writes:
                outputs.append(
                    torch.where(visible(positions, torch.arange(self.context), kind.window), 0.0, -torch.inf)
                )
        return tuple(outputs)


class BlockPiece(Piece):
    def __init__(self, architecture: LlamaKind, layers: ExportLayers, lengths: Lengths, name: str) -> None:
        super().__init__()
        self.block, self.is_last = Block(architecture, name, layers), name == layers.plan.architecture.blocks[-1]
        if architecture.activation == "gelu_pytorch_tanh":
            self.block.mlp.activation = TanhGELU()
        self.reads = ["hidden", "position", *_signals(architecture, architecture.attention_kind(name), lengths)]
        self.writes = ["last" if self.is_last else "hidden"]  # a runner samples from the last token only
        kind = Int8Attention if layers.plan.recipe.kv_cache else FloatAttention
        self.context, self.cache = (
            lengths.context,
            kind((1, lengths.context, architecture.kv_heads, architecture.head_dim)),
        )

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        start: Any = position.item()
        torch._check(start >= 0)
        torch._check(start < self.context)
        return self.block(x, OneCall(self.cache, start, mask), Rope(cos, sin), last_only=self.is_last)


class HeadPiece(Piece):
    def __init__(self, architecture: LlamaKind, layers: ExportLayers) -> None:
        super().__init__()
        self.head, self.reads, self.writes = Head(architecture, layers), ["last"], ["logits"]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x.view(1, -1))


def build_piece(plan: Plan, part: str, weights: Weights, lengths: Lengths) -> Piece:
    architecture, layers = plan.architecture.llama, ExportLayers(plan, weights)
    if part == EMBEDDING:
        return EmbedPiece(architecture, layers, lengths)
    return HeadPiece(architecture, layers) if part == HEAD else BlockPiece(architecture, layers, lengths, part)


def example_inputs(
    architecture: LlamaKind, names: list[str], lengths: Lengths
) -> tuple[tuple[Tensor, ...], tuple[dict[int, Any] | None, ...]]:
    """Inputs to trace with, and which axis of each holds the tokens."""
    count, varying = lengths.prefill, torch.export.Dim("tokens", min=1, max=lengths.prefill)
    examples = {
        "tokens": (torch.zeros(1, count, dtype=torch.long), {1: varying}),
        "position": (torch.zeros(1, dtype=torch.long), None),
        "hidden": (torch.zeros(1, count, architecture.width), {1: varying}),
        "last": (torch.zeros(1, 1, architecture.width), None),
        "cos": (torch.zeros(count, 1, architecture.head_dim), {0: varying}),
        "sin": (torch.zeros(count, 1, architecture.head_dim), {0: varying}),
        "mask": (torch.zeros(count, lengths.context), {0: varying}),
    }
    inputs, axes = zip(*(examples[name.rstrip("0123456789")] for name in names), strict=True)
    return inputs, axes
