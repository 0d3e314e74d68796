"""Mixed precision: the format of each layer that gives the least predicted KL within limits on size and speed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.base.errors import UserError
from workbench.base.isolation import stream
from workbench.base.keys import digest, version_of
from workbench.formats import Format, Int, parse_formats, spell_in_full
from workbench.methods.mixed_precision.pace import pace_limit
from workbench.model.architecture import EMBEDDING, HEAD, matches
from workbench.recipes.plan import Plan
from workbench.targets import find_target
from workbench.targets.target import Target
from workbench.toolkit.workspace import Step, Workspace

if TYPE_CHECKING:
    from workbench.stages.layers import FloatLayers

Sensitivities = dict[str, dict[str, float]]  # by layer and format


def mixed_for(plan: Plan) -> Target:
    return find_target(plan.recipe.target or "xnnpack")


def choices(plan: Plan) -> dict[str, list[Format]]:
    """The formats that the target can run, for each layer whose format the recipe leaves open."""
    recipe, target = plan.recipe, mixed_for(plan)
    fixed = {layer for layer in plan.shapes if any(matches(pattern, layer) for pattern, _ in recipe.overrides)}
    fixed |= {layer for layer, format in {EMBEDDING: recipe.embedding, HEAD: recipe.head}.items() if format != "auto"}
    if plan.architecture.tied and fixed & {EMBEDDING, HEAD}:
        fixed |= {EMBEDDING, HEAD}
    settled = {target.stored_with(plan, layer) for layer in fixed}
    layers = (layer for layer in plan.shapes if plan.schemes[layer].weights)
    offered = {each: target.choices(plan, each) for each in layers if target.stored_with(plan, each) not in settled}
    return {layer: formats for layer, formats in offered.items() if formats}


def _sets(plan: Plan) -> dict[tuple[str, ...], dict[Format, float]]:
    """The layers that get one format, with each choice's megabytes over those that they take as they are."""
    target, offered, members = mixed_for(plan), choices(plan), defaultdict(list)
    for layer in offered:
        members[target.stored_with(plan, EMBEDDING if layer == HEAD and plan.shares_head else layer)].append(layer)

    def added_mb(layers: list[str], format: Format) -> float:
        stored = (layer for layer in layers if not (layer == HEAD and plan.shares_head))
        return sum(target.layer_mb(plan, layer, format) - target.layer_mb(plan, layer) for layer in stored)

    return {
        tuple(layers): {
            each: added_mb(layers, each) for each in offered[layers[0]] if all(each in offered[it] for it in layers)
        }
        for layers in members.values()
    }


def _planned_mb(work: Workspace) -> float:
    return mixed_for(work.draft).planned_mb(work.draft, work.checkpoint, work.store)


def check_budget(work: Workspace) -> None:
    target, recipe = mixed_for(plan := work.draft), plan.recipe
    if not recipe.mixes:
        return
    if refusal := target.refusal(plan) or (
        not (any(shares_of_time(plan).values()) if recipe.min_decode_tok_s else choices(plan))
        and "No quantized layer is left that it has a choice for."
    ):
        limit = "max_mb" if recipe.max_mb else "min_decode_tok_s"
        raise UserError(f"`{limit}` mixes formats for {target.title}. {refusal}")
    smallest = (planned := _planned_mb(work)) + sum(min(sizes.values()) for sizes in _sets(plan).values())
    if recipe.max_mb and smallest > recipe.max_mb:
        tables = " The per-layer embeddings are not mixed: for smaller ones, set `embedding`." * bool(plan.tables)
        raise UserError(
            f"No mix fits in {recipe.max_mb:g} MB. Allow {np.ceil(smallest * 100) / 100:g} MB or more.{tables}"
        )
    if recipe.min_decode_tok_s and recipe.timings:
        quickest = _solve(plan, partial(_seconds, plan), planned, ignores_speed=True)
        if (rate := predicted_rate(plan, quickest)) < recipe.min_decode_tok_s:
            within = f" within {recipe.max_mb:g} MB" if recipe.max_mb else ""
            raise UserError(
                f"No mix{within} decodes {recipe.min_decode_tok_s:g} tokens a second. Ask for {int(rate)} or fewer."
            )


def solve_knapsack(
    costs: np.ndarray, members: np.ndarray, limits: Sequence[tuple[np.ndarray, float]]
) -> Iterator[np.ndarray]:
    """Which options to take, one from each row of `members`, for the least cost. A limit has weights and their room."""
    from scipy.optimize import LinearConstraint, milp

    solution = milp(
        1e3 * costs / (costs.mean() or 1),
        constraints=[LinearConstraint(members, 1, 1), *(LinearConstraint(w, ub=room + 1e-3) for w, room in limits)],
        integrality=np.ones(len(costs)),
        options={"mip_rel_gap": 1e-3},
    )
    yield solution.x > 0.5


@lru_cache(maxsize=1)
def shares_of_time(plan: Plan) -> dict[str, float]:
    """Of each layer that has a choice, by how many of its weights a token is multiplied by. They add up to 1."""
    architecture, counts = plan.architecture, dict[str, float]()
    experts = architecture.settings.get("num_experts_per_tok") or 1
    for layer in choices(plan):
        used = experts / architecture.banks[0].count if architecture.is_expert(layer) else layer != EMBEDDING
        counts[layer] = used * math.prod(plan.shapes[layer])
    total = sum(counts.values()) or 1
    return {layer: count / total for layer, count in counts.items()}


def _seconds(plan: Plan, layer: str, format: Format) -> float:
    """A layer's share of a token's time. What takes as long in any format is shared out too."""
    if (rate := dict(plan.recipe.timings).get(str(format))) is None:
        raise UserError(f"The recipe's `timings` lack {format}. Measure them with `study.time_formats`.")
    return shares_of_time(plan)[layer] / rate


def predicted_rate(draft: Plan, chosen: Mapping[str, Format]) -> float:
    """Tokens a second in decode."""
    return 1 / sum(_seconds(draft, *each) for each in chosen.items())


def sensitivity(work: Workspace, basis: Step[FloatLayers]) -> Step[Sensitivities]:
    """The KL that each layer is predicted to add, in each format that it could have."""
    plan, offered = work.draft, choices(work.draft)
    formats = {layer: list(map(spell_in_full, each)) for layer, each in offered.items()}
    rounding = plan.recipe.rounding.model_dump(exclude={"refit"})
    key = work.key("sensitivity", basis.key, work.calibration.key, formats, rounding, plan.shares_head)

    def compute() -> Sensitivities:
        from workbench.methods.mixed_precision.sensitivities import measure_sensitivity

        inputs = offered, work.tokens(), work.importance(basis, getattr(plan.recipe.rounding, "two_sided", False))
        return measure_sensitivity(basis.get(), plan, *inputs, f"{work.name}: measuring sensitivity")

    return Step(key, lambda: dict(work.store.json("sensitivities", key, compute)))


def mix(work: Workspace, measured: Step[Sensitivities]) -> Step[dict[str, Format]]:
    """The format of each layer that had a choice."""
    plan, planned = work.draft, _planned_mb(work)
    key = digest(measured.key, plan.recipe.max_mb, planned, plan.describe(), plan.added_bits)
    key = digest(key, plan.recipe.min_decode_tok_s, plan.recipe.timings, version_of(".targets", "scipy"))

    def get() -> dict[str, Format]:
        return parse_formats(work.store.json("mixes", key, lambda: choose_formats(plan, measured.get(), planned)))

    return Step(key, get)


def choose_formats(plan: Plan, sensitivity: Mapping[str, Mapping[str, float]], planned_mb: float) -> dict[str, str]:
    """`planned_mb` is the size of the plan as it is."""
    chosen = _solve(plan, lambda layer, format: sensitivity[layer][str(format)], planned_mb)
    return {layer: spell_in_full(format) for layer, format in chosen.items()}


def _solve(
    plan: Plan, cost: Callable[[str, Format], float], planned_mb: float, ignores_speed: bool = False
) -> dict[str, Format]:
    recipe, sizes, limits = plan.recipe, _sets(plan), []
    options = [(layers, format) for layers, formats in sizes.items() for format in formats]

    def totals(of_layer: Callable[[str, Format], float]) -> np.ndarray:
        return np.array([sum(of_layer(layer, format) for layer in layers) for layers, format in options])

    # In bytes and in millionths of the time allowed, so that the solver's tolerance is far less than one.
    if recipe.max_mb:
        added = np.array([sizes[layers][format] for layers, format in options])
        limits.append((1e6 * added, 1e6 * (recipe.max_mb - planned_mb)))
    if recipe.min_decode_tok_s and not ignores_speed:
        limits.append((1e6 * recipe.min_decode_tok_s * totals(partial(_seconds, plan)), 1e6))
    if recipe.max_mb and not recipe.min_decode_tok_s and (paces := mixed_for(plan).paces):
        limits.append(pace_limit(plan, sizes, paces, shares_of_time(plan), recipe.max_mb - planned_mb))
    members = np.array([[layers is each for each, _ in options] for layers in sizes], float)
    (taken,) = stream(f"{__name__}:solve_knapsack", totals(cost), members, limits)  # HiGHS prints to standard output
    return {layer: format for layers, format in compress(options, taken) for layer in layers}


def describe_choice(plan: Plan, sensitivity: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    """A row for each layer that had a choice. Layers compare by their KL in a base format."""
    rows, target = [], mixed_for(plan)
    for layer, costs in sensitivity.items():
        offered = target.choices(plan, layer)
        base = next((each for each in (Int(4, 32), plan.recipe.weights, *offered) if each in offered), None)
        if str(base) in costs:
            format = str(plan.schemes[layer].weights)
            at_base = {
                "base": str(base),
                "kl_at_base": costs[str(base)],
                "mb_at_base": target.layer_mb(plan, layer, base),
            }
            rows.append({"layer": layer, "format": format, "kl": costs[format], **at_base})
    return rows
