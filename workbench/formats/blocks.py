"""The formats that a runtime defines: llama.cpp's types, FP4, and MLX's. `grids.py` chooses their scales."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from workbench.base.errors import unknown
from workbench.base.values import Value

if TYPE_CHECKING:
    from torch import Tensor

RUN = 256  # inputs whose scales are multiples of one unit


class Layout(NamedTuple):
    """A weight is its level times its group's scale, less the group's offset if it has one."""

    family: Literal["ggml", "ggml inputs", "fp4", "mlx"]
    levels: tuple[float, ...]
    group: int
    bits_per_weight: float
    scale_type: str = "float16"  # torch's name for it. With `most_multiple`, that of the unit.
    has_offset: bool = False
    most_multiple: int | None = None  # scales and offsets are whole multiples of a unit each, up to this one


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


def _unsigned(bits: int) -> tuple[int, ...]:
    return tuple(range(2**bits))


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
LAYOUTS = {
    "q2_k": Layout("ggml", _unsigned(2), 16, 2.625, has_offset=True, most_multiple=15),
    "q3_k": Layout("ggml", _signed(3), 16, 3.4375, most_multiple=31),
    "iq4_xs": Layout("ggml", _NONLINEAR, 32, 4.25, most_multiple=31),
    "q4_0": Layout("ggml", _signed(4), 32, 4.5),
    "iq4_nl": Layout("ggml", _NONLINEAR, 32, 4.5),
    "q4_k": Layout("ggml", _unsigned(4), 32, 4.5, has_offset=True, most_multiple=63),
    "q4_1": Layout("ggml", _unsigned(4), 32, 5, has_offset=True),
    "q5_0": Layout("ggml", _signed(5), 32, 5.5),
    "q5_k": Layout("ggml", _unsigned(5), 32, 5.5, has_offset=True, most_multiple=63),
    "q5_1": Layout("ggml", _unsigned(5), 32, 6, has_offset=True),
    "q6_k": Layout("ggml", _signed(6), 16, 6.5625, most_multiple=127),
    "q8_0": Layout("ggml", _signed(8)[1:], 32, 8.5),
    "q8_k": Layout("ggml inputs", _signed(8)[1:], RUN, 8.125, "float32"),
    "nvfp4": Layout("fp4", _E2M1, 16, 4.5, "float8_e4m3fn"),
    "mxfp4": Layout("fp4", _E2M1, 32, 4.25, "float8_e8m0fnu"),
}
LAYOUTS |= {
    f"affine{bits}-g{group}": Layout("mlx", _unsigned(bits), group, bits + 32 / group, "bfloat16", has_offset=True)
    for bits in (2, 3, 4, 5, 6, 8)
    for group in (32, 64, 128)
}


class Blocks(Value):
    """A format by its name in the runtime: "q4_k" and llama.cpp's others, "nvfp4", "mxfp4", or MLX's "affine4-g64"."""

    name: str

    def __init__(self, name: str) -> None:
        super().__init__(name=name.lower())
        if self.name not in LAYOUTS:
            raise unknown("format", name, LAYOUTS)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.name]

    @property
    def bits(self) -> int:
        return math.ceil(math.log2(len(self.layout.levels)))

    @property
    def group(self) -> int:
        return self.layout.group

    @property
    def span(self) -> int:
        """A layer's inputs must be a multiple of this."""
        return RUN if self.layout.most_multiple else self.group

    @property
    def limits(self) -> tuple[float, float]:
        return self.layout.levels[0], self.layout.levels[-1]

    @property
    def scale_bits(self) -> int:
        return 8 if self.layout.family == "fp4" else 16

    @property
    def has_layer_scale(self) -> bool:
        """NVFP4's scales are all multiplied by one fp32 number."""
        return self.layout.scale_type == "float8_e4m3fn"

    @property
    def for_tables(self) -> Blocks | None:
        """The format of the embedding and the head beside blocks in this one."""
        if self.layout.family == "ggml":
            return Blocks("q6_k" if self.span == RUN else "q8_0")
        return Blocks(f"affine8-g{self.group}") if self.layout.family == "mlx" else None

    @property
    def for_inputs(self) -> Blocks | None:
        """What llama.cpp's CPU kernels round a layer's inputs to, whatever the recipe says."""
        return Blocks("q8_k" if self.span == RUN else "q8_0") if self.layout.family == "ggml" else None

    def stored_bits(self, rows: int, columns: int) -> int:
        return round(rows * columns * self.layout.bits_per_weight) + 32 * self.has_layer_scale

    @property
    def _is_even(self) -> bool:
        return len(self.layout.levels) == self.limits[1] - self.limits[0] + 1

    def nearest(self, x: Tensor, zeros: Tensor | None) -> Tensor:
        """`zeros` are the offsets in units of the scale, so they need not be whole. It may write over `x`."""
        if self._is_even:
            return (x if zeros is None else x.add_(zeros)).round_().clamp_(*self.limits)
        if self.layout.family == "fp4":  # a tie goes to the even mantissa, as in any float type
            size = x.clamp_(*self.limits).abs()
            step = (size >= 2).to(x.dtype).add_(1).mul_((size >= 4).to(x.dtype).add_(1)).mul_(0.5)
            return x.div_(step).round_().mul_(step)
        return nearest_in(self.layout.levels, x)

    def encode(self, levels: Tensor) -> Tensor:
        """Each level's index."""
        import torch

        if self._is_even:
            return (levels - self.limits[0]).byte().view(torch.int8)
        return index_in(self.layout.levels, levels)

    def decode(self, values: Tensor) -> Tensor:
        return level_at(self.layout.levels, values)

    def __str__(self) -> str:
        return self.name


def index_in(levels: tuple[float, ...], x: Tensor) -> Tensor:
    """That of the nearest of the sorted `levels`, in one byte."""
    import torch

    return torch.bucketize(x.contiguous(), _table(levels, x.device)[1]).byte().view(torch.int8)


def level_at(levels: tuple[float, ...], indices: Tensor) -> Tensor:
    return _table(levels, indices.device)[0].index_select(0, indices.flatten().int() & 255).view(indices.shape)


def nearest_in(levels: tuple[float, ...], x: Tensor) -> Tensor:
    """For whole levels. They part at multiples of a half, so a lookup does, which is quicker than a search."""
    places = x.clamp_(levels[0], levels[-1]).sub_(levels[0]).mul_(2).int()
    return _by_halves(levels, x.device).index_select(0, places.flatten()).view(x.shape)


@cache
def _table(levels: tuple[float, ...], device: Any) -> tuple[Tensor, Tensor]:
    """The levels, and the points halfway between them."""
    import torch

    table = torch.tensor(levels, dtype=torch.float32, device=device)
    return table, (table[1:] + table[:-1]) / 2


@cache
def _by_halves(levels: tuple[float, ...], device: Any) -> Tensor:
    import torch

    return level_at(levels, index_in(levels, torch.arange(levels[0] + 0.25, levels[-1] + 0.5, 0.5, device=device)))
