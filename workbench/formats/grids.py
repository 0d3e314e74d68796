"""The scales and offsets that a `Blocks` format can store, for groups of weights [out, groups, size]."""

import torch
from torch import Tensor

from workbench.formats.blocks import RUN, Blocks

Grid = tuple[Tensor, Tensor | None]  # scales and zero points, [..., out, groups, 1]
_SMALLEST = 2.0**-24  # in fp16. An all-zero group then does not divide by zero.
_E4M3 = torch.finfo(torch.float8_e4m3fn)


def _ends(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _spanning(groups: Tensor, format: Blocks) -> Tensor:
    """[out, groups, 1] of scales, or [out, groups, 2] with the offsets, before they are rounded."""
    (least, most), (low, high) = _ends(groups), format.limits
    if format.layout.has_offset:
        return torch.cat([(most - least) / high, -least], -1)
    if -low == high:
        return torch.maximum(-least, most) / high
    return torch.where(-least >= most, least, most) / low  # the sign puts the largest weight at the longer end


def choose_units(groups: Tensor, format: Blocks, peak: Tensor | None = None) -> Tensor | None:
    """What stored scales and offsets are multiplied by: [out, runs, 1 or 2]. `peak` is the largest weight."""
    if format.has_layer_scale:
        peak = groups.abs().amax() if peak is None else peak
        return (peak.clamp(min=_SMALLEST) / (_E4M3.max * format.limits[1])).expand(len(groups), 1, 1).contiguous()
    if not (most := format.layout.most_multiple):
        return None
    largest = _spanning(groups, format).abs().unflatten(1, (-1, RUN // format.group)).amax(2)
    return (largest / most + _SMALLEST * 0.51).half().float()


def by_group(units: Tensor | None, groups: int) -> Tensor | None:
    return None if units is None else units.repeat_interleave(groups // units.shape[1], 1)


def storable_scales(scales: Tensor, format: Blocks, units: Tensor | None) -> Tensor:
    """The nearest that are not zero. `units` are by group."""
    if format.layout.scale_type == "float8_e8m0fnu":
        return scales.clamp(min=_SMALLEST).log2_().round_().exp2_()
    if units is None:
        sizes = scales.abs().clamp_(min=_SMALLEST).to(getattr(torch, format.layout.scale_type)).float()
    elif format.has_layer_scale:
        sizes = (scales / units).clamp_(_E4M3.tiny, _E4M3.max).to(torch.float8_e4m3fn).float() * units
    else:
        sizes = (scales.abs() / units[..., :1]).round_().clamp_(1, format.layout.most_multiple) * units[..., :1]
    return torch.where(scales < 0, -sizes, sizes)


def _storable(wanted: Tensor, format: Blocks, units: Tensor | None) -> Grid:
    scales = storable_scales(wanted[..., :1], format, units)
    if not format.layout.has_offset:
        return scales, None
    if units is None:
        return scales, wanted[..., 1:].to(getattr(torch, format.layout.scale_type)).float() / scales
    multiples = (wanted[..., 1:] / units[..., 1:]).round_().clamp_(0, format.layout.most_multiple)
    return scales, multiples * units[..., 1:] / scales


def range_grid(groups: Tensor, format: Blocks, units: Tensor | None) -> Grid:
    """The one that spans each group. MXFP4's is the standard's, which can clip by a quarter."""
    if format.layout.scale_type == "float8_e8m0fnu":
        exponents = torch.frexp(groups.abs().amax(-1, keepdim=True).clamp_(min=_SMALLEST)).exponent
        return (exponents - 3).float().exp2_(), None
    return _storable(_spanning(groups, format), format, units)


def candidate_grids(groups: Tensor, format: Blocks, units: Tensor | None) -> Grid:
    """Those that are worth a try, along a new first axis."""

    def factors(first: float, last: float, count: int) -> Tensor:
        return torch.linspace(first, last, count, device=groups.device)[:, None, None, None]

    (low, high), narrowest = format.limits, max(0.5, 1 - 2.2 / len(format.layout.levels))
    if format.layout.scale_type == "float8_e8m0fnu":
        return factors(-1, 1, 3).exp2() * range_grid(groups, format, units)[0], None
    if format.layout.has_offset:  # each end moves in by itself
        least, most = _ends(groups)
        shares = factors(narrowest, 1.02, 4)
        offsets, tops = (-least * shares).repeat_interleave(4, 0), (most * shares).repeat(4, 1, 1, 1)
        return _storable(torch.cat([(tops + offsets) / high, offsets], -1), format, units)
    if format.bits == 8:
        shares = factors(1, 1.03, 3)
    elif format.layout.family == "fp4":  # the largest weight can do better on 4 than on 6
        shares = factors(0.8, 1.55, 12)
    else:
        shares = torch.cat([factors(narrowest, 1.1, 10), factors(narrowest, 1.02, 6) * low / high])
    return _storable(shares * _spanning(groups, format), format, units)


def round_tokens(x: Tensor, format: Blocks) -> Tensor:
    """Activations, in groups along their last axis. Each token has a layer scale of its own."""
    groups = x.reshape(-1, x.shape[-1] // format.group, format.group)
    peaks = groups.abs().amax((1, 2), keepdim=True) if format.has_layer_scale else None
    scales, _ = range_grid(groups, format, choose_units(groups, format, peaks))
    return format.nearest(groups / scales, None).mul_(scales).view(x.shape)
