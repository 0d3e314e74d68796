"""Learn R1 and R2 on the manifold of orthogonal matrices, against the quantized network's loss (Liu et al., 2024).

The paper follows straight-through gradients over millions of tokens. On a few thousand, those are mostly noise. So we
follow the loss's expected value over the rounding errors: to second order, a vector that is rounded in steps of size d
adds w d^2 / 24 to KL, where w is its Fisher information, which no rotation changes. Validation runs the real network.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench.base.values import Row
from workbench.formats import FP8, Format, Int
from workbench.formats.codes import grouped
from workbench.formats.rounding import round_weight
from workbench.methods.rotation import SpinQuant
from workbench.methods.rotation.matrices import Rotated, WithHadamards, fixed_rotations
from workbench.model.architecture import HEAD, part_of
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, Linear
from workbench.stages.quantized import CacheRounded
from workbench.toolkit.importance import Watched, backpropagate
from workbench.toolkit.training import Run

_LEARNING_RATE = 0.02  # about the angle, in radians, by which a step turns each axis
_MOST_WEIGHTS = 2**28
_VECTORS_PER_STEP = {"R1": 2048, "R2": 96}


def _counts_weights(plan: Plan) -> bool:
    """As in the paper, weights that GPTQ will round stay in float. Beside 8-bit activations, they are all there is."""
    recipe = plan.recipe
    return not (recipe.rounding.compensates and Int(4) in (recipe.activations, recipe.kv_cache))


class _Rounded(CacheRounded):
    def linear(self, name: str) -> nn.Module:
        (format, activations), weight = self.plan.schemes[name], self.weight(name)
        weight = round_weight(weight, format).dequantize() if format and _counts_weights(self.plan) else weight
        return Linear(weight, self.bias(name), activations)


class _Kind(NamedTuple):
    rotation: str
    format: Format
    is_weight: bool
    width: int


@dataclass
class _Pool:
    """Vectors that one rotation turns and one format rounds."""

    kind: _Kind
    directions: Tensor  # [N, n], of unit length
    cumulative: Tensor  # [N]: the running sum of w |x|^2 / 24

    def expected_kl(self, turn: Tensor, generator: torch.Generator) -> Tensor:
        """From a sample that is drawn in proportion to each vector's share of it."""
        format, total = self.kind.format, self.cumulative[-1]
        draws = torch.rand(_VECTORS_PER_STEP[self.kind.rotation[-2:]], generator=generator).to(total.device) * total
        sample = self.directions[torch.searchsorted(self.cumulative, draws)]
        turned = (sample.view(-1, len(turn)) @ turn).view(sample.shape)
        groups = grouped(turned, format)
        is_symmetric = self.kind.is_weight and not (isinstance(format, Int) and format.has_zero_point)
        spans = 2 * groups.abs().amax(-1) if is_symmetric else groups.amax(-1) - groups.amin(-1)
        steps = 2**format.bits - 1
        return total.float() * (spans / steps).square().mean()


class _Sampled(Watched):
    """Also keeps the activations that R1 and R2 turn, each with the square of its gradient."""

    def __init__(self, base: FloatLayers, plan: Plan, tokens: Tensor) -> None:
        super().__init__(base, tokens)
        self.plan = plan
        self.found: dict[_Kind, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.input_energy: dict[str, float] = defaultdict(float)  # the sum over tokens of |g|^2 |x|^2
        roles = self.architecture.roles
        self.values = {link.producer: link for link in roles.values.values()} if "R2" in plan.rotations else {}
        self.sharing = {layer for group in self.architecture.groups for layer in group[1:]}

    def rotation_before(self, layer: str) -> str | None:
        if layer in self.architecture.roles.values:
            return f"{part_of(layer)}.R2" if "R2" in self.plan.rotations else None
        reads_stream = layer != HEAD and layer in self.architecture.stream_readers
        return "R1" if "R1" in self.plan.rotations and reads_stream else None

    def keep(self, rotation: str | None, format: Format | None, is_weight: bool, x: Tensor, fisher: Tensor) -> None:
        if rotation and format and not isinstance(format, FP8):  # whose error does not depend on the range
            self.found[_Kind(rotation, format, is_weight, x.shape[-1])].append(
                (x.detach().flatten(0, -2), fisher.flatten())
            )

    def observe(self, name: str, x: Tensor, output: Tensor) -> None:
        rotation, (_, activations) = self.rotation_before(name), self.plan.schemes[name]
        if not rotation and name not in self.values:
            return
        x_values, link = x.detach(), self.values.get(name)
        values = output.detach()[..., -link.channels :].unflatten(-1, (-1, link.head)) if link else None

        def at_output(gradient: Tensor) -> None:
            self.input_energy[name] += float((gradient.square().sum(-1) * x_values.square().sum(-1)).sum())
            if link and values is not None:
                fisher = gradient[..., -link.channels :].reshape(values.shape).square().sum(-1)
                self.keep(f"{part_of(name)}.R2", self.plan.token_cache, False, values, fisher)

        output.register_hook(at_output)
        if name not in self.sharing:  # an input counts once
            x.register_hook(
                lambda gradient: self.keep(rotation, activations, False, x_values, gradient.square().sum(-1))
            )


def _pools(source: FloatLayers, plan: Plan, tokens: Tensor, run: Run) -> list[_Pool]:
    sampled = _Sampled(source, plan, tokens)
    importance = backpropagate(sampled, run.checkpointing, run.description)
    stride = -(-plan.parameters // _MOST_WEIGHTS)  # of the rows that stand for all
    for layer, energy in sampled.input_energy.items() if _counts_weights(plan) else ():
        rows, of_rows = source.weight(layer)[::stride].contiguous(), importance[f"{layer}.channels"][::stride]
        sampled.keep(sampled.rotation_before(layer), plan.schemes[layer].weights, True, rows, of_rows * energy * stride)
    pools = []
    for kind in list(sampled.found):
        vectors, fisher = map(torch.cat, zip(*sampled.found.pop(kind), strict=True))
        lengths = vectors.norm(dim=-1)
        shares = fisher * lengths.square() / (24 * tokens.numel())
        pools.append(_Pool(kind, vectors.div_(lengths.clamp(min=1e-20)[:, None]), shares.double().cumsum(0)))
    return pools


def cayley(free: Tensor) -> Tensor:
    """The Cayley transform of a skew-symmetric matrix. It is orthogonal for any `free`, and the identity at zero."""
    half_skew, identity = (free - free.T) / 2, torch.eye(len(free), device=free.device)
    return torch.linalg.solve(identity - half_skew, identity + half_skew)


def learn_rotations(
    source: FloatLayers, plan: Plan, tokens: Tensor, options: SpinQuant, run: Run
) -> tuple[dict[str, Tensor], Row]:
    starts = {
        name: each.to(source.device) for name, each in fixed_rotations(plan, options.matrices, options.seed).items()
    }
    free = {name: torch.zeros_like(each) for name, each in starts.items()}
    pools = _pools(Rotated(source, starts, plan.tied), plan, tokens, run)

    def rotations() -> dict[str, Tensor]:
        return {name: start @ cayley(free[name]) for name, start in starts.items()}

    def model() -> FloatLayers:
        return _Rounded(WithHadamards(Rotated(source, rotations(), plan.tied), plan.hadamards), plan)

    def loss(step: int) -> tuple[Tensor, float]:
        generator = torch.Generator().manual_seed(run.seed + step)
        turns = {name: cayley(each) for name, each in free.items()}
        terms = (pool.expected_kl(turns[pool.kind.rotation], generator) for pool in pools)
        total = sum(terms, torch.zeros((), device=source.device, requires_grad=True))
        return total, total.item()

    rates = {name: (options.learning_rate or _LEARNING_RATE) / (2 * len(each) ** 0.5) for name, each in free.items()}
    history = run.train(free, rates, model, loss)
    weights = "rounded to nearest" if _counts_weights(plan) else "in float"
    return rotations(), history | {"caveat": f"with the weights {weights}"}
