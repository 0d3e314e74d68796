"""The decoder's layers as exported programs run them: fused, and inside the delegate wherever it can take them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.formats import Int
from workbench.formats.codes import Codes
from workbench.model.architecture import HEAD, part_of
from workbench.model.llama_kind import LlamaKind
from workbench.recipes.plan import Plan
from workbench.stages.hadamard import hadamard_matrix
from workbench.stages.layers import Adapted, Linear, Table
from workbench.stages.quantized import PreparedLayers, torchao_tensor
from workbench.targets.executorch import vectors
from workbench.targets.executorch.xnnpack import DENSE_HADAMARD

Weights = Mapping[str, Tensor | Codes]  # by Hugging Face parameter name
BRIDGE = "bridge.weight"


def packed_values(codes: Codes) -> Tensor:
    """XNNPACK's layout. For int4 that is two codes to a byte, offset by 8, with the first in the low half."""
    if not (isinstance(codes.format, Int) and codes.format.bits == 4):
        return codes.values
    offset = (codes.values + 8).view(torch.uint8)
    return offset[:, 0::2] | offset[:, 1::2] << 4


def unpacked_values(packed: Tensor) -> Tensor:
    if packed.dtype != torch.uint8:
        return packed
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8) - 8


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


class BlockHadamard(nn.Module):
    def __init__(self, block: int, shape: tuple[int, ...], has_kernel: bool) -> None:
        super().__init__()
        self.block, self.shape, self.inner = block, shape, min(block, DENSE_HADAMARD)
        self.matrix = None if has_kernel and block > self.inner else nn.Buffer(hadamard_matrix(self.inner).clone())
        is_split = self.matrix is not None and block > self.inner  # into a Kronecker product of two
        self.outer = nn.Buffer(hadamard_matrix(block // self.inner).clone()) if is_split else None

    def forward(self, x: Tensor) -> Tensor:
        if self.matrix is None:
            return torch.ops.llama.fast_hadamard_transform(x.view(1, -1, self.block)).view(self.shape)
        mixed = F.linear(x.view(1, -1, self.inner), self.matrix)
        if self.outer is not None:
            across = mixed.view(-1, len(self.outer), self.inner).transpose(1, 2).reshape(1, -1, len(self.outer))
            mixed = F.linear(across, self.outer).view(-1, self.inner, len(self.outer)).transpose(1, 2).contiguous()
        return mixed.view(self.shape)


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


def fusions(plan: Plan, part: str) -> dict[str, list[str]]:
    """Layers that read one input and have one format run as one product. Its name comes from the first of them."""
    groups = (group for group in plan.architecture.groups if group[1:] and part_of(group[0]) == part)
    return {
        f"{group[0]}.fused": [*group]
        for group in groups
        if len({(plan.schemes[layer], plan.architecture.has_bias(layer)) for layer in group}) == 1
    }


def _fuse(weights: Weights, fused_layers: dict[str, list[str]]) -> Weights:
    result = dict(weights)
    for fused, members in fused_layers.items():
        for role in ("weight", "bias") if f"{members[0]}.bias" in weights else ("weight",):
            stack: list[Any] = [result.pop(f"{member}.{role}") for member in members]
            result[f"{fused}.{role}"] = Codes.concatenate(stack) if isinstance(stack[0], Codes) else torch.cat(stack)
    return result


def part_weights(layers: PreparedLayers, part: str) -> Weights:
    plan, architecture = layers.plan, layers.architecture
    weights: dict[str, Tensor | Codes] = {}
    for layer in architecture.matrices(part):
        weights[f"{layer}.weight"] = layers.codes(layer) if plan.schemes[layer].weights else layers.weight(layer)
        if layer in plan.adapters:
            weights |= {name: layers.adapters[name] for name in (f"{layer}.A", f"{layer}.B")}
    for name in vectors(architecture, part):
        layer, _, role = name.rpartition(".")
        vector = layers.gain(layer) if role == "weight" else layers.bias(layer)
        assert vector is not None
        weights[name] = vector
    if part == HEAD and (bridge := layers.bridge()) is not None:
        weights[BRIDGE] = bridge
    return _fuse(weights, fusions(plan, part))


class ExportLayers:
    """XNNPACK's. Other backends change the parts that they need otherwise."""

    has_hadamard_kernel = True

    def __init__(self, plan: Plan, weights: Weights) -> None:
        self.plan, self.weights, self._products = plan, weights, defaultdict[str, Products](Products)

    @property
    def architecture(self) -> LlamaKind:
        return self.plan.architecture.llama

    def tensor(self, name: str) -> Tensor:
        tensor = self.weights[name]
        assert isinstance(tensor, Tensor)
        return tensor

    def linear(self, name: str) -> nn.Module:
        if f"{name}.A" in self.weights:
            return Adapted(self._base(name), *(self.factor(self.weights[f"{name}.{each}"]) for each in "AB"))
        return self._base(name)

    def factor(self, weight: Tensor | Codes) -> nn.Module:
        """Half of an adapter."""
        return self.quantized(weight, None) if isinstance(weight, Codes) else Linear(weight, None)

    def _base(self, name: str) -> nn.Module:
        if f"{name}.weight" in self.weights:
            return self._linear(name)
        fused, members = next(each for each in fusions(self.plan, part_of(name)).items() if name in each[1])
        widths, index = [self.plan.shapes[member][0] for member in members], members.index(name)
        columns = slice(sum(widths[:index]), sum(widths[: index + 1]))
        return Columns(None if index else self._linear(fused), columns, self._products[fused])

    def _linear(self, name: str) -> nn.Module:
        weight = self.weights[f"{name}.weight"]
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return self.quantized(weight, bias) if isinstance(weight, Codes) else Linear(weight, bias)

    def quantized(self, codes: Codes, bias: Tensor | None) -> nn.Module:
        return Linear(torchao_tensor(codes, int8_activations=True), bias)

    def embedding(self, name: str) -> nn.Module:
        weight = self.weights[f"{name}.weight"]
        return QuantizedEmbedding(weight) if isinstance(weight, Codes) else Table(weight)

    def norm(self, name: str) -> nn.Module:
        return DelegatedNorm(self.tensor(f"{name}.weight"), self.architecture.norm_eps)

    def online(self, site: str, shape: tuple[int, ...] | None = None) -> nn.Module:
        """`shape` is that of the activations there, if they are not our own decoder's."""
        if site == HEAD and BRIDGE in self.weights:
            return Linear(self.tensor(BRIDGE), None)
        if site not in self.plan.hadamards:
            return nn.Identity()
        shape = shape or ((1, self.architecture.width) if site == HEAD else self.architecture.shape_at(site))
        return BlockHadamard(self.plan.hadamards[site], shape, self.has_hadamard_kernel)
