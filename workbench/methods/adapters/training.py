"""Training on a quantized backbone: its own weights (QAT), and adapters beside it (Dettmers et al., 2023)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from workbench.base.values import Row
from workbench.formats.codes import Codes
from workbench.methods.adapters import QLoRA
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, Linear
from workbench.stages.quantized import FakeQuantizedLinear, PreparedLayers
from workbench.toolkit.backprop import Kept
from workbench.toolkit.training import Run

# Checkpoints differ tenfold in the size of their weights, so rates are shares of a root mean square: A's own,
# and otherwise the layer's.
_RATE_OF_A, _RATE_OF_B, _QAT_RATE = 0.025, 0.008, 0.001
_AFTER_CALIBRATION = 0.3  # of those rates. Little error is left to undo, and the noise of a full step would hide it.
_OFF_THE_EDGE = 0.9


class _Frozen(PreparedLayers):
    def quantized_linear(self, name: str) -> nn.Module:
        return Linear(self.codes(name).dequantize(), self.bias(name), self.plan.schemes[name].activations)


class _Latent(_Frozen):
    def __init__(
        self, base: FloatLayers, plan: Plan, codes: Callable[[str], Codes], weights: dict[str, Tensor]
    ) -> None:
        super().__init__(base, plan, codes)
        self.weights = weights

    def quantized_linear(self, name: str) -> nn.Module:
        if name not in self.weights:
            return super().quantized_linear(name)
        activations = self.plan.schemes[name].activations
        return FakeQuantizedLinear(self.codes(name), self.bias(name), activations, self.weights[name])


def _typical(weight: Tensor) -> float:
    return float(weight.square().mean().sqrt())


def _train(run: Run, parameters: dict[str, Tensor], rates: dict[str, float], layers: FloatLayers) -> Row:
    model = layers if run.checkpointing else Kept(layers)  # unkept, weights stay as codes until their block runs
    return run.train(parameters, rates, lambda: model)


def train_backbone(
    source: FloatLayers, plan: Plan, codes: Callable[[str], Codes], options: QLoRA, run: Run
) -> tuple[Callable[[str], Codes], Row]:
    """New codes on the same scales. Each weight starts in its code's cell, as near to its float value as it can."""
    weights = {}
    for layer, scheme in plan.schemes.items():
        if scheme.weights and layer not in (EMBEDDING, HEAD):
            start = codes(layer)
            rounded = start.dequantize()
            nearer = torch.lerp(rounded, source.weight(layer), _OFF_THE_EDGE)
            weights[layer] = torch.where(start.snapped(nearer).dequantize() == rounded, nearer, rounded)
    rates = {layer: options.qat_learning_rate or _QAT_RATE * _typical(weight) for layer, weight in weights.items()}
    history = _train(run, weights, rates, _Latent(source, plan, codes, weights))
    return lambda layer: codes(layer).snapped(weights[layer]) if layer in weights else codes(layer), history


def train_adapters(
    source: FloatLayers, plan: Plan, codes: Callable[[str], Codes], options: QLoRA, run: Run
) -> tuple[dict[str, Tensor], Row]:
    """B starts at zero, so the model starts as the backbone alone."""
    generator, rates = torch.Generator().manual_seed(options.seed), {}
    adapters: dict[str, Tensor] = {}
    share = _AFTER_CALIBRATION if plan.recipe.rounding.compensates and not options.data else 1
    for layer, rank in plan.ranks.items():
        rows, columns = plan.shapes[layer]
        first = torch.randn(rank, columns, generator=generator) / columns**0.5
        adapters |= {f"{layer}.A": first.to(source.device), f"{layer}.B": torch.zeros(rows, rank, device=source.device)}
        rates[f"{layer}.A"] = options.learning_rate or share * _RATE_OF_A / columns**0.5
        rates[f"{layer}.B"] = options.learning_rate or share * _RATE_OF_B * _typical(source.weight(layer))
    return adapters, _train(run, adapters, rates, _Frozen(source, plan, codes, adapters))
