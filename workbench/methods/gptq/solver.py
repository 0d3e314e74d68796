"""GPTQ (Frantar et al., 2022) with the largest inputs first, after a refit as in Qronos and GPTAQ."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.formats import NF4, Blocks, Format, grids
from workbench.formats.codes import (
    SCALE_STEPS,
    Codes,
    centred,
    grouped,
    is_two_level,
    nearest_levels,
    nest,
    range_scales,
    storable,
)
from workbench.formats.rounding import choose_grid, least_error, row_chunks
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.two_sided import round_in_turns
from workbench.stages.speed import gpu_products

_LAZY_COLUMNS, _WEIGHTS_AT_ONCE, _INVERTED_AT_ONCE = 64, 2**26, 64
_SHRINK_FACTORS = (1.1, 1.06, 1.02, 0.98, 0.94, 0.9, 0.86, 0.82, 0.75, 0.67, 0.58, 0.5)
_TRIALS, _TRIED_GROUPS = 12, (8, 16, 32, 64)  # these nest, and larger ones gain little
_ROWS_IN_CACHE = 4096  # of a table whose scales are tried out on a CPU


class Solver:
    """Rounds any matrix that reads one input.

    With X the quantized model's inputs and F the float model's, `hessian` is X'X and `drift` is (F - X)'X.
    The inputs of a group are rounded one after another for those `formats` whose scales can then be tried out.
    """

    @gpu_products("ieee")
    def __init__(
        self, hessian: Tensor, drift: Tensor | None, options: GPTQ, formats: Iterable[Format | None] = ()
    ) -> None:
        if not hessian.sum().isfinite():
            raise UserError("The model's activations overflow on the calibration text. Check the checkpoint.")
        self.options, self.drift = options, drift
        tries = options.scale_search and options.refit  # trials weigh errors in the way that needs a refit, below
        self.tried = {each: each.group for each in formats if tries and each and _can_try(each)}
        self.energies = hessian.diagonal().clamp(min=1e-30)  # of each input
        self.order = _largest_first(hessian.diagonal(), {size or 1 for size in self.tried.values()})
        # Factoring H in reverse order gives H = R R' with R upper triangular, and so inv(H) = U'U with U = inv(R).
        backwards = self.order.flip(0)
        damped = hessian[backwards[:, None], backwards]
        damping = options.damping * (hessian.diagonal().mean().item() or 1.0)
        while True:
            damped.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                break
            damping *= 10
        del damped  # each of these is gigabytes in a large model
        self.upper = lower.flip(0, 1).contiguous()
        del lower
        _invert(self.upper)
        self.restore = self.order.argsort()

    @property
    def spread(self) -> Tensor:
        """Row i is how the error made at step i reaches each input, both in the order of rounding."""
        return self.upper / self.upper.diagonal()[:, None]

    def round_onto(self, weight: Tensor, codes: Codes) -> Codes:
        """Round to the grid of existing codes."""
        levels = grouped(self._round(weight, codes.format, *codes.grid), codes.format)
        return replace(codes, values=Codes.from_levels(codes.format, levels, *codes.grid).values)

    def quantize(
        self,
        weight: Tensor,
        format: Format,
        output_drift: Tensor | None = None,
        covariances: Tensor | None = None,
        peak: Tensor | None = None,
    ) -> Codes:
        """`output_drift` is E'X, for any error E of the outputs that `drift` does not account for.

        With the `covariances` of the gradients at the outputs, the rounding is two-sided. `peak` sets a layer scale.
        """
        if isinstance(format, Blocks) and format.has_layer_scale and peak is None:
            peak = weight.abs().amax()
        choose = partial(self._choose_codes, format=format, peak=peak)
        if isinstance(format, NF4):  # its rows share their scales' scales
            return choose(self.refit(weight, output_drift))
        if covariances is not None:
            return round_in_turns(self.refit(weight, output_drift), covariances, choose)
        size = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        chunks = weight.split(size := min(size, _ROWS_IN_CACHE) if format in self.tried and weight.is_cpu else size)
        drifts = [None] * len(chunks) if output_drift is None else output_drift.split(size)
        return Codes.concatenate([choose(each) for each in map(self.refit, chunks, drifts)])

    def whitened(self, error: Tensor) -> Tensor:
        """Of weights [out, in], in a basis of the inputs in which each entry costs its square."""
        return torch.linalg.solve_triangular(self.upper, error[:, self.order], upper=True, left=False)

    def refit(self, weight: Tensor, missed: Tensor | None) -> Tensor:
        """Part of the way to the least-squares map from the quantized inputs to the float outputs."""
        if self.drift is not None:
            missed = weight @ self.drift if missed is None else torch.addmm(missed, weight, self.drift)
        if missed is None:
            return weight
        step = missed[:, self.order] @ self.upper.T @ self.upper
        return weight + self.options.refit * step[:, self.restore]

    def _choose_codes(self, weight: Tensor, format: Format, peak: Tensor | None) -> Codes:
        if size := self.tried.get(format):
            return self._round_with_trials(weight, format, size, peak)
        # An error in column i costs 1 / U[i, i]^2 once the later columns have made up for it. That lets the
        # largest inputs be clipped, which costs a fifth more KL unless later layers are refitted.
        costs, units = self.upper.diagonal()[self.restore] ** -2 if self.options.refit else self.energies, None
        if isinstance(format, Blocks):
            scales, zeros, units = choose_grid(weight, format, costs if self.options.scale_search else None, peak)
        elif self.options.scale_search:
            scales, zeros = _search_scales(weight, format, costs)
        else:
            scales, zeros = range_scales(grouped(weight, format), format)
        scales, nested = nest(scales, format) if isinstance(format, NF4) else (scales, {})
        levels = grouped(self._round(weight, format, scales, zeros), format)
        return replace(Codes.from_levels(format, levels, scales, zeros, units), nested=nested)

    def _round(self, weight: Tensor, format: Format, scales: Tensor, zeros: Tensor | None) -> Tensor:
        columns = weight.T[self.order]  # [in, out], so that each step reads one contiguous row
        group_of = self.order // (format.group or len(columns))
        grid = [each[..., 0].T.contiguous() for each in (scales, zeros) if each is not None]
        levels = torch.empty_like(columns)
        for start in range(0, len(columns), _LAZY_COLUMNS):
            run = slice(start, stop := start + _LAZY_COLUMNS)
            spread = self.upper[run, start:] / self.upper.diagonal()[run, None]
            given = columns[run], spread[:, :_LAZY_COLUMNS], *(each[group_of[run]] for each in grid)
            levels[run], errors = _round_run(format, *given)
            columns[stop:].addmm_(spread[:, _LAZY_COLUMNS:].T, errors, alpha=-1)
        return levels[self.restore].T

    def _round_with_trials(self, weight: Tensor, format: Format, size: int, peak: Tensor | None) -> Codes:
        """Round each group on several scales at once, and go on from the one that did best in each row."""
        columns = weight.T[self.order]
        units = grids.choose_units(grouped(weight, format), format, peak) if isinstance(format, Blocks) else None
        in_order = grids.by_group(units, len(columns) // size)
        in_order = None if in_order is None else in_order[:, self.order[::size] // size]
        levels, chosen = torch.empty_like(columns), []
        for index, start in enumerate(range(0, len(columns), size)):
            run = slice(start, stop := start + size)
            pivots = self.upper.diagonal()[run]
            spread = self.upper[run, start:] / pivots[:, None]
            own_units = None if in_order is None else in_order[:, index, None]
            levels[run], errors, grid = _try_scales(format, columns[run], spread[:, :size], pivots, own_units)
            chosen.append(grid)
            columns[stop:].addmm_(spread[:, size:].T, errors, alpha=-1)
        scales, *others = torch.stack(chosen, -1)[..., self.restore[::size] // size, None]  # each [out, groups, 1]
        by_group = grouped(levels[self.restore].T, format)
        return Codes.from_levels(format, by_group, scales, next(iter(others), None), units)


def _can_try(format: Format) -> bool:
    """Not where a scale depends on those of other groups."""
    return format.group in _TRIED_GROUPS and not (isinstance(format, NF4) or is_two_level(format))


def _candidates(groups: Tensor, format: Format, units: Tensor | None) -> grids.Grid:
    if isinstance(format, Blocks):
        return grids.candidate_grids(groups, format, units)
    narrowest = max(0.4, 1 - 2.6 / 2**format.bits)  # the fewer the levels, the more it pays to clip
    factors = torch.linspace(narrowest, 1.07, _TRIALS, device=groups.device)[:, None, None, None]
    widest, zeros = range_scales(groups, format)
    return storable(factors * widest, format), zeros


def _largest_first(energies: Tensor, groups: set[int]) -> Tensor:
    """The order of the inputs. Groups of each of these sizes stay together, and go by their sums."""
    order = energies.argsort(descending=True, stable=True)
    for size in sorted(groups):
        ranks = energies.view(-1, size).sum(1).argsort(descending=True, stable=True).argsort()
        order = order[ranks[order // size].argsort(stable=True)]
    return order


def _try_scales(
    format: Format, columns: Tensor, spread: Tensor, pivots: Tensor, units: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One group's levels and errors [size, out] on each row's best grid, and that grid [1 or 2, out]."""
    (size, rows), (scales, zeros) = columns.shape, _candidates(columns.T[:, None], format, units)
    grid = [each.expand_as(scales).flatten() for each in (scales, zeros) if each is not None]  # [trials * out]
    levels, errors = _round_run(format, columns.repeat(1, len(scales)), spread, *(g.expand(size, -1) for g in grid))
    best = (pivots**-2 @ errors.square()).view(len(scales), -1).min(0).indices * rows
    best += torch.arange(rows, device=columns.device)
    return levels[:, best], errors[:, best], torch.stack([each[best] for each in grid])


def _round_run(
    format: Format, columns: Tensor, spread: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Round a few `columns` [n, out] in turn. Gives their levels, and their errors, which it writes over them."""
    levels, each_zero = [], [None] * len(columns) if zeros is None else zeros.unbind()
    steps = zip(columns.unbind(), spread.unbind(), scales.unbind(), each_zero, strict=True)
    for done, (column, shares, scale, zero) in enumerate(steps, 1):
        levels.append(nearest_levels(column, scale, zero, format))
        column.addcmul_(centred(levels[-1], zero), scale, value=-1)
        columns[done:].addr_(shares[done:], column, alpha=-1)
    return torch.stack(levels), columns


def _invert(upper: Tensor) -> None:
    """In place, by halves. Solving for the whole identity would take three times the work, and a second matrix."""
    if len(upper) <= _INVERTED_AT_ONCE:
        upper.copy_(torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True))
        return
    half = len(upper) // 2
    first, corner, second = upper[:half, :half], upper[:half, half:], upper[half:, half:]
    corner.copy_(torch.linalg.solve_triangular(first, corner, upper=True))
    corner.copy_(torch.linalg.solve_triangular(second, corner, upper=True, left=False)).neg_()
    _invert(first)
    _invert(second)


def _search_scales(weight: Tensor, format: Format, importance: Tensor) -> tuple[Tensor, Tensor | None]:
    """Per group, the scale with the least rounding error, weighted by each input's importance [in]."""
    chosen, chosen_zeros = [], []
    for rows in row_chunks(weight):
        groups = grouped(rows, format)
        widest, zeros = range_scales(groups, format)
        candidates = storable(torch.stack([widest * factor for factor in _SHRINK_FACTORS]), format)
        best, _ = least_error(groups, (candidates, zeros), format, importance)
        if is_two_level(format):  # the groups came from candidates with different units, and must share one
            unit = best.amax(1, keepdim=True) / SCALE_STEPS
            steps = torch.stack([(best / unit).floor().clamp(min=1), (best / unit).ceil()])
            best, _ = least_error(groups, (steps * unit, zeros), format, importance)
        chosen.append(best)
        chosen_zeros += [] if zeros is None else [zeros]
    return torch.cat(chosen), torch.cat(chosen_zeros) if chosen_zeros else None
