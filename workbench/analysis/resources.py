"""What quantizing and scoring a plan will take, from its shapes."""

from typing import NamedTuple

from workbench.model.plan import Plan
from workbench.recipes.options import GPTQ
from workbench.recipes.recipe import EMBEDDING, HEAD

_LIBRARIES = 0.7e9  # bytes
_OPERATIONS_PER_WEIGHT = {"nearest": 600, "hqq": 2500, "gptq": 6000}  # elementwise work, as so many in a product


class Needs(NamedTuple):
    memory: float  # bytes
    disk: float  # bytes
    operations: float  # floating-point, with training left out


def estimate(plan: Plan, calibration_tokens: int, evaluation_tokens: int) -> Needs:
    a, rounding = plan.architecture, plan.recipe.rounding
    shapes = max((a.matrices(block).values() for block in a.blocks), key=lambda each: sum(r * c for r, c in each))
    block, table, widest = sum(r * c for r, c in shapes), a.vocabulary * a.width, a.widest_input
    rounded = {layer: plan.shapes[layer] for part in a.parts for layer in plan.own_codes(part)}
    weights = sum(rows * columns for rows, columns in rounded.values())

    forward = 2 * (block * len(a.blocks) + table)
    operations: float = 2 * forward * evaluation_tokens + weights * _OPERATIONS_PER_WEIGHT.get(rounding.method, 600)
    # Scoring holds the float head and the stage's, the second while it is widened from its file.
    phases = [(6 if plan.schemes[HEAD].weights else 10) * table, 8 * block + 8 * evaluation_tokens * a.width]
    phases += [(10 if "R1" in plan.rotations else 6) * table] if plan.schemes[EMBEDDING].weights else []
    if isinstance(rounding, GPTQ):
        passes = 2 if rounding.refit else 1
        activations = calibration_tokens * (widest + 2 * a.width)
        phases.append(4 * ((3 + passes) * widest**2 + (1 + passes) * block + passes * activations))
        moments = (2 * passes - 1) * calibration_tokens * (widest**2 + 3 * a.width**2)
        solving = 4 / 3 * widest**3 + (6 * passes - 5) * sum(r * c * c for r, c in shapes)
        operations += passes * forward * calibration_tokens + len(a.blocks) * (moments + solving)
    scales = sum(
        r * c // (getattr(plan.schemes[layer].weights, "group", None) or c) for layer, (r, c) in rounded.items()
    )
    return Needs(_LIBRARIES + max(phases), weights + 4 * scales + 4 * evaluation_tokens * a.width, operations)
