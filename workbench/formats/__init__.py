"""Number formats. Each knows its levels and its size. A weight is a level times its group's scale.

They round tensors without importing torch, so that a recipe can be read without it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer

from workbench.base import plugins
from workbench.base.errors import UserError
from workbench.base.values import Value
from workbench.formats.blocks import LAYOUTS, index_in, level_at
from workbench.formats.blocks import Blocks as Blocks

if TYPE_CHECKING:
    from torch import Tensor


class Int(Value):
    """Integers with one scale per `group` of inputs, or per output channel when `group` is None.

    Weights are symmetric unless `symmetric=False`. Activations are asymmetric, with one scale per token.
    With `two_level`, a group's scale is its row's scale times a whole number from 1 to 16, as Qualcomm stores it.
    """

    bits: int = Field(ge=2, le=8)
    group: int | None = Field(default=None, ge=2)
    symmetric: bool | None = None
    two_level: bool = False

    def __init__(self, bits: int = 8, group: int | None = None, **options: Any) -> None:
        super().__init__(bits=bits, group=group, **options)
        if self.two_level and (self.has_zero_point or not self.group):
            raise UserError("Two-level scales are for symmetric groups. Use Int(4, group=64, two_level=True).")

    @property
    def has_zero_point(self) -> bool:
        return self.symmetric is False

    @property
    def limits(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def scale_bits(self) -> int:
        """fp32 for int8 per channel and bf16 otherwise, which is what XNNPACK's kernels read."""
        return 32 if self.bits == 8 and not self.group else 16

    def stored_bits(self, rows: int, columns: int) -> int:
        """Codes, scales and zero points."""
        groups = columns // self.group if self.group else 1
        if self.two_level:
            return rows * (columns * self.bits + groups * 8 + 32)
        per_group = self.scale_bits + (8 if self.has_zero_point else 0)
        return rows * (columns * self.bits + groups * per_group)

    def nearest(self, x: Tensor, zeros: Tensor | None) -> Tensor:
        """The nearest level to each value, as a float. It may write over `x`."""
        x.round_()
        return (x if zeros is None else x.add_(zeros)).clamp_(*self.limits)

    def encode(self, levels: Tensor) -> Tensor:
        """As the store holds them, in one byte each."""
        return levels.char()

    def decode(self, values: Tensor) -> Tensor:
        return values.float()

    def __str__(self) -> str:
        group = f"-{'block' if self.two_level else 'g'}{self.group}" if self.group else ""
        return f"int{self.bits}{group}" + ("-asym" if self.has_zero_point else "")


class FP8(Value):
    """E4M3 with one fp32 scale per output channel, or per token for activations."""

    @property
    def bits(self) -> int:
        return 8

    @property
    def group(self) -> None:
        return None

    @property
    def limits(self) -> tuple[int, int]:
        return -448, 448

    @property
    def scale_bits(self) -> int:
        return 32

    def stored_bits(self, rows: int, columns: int) -> int:
        return rows * (columns * 8 + self.scale_bits)

    def nearest(self, x: Tensor, zeros: Tensor | None) -> Tensor:
        return self.encode(x.clamp_(*self.limits)).float()

    def encode(self, levels: Tensor) -> Tensor:
        import torch

        return levels.to(torch.float8_e4m3fn)

    def decode(self, values: Tensor) -> Tensor:
        return values.float()

    def __str__(self) -> str:
        return "fp8"


class Codebook(Value):
    """A format of your own: any `levels`, with a bf16 scale per `group` of inputs, or per output channel.

    A code takes `bits`, by default the fewest whole ones that can number the levels.
    """

    name: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    levels: tuple[Annotated[float, Field(allow_inf_nan=False)], ...] = Field(min_length=2, max_length=256)
    group: int | None = Field(default=None, ge=2)
    bits: float = Field(le=8)

    def __init__(self, name: str, levels: Any, group: int | None = None, bits: float | None = None) -> None:
        try:
            levels = tuple(sorted({float(level) for level in levels}))
        except (TypeError, ValueError):
            raise UserError(f"The levels of {name!r} must be a list of numbers, such as [-1, 0, 1].") from None
        least = math.log2(max(len(levels), 1))
        super().__init__(name=name, levels=levels, group=group, bits=math.ceil(least) if bits is None else bits)
        if not levels[0] < 0 < levels[-1]:
            raise UserError(f"Weights have both signs, so {name!r} needs levels below and above zero.")
        if self.bits < least:
            raise UserError(
                f"{len(levels)} levels do not fit in {bits} bits. Give {math.ceil(100 * least) / 100} or more."
            )
        if type(self) is Codebook and re.fullmatch(r"int\d+|fp8|nf4|float|auto|static\d+", name):
            raise UserError(f"{name!r} is the name of a built-in format. Choose another.")

    @property
    def limits(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    @property
    def scale_bits(self) -> int:
        return 16

    def stored_bits(self, rows: int, columns: int) -> int:
        return math.ceil(rows * columns * self.bits) + rows * columns // (self.group or columns) * self.scale_bits

    def nearest(self, x: Tensor, zeros: Tensor | None) -> Tensor:
        return self.decode(self.encode(x))

    def encode(self, levels: Tensor) -> Tensor:
        """The nearest level's index."""
        return index_in(self.levels, levels)

    def decode(self, values: Tensor) -> Tensor:
        return level_at(self.levels, values)

    def __str__(self) -> str:
        return self.name + (f"-g{self.group}" if self.group else "")


# The normal distribution's quantiles (Dettmers et al., 2023), to the four decimals that torchao uses.
_NF4_LEVELS = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
_NF4_LEVELS += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1]


class NF4(Codebook):
    """4-bit NormalFloat. Each `group` of inputs has a scale, and the scales are quantized again, to 8 bits."""

    group: int = Field(default=64, ge=2, multiple_of=2)

    def __init__(self, group: int = 64) -> None:
        super().__init__("nf4", _NF4_LEVELS, group)

    def replace(self, **changes: Any) -> NF4:
        return NF4(**{"group": self.group} | changes)

    @property
    def scale_bits(self) -> int:
        return 8

    def scale_run(self, rows: int, columns: int) -> int:
        """How many scales share one fp32 factor: 256, or fewer where that does not divide them."""
        return math.gcd(rows * columns // self.group, 256)

    def stored_bits(self, rows: int, columns: int) -> int:
        scales = rows * columns // self.group
        return 4 * rows * columns + self.scale_bits * scales + 32 * (scales // self.scale_run(rows, columns) + 1)


class Static(Value):
    """Integer activations with one range per tensor, which is set on calibration text and never changes."""

    bits: Literal[8, 16]

    def __init__(self, bits: int = 16, **options: Any) -> None:
        super().__init__(bits=bits, **options)

    def __str__(self) -> str:
        return f"static{self.bits}"


Format = Int | FP8 | Codebook | Blocks


def span(format: Format) -> int:
    """A layer's inputs must be a multiple of this."""
    return format.span if isinstance(format, Blocks) else format.group or 1


def for_tables(weights: Format | None) -> Format | None:
    """The usual format of the embedding and the head, beside blocks in this one."""
    return weights.for_tables if isinstance(weights, Blocks) else Int(8) if isinstance(weights, Int) else None


class Scheme(NamedTuple):
    """The formats of one layer. None is float. Static ranges belong to the whole graph, and to no layer."""

    weights: Format | None = None
    activations: Format | None = None

    def with_weights(self, weights: Format | None) -> Scheme:
        """Some formats of weights bring a rounding of the inputs along, in place of none."""
        asked = None if self.activations == _brought(self.weights) else self.activations
        return Scheme(weights, asked or _brought(weights))


def _brought(weights: Format | None) -> Format | None:
    return weights.for_inputs if isinstance(weights, Blocks) else None


# What torchao has GPU kernels for, and vLLM loads. The int4 kernel cannot take smaller groups.
GPU_SCHEMES = {Scheme(each, activations) for each in (FP8(), Int(8)) for activations in (each, None)}
GPU_SCHEMES |= {Scheme(Int(4, group)) for group in (128, 256)}


def parse_format(spelling: object) -> Format | None:
    """Accepts a format, or its spelling in files: "float", "fp8", "int8", "int4-g32", "int4-g32-asym", "nf4"."""
    if spelling is None or isinstance(spelling, Format):
        return spelling
    text = str(spelling).strip().lower()
    if text in ("float", "fp8"):
        return FP8() if text == "fp8" else None
    if text in LAYOUTS:
        return Blocks(text)
    if match := re.fullmatch(r"nf4(?:-g(\d+))?", text):
        return NF4(int(match[1])) if match[1] else NF4()
    if match := re.fullmatch(r"(\w+)(?:-g(\d+))?: *(\d(?:\.\d+)?) bits:(.+)", text):
        return Codebook(match[1], match[4].split(), int(match[2]) if match[2] else None, float(match[3]))
    if match := re.fullmatch(r"int(\d+)-block(\d+)", text):
        return Int(int(match[1]), int(match[2]), two_level=True)
    if match := re.fullmatch(r"int(\d+)(?:-g(\d+))?(-asym)?", text):
        return Int(int(match[1]), int(match[2]) if match[2] else None, symmetric=False if match[3] else None)
    name, _, group = text.partition("-g")
    if type(added := plugins.find("formats", name)) is Codebook and (group.isdecimal() or not group):
        return added.replace(group=int(group)) if group else added
    raise UserError(
        f"{spelling!r} is not a number format. Use Int(4, group=32) or FP8(), "
        'or in a file "int4-g32", "int4-g32-asym", "int4-block64", "int8", "nf4", "fp8", "float", '
        'a type of llama.cpp such as "q4_k", "nvfp4", "mxfp4" or "affine4-g64". '
        'Activations and the KV cache can also be "static16" or "static8".'
    )


def parse_formats(spelled: Mapping[str, str]) -> dict[str, Format]:
    return {layer: format for layer, each in spelled.items() if (format := parse_format(each))}


def _parse_activations(spelling: object) -> Format | Static | None:
    match = re.fullmatch(r"static(\d+)", str(spelling).strip().lower())
    return Static(int(match[1])) if match else parse_format(spelling)


def spell_format(value: object) -> str:
    return "float" if value is None else str(value)


def spell_in_full(value: object) -> str:
    """For files and keys. It holds a codebook's levels, so it needs no code to be read again."""
    if type(value) is not Codebook:
        return spell_format(value)
    return f"{value}: {value.bits!r} bits: {' '.join(map(repr, value.levels))}"


FormatOrFloat = Annotated[Format | None, BeforeValidator(parse_format), PlainSerializer(spell_in_full)]
Activations = Annotated[Format | Static | None, BeforeValidator(_parse_activations), PlainSerializer(spell_format)]
