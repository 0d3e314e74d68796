"""QuaRot, SpinQuant and online Hadamard transforms. `matrices.py` applies rotations, and `learning.py` learns them."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from pydantic import Field

from workbench.base.errors import UserError
from workbench.base.values import Seed
from workbench.formats import Codebook, Int
from workbench.model.architecture import EMBEDDING, HEAD, matches
from workbench.recipes.method import Rotation, Training

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.data.windows import Windows
    from workbench.recipes.plan import Plan
    from workbench.toolkit.texts import Texts
    from workbench.toolkit.workspace import History, Step, Workspace

RotationName = Literal["R1", "R2", "R3", "R4"]
_STEPS = 300
_DENSE_BLOCK = 64  # of a transform that runs as a matrix product. Larger ones cost more, and gain little at int8.


def _blocks(widths: dict[str, int], largest: int | None) -> dict[str, int]:
    """A power of two that divides the width at each site."""
    blocks = {site: min(n & -n, largest or n) for site, n in widths.items()}
    return {site: block for site, block in blocks.items() if block > 1}


def _is_named(plan: Plan, layer: str, pattern: str) -> bool:
    """ "R4" stands for the layers that end an MLP, whatever a model calls them."""
    return layer in plan.architecture.roles.narrowing if pattern == "R4" else matches(pattern, layer)


def _queries_and_keys(plan: Plan) -> dict[str, int]:
    sizes = plan.architecture.roles.attention
    return {f"{block}.{site}": size for block, size in sizes.items() for site in ("queries", "keys")}


def _fixed(work: Workspace, matrices: str, seed: int) -> Step[Path]:
    def compute() -> tuple[dict[str, Tensor], None]:
        from workbench.methods.rotation.matrices import fixed_rotations

        return fixed_rotations(work.draft, matrices, seed), None

    return work.step(work.key("fixed", matrices, seed, work.draft.rotations), compute)


class _Named(Rotation):
    matrices: Literal["hadamard", "random"] = "hadamard"
    use: tuple[RotationName, ...] = Field(default=get_args(RotationName), min_length=1)
    seed: Seed = 0

    def choose(self, plan: Plan) -> tuple[list[str], dict[str, str]]:
        roles = plan.architecture.roles
        obstacles = {
            "R1": not roles.writers and "rotating this model's residual stream would change what it computes",
            "R2": not roles.values and "this model has no attention values that can be rotated",
            "R3": not plan.recipe.kv_cache and "it serves only a quantized KV cache",
            "R4": all(plan.shapes[layer][1] % 2 for layer in roles.narrowing) and "no MLP has an even width",
        }
        omitted: dict[str, str] = {name: reason for name, reason in obstacles.items() if reason and name in self.use}
        return sorted(set(self.use) - omitted.keys()), omitted

    def hadamards(self, plan: Plan) -> dict[str, int]:
        widths = _queries_and_keys(plan) if "R3" in plan.rotations else {}
        if "R4" in plan.rotations:
            widths |= {layer: plan.shapes[layer][1] for layer in plan.architecture.roles.narrowing}
        return _blocks(widths, _DENSE_BLOCK if plan.static else None)

    def learns(self, plan: Plan) -> bool:
        return False

    def notes(self, plan: Plan) -> list[str]:
        fused = "learned" if self.learns(plan) else "fixed"
        applied = [f"{name} ({fused if name in ('R1', 'R2') else 'online'})" for name in plan.rotations]
        omitted = "".join(f" No {name}: {reason}." for name, reason in plan.omitted_rotations.items())
        return [f"Rotations: {', '.join(applied) or 'none'}.{omitted}"]

    def fused(self, work: Workspace) -> Step[Path]:
        return _fixed(work, self.matrices, self.seed)


class QuaRot(_Named):
    """Fixed rotations. R1 turns the residual stream, R2 the values, R3 the queries and keys, R4 the MLP's inside."""

    method: Literal["quarot"] = "quarot"


class SpinQuant(_Named, Training):
    """QuaRot's rotations, with R1 and R2 learned against the quantized network's loss on `windows` of text.

    Unless `steps` is given, that takes 300 steps, or none where GPTQ would leave nothing to gain.
    """

    method: Literal["spinquant"] = "spinquant"
    steps: int | None = Field(default=None, ge=0)
    windows: int = Field(default=8, ge=2)

    def _steps(self, plan: Plan) -> int:
        has_narrow_activations = Int(4) in (plan.recipe.activations, plan.recipe.kv_cache)
        usual = _STEPS if has_narrow_activations or not plan.recipe.rounding.compensates else 0
        return usual if self.steps is None else self.steps

    def notes(self, plan: Plan) -> list[str]:
        idle = "They are not learned, which gains nothing under GPTQ without 4-bit activations. Give `steps` to try."
        return super().notes(plan) + [idle] * (self.steps is None and not self._steps(plan))

    def learns(self, plan: Plan) -> bool:
        """The rotations stay fixed if they turn nothing that is rounded by its range."""
        readers = [*plan.architecture.stream_readers.keys() - {HEAD}] * ("R1" in plan.rotations)
        readers += [*plan.architecture.roles.values] * ("R2" in plan.rotations)
        formats = [each for layer in readers for each in plan.schemes.get(layer, ())]
        formats += [plan.token_cache] if "R2" in plan.rotations else []
        return bool(self._steps(plan)) and any(isinstance(each, Int | Codebook) for each in formats)

    def trains_on(self, plan: Plan, texts: Texts) -> tuple[Windows, ...]:
        return texts.for_distillation(plan, self.windows) if self.learns(plan) else ()

    def fused(self, work: Workspace) -> Step[Path]:
        plan = work.draft
        if not (windows := self.trains_on(plan, work.texts)):
            return super().fused(work)
        settings = self.model_dump(exclude={"checkpointing"}), [each.key for each in windows]
        formats = plan.describe(), plan.recipe.rounding.method
        key = work.key("learned", settings, formats, plan.rotations, plan.tied, plan.hadamards)
        return work.step(key, partial(self._learn, work, key, *windows), is_training=True)

    def _learn(
        self, work: Workspace, key: str, training: Windows, validation: Windows
    ) -> tuple[dict[str, Tensor], History]:
        from workbench.methods.rotation.learning import learn_rotations
        from workbench.toolkit.training import Objective

        objective = Objective.distillation(work.source(), work.tokens(validation), (), work.name)
        with work.training(objective, self, self._steps(work.draft), key, "learning rotations") as run:
            return learn_rotations(work.source(), work.draft, work.tokens(training), self, run)


class OnlineHadamard(Rotation):
    """A Hadamard transform at the input of every linear layer. Unlike R1, it leaves the norm gains in place.

    `at` keeps to the layers that match its patterns, and to those that share an input or a table with them.
    `block` is the most channels that a transform mixes.
    """

    method: Literal["online"] = "online"
    at: tuple[str, ...] | None = None
    block: Literal[16, 32, 64] = 64

    def check(self, plan: Plan) -> None:
        for pattern in set(self.at or ()) - {"R4"}:
            if not any(matches(pattern, layer) for layer in plan.shapes):
                raise UserError(f"The pattern {pattern!r} in `at` matches no layer. Use parts of a layer's name.")

    def choose(self, plan: Plan) -> tuple[list[str], dict[str, str]]:
        return ["R2"] if plan.architecture.roles.values else [], {}

    def hadamards(self, plan: Plan) -> dict[str, int]:
        turned = plan.architecture.roles.values  # R2 does the same for these, at no cost
        widths = {layer: columns for layer, (_, columns) in plan.shapes.items() if layer not in turned}
        if self.at is not None:
            named = {layer for layer in widths if any(_is_named(plan, layer, pattern) for pattern in self.at)}
            sharing = [*plan.architecture.groups, *[(EMBEDDING, HEAD)] * plan.tied]
            named |= {layer for group in sharing if named.intersection(group) for layer in group}
            widths = {layer: width for layer, width in widths.items() if layer in named}
        return _blocks(widths | (_queries_and_keys(plan) if plan.recipe.kv_cache else {}), self.block)

    def notes(self, plan: Plan) -> list[str]:
        sites = ", ".join(dict.fromkeys(site.rpartition(".")[2] for site in plan.hadamards)) or "no site"
        return [f"Rotations: {'R2 (fixed), and ' * bool(plan.rotations)}online Hadamards at {sites}."]

    def fused(self, work: Workspace) -> Step[Path]:
        return _fixed(work, "hadamard", 0)
