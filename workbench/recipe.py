"""Recipes: which format each layer gets, and how its weights are rounded."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from workbench.errors import UserError, unknown
from workbench.formats import FP8, Format, FormatOrFloat, Int, parse_format, spell_format
from workbench.values import Value, read_toml

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_TABLES = {EMBEDDING: "embedding", HEAD: "head"}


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
    """

    method: Literal["gptq"] = "gptq"
    refit: float = Field(default=0.5, ge=0, le=1)
    damping: float = Field(default=0.01, gt=0, le=10)
    scale_search: bool = True


Rounding = Nearest | HQQ | GPTQ
ROUNDINGS: dict[str, type[Rounding]] = {"nearest": Nearest, "hqq": HQQ, "gptq": GPTQ}

FormatOrAuto = Annotated[
    Format | Literal["auto"] | None,
    BeforeValidator(lambda value: value if value == "auto" else parse_format(value)),
    PlainSerializer(spell_format),
]


class Scheme(NamedTuple):
    """The formats of one layer. None is float."""

    weights: Format | None = None
    activations: Format | None = None


class Recipe(Value):
    """How to quantize a model. `Recipe()` leaves it in float.

    `embedding` and `head` default to int8 beside integer weights, and to float otherwise.
    `overrides` maps patterns such as "down_proj" or "layers.0.*" to a weight format. The last match wins.
    """

    weights: FormatOrFloat = None
    activations: FormatOrFloat = None
    embedding: FormatOrAuto = "auto"
    head: FormatOrAuto = "auto"
    rounding: Rounding = Nearest()
    overrides: tuple[tuple[str, FormatOrFloat], ...] = ()

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)

    @field_validator("activations")
    @classmethod
    def _check_activations(cls, value: Format | None) -> Format | None:
        if isinstance(value, Int) and (value.bits != 8 or value.group or value.symmetric):
            raise UserError("Activations are quantized per token, to asymmetric int8 or to fp8. Use Int(8) or FP8().")
        return Int(8) if isinstance(value, Int) else value

    @field_validator("rounding", mode="before")
    @classmethod
    def _parse_rounding(cls, value: Any) -> Any:
        if not isinstance(value, str | Mapping):
            return value
        options: dict[str, Any] = {"method": value} if isinstance(value, str) else dict(value)
        method = str(options.pop("method", "")).lower()
        if method not in ROUNDINGS:
            raise unknown("rounding method", method, ROUNDINGS)
        return ROUNDINGS[method](**options)

    @field_validator("overrides", mode="before")
    @classmethod
    def _parse_overrides(cls, value: Any) -> Any:
        return tuple(value.items()) if isinstance(value, Mapping) else value

    def scheme(self, layer: str) -> Scheme:
        """The formats of the linear layer or embedding with this Hugging Face name."""
        overrides = [weights for pattern, weights in self.overrides if matches(pattern, layer)]
        chosen = overrides[-1] if overrides else {EMBEDDING: self.embedding, HEAD: self.head}.get(layer, self.weights)
        weights = (Int(8) if isinstance(self.weights, Int) else None) if isinstance(chosen, str) else chosen
        if isinstance(weights, Int) and weights.symmetric:
            weights = weights.replace(symmetric=None)  # one spelling, so that equal formats compare equal
        left_in_float = weights is None and (bool(overrides) or layer == HEAD)
        return Scheme(weights, None if left_in_float or layer == EMBEDDING else self.activations)

    def __str__(self) -> str:
        parts = [f"{spell_format(self.weights)} weights", f"{spell_format(self.activations)} activations"]
        plain = self.replace(overrides=())
        parts += [f"{spell_format(plain.scheme(layer).weights)} {label}" for layer, label in _TABLES.items()]
        parts += [f"{pattern} in {spell_format(weights)}" for pattern, weights in self.overrides]
        return "float" if self == Recipe() else f"{', '.join(parts)}; {self.rounding.method} rounding"


def matches(pattern: str, layer: str) -> bool:
    """A pattern matches any run of whole, dot-separated parts of a layer's name."""
    return fnmatchcase(f".{layer}.", f"*.{pattern}.*")


_INT4 = Recipe(weights=Int(4, group=32), activations=Int(8))
PRESETS = {
    "float": Recipe(),
    "int8": Recipe(weights=Int(8), activations=Int(8)),
    "fp8": Recipe(weights=FP8(), activations=FP8()),
    "fp8-weight-only": Recipe(weights=FP8()),
    "int4-rtn": _INT4,
    "int4-hqq": _INT4.replace(rounding=HQQ()),
    "int4-gptq": _INT4.replace(rounding=GPTQ()),
    "int4-all": _INT4.replace(rounding=HQQ(), head=Int(4, group=32)),
    "int4-weight-only": _INT4.replace(rounding=GPTQ(), activations=None),
}

RecipeLike = Recipe | str | Path | Mapping[str, Any]


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Accepts a recipe, a preset's name, a TOML file, or fields with an optional `preset` to start from."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        fields = dict(recipe)
        return _preset(str(fields.pop("preset", "float"))).replace(**fields)
    if str(recipe) not in PRESETS and (str(recipe).lower().endswith(".toml") or Path(str(recipe)).is_file()):
        return as_recipe(read_toml(Path(recipe).expanduser()))
    return _preset(str(recipe))


def _preset(name: str) -> Recipe:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]
