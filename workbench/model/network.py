"""The ways in which the methods and the scores run a model, whichever code its forward pass is.

B is the batch, N all the windows, T the tokens and D the width.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

_BATCH_TOKENS = 2048


def batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))


@dataclass
class Tree:
    """Sequences with their common beginnings stored once, depth first."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # where each token's descendants end
    scored: list[int] = field(default_factory=list)  # the tokens whose predictions are wanted
    path: list[int] = field(default_factory=list)  # of the latest sequence

    def add(self, sequence: list[int], shared: int, first_scored: int) -> None:
        """Its first `shared` tokens are those of the latest sequence."""
        new = sequence[shared:]
        if new or not self.path:
            self.path = self.path[:shared] + list(range(len(self.tokens), len(self.tokens) + len(new)))
        self.tokens += new
        self.positions += range(shared, shared + len(new))
        self.ends += [0] * len(new)
        for node in self.path:
            self.ends[node] = len(self.tokens)
        self.scored += self.path[first_scored : len(sequence)]

    @property
    def has_branches(self) -> bool:
        return len(self.path) < len(self.tokens)


class Routed(NamedTuple):
    """The tokens that reach one expert."""

    tokens: Tensor  # [n], as indices into the N * T tokens
    shares: Tensor  # [n]: what the expert's output is multiplied by


class Walk(ABC):
    """Windows of text on their way through a model. All stop before the same layers, which can then be replaced."""

    inputs: list[Tensor]  # batches of [B, T, width] where they have got to. At an expert there is one, [1, n, width].
    residuals: list[Tensor]  # what those layers' output is added to, where that is known
    routed: Routed | None = None

    @abstractmethod
    def enter(self, block: str) -> None: ...

    @abstractmethod
    def advance(self, leader: "Walk | None" = None) -> list[str]:
        """Run up to the block's next linear layers, which share an input. At its end there are none.

        A `leader` is one step ahead, and says which tokens to show at each expert, so that the two compare.
        """

    @abstractmethod
    def replace(self, layer: str, module: nn.Module) -> None: ...

    @abstractmethod
    def enter_head(self) -> None: ...


class Whole(nn.Module, ABC):
    """All the layers at once: tokens [B, T] to logits [B, T, V]."""

    layers: nn.ModuleList
    head: nn.Module

    @abstractmethod
    def new_cache(self, context: int) -> Any:
        """For one sequence."""

    @abstractmethod
    def step(self, unread: list[list[int]], caches: list[Any]) -> Tensor:
        """Each sequence reads on, and gives the logits after its last token."""


class Network(ABC):
    """One set of layers, ready to run. A hidden state is what `head` reads."""

    largest_tree: float  # the most tokens that a tree with branches can have, and still give exact results

    @abstractmethod
    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        """[N, T, D], one block at a time, so that memory follows the largest block."""

    @abstractmethod
    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        """The same for the trees' scored tokens, [scored, D]."""

    @abstractmethod
    def hidden_with_gradients(self, tokens: Tensor, checkpointing: bool) -> Tensor:
        """With checkpointing, one block's weights and activations are held at a time."""

    @abstractmethod
    def head(self) -> nn.Module:
        """[..., D] to logits."""

    @abstractmethod
    def walk(self, tokens: Tensor) -> Walk: ...

    @abstractmethod
    def whole(self) -> Whole: ...
