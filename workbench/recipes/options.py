"""The methods that a recipe can name, and their settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from workbench.base import plugins
from workbench.base.errors import unknown
from workbench.base.values import Seed, Value
from workbench.recipes.functions import Function

Location = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]
RotationName = Literal["R1", "R2", "R3", "R4"]


class Nearest(Value):
    """Round to nearest, with each scale set by its group's range."""

    method: Literal["nearest"] = "nearest"


class HQQ(Value):
    """Alternate between rounding and the least-squares scale. Needs no data."""

    method: Literal["hqq"] = "hqq"
    iterations: int = Field(default=6, ge=1, le=1000)


class GPTQ(Value):
    """Round one input channel at a time, and let the others make up for its error. Needs calibration text.

    `refit` is how far each layer first moves towards undoing the error of the layers before it, from 0 to 1.
    `loss_aware` weights each token by how much the model's output depends on it, which takes a backward pass.
    `windows` is how much text to read, unless the study's `Text` says. With a `seed` they are drawn at random.
    """

    method: Literal["gptq"] = "gptq"
    refit: float = Field(default=0.5, ge=0, le=1)
    damping: float = Field(default=0.01, gt=0, le=10)
    scale_search: bool = True
    loss_aware: bool = False
    windows: int | None = Field(default=None, ge=2)
    seed: int | None = Field(default=None, ge=0, lt=2**32)


class Training(Value):
    """`checkpointing` saves memory, and is on from 500M parameters."""

    steps: int = Field(ge=0)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    checkpointing: bool | None = None
    seed: Seed = 0


class QuaRot(Value):
    """Fixed rotations. R1 turns the residual stream, R2 the values, R3 the queries and keys, R4 the MLP's inside."""

    method: Literal["quarot"] = "quarot"
    matrices: Literal["hadamard", "random"] = "hadamard"
    use: tuple[RotationName, ...] = Field(default=get_args(RotationName), min_length=1)
    seed: Seed = 0


class SpinQuant(Training):
    """QuaRot's rotations, with R1 and R2 learned against the quantized network's loss on `windows` of text."""

    method: Literal["spinquant"] = "spinquant"
    matrices: Literal["hadamard", "random"] = "hadamard"
    use: tuple[RotationName, ...] = Field(default=get_args(RotationName), min_length=1)
    steps: int = Field(default=300, ge=0)
    windows: int = Field(default=8, ge=2)


class OnlineHadamard(Value):
    """A Hadamard transform at the input of every linear layer. Unlike R1, it leaves the norm gains in place."""

    method: Literal["online"] = "online"


class AWQ(Value):
    """Scale up the weights that meet large activations, by the best of `grid` strengths in each layer."""

    method: Literal["awq"] = "awq"
    grid: int = Field(default=10, ge=2, le=100)


class SmoothQuant(Value):
    """Move the share `alpha` of each channel's range from the activations to the weights."""

    method: Literal["smoothquant"] = "smoothquant"
    alpha: float = Field(default=0.5, ge=0, le=1)


class QLoRA(Training):
    """Train low-rank adapters beside the frozen quantized weights, after `qat_steps` of training those weights.

    They learn to imitate the float model, or with `data`, to predict that text (in chats, only the answers).
    Each step takes `batch` windows.
    """

    method: Literal["qlora"] = "qlora"
    rank: int = Field(default=16, ge=1, le=1024)
    steps: int = Field(default=48, ge=0)
    batch: int = Field(default=1, ge=1)
    qat_steps: int = Field(default=0, ge=0)
    qat_learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    data: Location | None = None
    column: str | None = None
    merge: bool = False


class PEFT(Value):
    """Finished LoRA adapters, from a folder in PEFT's format."""

    method: Literal["peft"] = "peft"
    folder: Location
    merge: bool = False

    def __init__(self, folder: str | Path | None = None, **options: Any) -> None:
        super().__init__(**({} if folder is None else {"folder": folder}), **options)


def _by_name(kind: str, *classes: type[Value]) -> BeforeValidator:
    """Lets a file write `"gptq"` or `{method = "gptq", refit = 1}`, and "none" for no method."""
    known = {each.model_fields["method"].default: each for each in classes}

    def parse(value: Any) -> Any:
        if Function in classes and callable(value) and not isinstance(value, type):
            return Function(value)
        if not isinstance(value, str | Mapping):
            return value
        options: dict[str, Any] = {"method": value} if isinstance(value, str) else dict(value)
        method = str(options.pop("method", "")).lower()
        if method == "none" and Nearest not in classes:
            return None
        if method not in known and Function in classes and plugins.find("methods", method):
            return Function.of_plugin(method, options)
        if method not in known:
            raise unknown(
                f"{kind} method", method, [*known, *(plugins.names("methods") if Function in classes else [])]
            )
        return known[method](**options)

    return BeforeValidator(parse)


BUILT_IN_METHODS = ("none", "nearest", "hqq", "gptq", "function")  # in the fields that take a plugin
Rounding = Annotated[Nearest | HQQ | GPTQ | Function, _by_name("rounding", Nearest, HQQ, GPTQ, Function)]
Transform = Annotated[Function | None, _by_name("transform", Function)]
Rotation = Annotated[
    SpinQuant | QuaRot | OnlineHadamard | None, _by_name("rotation", SpinQuant, QuaRot, OnlineHadamard)
]
Scaling = Annotated[AWQ | SmoothQuant | None, _by_name("scaling", AWQ, SmoothQuant)]
Adapter = Annotated[QLoRA | PEFT | None, _by_name("adapter", QLoRA, PEFT)]
