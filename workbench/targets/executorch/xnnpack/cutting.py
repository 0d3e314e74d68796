"""Give a traced model's steps their state and their parts, and spare all tokens but the last what only it needs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.flow import needs_plain_attention, nodes
from workbench.model.flow.nodes import Node, view
from workbench.targets.executorch.attention import additive, ring_at
from workbench.targets.executorch.xnnpack.pieces import POSITION

SHARED_ATTENTION = "shared attention"  # of the last token, to the cache of the step that it has as its `owner`


def count_from(position: Tensor, tokens: Tensor) -> Tensor:
    return (position + torch.arange(tokens.shape[1])).view(1, -1)


def is_under_way(position: Tensor) -> Tensor:
    """A factor that clears a state when a new conversation starts."""
    return (position > 0).float()


def up_to(positions: Tensor, slots: int) -> Tensor:
    return additive(positions.view(-1, 1) >= torch.arange(slots))


def last_token(x: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    return view(x, (*shape[:axis], -1, *shape[axis:])).select(axis, -1)


class Cutting:
    """`steps` are changed in place. Afterwards each has its part in `block`."""

    def __init__(self, steps: list[Node], context: int, ring_size: Callable[[int | None], int | None]) -> None:
        self.context, self.ring_size, self.steps = context, ring_size, list[Node]()
        self.derived = cache(self._derived)
        self.tokens = next(node for node in steps if node.op == nodes.TOKENS)
        starts = [torch.zeros(1, dtype=torch.long)] * 2
        self.position = Node(POSITION, {}, starts)
        self.positions = self.derived(count_from, EMBEDDING, position=self.position, tokens=self.tokens)
        steps = [node for node in steps if node.op not in (nodes.TOKENS, nodes.POSITIONS)]
        for node in steps:
            node.arguments = node.given(lambda each: self.positions if each.op == nodes.POSITIONS else each)
        _assign_parts(steps)

        self.owners = _owners(steps)
        end = 1 + max(at for at, node in enumerate(steps) if node.op in nodes.MIXING and node not in self.owners)
        # Layers with one input run as one product, so they take the same tokens.
        inputs = {node.arguments["x"] for node in steps[:end] if node.op == nodes.LINEAR}
        for at, node in enumerate(steps):
            if at < end or (node.op == nodes.LINEAR and node.arguments["x"] in inputs):
                self._for_all_tokens(node)
            else:
                self._for_the_last(node)
            self.steps.append(node)
        self.derived(view, HEAD, x=self._last(steps[-1]), shape=(1, -1))

    def _derived(self, op: Callable[..., Any], part: str, output: int | None = None, **arguments: Any) -> Node:
        node = Node(op, arguments, [], part, output)
        node.values = [node.call(node.given(lambda each, run=run: each.values[run])) for run in range(2)]  # type: ignore[misc]
        self.steps.append(node)
        return node

    def _last(self, node: Node) -> Node:
        if -1 not in node.shape:
            return node
        return self.derived(last_token, node.block or EMBEDDING, x=node, shape=node.sizes(1), axis=node.axis)

    def _for_all_tokens(self, node: Node) -> None:
        if node.op == nodes.ATTENTION:
            size, added = self.ring_size(node.arguments["window"]), dict[str, Any](ring=None, mask=None)
            if size:
                ring = [self.derived(ring_at, EMBEDDING, at, positions=self.positions, window=size) for at in range(3)]
                added = {"ring": ring, "mask": ring[0]}
            elif needs_plain_attention(node):
                added["mask"] = self.derived(up_to, EMBEDDING, positions=self.positions, slots=self.context)
            node.arguments |= added | {"position": self.position, "slots": size or self.context}
        elif node.op in nodes.MIXING:
            node.arguments["kept"] = self.derived(is_under_way, EMBEDDING, position=self.position)

    def _for_the_last(self, node: Node) -> None:
        if node.op == nodes.ATTENTION:
            owner, position = self.owners[node], self._last(self.positions)
            given = {name: node.arguments[name] for name in ("queries", "scale", "cap")}
            mask = owner.arguments["mask"] and self.derived(
                up_to, EMBEDDING, positions=position, slots=owner.arguments["slots"]
            )
            node.op, node.arguments = SHARED_ATTENTION, given | {"position": position, "mask": mask}
        node.arguments = node.given(self._last)
        if -1 in node.shape:
            node.values = [last_token(each, node.sizes(1), node.axis) for each in node.values]


def _assign_parts(steps: list[Node]) -> None:
    """A step outside the blocks goes with the embedding if it can, and otherwise with the part that follows it."""
    inside = {EMBEDDING, None}
    following, outside = HEAD, []
    for node in reversed(steps):
        following = node.block or following
        outside += [] if node.block else [(node, following)]
    for node, following in reversed(outside):
        node.block = EMBEDDING if all(each.block in inside for each in node.leaves(Node)) else following


def _owners(steps: list[Node]) -> dict[Node, Node]:
    """For each attention step that reads the keys and values of an earlier one, that one."""
    first: dict[tuple[Any, ...], Node] = {}
    found = {}
    for node in (each for each in steps if each.op == nodes.ATTENTION):
        read = tuple(node.arguments[name] for name in ("keys", "values", "window", "cap"))
        if (owner := first.setdefault(read, node)) is not node:
            found[node] = owner
    return found
