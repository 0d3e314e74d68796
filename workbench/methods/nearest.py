"""Rounding that needs no data: to nearest, and HQQ (Badri and Shaji, 2023). See `formats/rounding.py`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from workbench.base.progress import track
from workbench.formats import Blocks
from workbench.model.architecture import EMBEDDING
from workbench.recipes.method import Rounding

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.formats.codes import Codes
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes
    from workbench.toolkit.workspace import Step, Workspace


class Nearest(Rounding):
    """Round to nearest, with each scale set by its group's range."""

    method: Literal["nearest"] = "nearest"

    def fill(self, work: Workspace, basis: Step[FloatLayers], jobs: list[StoredCodes], description: str) -> None:
        _fill(basis.get(), jobs[0], 0, description)


class HQQ(Rounding):
    """Alternate between rounding and the least-squares scale. Needs no data."""

    method: Literal["hqq"] = "hqq"
    iterations: int = Field(default=6, ge=1, le=1000)

    def needs(self, plan: Plan, tokens: int) -> tuple[float, float]:
        return 0, 2500 * plan.rounded_weights

    def fill(self, work: Workspace, basis: Step[FloatLayers], jobs: list[StoredCodes], description: str) -> None:
        _fill(basis.get(), jobs[0], self.iterations, description)


def _fill(source: FloatLayers, job: StoredCodes, iterations: int, description: str) -> None:
    for part in track(source.architecture.parts, description, "block"):
        job.save(part, partial(round_part, source, job.plan, part, iterations))


def round_part(source: FloatLayers, plan: Plan, part: str, iterations: int = HQQ().iterations) -> dict[str, Codes]:
    from workbench.formats.rounding import round_weight

    codes = {}
    for layer in plan.own_codes(part):
        format = plan.schemes[layer].weights
        assert format is not None
        # An 8-bit table is the largest matrix, and has the least to gain.
        is_fine_table = layer == EMBEDDING and format.bits >= 8
        peak = shared_peak(source, plan, layer)
        codes[layer] = round_weight(source.weight(layer), format, 0 if is_fine_table else iterations, peak)
    return codes


def shared_peak(source: FloatLayers, plan: Plan, layer: str) -> Tensor | None:
    """The largest weight, for a layer scale. Servers fuse the layers that share an input, so those share that too."""
    if not (isinstance(format := plan.schemes[layer].weights, Blocks) and format.has_layer_scale):
        return None
    fused = next((group for group in plan.architecture.groups if layer in group), [layer])
    return max((source.weight(each).abs().amax() for each in fused), key=float)
