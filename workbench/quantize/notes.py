"""What the methods did, in sentences."""

import re
from collections import Counter
from typing import Any

from workbench.formats import spell_format
from workbench.measure.statistics import Interval
from workbench.recipes.plan import Plan


def of_plan(plan: Plan) -> list[str]:
    notes = [plan.released.note] if plan.released else []
    notes += [note for method in plan.recipe.methods for note in method.notes(plan)]
    notes += _left_in_float(plan) if plan.is_quantized else []
    if plan.chosen:
        counts = Counter(spell_format(weights) for weights, _ in plan.schemes.values())
        notes.append(f"Layers by format: {', '.join(f'{count} {name}' for name, count in counts.most_common())}.")
    if plan.is_tuned:
        notes.append("It is fine-tuned, so KL from the float model is a change, not a loss. Read perplexity.")
    return notes


def _left_in_float(plan: Plan) -> list[str]:
    notes, architecture = list[str](), plan.architecture
    notes += [
        f"Rounded to nearest in {format}, which is the recipe's `embedding`: {path}."
        for path, format in plan.tables.items()
    ]
    for reason, every in architecture.left_in_float.items():
        if not (names := [name for name in every if name.removesuffix(".weight") not in plan.tables]):
            continue
        inner = (re.sub(r"^.*?\.\d+\.", "", name.removesuffix(".weight")) for name in names)
        kinds = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in inner))
        share = sum(architecture.floats[name] for name in names) / plan.parameters
        listed = ", ".join(kinds[:4]) + f" and {len(kinds) - 4} more" * (len(kinds) > 4)
        notes.append(f"{100 * share:.2g}% of the weights stay in float as {reason}: {listed}.")
    return notes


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
