"""Codes and scales: the one result of quantizing, of which every stage and target is a view."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.formats import FP8, NF4, Blocks, Codebook, Format, Int, grids

# A normal number in bf16 and fp32, so that all-zero groups neither divide by zero nor upset a runtime.
SMALLEST_SCALE = 2.0**-60
SCALE_STEPS = 16  # a two-level scale is a multiple of this fraction of the largest in its row


@dataclass(frozen=True)
class Codes:
    format: Format
    values: Tensor  # [out, in], int8 or float8_e4m3fn. For other formats than Int and FP8, indices of levels.
    scales: Tensor  # [out, groups], fp32 holding only what the format can store
    zeros: Tensor | None  # [out, groups], int8. Those of `Blocks` are fp32.
    nested: dict[str, Tensor] = field(default_factory=dict)  # how NF4 stores its scales; an adapter's start
    units: Tensor | None = None  # [out, runs, 1 or 2], as `grids.choose_units` gives them

    @classmethod
    def from_levels(
        cls, format: Format, levels: Tensor, scales: Tensor, zeros: Tensor | None, units: Tensor | None = None
    ) -> "Codes":
        """From float tensors: `levels` [out, groups, size] with its `scales` and `zeros` [out, groups, 1]."""
        values = format.encode(levels).flatten(1).contiguous()
        if zeros is not None:
            zeros = zeros[..., 0].to(torch.int8 if isinstance(format, Int) else torch.float32).contiguous()
        return cls(format, values, scales[..., 0].contiguous(), zeros, units=units)

    @classmethod
    def concatenate(cls, pieces: list["Codes"]) -> "Codes":
        """Stack the rows of several matrices in one format."""

        def joined(name: str) -> Any:
            return None if getattr(pieces[0], name) is None else torch.cat([getattr(each, name) for each in pieces])

        return cls(pieces[0].format, joined("values"), joined("scales"), joined("zeros"), units=joined("units"))

    def rows(self, start: int, stop: int) -> "Codes":
        return self.select(torch.arange(start, min(stop, len(self.values)), device=self.values.device))

    def select(self, rows: Tensor) -> "Codes":
        """A copy of these rows."""
        values = self.values.view(torch.int8)[rows].view(self.values.dtype)  # float8 cannot be indexed everywhere
        zeros, units = (None if each is None else each[rows] for each in (self.zeros, self.units))
        return Codes(self.format, values, self.scales[rows], zeros, units=units)

    @property
    def grid(self) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points, [out, groups, 1]."""
        return self.scales[..., None], None if self.zeros is None else self.zeros[..., None].float()

    def snapped(self, weight: Tensor) -> "Codes":
        """The nearest codes to other weights, on this grid."""
        levels = nearest_levels(grouped(weight, self.format), *self.grid, self.format)
        return replace(self, values=Codes.from_levels(self.format, levels, *self.grid).values)

    def rescaled(self, factors: Tensor) -> "Codes":
        """The same levels, with each scale as near to `factors` [out, groups] times itself as the format allows."""
        wanted = (self.scales * factors)[..., None]
        if isinstance(self.format, Blocks):
            scales = grids.storable_scales(wanted, self.format, grids.by_group(self.units, wanted.shape[1]))
        else:
            scales = storable(wanted, self.format)
        return replace(self, scales=scales[..., 0])

    @property
    def has_free_scales(self) -> bool:
        """Whether one scale can change by a little, and leave all else as it is."""
        if isinstance(self.format, Blocks):
            return self.format.scale_bits == 16 and self.zeros is None and self.units is None
        return not (isinstance(self.format, NF4) or is_two_level(self.format))

    def dequantize(self) -> Tensor:
        levels = grouped(self.format.decode(self.values), self.format)
        if self.zeros is not None:
            levels -= self.zeros[..., None]
        return levels.mul_(self.scales[..., None]).flatten(1)


def grouped(weight: Tensor, format: Format) -> Tensor:
    """[out, in] to [out, groups, size]."""
    return weight.unflatten(1, (-1, format.group or weight.shape[1]))


def storable(scales: Tensor, format: Format) -> Tensor:
    """Scales [..., groups, 1] on the format's grid. Codes are chosen after this, so that export changes nothing."""
    scales = scales.clamp(min=SMALLEST_SCALE)
    scales = scales.bfloat16().float() if format.scale_bits == 16 else scales
    if is_two_level(format):
        unit = scales.amax(-2, keepdim=True) / SCALE_STEPS
        return (scales / unit).round_().clamp_(min=1) * unit
    return scales


def is_two_level(format: Format) -> bool:
    return isinstance(format, Int) and format.two_level


def range_scales(groups: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points [out, groups, 1] that span each group's range. `grids.py` has those of `Blocks`."""
    low, high = format.limits
    if isinstance(format, Int) and format.has_zero_point:
        least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = storable((most - least) / (high - low), format)
        return scales, (low - (least / scales).round()).clamp(low, high)
    if isinstance(format, Codebook):  # its two ends need not be alike
        return storable(
            torch.maximum(groups.amin(-1, keepdim=True) / low, groups.amax(-1, keepdim=True) / high), format
        ), None
    return storable(groups.abs().amax(-1, keepdim=True) / ((high - low) / 2), format), None


def nearest_levels(x: Tensor, scales: Tensor, zeros: Tensor | None, format: Format) -> Tensor:
    """The nearest code to each value, as a float."""
    return format.nearest(x / scales, zeros)


def nest(scales: Tensor, format: NF4) -> tuple[Tensor, dict[str, Tensor]]:
    """A whole layer's scales [out, groups, 1], less their mean, become int8 in runs that each have an fp32 factor."""
    mean = scales.mean()
    runs = (scales - mean).view(-1, format.scale_run(len(scales), scales.shape[1] * format.group))
    factors = 128 / runs.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_SCALE)
    scale_codes = (runs * factors).round().clamp(-128, 127)
    nested = {"scale_codes": scale_codes.flatten().to(torch.int8), "factors": factors[:, 0], "mean": mean}
    return (scale_codes / factors + mean).view_as(scales), nested


def centred(levels: Tensor, zeros: Tensor | None) -> Tensor:
    return levels if zeros is None else levels - zeros


def round_activations(x: Tensor, format: Format) -> Tensor:
    """Quantize each token and back, in the same arithmetic as torchao, so that the two agree bit for bit."""
    if isinstance(format, Blocks):
        return grids.round_tokens(x, format)
    if isinstance(format, FP8):
        scales = storable(x.abs().amax(-1, keepdim=True) / format.limits[1], format)
        return nearest_levels(x, scales, None, format).mul_(scales)
    low, high = format.limits
    least, most = x.amin(-1, keepdim=True).clamp_(max=0), x.amax(-1, keepdim=True).clamp_(min=0)
    scales = ((most - least) / (high - low)).clamp_(min=torch.finfo(torch.float32).tiny)
    zeros = (low - (least / scales).round_()).clamp_(low, high)
    return (x * (1 / scales)).round_().add_(zeros).clamp_(low, high).sub_(zeros).mul_(scales)
