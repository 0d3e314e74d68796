"""The steps of a forward pass. T is the number of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

LENGTHS = 5, 7  # of the two runs that are recorded. Comparing them shows what depends on the length.

# The steps that are not one of torch's operators, with their arguments. Each target runs them in its own way.
TOKENS, POSITIONS = "tokens", "positions"  # the inputs, both [1, T]
LOOKUP, LINEAR = "lookup", "linear"  # name, x
ATTENTION = "attention"  # queries, keys and values [1, T, heads, size], window, scale, cap
CONVOLUTION = "convolution"  # x [1, T, channels], taps from the oldest token's to the newest's, bias
DELTA_RULE = "delta rule"  # queries, keys and values [1, heads, T, size], decay and beta [1, heads, T]
MIXING = ATTENTION, CONVOLUTION, DELTA_RULE  # all that may look at earlier tokens


class NotTraceable(Exception):
    """Its message completes "this one ..."."""


@dataclass(eq=False)
class Node:
    """An argument is an earlier node, a constant tensor or a plain value, or a list of those."""

    op: Any
    arguments: dict[str, Any]
    values: list[Tensor]  # what it gave in each run
    block: str | None = None
    output: int | None = None  # which one, of an operator that has several

    def leaves(self, kind: type) -> Iterator[Any]:
        return (each for each in tree_leaves(self.arguments) if isinstance(each, kind))

    def given(self, value_of: Callable[["Node"], Any]) -> dict[str, Any]:
        return dict(tree_map_only(Node, value_of, self.arguments))

    def call(self, arguments: dict[str, Any]) -> Tensor:
        return self.op(**arguments) if self.output is None else self.op(**arguments)[self.output]

    def sizes(self, tokens: Any) -> tuple[Any, ...]:
        """Its shape for so many tokens."""
        short, long = (each.shape for each in self.values)
        slopes = [(b - a) // (LENGTHS[1] - LENGTHS[0]) for a, b in zip(short, long, strict=True)]
        return tuple(k * tokens + (a - k * LENGTHS[0]) if k else a for a, k in zip(short, slopes, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """With -1 where it grows with the tokens."""
        return tuple(a if a == b else -1 for a, b in zip(self.sizes(1), self.sizes(2), strict=True))

    @property
    def axis(self) -> int:
        """That of the tokens."""
        return self.shape.index(-1)


def view(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Takes the place of every operator that only changes the shape."""
    return x.contiguous().view(shape)


def needed_for(last: Node, nodes: list[Node]) -> list[Node]:
    needed = {last}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.leaves(Node))
    return [node for node in nodes if node in needed]
