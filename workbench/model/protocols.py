"""The ways in which the methods and the scores run a model.

B is the batch, N all the windows, T the tokens and D the width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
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

    def mask(self, device: str) -> Tensor:
        """[T, T]: each token sees its ancestors."""
        order, ends = torch.arange(len(self.tokens), device=device), torch.tensor(self.ends, device=device)
        return (order[:, None] >= order) & (order[:, None] < ends)


class Layers(Protocol):
    """Supplies the weighted layers, by name. Float, prepared and converted models differ only in this."""

    def linear(self, name: str) -> nn.Module: ...
    def embedding(self, name: str) -> nn.Module: ...
    def small(self, name: str, module: nn.Module) -> nn.Module:
        """transformers' norm or router, with this stage's tensors."""
        ...

    def online(self, site: str) -> nn.Module:
        """What is done to the activations at a site: a rotation, rounding for the KV cache, or nothing.

        A linear layer's name stands for its input, and the embedding's for its output. Each block also has
        "<block>.queries", "<block>.keys" and "<block>.values". The path of another table stands for its rows.
        """
        ...


class Whole(nn.Module, ABC):
    """All the layers at once: tokens [B, T] to logits [B, T, V]."""

    layers: nn.ModuleList
    head: nn.Module
    texts_at_once = 1

    @abstractmethod
    def reader(self) -> Callable[[dict[int, list[int]]], Tensor]:
        """Gives the logits [B, V] after some texts, by their numbers. In later calls, those that go on are longer."""


class Runnable(ABC):
    """One stage, ready to be scored. A hidden state is what `head` reads."""

    largest_tree: float  # the most tokens that a tree with branches can have, and still give exact results

    @abstractmethod
    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        """[N, T, D], one block at a time, so that memory follows the largest block."""

    @abstractmethod
    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        """The same for the trees' scored tokens, [scored, D]."""

    @abstractmethod
    def head(self) -> nn.Module:
        """[..., D] to logits."""

    @abstractmethod
    def whole(self) -> Whole: ...
