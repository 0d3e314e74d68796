"""Rounding that needs no data: to nearest, and HQQ."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.formats import NF4, Blocks, Format, grids
from workbench.formats.codes import Codes, centred, grouped, nearest_levels, nest, range_scales, storable

_CHUNK_ELEMENTS = 2**18  # stays in the CPU's cache across iterations


def row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1])) if weight.is_cpu else (weight,)


def least_error(groups: Tensor, candidates: grids.Grid, format: Format, costs: Tensor) -> grids.Grid:
    """Per group, the candidate with the least rounding error, weighted by each input's cost [in]."""
    (scales, zeros), weights, errors = candidates, grouped(costs[None] / costs.mean(), format), []
    zeros = None if zeros is None else zeros.expand_as(scales)
    for index, scale in enumerate(scales):
        zero = None if zeros is None else zeros[index]
        residual = centred(nearest_levels(groups, scale, zero, format), zero).mul_(scale).sub_(groups)
        errors.append(residual.square_().mul_(weights).sum(-1, keepdim=True))
    best = torch.stack(errors).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], None if zeros is None else zeros.gather(0, best)[0]


def choose_grid(
    weight: Tensor, format: Blocks, costs: Tensor | None, peak: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Scales, zero points and units. With `costs` [in] they are searched for, and otherwise they span each group."""
    peak, found = weight.abs().amax() if peak is None and format.has_layer_scale else peak, []
    for rows in row_chunks(weight):
        units = grids.choose_units(groups := grouped(rows, format), format, peak)
        own = grids.by_group(units, groups.shape[1])
        if costs is None:
            found.append((*grids.range_grid(groups, format, own), units))
        else:
            found.append((*least_error(groups, grids.candidate_grids(groups, format, own), format, costs), units))
    scales, zeros, units = (None if each[0] is None else torch.cat(each) for each in zip(*found, strict=True))
    assert scales is not None
    return scales, zeros, units


def round_weight(weight: Tensor, format: Format, iterations: int = 0, peak: Tensor | None = None) -> Codes:
    """Round to nearest, after `iterations` of HQQ.

    This is HQQ's scale-only form, as in ExecuTorch: the kernels take whole-number zero points, so those stay put.
    The scales of `Blocks` are searched for instead. `peak` is the largest weight under one layer scale.
    """
    if isinstance(format, Blocks):
        energies = torch.ones_like(weight[0]) if iterations else None
        scales, zeros, units = choose_grid(weight, format, energies, peak)
        levels = nearest_levels(grouped(weight, format), scales, zeros, format)
        return Codes.from_levels(format, levels, scales, zeros, units)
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
