"""The decoder's parts as XNNPACK runs them: with ExecuTorch's attention, and with everything else in the delegate."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.formats import Int
from workbench.methods.codes import Codes
from workbench.methods.stages import Linear, torchao_tensor
from workbench.model.architecture import Architecture
from workbench.model.caches import visible
from workbench.model.decoder import Block, Embed, Head, Rope
from workbench.recipe import EMBEDDING, HEAD
from workbench.targets.xnnpack import Lengths

Weights = Mapping[str, Tensor | Codes]  # by Hugging Face parameter name
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def packed_values(codes: Codes) -> Tensor:
    """XNNPACK's layout. For int4 that is two codes to a byte, offset by 8, with the first in the low half."""
    if not (isinstance(codes.format, Int) and codes.format.bits == 4):
        return codes.values
    offset = (codes.values + 8).view(torch.uint8)
    return offset[:, 0::2] | offset[:, 1::2] << 4


class DelegatedNorm(nn.Module):
    """RMSNorm with its mean as a matrix product, since XNNPACK has no reduction over the last axis."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = nn.Buffer(gain)
        self.average = nn.Buffer(torch.full((1, len(gain)), 1 / len(gain)))
        self.eps = nn.Buffer(torch.tensor([eps]))

    def forward(self, x: Tensor) -> Tensor:
        return x * F.linear(x * x, self.average, self.eps).rsqrt() * self.weight


class TanhGELU(nn.Module):
    """Spelled out, because the partitioner would put the exact GELU in its place."""

    def forward(self, x: Tensor) -> Tensor:
        slope = 2 * (2 / torch.pi) ** 0.5  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()


class QuantizedEmbedding(nn.Module):
    """Looks rows up in XNNPACK's own packing, so that a tied head can share the bytes."""

    def __init__(self, codes: Codes) -> None:
        super().__init__()
        self.limits = codes.format.limits
        self.values = nn.Buffer(packed_values(codes))
        self.scales = nn.Buffer(codes.scales if codes.format.group else codes.scales[:, 0])

    def forward(self, tokens: Tensor) -> Tensor:
        kernels, is_packed = torch.ops.quantized_decomposed, self.values.dtype == torch.uint8
        lookup = kernels.embedding_4bit if is_packed else kernels.embedding_byte
        rows = lookup.dtype(self.values, self.scales, None, *self.limits, tokens, dtype=torch.float32)
        # This kernel reads the high half of each byte first.
        return rows.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if is_packed else rows


class Products:
    """Where the first of several fused projections leaves its result for the others."""

    latest: Tensor


class Columns(nn.Module):
    """One projection's share of a fused product. The projection that runs first holds the fused layer."""

    def __init__(self, fused: nn.Module | None, columns: slice, products: Products) -> None:
        super().__init__()
        self.fused, self.columns, self.products = fused, columns, products

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            self.products.latest = self.fused(x)
        return self.products.latest[..., self.columns]


def fuse(weights: Weights) -> Weights:
    """Stack projections that read one input and have one format, so that they run as one product."""
    result = dict(weights)
    for fused, members in FUSED.items():
        for first in [name for name in weights if name.endswith(f".{members[0]}.weight")]:
            owner = first.removesuffix(f".{members[0]}.weight")
            if len({getattr(weights[f"{owner}.{member}.weight"], "format", None) for member in members}) > 1:
                continue
            for role in ("weight", "bias") if f"{owner}.{members[0]}.bias" in weights else ("weight",):
                stack: list[Any] = [result.pop(f"{owner}.{member}.{role}") for member in members]
                result[f"{owner}.{fused}.{role}"] = (
                    Codes.concatenate(stack) if isinstance(stack[0], Codes) else torch.cat(stack)
                )
    return result


class ExportLayers:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture, self.weights = architecture, weights
        self._products = Products()

    def _tensor(self, name: str) -> Tensor:
        tensor = self.weights[name]
        assert isinstance(tensor, Tensor)
        return tensor

    def linear(self, name: str) -> nn.Module:
        if f"{name}.weight" in self.weights:
            return self._linear(name)
        owner, _, projection = name.rpartition(".")
        fused, members = next((fused, members) for fused, members in FUSED.items() if projection in members)
        shapes = self.architecture.matrices()
        widths = [shapes[f"{owner}.{member}"][0] for member in members]
        index = members.index(projection)
        columns = slice(sum(widths[:index]), sum(widths[: index + 1]))
        return Columns(None if index else self._linear(f"{owner}.{fused}"), columns, self._products)

    def _linear(self, name: str) -> nn.Module:
        weight = self.weights[f"{name}.weight"]
        bias = self._tensor(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return Linear(torchao_tensor(weight, int8_activations=True) if isinstance(weight, Codes) else weight, bias)

    def embedding(self, name: str) -> nn.Module:
        weight = self.weights[f"{name}.weight"]
        return QuantizedEmbedding(weight) if isinstance(weight, Codes) else nn.Embedding.from_pretrained(weight)

    def norm(self, name: str) -> nn.Module:
        return DelegatedNorm(self._tensor(f"{name}.weight"), self.architecture.norm_eps)


class _CustomCache:
    """One call's view of a KV cache, for ExecuTorch's `update_cache` and `custom_sdpa`."""

    def __init__(self, keys: Tensor, values: Tensor, start: int, mask: Tensor | None) -> None:
        self.keys, self.values, self.start, self.mask = keys, values, start, mask

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        llama = torch.ops.llama
        llama.update_cache(keys, self.keys, self.start)
        llama.update_cache(values, self.values, self.start)
        return llama.custom_sdpa(queries, self.keys, self.values, self.start, self.mask, 0.0, self.mask is None, scale)


class Piece(nn.Module):
    """A part of the program. It reads and writes named tensors, by which the pieces are joined."""

    reads: list[str]
    writes: list[str]
    uses_length = False  # whether any operator takes the number of tokens as an argument


def _signals(architecture: Architecture, kind: int, lengths: Lengths) -> list[str]:
    """What the first piece computes once for all the blocks of one attention kind."""
    window = architecture.attention_kinds[kind].window
    return [f"cos{kind}", f"sin{kind}"] + ([f"mask{kind}"] if window and window < lengths.context else [])


class EmbedPiece(Piece):
    uses_length = True

    def __init__(self, architecture: Architecture, layers: ExportLayers, lengths: Lengths) -> None:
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
    def __init__(self, architecture: Architecture, layers: ExportLayers, lengths: Lengths, name: str) -> None:
        super().__init__()
        self.block, self.is_last = Block(architecture, name, layers), name == architecture.blocks[-1]
        if architecture.activation == "gelu_pytorch_tanh":
            self.block.mlp.activation = TanhGELU()
        self.reads = ["hidden", "position", *_signals(architecture, architecture.attention_kind(name), lengths)]
        self.writes = ["last" if self.is_last else "hidden"]  # a runner samples from the last token only
        shape = (1, lengths.context, architecture.kv_heads, architecture.head_dim)
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        start: Any = position.item()
        torch._check(start >= 0)
        torch._check(start < self.keys.shape[1])
        cache = _CustomCache(self.keys, self.values, start, mask)
        return self.block(x, cache, Rope(cos, sin), last_only=self.is_last)


class HeadPiece(Piece):
    def __init__(self, architecture: Architecture, layers: ExportLayers) -> None:
        super().__init__()
        self.head, self.reads, self.writes = Head(architecture, layers), ["last"], ["logits"]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x.view(1, -1))


def build_piece(architecture: Architecture, part: str, weights: Weights, lengths: Lengths) -> Piece:
    layers = ExportLayers(architecture, weights)
    if part == EMBEDDING:
        return EmbedPiece(architecture, layers, lengths)
    return HeadPiece(architecture, layers) if part == HEAD else BlockPiece(architecture, layers, lengths, part)


def example_inputs(
    architecture: Architecture, names: list[str], lengths: Lengths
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
