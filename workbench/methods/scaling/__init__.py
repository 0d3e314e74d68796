"""Channel scaling: AWQ (Lin et al., 2023), SmoothQuant (Xiao et al., 2023), and that of outliers alone.

`scales.py` finds and applies the scales.
"""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from workbench.recipes.method import Scaling

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.methods.scaling.scales import Readers
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.toolkit.workspace import Step, Workspace


class _ByInput(Scaling):
    most_windows: ClassVar[int | None] = None  # of the calibration text, evenly spaced

    @abstractmethod
    def of_input(self, readers: Readers) -> Tensor: ...

    def scales(self, work: Workspace, rotated: Step[FloatLayers]) -> Step[Path]:
        def compute() -> tuple[dict[str, Tensor], None]:
            from workbench.methods.scaling.scales import find_scales
            from workbench.toolkit.inputs import sampled

            tokens = work.tokens()
            tokens = tokens[sampled(tokens, self.most_windows or len(tokens))]
            return find_scales(rotated.get(), plan, tokens, self.of_input, f"{work.name}: scaling"), None

        plan = work.draft
        settings = self.model_dump(), plan.describe(), plan.hadamards
        return work.step(work.key(rotated.key, settings, work.calibration.key), compute)

    def notes(self, plan: Plan) -> list[str]:
        a = plan.architecture
        others = (layer for block in a.blocks for layer in a.matrices(block) if layer not in a.roles.scalable)
        kinds = dict.fromkeys("the experts" if a.is_expert(layer) else layer.rpartition(".")[2] for layer in others)
        return [f"No channel scales for {', '.join(kinds)}: no layer before them can take those."] if kinds else []


class AWQ(_ByInput):
    """Scale up the weights that meet large activations, by the best of `grid` strengths in each layer."""

    method: Literal["awq"] = "awq"
    grid: int = Field(default=10, ge=2, le=100)

    def of_input(self, readers: Readers) -> Tensor:
        magnitudes = readers.mean_input()
        return min((magnitudes ** (step / self.grid) for step in range(self.grid)), key=readers.rounding_error)


class SmoothQuant(_ByInput):
    """Move the share `alpha` of each channel's range from the activations to the weights."""

    method: Literal["smoothquant"] = "smoothquant"
    alpha: float = Field(default=0.5, ge=0, le=1)

    def of_input(self, readers: Readers) -> Tensor:
        return readers.largest_input() ** self.alpha / readers.largest_weight() ** (1 - self.alpha)


class OutlierScaling(_ByInput):
    """Shrink only the channels whose root mean square is `above` times the median channel's, or more.

    A few such channels set the int8 step of all the others. To scale the rest too would make weights harder to round.
    """

    most_windows = 8
    method: Literal["outliers"] = "outliers"
    above: float = Field(default=4, ge=1, allow_inf_nan=False)

    def of_input(self, readers: Readers) -> Tensor:
        return (readers.rms_input() / self.above).clamp(min=1).sqrt()
