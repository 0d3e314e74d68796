"""Learn R1 and R2 on the manifold of orthogonal matrices, against the quantized network's loss (Liu et al., 2024)."""

import torch
from torch import Tensor, nn

from workbench.methods.codes import grouped
from workbench.methods.layers import FloatLayers, Linear, RoundTokens, through_range
from workbench.methods.rotation import Rotated, WithHadamards, fixed_rotations
from workbench.methods.rounding import round_weight
from workbench.methods.stages import CacheRounded
from workbench.methods.training import Row, Run
from workbench.model.plan import Plan
from workbench.options import GPTQ

_LEARNING_RATE = 0.03  # about the angle, in radians, by which a step turns each axis


def _leaves_weights_to_gptq(plan: Plan) -> bool:
    """As in the paper, weights that GPTQ will round stay in float, unless nothing else is quantized."""
    recipe = plan.recipe
    return isinstance(recipe.rounding, GPTQ) and bool(recipe.activations or recipe.kv_cache)


class _RoundedAsItTurns(CacheRounded):
    def linear(self, name: str) -> nn.Module:
        (format, activations), weight = self.plan.schemes[name], self.weight(name)
        if format and not _leaves_weights_to_gptq(self.plan):
            rounded = round_weight(weight.detach(), format).dequantize()
            weight = through_range(grouped(weight, format), grouped(rounded, format)).flatten(1)
        layer = Linear(weight, self.bias(name))
        return nn.Sequential(RoundTokens(activations, ranged=True), layer) if activations else layer


def cayley(start: Tensor, free: Tensor) -> Tensor:
    """`start`, turned by the Cayley transform of a skew-symmetric matrix. It is orthogonal for any `free`."""
    half_skew, identity = (free - free.T) / 2, torch.eye(len(free), device=free.device)
    return start @ torch.linalg.solve(identity - half_skew, identity + half_skew)


def learn_rotations(source: FloatLayers, plan: Plan, rate: float | None, run: Run) -> tuple[dict[str, Tensor], Row]:
    starts = {name: each.to(source.device) for name, each in fixed_rotations(plan).items()}
    free = {name: torch.zeros_like(each) for name, each in starts.items()}

    def rotations() -> dict[str, Tensor]:
        return {name: cayley(start, free[name]) for name, start in starts.items()}

    def model() -> FloatLayers:
        return _RoundedAsItTurns(WithHadamards(Rotated(source, rotations()), plan.hadamards), plan)

    rates = {name: (rate or _LEARNING_RATE) / (2 * len(each) ** 0.5) for name, each in free.items()}
    history = run.train(free, rates, model)
    return rotations(), history | {
        "caveat": "with the weights still in float" if _leaves_weights_to_gptq(plan) else None
    }
