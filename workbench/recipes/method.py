"""The four kinds of method, and what the builder asks of each. The methods themselves are in `workbench.methods`.

A method's fields are its settings. It imports torch only when it has something to compute.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from workbench.base.values import Seed, Value

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.data.text import Text
    from workbench.data.windows import Windows
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes
    from workbench.toolkit.texts import Texts
    from workbench.toolkit.workspace import Step, Workspace


class Method(Value):
    method: str  # its name in files

    def check(self, plan: Plan) -> None:
        """Refuse a plan that it cannot serve."""

    def notes(self, plan: Plan) -> list[str]:
        """What it does and what it leaves out, for the result."""
        return []

    def trains_on(self, plan: Plan, texts: Texts) -> tuple[Windows, ...]:
        """The calibration text that it trains and validates on."""
        return ()


class Training(Value):
    """`checkpointing` saves memory, and is on from 500M parameters."""

    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    checkpointing: bool | None = None
    seed: Seed = 0


class Rotation(Method):
    """Turns activations, and the weights that meet them, so that the logits stay as they are."""

    @abstractmethod
    def choose(self, plan: Plan) -> tuple[list[str], dict[str, str]]:
        """Those of R1 to R4 that apply, and the reason for each one that is asked for and left out."""

    @abstractmethod
    def hadamards(self, plan: Plan) -> dict[str, int]:
        """The block size of the transform that runs at each site."""

    @abstractmethod
    def fused(self, work: Workspace) -> Step[Path]:
        """The matrices that go into the weights."""


class Scaling(Method):
    """Moves a factor for each input channel from the activations to the weights."""

    @abstractmethod
    def scales(self, work: Workspace, rotated: Step[FloatLayers]) -> Step[Path]: ...


class Rounding(Method):
    """Chooses the codes and scales."""

    shares_passes: ClassVar[bool] = False  # whether `fill` can take the jobs of several recipes at once
    compensates: ClassVar[bool] = False  # whether it makes up for each error in other weights

    @property
    def reads_text(self) -> bool:
        return False

    def calibration(self, texts: Texts) -> Windows:
        """The text for it, and for channel scales, mixed precision and merging."""
        return texts.calibration()

    def needs(self, plan: Plan, tokens: int) -> tuple[float, float]:
        """The bytes of memory and the operations that it takes, on so many tokens of text."""
        return 0, 600 * plan.rounded_weights  # elementwise work, counted as so many operations in a product

    @abstractmethod
    def fill(self, work: Workspace, basis: Step[FloatLayers], jobs: list[StoredCodes], description: str) -> None:
        """Save the parts that the jobs still lack."""

    def remarks(self, work: Workspace, rounded: Step[StoredCodes]) -> list[str]:
        """Notes on how it went."""
        return []


class Adapter(Method):
    """Adds low-rank matrices beside the quantized weights. With `merge`, they then go into the codes."""

    merge: bool = False

    @property
    @abstractmethod
    def fine_tunes(self) -> bool:
        """Whether it teaches the model something that the float one does not know."""

    @property
    def own_text(self) -> Text | None:
        """What it is fine-tuned on here."""
        return None

    def examples(self, texts: Texts) -> dict[str, Any] | None:
        """That text, as "training" and "validation" examples with a "note"."""
        return None

    @property
    def is_int8(self) -> bool:
        return False

    @property
    def starts_fitted(self) -> bool:
        """Whether it starts from the best low-rank correction of the rounding errors, where the rounding gives one."""
        return False

    @property
    def trains_here(self) -> bool:
        """Whether it is trained for this backbone, and so can be trained inside its rounding."""
        return False

    @property
    def trains_codes(self) -> bool:
        return False

    @abstractmethod
    def files(self) -> list[Path]: ...

    @abstractmethod
    def with_paths(self, change: Callable[[str], str]) -> Self: ...

    @abstractmethod
    def inputs_key(self, work: Workspace) -> str | None:
        """For the content of its files."""

    def check_files(self, plan: Plan) -> None:
        """Refuse damaged ones before any rounding."""

    @abstractmethod
    def ranks(self, plan: Plan) -> dict[str, int]: ...

    def backbone(
        self, work: Workspace, plan: Plan, basis: Step[FloatLayers], rounded: Step[StoredCodes]
    ) -> Step[StoredCodes]:
        """The codes that the adapters go beside."""
        return rounded

    @abstractmethod
    def adapters(
        self, work: Workspace, basis: Step[FloatLayers], backbone: Step[StoredCodes]
    ) -> Step[dict[str, Tensor]]:
        """ "<layer>.A" and "<layer>.B"."""
