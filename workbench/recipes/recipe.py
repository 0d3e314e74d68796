"""Recipes: which format each layer gets, and the methods that choose its weights."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, SerializeAsAny, ValidationInfo, field_validator

from workbench.base.arguments import checked
from workbench.base.errors import UserError, unknown
from workbench.base.files import check_link, check_writable, replace_files, user_path
from workbench.base.values import Location, Value, read_toml
from workbench.formats import (
    FP8,
    Activations,
    Blocks,
    Format,
    FormatOrFloat,
    Int,
    Scheme,
    Static,
    for_tables,
    parse_format,
    spell_format,
    spell_in_full,
)
from workbench.methods import parse_method
from workbench.methods.adapters import QLoRA
from workbench.methods.function import OFFERED, Function
from workbench.methods.gptq import GPTQ
from workbench.methods.nearest import HQQ, Nearest
from workbench.methods.rotation import OnlineHadamard, QuaRot, SpinQuant
from workbench.methods.scaling import OutlierScaling
from workbench.model.architecture import EMBEDDING, HEAD, matches
from workbench.recipes.method import Adapter, Method, Rotation, Rounding, Scaling

RELEASED = "released"  # the recipe of a study whose own model is already quantized
_TABLES = {EMBEDDING: "embedding", HEAD: "head"}
_KINDS: dict[str, type[Method]] = {"rounding": Rounding, "rotation": Rotation, "scaling": Scaling}
_KINDS |= {"transform": Function, "adapter": Adapter}


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
FormatOrAuto = Annotated[
    Format | Literal["auto"] | None,
    BeforeValidator(lambda value: value if value == "auto" else parse_format(value)),
    PlainSerializer(spell_in_full),
]


@checked
class Recipe(Value):
    """How to quantize a model. `Recipe()` leaves it in float.

    `embedding` and `head` default to int8 beside integer weights, and to float otherwise.
    `overrides` maps patterns such as "down_proj" or "layers.0.*" to a weight format. The last match wins.
    `max_mb` chooses the remaining formats layer by layer, for the best export of at most that size to
    `target`, which is by default XNNPACK. `auto`, `thorough` and `fast` start from formats that it can run.
    `min_decode_tok_s` is a speed limit for that choice. It goes by `timings`, which `Study.time_formats` measures.
    `transform` is your own function of each weight, and `rounding` can be one.
    `checkpoint` takes everything from a saved result, or from a folder that Meta quantized.
    """

    weights: FormatOrFloat = None
    activations: Activations = None
    embedding: FormatOrAuto = "auto"
    head: FormatOrAuto = "auto"
    rounding: SerializeAsAny[Rounding] = Nearest()
    overrides: tuple[tuple[str, FormatOrFloat], ...] = ()
    kv_cache: Activations = None
    rotation: SerializeAsAny[Rotation] | None = None
    scaling: SerializeAsAny[Scaling] | None = None
    transform: Function | None = None
    adapter: SerializeAsAny[Adapter] | None = None
    max_mb: Positive | None = None
    min_decode_tok_s: Positive | None = None
    timings: tuple[tuple[str, Positive], ...] = ()
    target: str | None = None
    checkpoint: Location | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)

    @field_validator("activations", "kv_cache")
    @classmethod
    def _check_per_token(cls, value: Format | Static | None, info: ValidationInfo) -> Format | Static | None:
        if isinstance(value, Static):
            return value
        value = value.replace(symmetric=None) if isinstance(value, Int) and value.has_zero_point else value
        if info.field_name == "kv_cache" and value not in (None, Int(8), Int(4)):
            raise UserError("The KV cache is quantized per token and head. Use Int(8) or Int(4), or Static(8).")
        if value not in (None, Int(8), Int(4), FP8(), Blocks("nvfp4"), Blocks("mxfp4")):
            raise UserError(
                "Activations are quantized per token, to asymmetric integers, fp8 or FP4. Use Int(8), Int(4), FP8(), "
                "'nvfp4' or 'mxfp4'. For Qualcomm, use Static(16) or Static(8)."
            )
        return value

    @field_validator(*_KINDS, mode="before")
    @classmethod
    def _parse_method(cls, value: Any, info: ValidationInfo) -> Any:
        return parse_method(str(info.field_name), _KINDS[str(info.field_name)], value)

    @field_validator(*OFFERED)
    @classmethod
    def _check_parameters(cls, value: Any, info: ValidationInfo) -> Any:
        offered = OFFERED[str(info.field_name)]
        for name in set(value.asks_for) - set(offered) if isinstance(value, Function) else ():
            raise unknown(f"parameter of the {info.field_name} function {value.name}:", name, offered)
        return value

    @field_validator("overrides", "timings", mode="before")
    @classmethod
    def _parse_pairs(cls, value: Any) -> Any:
        return tuple(value.items()) if isinstance(value, Mapping) else value

    def scheme(self, layer: str) -> Scheme:
        """The formats of the linear layer or embedding with this Hugging Face name."""
        overrides = [weights for pattern, weights in self.overrides if matches(pattern, layer)]
        chosen = overrides[-1] if overrides else {EMBEDDING: self.embedding, HEAD: self.head}.get(layer, self.weights)
        weights = for_tables(self.weights) if isinstance(chosen, str) else chosen
        if isinstance(weights, Int) and weights.symmetric:
            weights = weights.replace(symmetric=None)  # one spelling, so that equal formats compare equal
        left_in_float = weights is None and (bool(overrides) or layer == HEAD)
        activations = Int(8) if layer == HEAD and self.activations == Int(4) else self.activations
        if left_in_float or layer == EMBEDDING or isinstance(activations, Static):
            return Scheme(weights)
        return Scheme(weights, activations)

    @property
    def mixes(self) -> bool:
        """Whether a limit on size or speed chooses its formats."""
        return bool(self.max_mb or self.min_decode_tok_s)

    @property
    def methods(self) -> list[Method]:
        """In the order in which they run. A transform is left out, since it is only a function."""
        return [each for each in (self.rotation, self.scaling, self.rounding, self.adapter) if each]

    @property
    def seeds(self) -> dict[str, int | None]:
        """The seed of each step that takes one."""
        return {name: step.seed for name, step in self if hasattr(step, "seed")}

    def save(self, file: str | Path) -> None:
        """Write every setting to a TOML file. A file that is not a recipe is not replaced."""
        import tomlkit

        check_writable((path := user_path(file)).parent)
        if path.exists():
            try:
                as_recipe(read_toml(path))
            except UserError:
                raise UserError(f"{path} exists, and is not a recipe. Choose another name.") from None

        def relative(name: str) -> str:
            return os.path.relpath(named, path.parent) if (named := user_path(name)).exists() else name

        def set_only(fields: dict[str, Any]) -> dict[str, Any]:  # TOML has no null
            return {k: set_only(v) if isinstance(v, dict) else v for k, v in fields.items() if v is not None}

        replace_files({path: tomlkit.dumps(set_only(self.with_paths(relative).model_dump(mode="json")))})

    @staticmethod
    def load(file: str | Path) -> "Recipe":
        path = user_path(file)
        return as_recipe(read_toml(path)).beside(path)

    def with_paths(self, change: Callable[[str], str]) -> "Recipe":
        """A copy in which `change` has been applied to each file or folder that the recipe names."""
        adapter = self.adapter and self.adapter.with_paths(change)
        return self.replace(adapter=adapter, checkpoint=self.checkpoint and change(self.checkpoint))

    def beside(self, file: Path) -> "Recipe":
        """Relative paths start from the folder of the file that holds the recipe."""
        return self.with_paths(
            lambda name: str(path.resolve()) if (path := check_link(file.parent / name)).exists() else name
        )

    def __str__(self) -> str:
        if self.checkpoint:
            return f"as released in {Path(self.checkpoint).name}"
        parts = [f"{spell_format(self.weights)} weights", f"{spell_format(self.activations)} activations"]
        plain = self.replace(overrides=())
        parts += [f"{spell_format(plain.scheme(layer).weights)} {label}" for layer, label in _TABLES.items()]
        parts += [f"{pattern} in {spell_format(weights)}" for pattern, weights in self.overrides]
        parts += [f"{self.kv_cache} KV cache"] if self.kv_cache else []
        limits = [f"fit {self.max_mb:g} MB"] if self.max_mb else []
        limits += [f"decode {self.min_decode_tok_s:g} tokens a second"] if self.min_decode_tok_s else []
        parts += [f"then mixed to {' and '.join(limits)}"] if limits else []
        steps = {
            "rotation": self.rotation,
            "scaling": self.scaling,
            "transform": self.transform,
            "rounding": self.rounding,
            "adapters": self.adapter,
        }
        methods = [f"{getattr(step, 'name', step.method)} {kind}" for kind, step in steps.items() if step]
        methods += ["merged"] if self.adapter and self.adapter.merge else []
        return "float" if self == Recipe() else f"{', '.join(parts)}; {', '.join(methods)}"


_INT4 = Recipe(weights=Int(4, group=32), activations=Int(8))
_QUALCOMM = Recipe(weights=Int(8), activations=Static(16), rounding=HQQ(), rotation=QuaRot())
_BEST = _INT4.replace(
    rounding=GPTQ(refit=0.4, damping=0.02, loss_aware=True, two_sided=True, windows=32),
    rotation=OnlineHadamard(),
    scaling=OutlierScaling(),
)


def is_auto(recipe: Recipe) -> bool:
    """Whether it has the formats and transforms that `auto` starts from."""
    return all(getattr(recipe, each) == getattr(_BEST, each) for each in ("weights", "activations", "rotation"))


def with_fused_methods(recipe: Recipe) -> Recipe:
    """What takes the place of `auto`'s online transforms, for a runtime that has none."""
    scaling = None if recipe.scaling == _BEST.scaling else recipe.scaling  # it serves int8 activations
    if is_auto(recipe) and recipe.rounding == _BEST.rounding:  # these runtimes take experts, which share out the text
        recipe = recipe.replace(rounding=_BEST.rounding.replace(windows=64))
    return recipe.replace(activations=None, rotation=QuaRot(use=("R2",)), scaling=scaling)


_FUSED = with_fused_methods(_BEST)
_FAST = _BEST.replace(
    weights=Int(4),
    head=Int(4),
    rotation=OnlineHadamard(at=("R4", HEAD)),
    scaling=None,
)


def is_fast(recipe: Recipe) -> bool:
    """Whether it has the formats and transforms that `fast` starts from."""
    return all(getattr(recipe, each) == getattr(_FAST, each) for each in ("weights", "head", "activations", "rotation"))


class _UnknownPreset(UserError, KeyError):
    __str__ = UserError.__str__


class _Presets(dict[str, Recipe]):
    def __missing__(self, name: str) -> Recipe:
        raise _UnknownPreset(str(unknown("preset", str(name), self)))


PRESETS = _Presets()
PRESETS |= {
    "float": Recipe(),
    "int8": Recipe(weights=Int(8), activations=Int(8)),
    "fp8": Recipe(weights=FP8(), activations=FP8()),
    "fp8-weight-only": Recipe(weights=FP8()),
    "int4-rtn": _INT4,
    "int4-hqq": _INT4.replace(rounding=HQQ()),
    "int4-gptq": _INT4.replace(rounding=GPTQ()),
    "int4-all": _INT4.replace(rounding=HQQ(), head=Int(4, group=32)),
    "int4-weight-only": _INT4.replace(rounding=GPTQ(), activations=None),
    "int4-server": Recipe(weights=Int(4, group=128), embedding=None, head=None, rounding=GPTQ()),
    "spinquant": _INT4.replace(rounding=GPTQ(), rotation=SpinQuant()),
    "qlora": _INT4.replace(rounding=GPTQ(), adapter=QLoRA()),
    "auto": _BEST,
    "thorough": _BEST.replace(rounding=_BEST.rounding.replace(refit=0.5, windows=200)),
    "fast": _FAST,
    "8a8w": _QUALCOMM.replace(activations=Static(8)),
    "16a8w": _QUALCOMM,
    "16a4w": _QUALCOMM.replace(weights=Int(4), rounding=GPTQ()),
    "16a4w-block64": _QUALCOMM.replace(weights=Int(4, group=64, two_level=True), rounding=GPTQ()),
}
for _type in ("q8_0", "q6_k", "q5_k", "q4_k", "iq4_nl", "q4_0", "q3_k", "q2_k"):
    PRESETS[_type] = _FUSED.replace(weights=_type, target="gguf")
PRESETS |= {each: _FUSED.replace(weights=each, activations=each) for each in ("nvfp4", "mxfp4")}
SIZED = ("auto", "thorough", "fast")

RecipeLike = Recipe | str | Path | Mapping[str, Any]


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Accepts a recipe, a preset's name, a TOML file, a folder, or fields with a `preset` to start from."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        fields = _with_adapter_bits(dict(recipe))
        return PRESETS[str(fields.pop("preset", "float"))].replace(**fields)
    path = user_path(str(recipe))
    if str(recipe) not in PRESETS and (path.suffix.lower() == ".toml" or path.is_file()):
        return Recipe.load(path)
    if str(recipe) not in PRESETS and (recipe == RELEASED or path.is_dir()):
        return Recipe(checkpoint=RELEASED if recipe == RELEASED else str(path.resolve()))
    return PRESETS[str(recipe)]


def _with_adapter_bits(fields: dict[str, Any]) -> dict[str, Any]:
    """Saved recipes, results and exports give every setting. One that lacks only `bits` was made with fp32 adapters."""
    adapter, others = fields.get("adapter"), {"method", "rank", "steps", "batch", "qat_steps", "merge", "seed"}
    if isinstance(adapter, Mapping) and adapter.keys() >= others and adapter["method"] == "qlora":
        return fields | {"adapter": {"bits": 32, **adapter}}
    return fields


def within(
    recipe: RecipeLike, max_mb: float | None, target: str | None = None, min_decode_tok_s: float | None = None
) -> RecipeLike:
    """Gives limits and a target to the presets that are meant for them, and to no other recipe."""
    fields = {"preset": recipe} if recipe in SIZED else recipe
    is_sized = isinstance(fields, Mapping) and fields.get("preset") in SIZED
    given = {"max_mb": max_mb, "target": target, "min_decode_tok_s": min_decode_tok_s}
    return {**given, **fields} if is_sized and isinstance(fields, Mapping) else recipe
