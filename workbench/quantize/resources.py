"""What quantizing and scoring a plan will take, from its shapes, and whether this machine has it."""

from typing import NamedTuple

import psutil

from workbench.base.errors import UserError
from workbench.base.files import check_room
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.quantize.builder import Builder
from workbench.toolkit.workspace import Workspace

_LIBRARIES = 0.7e9  # bytes


class Needs(NamedTuple):
    memory: float  # bytes
    disk: float  # bytes
    operations: float  # floating-point, with training left out


def estimate(work: Workspace) -> Needs:
    plan, a, rounding = work.draft, work.draft.architecture, work.draft.recipe.rounding
    block, table = sum(rows * columns for rows, columns in a.largest_block), a.vocabulary * a.width
    scored = work.texts.evaluation.tokens.size
    memory, operations = rounding.needs(plan, work.calibration.tokens.size if rounding.reads_text else 0)
    # Scoring holds the float head and the stage's, the second while it is widened from its file.
    phases = [memory, (6 if plan.schemes[HEAD].weights else 10) * table, 8 * block + 12 * scored * a.width]
    phases += [(10 if "R1" in plan.rotations else 6) * table] if plan.schemes[EMBEDDING].weights else []
    rounded = [(plan.schemes[layer].weights, *plan.shapes[layer]) for part in a.parts for layer in plan.own_codes(part)]
    scales = sum(rows * columns // (format.group or columns) for format, rows, columns in rounded if format)
    disk = plan.rounded_weights + 4 * scales + 4 * scored * a.width
    return Needs(_LIBRARIES + max(phases), disk, operations + 4 * (block * len(a.blocks) + table) * scored)


def check_resources(model: Builder) -> None:
    needs, memory = estimate(model.work), _total_memory(model.device)
    if needs.memory > memory:
        raise UserError(
            f"Recipe {model.name!r} needs about {needs.memory / 1e9:.1f} GB of memory, and there are "
            f"{memory / 1e9:.1f}. Use fewer calibration windows, GPTQ(refit=0) or HQQ(), or a larger machine."
        )
    if not model.has_begun():
        check_room(model.store.root, needs.disk, f"Recipe {model.name!r}")


def _total_memory(device: str) -> int:
    if not device.startswith("cuda"):
        return psutil.virtual_memory().total
    import torch

    return torch.cuda.mem_get_info(device)[1]
