"""The PT2E flow, one part at a time: prepare_pt2e, calibration, and convert_pt2e. Weights keep their own codes."""

import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from workbench.base.progress import track
from workbench.formats import Static
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.model.llama_kind import LlamaKind
from workbench.model.protocols import Runnable, Tree, Whole
from workbench.stages.quantized import PreparedLayers
from workbench.targets.executorch.decoder import Rope, visible
from workbench.targets.executorch.qnn.graphs import Product, trace_part
from workbench.targets.executorch.qnn.quantizer import HTPQuantizer, MinMaxObserver

Ranges = dict[str, dict[str, list[float]]]  # by part and tensor: the least and the most
Past = tuple[Tensor, Tensor]
MASKED, _QUERIES_AT_ONCE = -1e30, 512
_HEADROOM = 1.5  # other text goes beyond the calibration text's extremes, and 16 bits can spare half a bit


def _free_earlier_graphs(architecture: LlamaKind) -> None:
    """torch and torchao remember the device of every graph that they have seen, and so keep its float weights."""
    from torch.ao.quantization.fx.utils import assert_and_get_unique_device
    from torchao.utils import _assert_and_get_unique_device

    assert_and_get_unique_device.cache_clear()
    _assert_and_get_unique_device.cache_clear()
    if architecture.width > 1024:  # graphs are cycles; small ones can wait for the collector
        gc.collect()


def _prepare(layers: PreparedLayers, part: str) -> tuple[fx.GraphModule, dict[str, Product]]:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    _free_earlier_graphs(layers.architecture.llama)
    plan, (graph, products) = layers.plan, trace_part(layers, part)
    assert plan.static
    cache = plan.recipe.kv_cache if isinstance(plan.recipe.kv_cache, Static) else plan.static
    if part in (EMBEDDING, HEAD):  # 8 bits cannot hold logits
        return prepare_pt2e(graph, HTPQuantizer(16, 16, 1, products)), products
    gain = plan.architecture.llama.attention_of(part).rope_gain
    return prepare_pt2e(graph, HTPQuantizer(plan.static.bits, cache.bits, gain, products)), products


def _observers(graph: fx.GraphModule) -> dict[str, MinMaxObserver]:
    """By the first tensor that each one watches."""
    first: dict[nn.Module, str] = {}
    for node in graph.graph.nodes:
        if node.op == "call_module" and isinstance(observer := graph.get_submodule(node.target), MinMaxObserver):
            first.setdefault(observer, node.args[0].name)
    return {name: observer for observer, name in first.items()}


def _range_of(graph: fx.GraphModule, node: fx.Node) -> list[float]:
    """Of a tensor, or of an observer's node."""
    observer = graph.get_submodule(str((node if node.op == "call_module" else next(iter(node.users))).target))
    return [observer.min_val.item(), observer.max_val.item()]  # type: ignore[operator]


@torch.no_grad()
def calibrate_ranges(layers: PreparedLayers, tokens: Tensor, description: str) -> Ranges:
    """Also gives each linear layer's "<layer>.input" and "<layer>.output", for diagnosis."""
    architecture, ranges, depth = layers.architecture, Ranges(), 0.0
    windows = list(tokens.to(layers.device).split(1))
    for part in track(architecture.parts, description, "block"):
        graph, products = _prepare(layers, part)
        run = _wrap(architecture.llama, part, graph)
        for index, x in enumerate(windows):
            output = run(x)
            windows[index] = x if part == HEAD else output  # logits are large, and nothing reads them
        observers = _observers(graph)
        for name, observer in observers.items():
            if observer.quant_max > 255 and not name.endswith(("weight", "bias", "factor", "scales")):
                observer.min_val *= _HEADROOM
                observer.max_val *= _HEADROOM
        found = ranges[part] = {name: [each.min_val.item(), each.max_val.item()] for name, each in observers.items()}
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
            if layer := products[node.args[1].target].layer:
                found |= {f"{layer}.input": _range_of(graph, node.args[0]), f"{layer}.output": _range_of(graph, node)}
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.softmax.int):
            depth = max(depth, found["matmul"][1] - _range_of(graph, node.args[0])[0])
    for block in architecture.blocks:  # one mask serves every block, and must take any score to the end of its range
        ranges[block]["mask"] = [-depth, 0.0]
    return ranges


class StaticBlock(nn.Module):
    """A block's graph, for any number of tokens."""

    def __init__(self, architecture: LlamaKind, name: str, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph, self.kind = graph, architecture.attention_of(name)
        self.no_past = (1, architecture.kv_heads, architecture.head_dim, 0)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.read(each)[0] for each in x.split(1)])

    def read(self, x: Tensor, past: Past | None = None, tree: Tree | None = None) -> tuple[Tensor, Past]:
        """One sequence [1, T, D], after those tokens' keys and values, or one tree."""
        keys, values = past or (x.new_zeros(self.no_past), x.new_zeros(self.no_past).mT)
        order, outputs = range(keys.shape[3] + x.shape[1]), []
        positions = torch.tensor(tree.positions if tree else order, device=x.device)
        new, ancestors = positions[keys.shape[3] :], tree.mask(str(x.device)) if tree and tree.has_branches else None
        rope = Rope.at(new, self.kind)
        for start in range(0, len(new), _QUERIES_AT_ONCE):  # the graph holds every score of a call
            chunk = slice(start, start + _QUERIES_AT_ONCE)
            seen = visible(new[chunk], positions, self.kind.window)
            seen = seen if ancestors is None else seen & ancestors[chunk]
            mask = torch.where(seen[:, : keys.shape[3] + len(seen)], 0.0, MASKED)[None, None]
            output, *more = self.graph(x[:, chunk], rope.cos[chunk], rope.sin[chunk], mask, keys, values)
            keys, values = torch.cat([keys, more[0]], 3), torch.cat([values, more[1]], 2)
            outputs.append(output)
        return torch.cat(outputs, 1), (keys, values)


class _Rows(nn.Module):
    """The graph of the embedding or the head, for inputs with any leading axes."""

    def __init__(self, graph: fx.GraphModule, own_axes: int) -> None:
        super().__init__()
        self.graph, self.own_axes = graph, own_axes

    def forward(self, x: Tensor) -> Tensor:
        leading = x.shape[: x.ndim - self.own_axes]
        return self.graph(x.reshape(1, -1, *x.shape[len(leading) :])).reshape(*leading, -1)


def _wrap(architecture: LlamaKind, part: str, graph: fx.GraphModule) -> nn.Module:
    return _Rows(graph, int(part == HEAD)) if part in (EMBEDDING, HEAD) else StaticBlock(architecture, part, graph)


def graph_of(layers: PreparedLayers, part: str) -> tuple[fx.GraphModule, dict[str, Product]]:
    return layers.convert(part) if isinstance(layers, StaticLayers) else trace_part(layers, part)


def runnable_part(layers: PreparedLayers, part: str) -> Any:
    return _wrap(layers.architecture.llama, part, graph_of(layers, part)[0])


class _AllGraphs(Whole):
    def __init__(self, layers: PreparedLayers) -> None:
        super().__init__()
        self.embed, *self.blocks, self.head = (runnable_part(layers, part) for part in layers.architecture.parts)
        self.layers, self.device = nn.ModuleList(self.blocks), layers.device

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.Sequential(self.embed, *self.blocks, self.head)(tokens)

    def reader(self) -> Callable[[dict[int, list[int]]], Tensor]:
        pasts: dict[int, Past] = {}

        def read(texts: dict[int, list[int]]) -> Tensor:
            (text,) = texts.values()
            x = self.embed(torch.tensor([text[pasts[0][0].shape[3] if pasts else 0 :]], device=self.device))
            for index, block in enumerate(self.blocks):
                x, pasts[index] = block.read(x, pasts.get(index))
            return self.head(x[:, -1])

        return read


class _Graphs(Runnable):
    largest_tree = math.inf

    def __init__(self, layers: PreparedLayers) -> None:
        self.layers = layers

    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        for part in track(self.layers.architecture.parts[:-1], description, "block"):
            tokens = runnable_part(self.layers, part)(tokens)
        return tokens

    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        embed = runnable_part(self.layers, EMBEDDING)
        states = [embed(torch.tensor([tree.tokens], device=self.layers.device)) for tree in trees]
        for name in track(self.layers.architecture.blocks, description, "block"):
            block = runnable_part(self.layers, name)
            states = [block.read(x, tree=tree)[0] for x, tree in zip(states, trees, strict=True)]
        return torch.cat([x[0, tree.scored] for x, tree in zip(states, trees, strict=True)])

    def head(self) -> nn.Module:
        return runnable_part(self.layers, HEAD)

    def whole(self) -> Whole:
        return _AllGraphs(self.layers)


class _Clamped(nn.Module):
    def __init__(self, layer: nn.Module, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.before, self.after = layer, before, after

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.layer(self.before(x)))


def round_to_range(low: float, high: float, bits: int, x: Tensor) -> Tensor:
    step = max((max(high, 0) - min(low, 0)) / (2**bits - 1), 1e-12)
    return torch.fake_quantize_per_tensor_affine(x, step, round(-min(low, 0) / step), 0, 2**bits - 1)


class StaticLayers(PreparedLayers):
    """The convert stage. Its parts are converted graphs. A layer alone rounds only its own input and output."""

    def __init__(self, prepared: PreparedLayers, ranges: Ranges) -> None:
        super().__init__(prepared.base, prepared.plan, prepared.codes)
        self.prepared, self.ranges = prepared, ranges

    @torch.no_grad()
    def convert(self, part: str) -> tuple[fx.GraphModule, dict[str, Product]]:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

        graph, products = _prepare(self.prepared, part)
        for name, observer in _observers(graph).items():
            observer.min_val, observer.max_val = torch.tensor(self.ranges[part][name], device=self.device)
        return convert_pt2e(graph), products

    @property
    def runnable(self) -> Runnable:
        return _Graphs(self)

    def rounding(self, layer: str, side: str) -> Callable[[Tensor], Tensor]:
        assert self.plan.static
        low, high = self.ranges[part_of(layer)][f"{layer}.{side}"]
        return partial(round_to_range, low, high, 16 if layer == HEAD else self.plan.static.bits)

    def linear(self, name: str) -> nn.Module:
        product, bias = Product(self.codes(name)), self.bias(name)
        layer = _Clamped(product, self.rounding(name, "input"), self.rounding(name, "output"))
        return layer if bias is None else _Clamped(layer, nn.Identity(), bias.add)
