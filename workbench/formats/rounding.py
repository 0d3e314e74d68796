"""Rounding that needs no data: to nearest, and HQQ."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.formats import NF4, Format
from workbench.formats.codes import Codes, centred, grouped, nearest_levels, nest, range_scales, storable

_CHUNK_ELEMENTS = 2**18  # stays in the CPU's cache across iterations


def row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1])) if weight.is_cpu else (weight,)


def round_weight(weight: Tensor, format: Format, iterations: int = 0) -> Codes:
    """Round to nearest, after `iterations` of HQQ.

    This is HQQ's scale-only form, as in ExecuTorch: the kernels take whole-number zero points, so those stay put.
    """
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
    codes = Codes.concatenate(pieces)
    if not isinstance(format, NF4):
        return codes
    scales, nested = nest(codes.grid[0], format)
    return replace(codes, scales=scales[..., 0], nested=nested).snapped(weight)
