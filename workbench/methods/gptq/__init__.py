"""GPTQ. `calibration.py` carries the text through the model, and `solver.py` rounds each matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from workbench.base.errors import UserError
from workbench.recipes.method import Rounding

if TYPE_CHECKING:
    from workbench.data.windows import Windows
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes
    from workbench.toolkit.texts import Texts
    from workbench.toolkit.workspace import Step, Workspace


class GPTQ(Rounding):
    """Round one input channel at a time, and let the others make up for its error. Needs calibration text.

    `refit` is how far each layer first moves towards undoing the error of the layers before it, from 0 to 1.
    `loss_aware` weights each token by how much the model's output depends on it, which takes a backward pass.
    With that, `two_sided` lets a layer's outputs make up for each other's errors too.
    `windows` is how much text to read, unless the study's `Text` says. With a `seed` they are drawn at random.
    """

    shares_passes, compensates = True, True
    method: Literal["gptq"] = "gptq"
    refit: float = Field(default=0.5, ge=0, le=1)
    damping: float = Field(default=0.01, gt=0, le=10)
    scale_search: bool = True
    loss_aware: bool = False
    two_sided: bool = False
    windows: int | None = Field(default=None, ge=2)
    seed: int | None = Field(default=None, ge=0, lt=2**32)

    @property
    def reads_text(self) -> bool:
        return True

    def check(self, plan: Plan) -> None:
        if self.two_sided and not self.loss_aware:
            raise UserError("`two_sided` needs the gradients of the backward pass. Add `loss_aware=True`.")

    def calibration(self, texts: Texts) -> Windows:
        return texts.calibration(self.windows, self.seed)

    def needs(self, plan: Plan, tokens: int) -> tuple[float, float]:
        a, passes, shapes = plan.architecture, 2 if self.refit else 1, plan.architecture.largest_block
        block, widest = sum(rows * columns for rows, columns in shapes), a.widest_input
        activations = tokens * (widest + 4 * a.width)
        memory = 4 * ((3 + passes) * widest**2 + (1 + passes) * block + passes * activations)
        moments = (2 * passes - 1) * tokens * (widest**2 + 3 * a.width**2)
        solving = 4 / 3 * widest**3 + (6 * passes - 5) * sum(rows * columns**2 for rows, columns in shapes)
        forward = 2 * passes * tokens * (block * len(a.blocks) + a.vocabulary * a.width)
        return memory, forward + len(a.blocks) * (moments + solving) + 6000 * plan.rounded_weights

    def fill(self, work: Workspace, basis: Step[FloatLayers], jobs: list[StoredCodes], description: str) -> None:
        from workbench.methods.gptq.calibration import calibrate

        options = [each for job in jobs if isinstance(each := job.plan.recipe.rounding, GPTQ) and each.loss_aware]
        with_covariances = any(each.two_sided for each in options) or any(job.plan.fitted_ranks for job in jobs)
        importance = work.importance(basis, with_covariances) if options or with_covariances else None
        calibrate(basis.get(), jobs, work.tokens(), importance, description)
