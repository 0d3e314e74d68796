"""Rounding that needs no data: to nearest, and HQQ."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.methods.codes import SMALLEST_SCALE, Codes, centred, grouped, nearest_levels, range_scales, storable
from workbench.recipes.formats import NF4, Format

_CHUNK_ELEMENTS = 2**18  # stays in the CPU's cache across iterations


def row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1])) if weight.is_cpu else (weight,)


def round_weight(weight: Tensor, format: Format, iterations: int = 0) -> Codes:
    """Round to nearest, after `iterations` of HQQ.

    This is HQQ's scale-only form, as in ExecuTorch: the kernels take whole-number zero points, so those stay put.
    """
    if isinstance(format, NF4):
        return _round_nf4(weight, format)
    pieces = []
    for rows in row_chunks(weight):
        groups = grouped(rows, format)
        scales, zeros = range_scales(groups, format)
        for _ in range(iterations):
            levels = centred(nearest_levels(groups, scales, zeros, format), zeros)
            energy = torch.linalg.vecdot(levels, levels)[..., None]
            fitted = torch.linalg.vecdot(levels, groups)[..., None] / energy
            scales = torch.where(energy > 0, fitted, scales)
        scales = storable(scales, format)
        pieces.append(Codes.from_levels(format, nearest_levels(groups, scales, zeros, format), scales, zeros))
    return Codes.concatenate(pieces)


def _round_nf4(weight: Tensor, format: NF4) -> Codes:
    """Double quantization: the scales, less their mean, are int8 in runs that each have an fp32 factor."""
    groups = grouped(weight, format)
    widest = groups.abs().amax(-1, keepdim=True)
    mean = widest.mean()
    runs = (widest - mean).view(-1, format.scale_run(*weight.shape))
    factors = 128 / runs.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_SCALE)
    scale_codes = (runs * factors).round().clamp(-128, 127)
    scales = (scale_codes / factors + mean).view_as(widest)
    nested = {"scale_codes": scale_codes.flatten().to(torch.int8), "factors": factors[:, 0], "mean": mean}
    return replace(Codes.from_levels(format, nearest_levels(groups, scales, None, format), scales, None), nested=nested)
