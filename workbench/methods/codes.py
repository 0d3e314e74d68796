"""Codes and scales: the one result of quantizing, of which every stage and target is a view."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from workbench.recipes.formats import FP8, NF4, Format, Int

# A normal number in bf16 and fp32, so that all-zero groups neither divide by zero nor upset a runtime.
SMALLEST_SCALE = 2.0**-60
SCALE_STEPS = 16  # a two-level scale is a multiple of this fraction of the largest in its row
# The normal distribution's quantiles (Dettmers et al., 2023), to the four decimals that torchao uses.
NF4_LEVELS = torch.tensor(
    [-10000, -6962, -5251, -3949, -2844, -1848, -911, 0, 796, 1609, 2461, 3379, 4407, 5626, 7230, 10000]
).div(10000)


@dataclass(frozen=True)
class Codes:
    format: Format
    values: Tensor  # [out, in], int8 or float8_e4m3fn. NF4's are indices of its levels.
    scales: Tensor  # [out, groups], fp32 holding only what the format can store
    zeros: Tensor | None  # [out, groups], int8
    nested: dict[str, Tensor] = field(default_factory=dict)  # how NF4 stores its scales

    @classmethod
    def from_levels(cls, format: Format, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> "Codes":
        """From float tensors: `levels` [out, groups, size] with its `scales` and `zeros` [out, groups, 1]."""
        levels = _nf4_index(levels) if isinstance(format, NF4) else levels
        values = levels.flatten(1).to(torch.float8_e4m3fn if isinstance(format, FP8) else torch.int8).contiguous()
        return cls(format, values, scales[..., 0].contiguous(), None if zeros is None else zeros[..., 0].to(torch.int8))

    @classmethod
    def concatenate(cls, pieces: list["Codes"]) -> "Codes":
        """Stack the rows of several matrices in one format."""
        zeros = [piece.zeros for piece in pieces if piece.zeros is not None]
        values, scales = torch.cat([piece.values for piece in pieces]), torch.cat([piece.scales for piece in pieces])
        return cls(pieces[0].format, values, scales, torch.cat(zeros) if zeros else None)

    def rows(self, start: int, stop: int) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[start:stop].clone()
        return Codes(self.format, self.values[start:stop].clone(), self.scales[start:stop].clone(), zeros)

    @property
    def grid(self) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points, [out, groups, 1]."""
        return self.scales[..., None], None if self.zeros is None else self.zeros[..., None].float()

    def snapped(self, weight: Tensor) -> "Codes":
        """The nearest codes to other weights, on this grid."""
        levels = nearest_levels(grouped(weight, self.format), *self.grid, self.format)
        return replace(self, values=Codes.from_levels(self.format, levels, *self.grid).values)

    def dequantize(self) -> Tensor:
        is_index = isinstance(self.format, NF4)
        levels = NF4_LEVELS.to(self.scales.device)[self.values.int()] if is_index else self.values.float()
        levels = grouped(levels, self.format)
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
    return storable(groups.abs().amax(-1, keepdim=True) / ((high - low) / 2), format), None


def nearest_levels(x: Tensor, scales: Tensor, zeros: Tensor | None, format: Format) -> Tensor:
    """The nearest code to each value, as a float."""
    levels = x / scales
    if isinstance(format, FP8):
        return levels.clamp_(*format.limits).to(torch.float8_e4m3fn).float()
    if isinstance(format, NF4):
        return NF4_LEVELS.to(x.device)[_nf4_index(levels)]
    levels.round_()
    return (levels if zeros is None else levels.add_(zeros)).clamp_(*format.limits)


def _nf4_index(levels: Tensor) -> Tensor:
    return torch.bucketize(levels.contiguous(), ((NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2).to(levels.device))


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
