"""Number formats. They say what is stored, and nothing about how it is chosen."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from workbench.base.errors import UserError
from workbench.base.values import Value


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

    def __str__(self) -> str:
        group = f"-{'block' if self.two_level else 'g'}{self.group}" if self.group else ""
        return f"int{self.bits}{group}" + ("-asym" if self.has_zero_point else "")


class FP8(Value):
    """E4M3 with one fp32 scale per output channel, or per token for activations."""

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

    def __str__(self) -> str:
        return "fp8"


class NF4(Value):
    """4-bit NormalFloat. Each `group` of inputs has a scale, and the scales are quantized again, to 8 bits."""

    group: int = Field(default=64, ge=2, multiple_of=2)

    def __init__(self, group: int = 64, **options: Any) -> None:
        super().__init__(group=group, **options)

    @property
    def limits(self) -> tuple[int, int]:
        return -1, 1

    @property
    def scale_bits(self) -> int:
        return 8

    def scale_run(self, rows: int, columns: int) -> int:
        """How many scales share one fp32 factor: 256, or fewer where that does not divide them."""
        return math.gcd(rows * columns // self.group, 256)

    def stored_bits(self, rows: int, columns: int) -> int:
        scales = rows * columns // self.group
        return 4 * rows * columns + self.scale_bits * scales + 32 * (scales // self.scale_run(rows, columns) + 1)

    def __str__(self) -> str:
        return f"nf4-g{self.group}"


class Static(Value):
    """Integer activations with one range per tensor, which is set on calibration text and never changes."""

    bits: Literal[8, 16]

    def __init__(self, bits: int = 16, **options: Any) -> None:
        super().__init__(bits=bits, **options)

    def __str__(self) -> str:
        return f"static{self.bits}"


Format = Int | FP8 | NF4


def parse_format(spelling: object) -> Format | None:
    """Accepts a format, or its spelling in files: "float", "fp8", "int8", "int4-g32", "int4-g32-asym", "nf4"."""
    if spelling is None or isinstance(spelling, Format):
        return spelling
    text = str(spelling).strip().lower()
    if text in ("float", "fp8"):
        return FP8() if text == "fp8" else None
    if match := re.fullmatch(r"nf4(?:-g(\d+))?", text):
        return NF4(int(match[1])) if match[1] else NF4()
    if match := re.fullmatch(r"int(\d+)-block(\d+)", text):
        return Int(int(match[1]), int(match[2]), two_level=True)
    if match := re.fullmatch(r"int(\d+)(?:-g(\d+))?(-asym)?", text):
        return Int(int(match[1]), int(match[2]) if match[2] else None, symmetric=False if match[3] else None)
    raise UserError(
        f"{spelling!r} is not a number format. Use Int(4, group=32) or FP8(), "
        'or in a file "int4-g32", "int4-g32-asym", "int4-block64", "int8", "nf4", "fp8" or "float". '
        'Activations and the KV cache can also be "static16" or "static8".'
    )


def _parse_activations(spelling: object) -> Format | Static | None:
    match = re.fullmatch(r"static(\d+)", str(spelling).strip().lower())
    return Static(int(match[1])) if match else parse_format(spelling)


def spell_format(value: object) -> str:
    return "float" if value is None else str(value)


FormatOrFloat = Annotated[Format | None, BeforeValidator(parse_format), PlainSerializer(spell_format)]
Activations = Annotated[Format | Static | None, BeforeValidator(_parse_activations), PlainSerializer(spell_format)]
