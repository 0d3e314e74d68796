"""Channel scaling: AWQ (Lin et al., 2023) and SmoothQuant (Xiao et al., 2023). `scales.py` finds and applies them."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from workbench.recipes.method import Scaling

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.methods.scaling.scales import Readers
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.toolkit.workspace import Step, Workspace


class _ByInput(Scaling):
    @abstractmethod
    def of_input(self, readers: Readers) -> Tensor: ...

    def scales(self, work: Workspace, rotated: Step[FloatLayers]) -> Step[Path]:
        def compute() -> tuple[dict[str, Tensor], None]:
            from workbench.methods.scaling.scales import find_scales

            return find_scales(rotated.get(), plan, work.tokens(), self.of_input, f"{work.name}: scaling"), None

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
