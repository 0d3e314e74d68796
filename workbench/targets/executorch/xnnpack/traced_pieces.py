"""The pieces of any other model, built from transformers' own forward pass as `model/flow` records it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from workbench.base.quiet import quiet_imports
from workbench.formats.codes import Codes
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.flow import nodes, trace
from workbench.model.flow.nodes import Node
from workbench.model.skeleton import StandIns
from workbench.stages.quantized import PreparedLayers
from workbench.targets.executorch.attention import Cache, Held, Ring, attend, attend_plainly, empty_cache
from workbench.targets.executorch.layers import ExportLayers, Weights
from workbench.targets.executorch.xnnpack import operators
from workbench.targets.executorch.xnnpack.cutting import SHARED_ATTENTION, Cutting
from workbench.targets.executorch.xnnpack.pieces import INPUTS, Pieces, Signal, first_position
from workbench.targets.target import Lengths

Run = Callable[[dict[str, Any]], Tensor]
_SIDES = "keys", "values"


class _OnlySmallTensors(StandIns):
    def __init__(self, layers: PreparedLayers) -> None:
        super().__init__(layers.architecture)
        self.small = layers.small  # type: ignore[method-assign]


class TracedPieces(Pieces):
    def __init__(self, layers: PreparedLayers, lengths: Lengths) -> None:
        super().__init__(layers, lengths)
        with quiet_imports():
            steps = trace(layers.checkpoint.skeleton("cpu").model, layers.architecture, _OnlySmallTensors(layers))
        self.cut = cut = Cutting(steps, lengths.context, self.ring_size)
        self.steps: dict[str, list[Node]] = {part: [] for part in layers.architecture.parts}
        self.readers: dict[Node, dict[str, None]] = defaultdict(dict)  # the other parts that read each step
        for node in nodes.needed_for(cut.steps[-1], cut.steps):
            self.steps[part := str(node.block)].append(node)
            for each in node.leaves(Node):
                self.readers[each] |= {} if each.block == part else {part: None}
        self.names = {cut.tokens: INPUTS[0].name, cut.position: INPUTS[1].name, cut.steps[-1]: "logits"}
        self._name_outputs()

    def _name_outputs(self) -> None:
        """What only the next part reads gets a name that later parts use again, and so their memory too."""
        for part, following in pairwise(self.steps):
            alike = Counter[str]()
            for index, node in enumerate(self.outputs(part)):
                alike[kind := f"{node.sizes(self.lengths.prefill)} {node.values[0].dtype}"] += 1
                is_passing = [*self.readers[node]] == [following]
                self.names[node] = f"{kind} {alike[kind]}" if is_passing else f"{part} {index}"

    def inputs(self, part: str) -> list[Node]:
        if part == EMBEDDING:
            return [self.cut.tokens, self.cut.position]
        return [*dict.fromkeys(each for node in self.steps[part] for each in node.leaves(Node) if each.block != part)]

    def outputs(self, part: str) -> list[Node]:
        return self.steps[HEAD][-1:] if part == HEAD else [node for node in self.steps[part] if self.readers[node]]

    def constants(self, part: str) -> dict[int, tuple[str, Tensor]]:
        """By id, those that are stored as weights, with their names."""
        found = {id(each): each for node in self.steps[part] for each in node.leaves(Tensor)}
        floats = (each for each in found.values() if each.dtype == torch.float32)
        return {id(each): (f"{part}.constant{index}", each) for index, each in enumerate(floats)}

    def shared_caches(self, node: Node) -> list[Signal]:
        """The tensors of its owner's cache, by the names that the linker gives to a piece's buffers."""
        owner, signals = self.cut.owners[node], []
        prefix = f"{owner.block}: step{self.steps[str(owner.block)].index(owner)}"
        for side in _SIDES:
            with torch.device("meta"):
                held = empty_cache(_cache_shape(owner, side), bool(self.plan.recipe.kv_cache))
            signals += [
                Signal(f"{prefix}_{side}.held{index}", partial(_fixed, tuple(each.shape)), each.dtype)
                for index, each in enumerate(held)
            ]
        return signals

    def reads(self, part: str) -> list[Signal]:
        signals = [Signal(self.names[node], node.sizes, node.values[0].dtype) for node in self.inputs(part)]
        sharers = (node for node in self.steps[part] if node.op == SHARED_ATTENTION)
        return signals + [signal for node in sharers for signal in self.shared_caches(node)]

    def writes(self, part: str) -> list[str]:
        return [self.names[node] for node in self.outputs(part)]

    def weights(self, part: str) -> Weights:
        weights = dict(super().weights(part))
        weights |= {name: torch.atleast_1d(each) for name, each in self.constants(part).values()}
        for path in self.plan.architecture.tables if part == EMBEDDING else ():
            if path in self.plan.tables:
                weights[f"{path}.weight"] = Codes.concatenate([*self.layers.table_codes(path)])
            else:
                weights[f"{path}.weight"] = self.layers.checkpoint.stored(f"{path}.weight").float()
        return weights

    def graph(self, part: str) -> Any:
        numbers = {node: f"%{at}" for at, node in enumerate([*self.inputs(part), *self.steps[part]])}
        constants = self.constants(part)

        def spelled(value: Any) -> str:
            if isinstance(value, Tensor):
                value = constants[id(value)][0] if id(value) in constants else (value.tolist(), value.dtype)
            return numbers[value] if isinstance(value, Node) else str(value).removeprefix(part)

        steps = [
            (getattr(node.op, "__name__", node.op), node.output, node.shape, tree_map(spelled, node.arguments))
            for node in self.steps[part]
        ]
        read = [(each.sizes(1), each.sizes(2), str(each.dtype)) for each in self.reads(part)]
        return read, steps, [*map(numbers.get, self.outputs(part))]

    def build(self, part: str, weights: Weights) -> nn.Module:
        return _Piece(self, part, ExportLayers(self.plan, weights))

    def uses_length(self, part: str) -> bool:
        return part == EMBEDDING or not all(map(operators.names_no_length, self.steps[part]))

    def rewinds_within(self) -> int:
        return min(node.arguments.get("slots", 0) for node in self.cut.steps if node.op in nodes.MIXING)


def _fixed(shape: tuple[int, ...], tokens: Any) -> tuple[int, ...]:
    return shape


def _cache_shape(attention: Node, side: str) -> tuple[int, ...]:
    return 1, attention.arguments["slots"], *attention.arguments[side].shape[2:]


class _Piece(nn.Module):
    def __init__(self, pieces: TracedPieces, part: str, layers: ExportLayers) -> None:
        super().__init__()
        self.pieces, self.part, self.layers = pieces, part, layers
        self.buffer_of: dict[int, str] = {}
        stored = pieces.constants(part)
        for node in pieces.steps[part]:
            for each in node.leaves(Tensor):
                tensor = layers.tensor(stored[id(each)][0]) if id(each) in stored else each.clone()
                self.register_buffer(self.buffer_of.setdefault(id(each), f"constant{len(self.buffer_of)}"), tensor)
        self.runs = [self._run(node, f"step{index}") for index, node in enumerate(pieces.steps[part])]

    def _hold(self, name: str, module: nn.Module) -> nn.Module:
        self.add_module(name, module)
        return module

    def _run(self, node: Node, name: str) -> Run:
        given, layers, hold = node.arguments, self.layers, partial(self._hold, name)
        match node.op:
            case nodes.LOOKUP:
                look_up = hold(nn.Sequential(layers.embedding(given["name"]), layers.online(given["name"], node.shape)))
                return lambda inputs: look_up(inputs["x"])
            case nodes.LINEAR:
                turn = self._hold(f"{name}_input", layers.online(given["name"], given["x"].shape))
                product, site = hold(layers.linear(given["name"])), given["x"]
                return lambda inputs: product(self._once(site, turn, inputs["x"]))
            case nodes.CONVOLUTION:
                convolution = hold(operators.ShortConvolution(len(given["taps"]), node.shape[2]))
                return lambda inputs: convolution(**inputs)
            case nodes.DELTA_RULE:
                rule = hold(operators.DeltaRule(node.shape[1], given["keys"].shape[3], node.shape[3]))
                return lambda inputs: rule(**inputs)
        return self._attention(node, name) if isinstance(node.op, str) else operators.delegated(node, hold)

    def _once(self, source: Node, turn: nn.Module, x: Tensor) -> Tensor:
        """Layers that share an input share its transform."""
        if source not in self.turned:
            self.turned[source] = turn(x)
        return self.turned[source]

    def _attention(self, node: Node, name: str) -> Run:
        given, is_int8 = node.arguments, bool(self.pieces.plan.recipe.kv_cache)
        turns = {
            side: self._hold(f"{name}_turn_{side}", self.layers.online(f"{self.part}.{side}", given[side].shape))
            for side in ("queries", *_SIDES)
            if side in given
        }
        sides = _SIDES if node.op == nodes.ATTENTION else ()
        caches = {side: self._hold(f"{name}_{side}", Cache(_cache_shape(node, side), is_int8)) for side in sides}

        def run(inputs: dict[str, Any]) -> Tensor:
            start = first_position(inputs["position"], self.pieces.lengths.context)
            ring = Ring(*inputs["ring"]) if inputs.get("ring") else None
            queries, *new = (turn(inputs[side].contiguous()) for side, turn in turns.items())
            held: list[Held] = [cache(x, start, ring) for cache, x in zip(caches.values(), new, strict=True)]
            keys, values = held or [tuple(next(self.shared) for _ in range(3 if is_int8 else 1)) for _ in _SIDES]
            if given["cap"] or keys[0].shape[3] != values[0].shape[3]:
                return attend_plainly(queries, keys[0], values[0], inputs["mask"], given["scale"], given["cap"])
            return attend(queries, keys, values, start, inputs["mask"], given["scale"])

        return run

    def forward(self, *signals: Tensor) -> tuple[Tensor, ...]:
        pieces, part = self.pieces, self.part
        values = dict(zip(pieces.inputs(part), signals, strict=False))
        self.shared, self.turned = iter(signals[len(values) :]), dict[Node, Tensor]()
        for node, run in zip(pieces.steps[part], self.runs, strict=True):
            given = tree_map_only(Tensor, lambda each: getattr(self, self.buffer_of[id(each)]), node.arguments)
            values[node] = run(tree_map_only(Node, values.__getitem__, given))
        del self.shared, self.turned
        return tuple(values[node].contiguous() for node in pieces.outputs(part))
