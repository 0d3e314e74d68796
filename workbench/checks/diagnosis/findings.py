"""From a diagnosis's measurements to rows, a verdict, and a recipe to try next."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from workbench.base.store import Arrays
from workbench.base.values import Row
from workbench.formats import Format, Int, Static, spell_format
from workbench.measure.statistics import mean_interval
from workbench.methods.adapters import PEFT
from workbench.methods.gptq import GPTQ
from workbench.methods.nearest import HQQ, Nearest
from workbench.methods.rotation import OnlineHadamard, QuaRot
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import Recipe

_MEASURED_BY_COST, _MEASURED_BY_ERROR = 6, 2
_POSITION_BINS, _WORST_TOKENS, _TOKENS_SHOWN = 8, 8, 12
_MOST_PROMOTED, _LARGE_SHARE = 8, 0.25
# A broken layer can cost less than a sensitive one that is merely rounded, so faults are known by their error.
_FAULTY_ERROR, _FAULTY_RATIO = 0.25, 3
_NEGLIGIBLE = 1e-9  # nats per token


def _size(value: float) -> float:
    """NaN is the worst of all."""
    return math.inf if math.isnan(value) else value


def suspects(costs: Mapping[str, np.ndarray]) -> list[str]:
    """The layers to measure for real. Gradients miss a fault where attention is saturated, so error counts too."""
    by_cost, by_error = (sorted(costs, key=lambda name: -_size(costs[name][row].mean())) for row in (0, 3))
    chosen = dict.fromkeys(by_cost[:_MEASURED_BY_COST] + by_error[:_MEASURED_BY_ERROR])
    return [name for name in chosen if costs[name][3].any()]


def layer_rows(
    plan: Plan, costs: Mapping[str, np.ndarray], measured: Mapping[str, np.ndarray], inputs: Mapping[str, Row]
) -> list[Row]:
    """Layers that look faulty first, and then the costliest."""
    rows: list[Row] = []
    for layer, (total, weights, activations, error) in costs.items():
        scheme = dict(zip(("weights", "activations"), map(spell_format, plan.schemes[layer]), strict=True))
        # The split is predicted, so it is scaled to the whole where that is measured.
        scale = measured[layer].mean() / total.mean() if layer in measured and total.any() else 1
        rows.append(
            {"layer": layer, **scheme, **mean_interval(measured.get(layer, total)).clipped(0).columns("kl")}
            | {"measured": layer in measured, "kl_predicted": total.mean()}
            | {
                "kl_weights": scale * weights.mean(),
                "kl_activations": scale * activations.mean(),
                "error": error.mean(),
            }
            | inputs.get(layer, dict.fromkeys(inputs[HEAD]))
        )
    whole = sum(row["kl"] for row in rows if math.isfinite(row["kl"]))
    for row in rows:
        row["usual_error"] = _usual_error(row["layer"], costs)
        row["faulty"] = _size(float(row["error"])) > max(_FAULTY_ERROR, _FAULTY_RATIO * row["usual_error"])
    rows.sort(key=lambda row: (not row["faulty"], -_size(row["kl"])))
    return [{"rank": rank, **row, "share": row["kl"] / (whole or 1)} for rank, row in enumerate(rows, 1)]


def _usual_error(layer: str, costs: Mapping[str, np.ndarray]) -> float:
    """The median over the same projection in other blocks. The embedding and the head go by all layers."""
    others = [name for name in costs if name != layer]
    alike = [name for name in others if name.rpartition(".")[2] == layer.rpartition(".")[2]]
    return float(np.median([_size(costs[name][3].mean()) for name in alike or others]))


def block_rows(layers: list[Row], errors: Mapping[str, float]) -> list[Row]:
    sums: dict[str, Row] = defaultdict(lambda: dict.fromkeys(["kl", "kl_weights", "kl_activations"], 0.0))
    for row in layers:
        for name in (total := sums[part_of(row["layer"])]):
            total[name] += row[name]
    return [{"block": block, **sums[block], "error": error} for block, error in errors.items()]


def position_runs(length: int) -> list[range]:
    return [range(run[0], run[-1] + 1) for run in np.array_split(np.arange(length), _POSITION_BINS)]


def position_row(run: range, kl: np.ndarray) -> Row:
    """From each window's mean KL over those positions."""
    return {"start": run.start, "stop": run.stop} | mean_interval(kl).clipped(0).columns("kl")


def position_rows(kl: np.ndarray) -> list[Row]:
    """From per-token KL, [windows, tokens]."""
    return [position_row(run, kl[:, run].mean(1, dtype=np.float64)) for run in position_runs(kl.shape[1])]


def token_rows(scores: Arrays, tokens: np.ndarray, decode: Callable[[list[int]], str]) -> list[Row]:
    """The predictions that moved most, with what came before them and what each side expected next."""
    kl, rows = np.nan_to_num(scores["kl"][:, :-1], nan=np.inf), []
    for index in np.argsort(-kl, axis=None, kind="stable")[:_WORST_TOKENS]:
        window, at = map(int, np.unravel_index(index, kl.shape))
        following = {"next": tokens[window, at + 1]} | {
            side: scores[side][window, at] for side in ("expected", "predicted")
        }
        rows.append(
            {"window": window, "position": at, "kl": float(scores["kl"][window, at])}
            | {"context": decode(tokens[window, max(0, at + 1 - _TOKENS_SHOWN) : at + 1].tolist())}
            | {name: decode([int(token)]) for name, token in following.items()}
        )
    return rows


def verdict(layers: list[Row], stage: str, against: str, different: list[str]) -> str:
    """`different` names the tensors that an exported file holds differently from the convert stage."""
    top, file = layers[0], ""
    if different:
        named = ", ".join(different[:3]) + (f" and {len(different) - 3} more" if different[3:] else "")
        file = f"The exported file is damaged: it differs from the convert stage in {named}. "
    elif stage == "device":
        file = "The exported file holds the convert stage's weights, byte for byte. "
    if not math.isfinite(top["kl"]):
        return f"{file}{top['layer']} gives NaN or infinite values at the {stage} stage."
    if top["kl"] <= _NEGLIGIBLE:
        return f"{file}No linear layer differs between {against} and {stage}."
    cause = "activations" if top["kl_activations"] > top["kl_weights"] else "weights"
    claim = "costs the most:"
    if top["faulty"]:
        claim = (
            f"looks faulty: its output is off by {top['error']:.0%}, where {top['usual_error']:.0%} is usual. It costs"
        )
    found = (
        f"{file}From {against} to {stage}, {top['layer']} {claim} KL {top['kl']:.3g} by itself "
        f"(95% interval {top['kl_low']:.3g} to {top['kl_high']:.3g}), which is {top['share']:.0%} of the sum over "
        f"layers, mainly through its {cause}."
    )
    if (costliest := max(layers, key=lambda row: _size(row["kl"]))) is not top:
        found += f" {costliest['layer']} costs more, {costliest['kl']:.3g}."
    share = _activation_share(layers)
    return found + (f" Over all layers, activations cost {share:.0%} and weights {1 - share:.0%}." if share else "")


def _activation_share(layers: list[Row]) -> float:
    weights, activations = (np.nansum([row[name] for row in layers]) for name in ("kl_weights", "kl_activations"))
    return float(activations / (weights + activations)) if activations else 0.0


def suggest(plan: Plan, layers: list[Row]) -> tuple[Recipe | None, str]:
    """A recipe that goes after the largest costs, and why."""
    recipe = plan.recipe
    if plan.released or plan.is_tuned:
        return None, "It was quantized or fine-tuned to differ from the float model, so no recipe is suggested."
    changes: Row = {}
    reasons = []
    if isinstance(recipe.rounding, Nearest | HQQ) and recipe.weights and recipe.weights.bits < 8:
        changes["rounding"] = GPTQ()
        reasons.append("round with GPTQ, which adds no bytes")
    can_rotate = not (recipe.rotation or isinstance(recipe.adapter, PEFT))
    # One layer that costs most of it is better left in float: a rotation would spread its outlier over the weights.
    rotates = can_rotate and _activation_share([row for row in layers if row["share"] <= 0.5]) >= _LARGE_SHARE
    if plan.static and _activation_share(layers) >= _LARGE_SHARE:  # a static graph has no float layers to turn to
        changes |= {"rotation": QuaRot()} if can_rotate else {}
        changes |= {"activations": Static(16)} if plan.static.bits < 16 else {}
        remedies = {"rotation": "rotate the activations' outliers away", "activations": "give the activations 16 bits"}
        reasons += [remedy for name, remedy in remedies.items() if name in changes]
    elif rotates:
        changes["rotation"] = OnlineHadamard()
        reasons.append("spread the activations' outliers with online Hadamard transforms")

    costly = [row for row in layers[:_MOST_PROMOTED] if _size(row["kl"]) > _NEGLIGIBLE]
    # A layer stands out at five times its fair share.
    standing_out = [row for row in costly if row["faulty"] or _size(row["share"]) >= min(_LARGE_SHARE, 5 / len(layers))]
    overrides: dict[str, Format | None] = {}
    for row in standing_out or ([] if changes else costly[:1]):
        layer, weights = row["layer"], plan.schemes[row["layer"]].weights
        if row["kl_activations"] > row["kl_weights"]:
            overrides |= {} if rotates and row["share"] <= 0.5 else {layer: None}
        elif weights:
            finer = Int(8) if weights.bits < 8 else None
            overrides |= dict.fromkeys(
                [EMBEDDING, HEAD] if plan.shares_head and layer in (EMBEDDING, HEAD) else [layer], finer
            )
    overrides = {layer: each for layer, each in overrides.items() if each or not plan.static}
    if recipe.max_mb:
        changes["max_mb"] = round(1.1 * recipe.max_mb, 3)
        reasons.append("allow a tenth more bytes, which the search gives to the costliest layers")
    elif overrides:
        changes["overrides"] = (*recipe.overrides, *overrides.items())
        for format in dict.fromkeys(overrides.values()):
            named = [layer.removeprefix("model.") for layer, each in overrides.items() if each == format]
            reasons.append(f"keep {', '.join(named)} in {spell_format(format)}")
    if recipe.transform and costly and (layers[0]["faulty"] or not reasons):
        changes["transform"] = None
        reasons.append("leave out the transform")
    if not reasons:
        return None, "No linear layer has a cost to reduce."
    return recipe.replace(**changes), f"Try this: {'; '.join(reasons)}."
