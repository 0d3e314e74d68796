"""The decoder's parts as graphs for static ranges: every operator spelled out, and the cache as inputs and outputs.

A graph is traced once and takes any number of tokens, since no operator in it names a length.
S is the keys that a token can see, K the key-value heads and G the query heads for each of those.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from workbench.formats import Int
from workbench.formats.codes import Codes
from workbench.model.architecture import EMBEDDING
from workbench.stages.hadamard import hadamard_matrix
from workbench.stages.layers import Linear, Relayed, Table
from workbench.stages.quantized import PreparedLayers
from workbench.targets.executorch.decoder import Block, RMSNorm, Rope, build_part


class Product(nn.Module):
    """A linear layer that remembers its codes. Its bias is a sum of its own, so that it needs no derived scale."""

    def __init__(self, codes: Codes, bias: Tensor | None = None, layer: str | None = None) -> None:
        super().__init__()
        self.codes, self.layer, self.weight = codes, layer, nn.Buffer(codes.dequantize())
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        product = F.linear(x, self.weight)
        return product if self.bias is None else product + self.bias


class _Hadamard(nn.Module):
    def __init__(self, block: int, shape: tuple[int, ...], device: str) -> None:
        super().__init__()
        matrix, self.block, self.shape = hadamard_matrix(block, device), block, shape
        self.product = Product(Codes(Int(8), (127 * matrix.sign()).to(torch.int8), matrix[:, :1] / 127, None))

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.reshape(1, -1, self.block)).reshape(self.shape)


class _ScaledRows(nn.Module):
    """Codes and scales are looked up apart. One lookup would widen the whole table to 16 bits."""

    def __init__(self, codes: Codes) -> None:
        super().__init__()
        self.levels, self.scales = nn.Buffer(codes.values.float()), nn.Buffer(codes.scales)

    def forward(self, tokens: Tensor) -> Tensor:
        # With the tokens next to the last axis, Qualcomm's compiler gives later tokens the wrong scales.
        levels, scales = (F.embedding(tokens, table).unsqueeze(2) for table in (self.levels, self.scales))
        return (levels * scales).flatten(2)


class _SiLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()


class _GraphLayers(Relayed):
    def __init__(self, base: PreparedLayers) -> None:
        super().__init__(base)
        self.plan, self.codes = base.plan, base.codes

    def linear(self, name: str) -> nn.Module:
        if self.plan.schemes[name].weights:
            return Product(self.codes(name), self.bias(name), name)
        return Linear(self.weight(name), self.bias(name))

    def embedding(self, name: str) -> nn.Module:
        return _ScaledRows(self.codes(name)) if self.plan.schemes[name].weights else Table(self.weight(name))

    def norm(self, name: str) -> nn.Module:
        return RMSNorm(self.gain(name), self.architecture.llama.norm_eps)

    def online(self, site: str) -> nn.Module:
        if site not in self.hadamards:
            return super().online(site)
        return _Hadamard(self.hadamards[site], self.architecture.llama.shape_at(site), self.device)


class _OpenCache:
    def __init__(self, mask: Tensor, keys: Tensor, values: Tensor) -> None:
        self.mask, self.keys, self.values = mask, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        heads, size = keys.shape[2:]
        sharing = queries.shape[2] // heads
        self.new = keys.permute(0, 2, 3, 1), values.permute(0, 2, 1, 3)
        keys, values = torch.cat([self.keys, self.new[0]], 3), torch.cat([self.values, self.new[1]], 2)
        # The heads that share a key go through one product, so that the cache is never repeated.
        scores = (queries * scale).permute(0, 2, 1, 3).reshape(1, heads, -1, size) @ keys  # [1, K, G * T, S]
        weights = (scores.flatten(0, 1).unflatten(1, (sharing, -1)) + self.mask).softmax(-1)
        mixed = weights.flatten(1, 2).unsqueeze(0) @ values
        return mixed.reshape(1, heads * sharing, -1, size).permute(0, 2, 1, 3)


class _OpenBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        if isinstance(block.mlp.activation, nn.SiLU):
            block.mlp.activation = _SiLU()

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`mask` [1, 1, T, S] is added. Keys are [1, K, E, S - T] and values [1, K, S - T, E]. Returns the new ones."""
        cache = _OpenCache(mask, keys, values)
        return self.block(hidden, cache, Rope(cos, sin)), *cache.new


def trace_part(layers: PreparedLayers, part: str) -> tuple[fx.GraphModule, dict[str, Product]]:
    """The part's graph, and its quantized products by the name of their weight in it."""
    a, module = layers.architecture.llama, build_part(layers.architecture.llama, part, _GraphLayers(layers))
    new, past = 3, 2
    shapes: list[tuple[int, ...]] = [(1, new) if part == EMBEDDING else (1, new, a.width)]
    if isinstance(module, Block):
        module = _OpenBlock(module)
        shapes += [(new, 1, a.head_dim)] * 2 + [(1, 1, new, past + new)]
        shapes += [(1, a.kv_heads, a.head_dim, past), (1, a.kv_heads, past, a.head_dim)]
    dtype = torch.int32 if part == EMBEDDING else torch.float32
    inputs = tuple(torch.zeros(shape, dtype=dtype, device=layers.device) for shape in shapes)
    with torch.no_grad():
        graph = torch.export.export(module, inputs, strict=False).module(check_guards=False)
    graph._forward_pre_hooks.clear()  # they would hold it to the traced lengths
    _lift_scalars(graph, layers.device)
    return graph, {f"{name}.weight": each for name, each in module.named_modules() if isinstance(each, Product)}


def _lift_scalars(graph: fx.GraphModule, device: str) -> None:
    """A factor has to be a tensor to get a range."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        if not isinstance(factor := node.args[1], fx.Node):
            graph.register_buffer(name := f"{node.name}_factor", tensor := torch.tensor([float(factor)], device=device))
            with graph.graph.inserting_before(node):
                node.update_arg(1, constant := graph.graph.get_attr(name))
            constant.meta["val"] = node.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
    graph.recompile()
