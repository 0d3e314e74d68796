"""What the `save` of a user's target is given."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workbench.formats.codes import Codes
from workbench.model.architecture import Place
from workbench.stages.quantized import PreparedLayers
from workbench.targets.tensors import float_matrix, layers_by_tensor, other_tensors, served_config


class QuantizedModel:
    """Each tensor is read when it is reached, so a model need not fit in memory."""

    def __init__(self, layers: PreparedLayers) -> None:
        self._layers, self.plan = layers, layers.plan
        self.config: Any = served_config(layers, torch.float32)

    def _matrices(self) -> Iterator[tuple[str, list[str]]]:
        return (each for part in self.plan.architecture.parts for each in layers_by_tensor(self.plan, part).items())

    def quantized(self) -> Iterator[tuple[Place, Codes]]:
        """Every quantized layer. A head that shares the embedding's codes is left out, and `config` says so."""
        for layer in (each for _, members in self._matrices() for each in members if self.plan.schemes[each].weights):
            yield self.plan.architecture.locate(f"{layer}.weight"), self._layers.codes(layer)

    def floats(self) -> Iterator[tuple[str, Tensor]]:
        """All other tensors, under transformers' names and in its layout."""
        for name, members in self._matrices():
            if not all(self.plan.schemes[layer].weights for layer in members):
                yield name, float_matrix(self._layers, members, torch.float32)
        for part in self.plan.architecture.parts:
            yield from other_tensors(self._layers, part, torch.float32).items()
