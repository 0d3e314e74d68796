"""The PT2E flow, one part at a time: prepare_pt2e, calibration, and convert_pt2e. Weights keep their own codes."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx, nn

from workbench.base.progress import track
from workbench.methods.graphs import Product, trace_part
from workbench.methods.quantizer import HTPQuantizer, MinMaxObserver
from workbench.methods.stages import PreparedLayers
from workbench.model.architecture import Dense, part_of
from workbench.model.caches import Branching, Cache, EndToEnd, KVCache, NoCache, visible
from workbench.model.decoder import Rope
from workbench.recipes.formats import Static
from workbench.recipes.recipe import EMBEDDING, HEAD

Ranges = dict[str, dict[str, list[float]]]  # by part and tensor: the least and the most
MASKED, _QUERIES_AT_ONCE = -1e30, 512
_HEADROOM = 1.5  # other text goes beyond the calibration text's extremes, and 16 bits can spare half a bit


def _free_earlier_graphs(architecture: Dense) -> None:
    """torch and torchao remember the device of every graph that they have seen, and so keep its float weights."""
    from torch.ao.quantization.fx.utils import assert_and_get_unique_device
    from torchao.utils import _assert_and_get_unique_device

    assert_and_get_unique_device.cache_clear()
    _assert_and_get_unique_device.cache_clear()
    if architecture.width > 1024:  # graphs are cycles; small ones can wait for the collector
        gc.collect()


def _prepare(layers: PreparedLayers, part: str) -> tuple[fx.GraphModule, dict[str, Product]]:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    _free_earlier_graphs(layers.architecture.dense)
    plan, (graph, products) = layers.plan, trace_part(layers, part)
    assert plan.static
    cache = plan.recipe.kv_cache if isinstance(plan.recipe.kv_cache, Static) else plan.static
    if part in (EMBEDDING, HEAD):  # 8 bits cannot hold logits
        return prepare_pt2e(graph, HTPQuantizer(16, 16, 1, products)), products
    gain = plan.architecture.dense.attention_of(part).rope_gain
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
    architecture, ranges, depth = layers.architecture.dense, Ranges(), 0.0
    windows = list(tokens.to(layers.device).split(1))
    for part in track(architecture.parts, description, "block"):
        graph, products = _prepare(layers, part)
        run = _wrap(architecture, part, graph)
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
    """A block's graph, behind `Block`'s way of being called."""

    def __init__(self, architecture: Dense, name: str, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph, self.kind = graph, architecture.attention_of(name)
        self.no_past = (2, 1, 0, architecture.kv_heads, architecture.head_dim)

    def forward(self, x: Tensor, cache: Cache | None = None, rope: Rope | None = None) -> Tensor:
        if len(x) > 1:
            if cache:
                raise ValueError("With a cache, a static graph takes one sequence at a time.")
            return torch.cat([self(each, None, rope) for each in x.split(1)])
        cache = cache or NoCache(self.kind.window)
        positions = torch.arange(cache.start + x.shape[1], device=x.device)
        new = positions[cache.start :]
        rope = rope or Rope.at(new, self.kind)
        if isinstance(cache, EndToEnd):
            sizes = cache.sizes
            runs = zip(x.split(sizes, 1), cache.caches, rope.cos.split(sizes), rope.sin.split(sizes), strict=True)
            return torch.cat([self(run, each, Rope(cos, sin)) for run, each, cos, sin in runs], 1)
        tree = cache.mask() if isinstance(cache, Branching) else None
        past = cache.past[:, :, : cache.start] if isinstance(cache, KVCache) and cache.start else None
        keys, values = x.new_zeros(self.no_past) if past is None else past
        keys, values, outputs = keys.permute(0, 2, 3, 1), values.transpose(1, 2), list[Tensor]()
        for start in range(0, len(new), _QUERIES_AT_ONCE):  # the graph holds every score of a call
            chunk = slice(start, start + _QUERIES_AT_ONCE)
            seen = visible(new[chunk], positions, self.kind.window) if tree is None else tree[chunk]
            mask = torch.where(seen[:, : cache.start + chunk.stop], 0.0, MASKED)[None, None]
            output, *more = self.graph(x[:, chunk], rope.cos[chunk], rope.sin[chunk], mask, keys, values)
            keys, values, outputs = torch.cat([keys, more[0]], 3), torch.cat([values, more[1]], 2), [*outputs, output]
        if isinstance(cache, KVCache):
            cache.remember(keys[..., cache.start :].permute(0, 3, 1, 2), values[:, :, cache.start :].transpose(1, 2))
        return torch.cat(outputs, 1)


class _Rows(nn.Module):
    """The graph of the embedding or the head, for inputs with any leading axes."""

    def __init__(self, graph: fx.GraphModule, own_axes: int) -> None:
        super().__init__()
        self.graph, self.own_axes = graph, own_axes

    def forward(self, x: Tensor) -> Tensor:
        leading = x.shape[: x.ndim - self.own_axes]
        return self.graph(x.reshape(1, -1, *x.shape[len(leading) :])).reshape(*leading, -1)


def _wrap(architecture: Dense, part: str, graph: fx.GraphModule) -> nn.Module:
    return _Rows(graph, int(part == HEAD)) if part in (EMBEDDING, HEAD) else StaticBlock(architecture, part, graph)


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

    def part(self, name: str) -> nn.Module:
        return _wrap(self.architecture.dense, name, self.convert(name)[0])

    def rounding(self, layer: str, side: str) -> Callable[[Tensor], Tensor]:
        assert self.plan.static
        low, high = self.ranges[part_of(layer)][f"{layer}.{side}"]
        return partial(round_to_range, low, high, 16 if layer == HEAD else self.plan.static.bits)

    def linear(self, name: str) -> nn.Module:
        product, bias = Product(self.codes(name)), self.bias(name)
        layer = _Clamped(product, self.rounding(name, "input"), self.rounding(name, "output"))
        return layer if bias is None else _Clamped(layer, nn.Identity(), bias.add)
