"""A program is cut into pieces, one for each part of the model. They are lowered apart and joined by named tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.stages.quantized import PreparedLayers
from workbench.targets.executorch.layers import Weights, part_weights
from workbench.targets.target import Lengths

TOKENS, POSITION = "tokens", "position"  # the program's inputs


class Signal(NamedTuple):
    """A tensor that one piece passes to others."""

    name: str
    sizes: Callable[[Any], tuple[Any, ...]]  # for a number of tokens
    dtype: torch.dtype = torch.float32


INPUTS = [Signal(TOKENS, lambda count: (1, count), torch.long), Signal(POSITION, lambda _: (1,), torch.long)]


class Pieces(ABC):
    def __init__(self, layers: PreparedLayers, lengths: Lengths) -> None:
        self.layers, self.plan, self.lengths = layers, layers.plan, lengths

    def weights(self, part: str) -> Weights:
        return part_weights(self.layers, part)

    @abstractmethod
    def reads(self, part: str) -> list[Signal]: ...

    @abstractmethod
    def writes(self, part: str) -> list[str]: ...

    @abstractmethod
    def graph(self, part: str) -> Any:
        """As JSON, all that decides its graph besides its weights and the plan."""

    @abstractmethod
    def build(self, part: str, weights: Weights) -> nn.Module:
        """It takes what it `reads`, and returns what it `writes`."""

    @abstractmethod
    def uses_length(self, part: str) -> bool:
        """Whether any operator takes the number of tokens as an argument."""

    @abstractmethod
    def rewinds_within(self) -> int:
        """Up to how many tokens the program holds all that it has read, so that it can go back to any of them."""

    def ring_size(self, window: int | None) -> int | None:
        return window if window and window < self.lengths.context else None


def first_position(position: Tensor, context: int) -> Any:
    start = position.item()
    torch._check(start >= 0)
    torch._check(start < context)
    return start


def example_inputs(signals: list[Signal], lengths: Lengths) -> tuple[tuple[Tensor, ...], tuple[dict[int, Any], ...]]:
    """Inputs to trace with, and which of their axes vary."""
    varying = torch.export.Dim("tokens", min=1, max=lengths.prefill)
    inputs = tuple(torch.zeros(each.sizes(lengths.prefill), dtype=each.dtype) for each in signals)
    sizes = (enumerate(each.sizes(varying)) for each in signals)
    return inputs, tuple({axis: size for axis, size in each if not isinstance(size, int)} for each in sizes)
