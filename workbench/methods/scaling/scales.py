"""An input is divided by s in the norm or layer that makes it, and the weights that read it are multiplied by s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.rounding import round_weight
from workbench.methods.rotation.matrices import online_weight
from workbench.model.architecture import Link
from workbench.recipes.plan import Plan
from workbench.stages.layers import Derived, FloatLayers
from workbench.stages.speed import gpu_products
from workbench.toolkit.inputs import float_inputs, gram

_WIDEST_RATIO = 100.0  # to the typical channel, so that a dead one cannot blow up the layer before it


def _for_reader(link: Link, scales: Tensor, inputs: int) -> Tensor:
    """Several query heads read each value head."""
    return scales.view(-1, link.head).repeat_interleave(inputs // link.channels, 0).flatten()


class Scaled(Derived):
    """`scales` are by the name of the producer, and belong to its last outputs."""

    def __init__(self, base: FloatLayers, scales: Mapping[str, Tensor]) -> None:
        super().__init__(base)
        self.scales, self.has_new_basis = scales, True

    def _divided(self, name: str, tensor: Tensor) -> Tensor:
        if (scales := self.scales.get(name)) is None:
            return tensor
        return tensor / F.pad(scales, (len(tensor) - len(scales), 0), value=1).view(-1, *[1] * (tensor.ndim - 1))

    def weight(self, name: str) -> Tensor:
        weight, link = self.base.weight(name), self.architecture.roles.scalable.get(name)
        if link and link.producer in self.scales:
            weight = weight * _for_reader(link, self.scales[link.producer], weight.shape[1])
        return self._divided(name, weight)

    def bias(self, name: str) -> Tensor | None:
        bias = self.base.bias(name)
        return None if bias is None else self._divided(name, bias)

    def gain(self, name: str) -> Tensor:
        return self._divided(name, self.base.gain(name))


@dataclass
class Readers:
    """Layers that share an input. Sizes are by the producer's channel, and relative to the typical one."""

    plan: Plan
    link: Link
    weights: dict[str, Tensor]
    inputs: list[Tensor]

    def _by_sharer(self, channels: Tensor) -> Tensor:
        return channels.view(self.link.channels // self.link.head, -1, self.link.head).transpose(0, 1).flatten(1)

    def largest_input(self) -> Tensor:
        return _relative(self._by_sharer(torch.stack([x.abs().amax((0, 1)) for x in self.inputs]).amax(0)).amax(0))

    def mean_input(self) -> Tensor:
        return _relative(self._by_sharer(torch.stack([x.abs().sum((0, 1)) for x in self.inputs]).sum(0)).mean(0))

    def rms_input(self) -> Tensor:
        squares = torch.stack([x.square().sum((0, 1)) for x in self.inputs]).sum(0)
        return _relative(self._by_sharer(squares).mean(0).sqrt(), _WIDEST_RATIO**2)

    def largest_weight(self) -> Tensor:
        return _relative(self._by_sharer(torch.cat(list(self.weights.values())).abs().amax(0)).amax(0))

    @cached_property
    def _hessian(self) -> Tensor:
        return gram(self.inputs)

    def rounding_error(self, scales: Tensor) -> float:
        """How much rounding changes the layers' outputs, with these scales."""
        scales, hadamards, total = _for_reader(self.link, scales, len(self._hessian)), self.plan.hadamards, 0.0
        for layer, weight in self.weights.items():
            if format := self.plan.schemes[layer].weights:
                rounded = round_weight(online_weight(weight * scales, layer, hadamards), format).dequantize()
                change = online_weight(rounded, layer, hadamards) / scales - weight
                total += float(((change @ self._hessian) * change).sum())
        return total


def _relative(magnitudes: Tensor, widest: float = _WIDEST_RATIO) -> Tensor:
    typical = magnitudes[magnitudes > 0].median() if magnitudes.any() else 1
    return (magnitudes / typical).clamp(1 / widest, widest)


@torch.no_grad()
@gpu_products("tf32")
def find_scales(
    source: FloatLayers, plan: Plan, tokens: Tensor, choose: Callable[[Readers], Tensor], description: str
) -> dict[str, Tensor]:
    found = {}
    for layers, inputs, _ in float_inputs(source, tokens, description):
        if link := plan.architecture.roles.scalable.get(layers[0]):
            found[link.producer] = choose(Readers(plan, link, {each: source.weight(each) for each in layers}, inputs))
    return found
