"""Training on a quantized backbone: its own weights (QAT), and adapters beside it (Dettmers et al., 2023).

Adapters that will be merged can be trained inside the rounding, as in LR-QAT (Bondarenko et al., 2024).
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.values import Row
from workbench.formats.codes import Codes, grouped
from workbench.methods.adapters import QLoRA
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, straight_through
from workbench.stages.quantized import Dequantized, FakeQuantizedLinear
from workbench.toolkit.backprop import Kept
from workbench.toolkit.training import Run

# Checkpoints differ tenfold in the size of their weights, so rates are shares of a root mean square: A's own,
# and otherwise the layer's.
_RATE_OF_A, _RATE_OF_B, _QAT_RATE = 0.025, 0.008, 0.001
_AFTER_CALIBRATION = 0.3  # of those rates. Little error is left to undo, and the noise of a full step would hide it.
_INSIDE_THE_ROUNDING = 2, 3  # times the rates of A and B, since a weight must cross to another code to have any effect
_RATE_OF_SCALES = 3e-4  # of each scale
_OFF_THE_EDGE = 0.9


class _Latent(Dequantized):
    def __init__(
        self, base: FloatLayers, plan: Plan, codes: Callable[[str], Codes], weights: dict[str, Tensor]
    ) -> None:
        super().__init__(base, plan, codes)
        self.weights = weights

    def quantized_linear(self, name: str) -> nn.Module:
        if name not in self.weights:
            return super().quantized_linear(name)
        given = self.codes(name), self.bias(name), self.plan.schemes[name].activations, self.weights[name]
        logs = self.weights.get(f"{name}.scales")
        return FakeQuantizedLinear(*given) if logs is None else _Rescaled(logs, *given)


class _Rescaled(FakeQuantizedLinear):
    """Each scale is multiplied by the exponential of one of `logs`."""

    def __init__(self, logs: Tensor, codes: Codes, *others: Any) -> None:
        super().__init__(codes, *others)
        self.logs, self.codes = logs, codes

    def effective_weight(self) -> Tensor:
        wanted = self.logs.exp()
        factors = straight_through(wanted, self.codes.rescaled(wanted.detach()).scales / self.codes.scales)
        return (grouped(super().effective_weight(), self.format) * factors[..., None]).flatten(1)


class _RoundedTogether(FakeQuantizedLinear):
    """The weight plus BA, rounded. The gradients reach A and B as if they stood beside it, which is less work."""

    def __init__(self, first: Tensor, second: Tensor, *others: Any) -> None:
        super().__init__(*others)
        self.first, self.second = first, second

    @torch.no_grad()
    def effective_weight(self) -> Tensor:
        return self.snap(torch.addmm(self.weight, self.second, self.first))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return straight_through(x.detach() @ self.first.T @ self.second.T, y) if torch.is_grad_enabled() else y


class _Merging(Dequantized):
    def linear(self, name: str) -> nn.Module:
        weights, activations = self.plan.schemes[name]
        if not (weights and f"{name}.A" in self.adapters):
            return super().linear(name)
        first, second = (self.adapters[f"{name}.{factor}"] for factor in "AB")
        assert isinstance(first, Tensor) and isinstance(second, Tensor)
        codes = self.codes(name)
        return _RoundedTogether(
            first, second, codes, self.bias(name), activations, _in_its_cell(codes, self.weight(name))
        )


def _in_its_cell(codes: Codes, weight: Tensor) -> Tensor:
    """Each weight as near to its float value as it can be, and still round to its code."""
    rounded = codes.dequantize()
    nearer = torch.lerp(rounded, weight, _OFF_THE_EDGE)
    return torch.where(codes.snapped(nearer).dequantize() == rounded, nearer, rounded)


def merged_codes(
    source: FloatLayers, codes: Callable[[str], Codes], adapters: Mapping[str, Tensor], layer: str
) -> Codes:
    """The very codes that training ran on."""
    if f"{layer}.A" not in adapters:
        return codes(layer)
    first, second = (adapters[f"{layer}.{factor}"].to(source.device) for factor in "AB")
    return codes(layer).snapped(torch.addmm(_in_its_cell(codes(layer), source.weight(layer)), second, first))


def _typical(weight: Tensor) -> float:
    return float(weight.square().mean().sqrt())


def _train(run: Run, parameters: dict[str, Tensor], rates: dict[str, float], layers: FloatLayers) -> Row:
    model = layers if run.checkpointing else Kept(layers)  # unkept, weights stay as codes until their block runs
    return run.train(parameters, rates, lambda: model)


def train_backbone(
    source: FloatLayers, plan: Plan, codes: Callable[[str], Codes], options: QLoRA, run: Run
) -> tuple[Callable[[str], Codes], Row]:
    """New codes, and with `qat_scales`, new scales where the format lets them move by a little."""
    weights, rates = {}, {}
    for layer, scheme in plan.schemes.items():
        if scheme.weights and layer not in (EMBEDDING, HEAD):
            weights[layer] = _in_its_cell(start := codes(layer), source.weight(layer))
            rates[layer] = options.qat_learning_rate or _QAT_RATE * _typical(weights[layer])
            if options.qat_scales and start.has_free_scales:
                weights[f"{layer}.scales"], rates[f"{layer}.scales"] = torch.zeros_like(start.scales), _RATE_OF_SCALES

    def trained(layer: str) -> Codes:
        found = codes(layer).snapped(weights[layer]) if layer in weights else codes(layer)
        return found if (logs := weights.get(f"{layer}.scales")) is None else found.rescaled(logs.exp())

    return trained, _train(run, weights, rates, _Latent(source, plan, codes, weights))


def train_adapters(
    source: FloatLayers, plan: Plan, codes: Callable[[str], Codes], options: QLoRA, run: Run
) -> tuple[dict[str, Tensor], Row]:
    """Unless the rounding has fitted them, B starts at zero, and so the model starts as the backbone alone."""
    generator, rates = torch.Generator().manual_seed(options.seed), {}
    adapters: dict[str, Tensor] = {}
    share = _AFTER_CALIBRATION if plan.recipe.rounding.compensates and not options.data else 1
    of_a, of_b = _INSIDE_THE_ROUNDING if plan.merges_exactly else (share, share)
    for layer, rank in plan.ranks.items():
        rows, columns = plan.shapes[layer]
        first = torch.randn(rank, columns, generator=generator) / columns**0.5
        adapters |= {f"{layer}.A": first.to(source.device), f"{layer}.B": torch.zeros(rows, rank, device=source.device)}
        if layer in plan.fitted_ranks:
            adapters |= {f"{layer}.{factor}": codes(layer).nested[factor].clone() for factor in "AB"}
        rates[f"{layer}.A"] = options.learning_rate or of_a * _RATE_OF_A / columns**0.5
        rates[f"{layer}.B"] = options.learning_rate or of_b * _RATE_OF_B * _typical(source.weight(layer))
    kind = _Merging if plan.merges_exactly else Dequantized
    return adapters, _train(run, adapters, rates, kind(source, plan, codes, adapters))
