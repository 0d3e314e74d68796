"""Channel scaling: AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2023).

An input is divided by s in the norm or layer that makes it, and the weights that read it are multiplied by s.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.methods.calibration import float_inputs, gram
from workbench.methods.layers import Derived, FloatLayers
from workbench.methods.rotation import online_weight
from workbench.methods.rounding import round_weight
from workbench.model.architecture import Dense, part_of
from workbench.model.plan import Plan
from workbench.recipes.options import AWQ, SmoothQuant
from workbench.recipes.recipe import HEAD

_WIDEST_RATIO = 100.0  # to the typical channel, so that a dead one cannot blow up the layer before it


def _producer(architecture: Dense, layer: str) -> str | None:
    """The norm or layer whose output channels are this layer's input channels."""
    if layer.endswith("o_proj"):
        return f"{part_of(layer)}.self_attn.v_proj"
    if layer.endswith("down_proj"):
        return f"{part_of(layer)}.mlp.up_proj"
    return None if layer == HEAD else architecture.input_norm(layer)


def _by_value_head(architecture: Dense, layer: str, channels: Tensor) -> Tensor:
    """[sharers, channels of the producer]: several query heads read each value head."""
    if not layer.endswith("o_proj"):
        return channels[None]
    return channels.view(architecture.kv_heads, -1, architecture.head_dim).transpose(0, 1).flatten(1)


def _for_reader(architecture: Dense, layer: str, scales: Tensor) -> Tensor:
    if not layer.endswith("o_proj"):
        return scales
    sharers = architecture.heads // architecture.kv_heads
    return scales.view(-1, architecture.head_dim).repeat_interleave(sharers, 0).flatten()


class Scaled(Derived):
    """`scales` are by the name of the producer."""

    def __init__(self, base: FloatLayers, scales: Mapping[str, Tensor]) -> None:
        super().__init__(base)
        self.scales = scales

    def weight(self, name: str) -> Tensor:
        weight = self.base.weight(name)
        if producer := _producer(self.architecture.dense, name):
            weight = weight * _for_reader(self.architecture.dense, name, self.scales[producer])
        return weight / self.scales[name][:, None] if name in self.scales else weight

    def bias(self, name: str) -> Tensor | None:
        bias = self.base.bias(name)
        return None if bias is None else bias / self.scales.get(name, 1)

    def gain(self, name: str) -> Tensor:
        return self.base.gain(name) / self.scales.get(name, 1)


@torch.no_grad()
def find_scales(source: FloatLayers, plan: Plan, tokens: Tensor, description: str) -> dict[str, Tensor]:
    options, architecture, found = plan.recipe.scaling, plan.architecture.dense, {}
    for layers, inputs, _ in float_inputs(source, tokens, description):
        if not (producer := _producer(architecture, layers[0])):
            continue
        weights = {layer: source.weight(layer) for layer in layers}
        if isinstance(options, SmoothQuant):
            of_inputs = torch.stack([x.abs().amax((0, 1)) for x in inputs]).amax(0)
            of_weights = torch.cat(list(weights.values())).abs().amax(0)
            a, w = (
                _relative(_by_value_head(architecture, layers[0], each).amax(0)) for each in (of_inputs, of_weights)
            )
            found[producer] = a**options.alpha / w ** (1 - options.alpha)
        else:
            assert isinstance(options, AWQ)
            found[producer] = _search(plan, weights, inputs, options.grid)
    return found


def _relative(magnitudes: Tensor) -> Tensor:
    typical = magnitudes[magnitudes > 0].median() if magnitudes.any() else 1
    return (magnitudes / typical).clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)


def _search(plan: Plan, weights: dict[str, Tensor], inputs: list[Tensor], grid: int) -> Tensor:
    """The power of the inputs' mean magnitudes at which rounding changes the layers' outputs least."""
    first, hessian = next(iter(weights)), gram(inputs)
    magnitudes = torch.stack([x.abs().sum((0, 1)) for x in inputs]).sum(0)
    magnitudes = _relative(_by_value_head(plan.architecture.dense, first, magnitudes).mean(0))

    def error(scales: Tensor) -> float:
        scales, total = _for_reader(plan.architecture.dense, first, scales), 0.0
        for layer, weight in weights.items():
            if format := plan.schemes[layer].weights:
                rounded = round_weight(online_weight(weight * scales, layer, plan.hadamards), format).dequantize()
                change = online_weight(rounded, layer, plan.hadamards) / scales - weight
                total += float(((change @ hessian) * change).sum())
        return total

    return min((magnitudes ** (step / grid) for step in range(grid)), key=error)
