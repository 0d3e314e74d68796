"""What the methods did, in sentences."""

import re
from collections import Counter
from typing import Any

from workbench.measure.statistics import Interval
from workbench.model.architecture import Discovered
from workbench.model.plan import Plan
from workbench.recipes.formats import spell_format
from workbench.recipes.options import OnlineHadamard


def of_plan(plan: Plan) -> list[str]:
    notes = [plan.released.note] if plan.released else []
    architecture, recipe = plan.architecture, plan.recipe
    if isinstance(architecture, Discovered):
        notes += _of_a_discovered_model(plan, architecture)
    elif isinstance(recipe.rotation, OnlineHadamard):
        notes.append(f"Rotations: R2 (fixed), and online Hadamards at {', '.join(plan.hadamards) or 'no site'}.")
    elif recipe.rotation:
        fused = "learned" if plan.learns_rotation else "fixed"
        applied = [f"{name} ({fused if name in ('R1', 'R2') else 'online'})" for name in plan.rotations]
        omitted = "".join(f" No {name}: {reason}." for name, reason in plan.omitted_rotations.items())
        notes.append(f"Rotations: {', '.join(applied) or 'none'}.{omitted}")
    if plan.chosen:
        counts = Counter(spell_format(weights) for weights, _ in plan.schemes.values())
        notes.append(f"Layers by format: {', '.join(f'{count} {name}' for name, count in counts.most_common())}.")
    if plan.is_tuned:
        notes.append("It is fine-tuned, so KL from the float model is a change, not a loss. Read perplexity.")
    return notes


def _of_a_discovered_model(plan: Plan, architecture: Discovered) -> list[str]:
    notes, recipe = [], plan.recipe
    if omitted := ["rotations"] * bool(recipe.rotation) + ["channel scales"] * bool(recipe.scaling):
        notes.append(
            f"No {' or '.join(omitted)} were applied: they need a model of the Llama kind, and {architecture.obstacle}."
        )
    if plan.ranks and architecture.banks:
        notes.append("The experts have no adapters.")
    for reason, names in architecture.left_in_float.items() if plan.is_quantized else ():
        inner = (re.sub(r"^.*?\.\d+\.", "", name.removesuffix(".weight")) for name in names)
        kinds = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in inner))
        share = sum(architecture.floats[name] for name in names) / plan.parameters
        listed = ", ".join(kinds[:4]) + f" and {len(kinds) - 4} more" * (len(kinds) > 4)
        notes.append(f"{100 * share:.2g}% of the weights stay in float as {reason}: {listed}.")
    return notes


def of_moved_codes(count: int) -> list[str]:
    moved = f"{count:,} of the rounding function's codes are not in the format, and became the nearest that are."
    return [moved] if count else []


def of_training(what: str, history: dict[str, Any]) -> str:
    rows, best, unit = history["rows"], history["best_step"], history["unit"]
    what += f", {history['caveat']}" if history.get("caveat") else ""
    start, last = rows[0]["validation"], rows[-1]["step"]
    if best == 0:
        outcome = "diverged" if history["diverged"] else "did not help"
        return (
            f"{what}: training {outcome} in {last} steps. The starting point is kept (validation {unit} {start:.3g})."
        )
    gain = f"validation {unit} went from {start:.3g} to {rows[best]['validation']:.3g}"
    if best == last:
        return f"{what}: {gain} in {last} steps."
    outcome = f"diverged at step {last}" if history["diverged"] else f"was worse by step {last}"
    return f"{what}: training {outcome}. Step {best} is kept, where {gain}."


def of_merging(saved_mb: float, change: Interval, unit: str) -> str:
    return (
        f"Merging the adapters saved {saved_mb:.1f} MB, and changed {unit} by {change.mean:+.3g} "
        f"(95% interval {change.low:+.3g} to {change.high:+.3g})."
    )
