"""Codes and scales: the one result of quantizing, of which every stage and target is a view."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from workbench.formats import FP8, NF4, Codebook, Format, Int

# A normal number in bf16 and fp32, so that all-zero groups neither divide by zero nor upset a runtime.
SMALLEST_SCALE = 2.0**-60
SCALE_STEPS = 16  # a two-level scale is a multiple of this fraction of the largest in its row


@dataclass(frozen=True)
class Codes:
    format: Format
    values: Tensor  # [out, in], int8 or float8_e4m3fn. A codebook's are indices of its levels.
    scales: Tensor  # [out, groups], fp32 holding only what the format can store
    zeros: Tensor | None  # [out, groups], int8
    nested: dict[str, Tensor] = field(default_factory=dict)  # how NF4 stores its scales

    @classmethod
    def from_levels(cls, format: Format, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> "Codes":
        """From float tensors: `levels` [out, groups, size] with its `scales` and `zeros` [out, groups, 1]."""
        values = format.encode(levels).flatten(1).contiguous()
        return cls(format, values, scales[..., 0].contiguous(), None if zeros is None else zeros[..., 0].to(torch.int8))

    @classmethod
    def concatenate(cls, pieces: list["Codes"]) -> "Codes":
        """Stack the rows of several matrices in one format."""
        zeros = [piece.zeros for piece in pieces if piece.zeros is not None]
        values, scales = torch.cat([piece.values for piece in pieces]), torch.cat([piece.scales for piece in pieces])
        return cls(pieces[0].format, values, scales, torch.cat(zeros) if zeros else None)

    def rows(self, start: int, stop: int) -> "Codes":
        return self.select(torch.arange(start, min(stop, len(self.values)), device=self.values.device))

    def select(self, rows: Tensor) -> "Codes":
        """A copy of these rows."""
        values = self.values.view(torch.int8)[rows].view(self.values.dtype)  # float8 cannot be indexed everywhere
        return Codes(self.format, values, self.scales[rows], None if self.zeros is None else self.zeros[rows])

    @property
    def grid(self) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points, [out, groups, 1]."""
        return self.scales[..., None], None if self.zeros is None else self.zeros[..., None].float()

    def snapped(self, weight: Tensor) -> "Codes":
        """The nearest codes to other weights, on this grid."""
        levels = nearest_levels(grouped(weight, self.format), *self.grid, self.format)
        return replace(self, values=Codes.from_levels(self.format, levels, *self.grid).values)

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
    """The scales and zero points [out, groups, 1] that span each group's range."""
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
    if isinstance(format, FP8):
        scales = storable(x.abs().amax(-1, keepdim=True) / format.limits[1], format)
        return nearest_levels(x, scales, None, format).mul_(scales)
    low, high = format.limits
    least, most = x.amin(-1, keepdim=True).clamp_(max=0), x.amax(-1, keepdim=True).clamp_(min=0)
    scales = ((most - least) / (high - low)).clamp_(min=torch.finfo(torch.float32).tiny)
    zeros = (low - (least / scales).round_()).clamp_(low, high)
    return (x * (1 / scales)).round_().add_(zeros).clamp_(low, high).sub_(zeros).mul_(scales)
