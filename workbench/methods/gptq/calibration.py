"""Carry calibration text through the float model and the quantized ones side by side, rounding layers on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from itertools import groupby

import torch
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.formats import NF4, Format
from workbench.formats.codes import Codes, round_activations
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.low_rank import with_adapter
from workbench.methods.gptq.solver import Solver
from workbench.methods.nearest import round_part, shared_peak
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.walk import Walk
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, Linear
from workbench.stages.quantized import CacheRounded, PreparedLayers
from workbench.stages.speed import gpu_products, linear
from workbench.stages.storage import StoredCodes
from workbench.toolkit.inputs import distrust, gram, token_factors

Finished = Callable[[str], Codes] | None  # the codes of a part that an interrupted run had already rounded
_TABLE_DAMPING = 0.1  # of the usual. The lookup already damps it.
_NARROWING = 2  # inputs for each output, from which errors are cheaper to gather at the outputs


@torch.no_grad()
def calibrate(
    source: FloatLayers,
    jobs: list[StoredCodes],
    tokens: Tensor,
    importance: Mapping[str, Tensor] | None,
    description: str,
) -> None:
    """Fill the store with whatever the jobs still lack."""
    streams = []
    for job in jobs:
        options = job.plan.recipe.rounding
        assert isinstance(options, GPTQ)
        job.save(EMBEDDING, partial(_round_table, source, job.plan, importance, tokens.numel()))
        prepared = PreparedLayers(source, job.plan, job)
        streams.append(QuantizedStream(source, prepared, tokens, options, importance))
    walk = Calibration(source, streams, tokens)
    for part in track(source.architecture.parts[1:], description, "block"):
        results = walk.head() if part == HEAD else walk.block([job if job.has(part) else None for job in jobs])
        for job, codes in zip(jobs, results, strict=True):
            job.save(part, codes.copy)


def table_solver(
    plan: Plan, importance: Mapping[str, Tensor] | None, tokens: int, formats: Iterable[Format] = ()
) -> Solver | None:
    """A table that is the head too has inputs to calibrate on, which only the backward pass sees in time."""
    options = plan.recipe.rounding
    if not (importance and plan.shares_head and isinstance(options, GPTQ) and options.loss_aware):
        return None
    distrust(hessian := importance[f"{EMBEDDING}.hessian"].clone(), (), tokens, is_expert=False)
    return Solver(hessian, None, options.replace(damping=options.damping * _TABLE_DAMPING), formats)


def _round_table(
    source: FloatLayers, plan: Plan, importance: Mapping[str, Tensor] | None, tokens: int
) -> dict[str, Codes]:
    format = plan.schemes[EMBEDDING].weights
    if format and (solver := table_solver(plan, importance, tokens, [format])):
        return {EMBEDDING: solver.quantize(source.weight(EMBEDDING), format)}
    return round_part(source, plan, EMBEDDING)


class _Unrounded(CacheRounded):
    """Float blocks after the prepared embedding."""

    def __init__(self, source: FloatLayers, prepared: PreparedLayers) -> None:
        super().__init__(source, prepared.plan)
        self.prepared = prepared

    def embedding(self, name: str) -> nn.Module:
        return self.prepared.embedding(name)


class QuantizedStream:
    """Rounds the weights of `source` as text reaches them: to new scales, or if `grids` gives codes, onto theirs."""

    def __init__(
        self,
        source: FloatLayers,
        prepared: PreparedLayers,
        tokens: Tensor,
        options: GPTQ,
        importance: Mapping[str, Tensor] | None = None,
        grids: Callable[[str], Codes] | None = None,
    ) -> None:
        self.source, self.walk = source, _Unrounded(source, prepared).network.walk(tokens.to(source.device))
        self.plan, self.options, self.importance, self.grids = prepared.plan, options, importance, grids
        self.tokens = tokens.numel()

    def settle(self, layers: list[str], exact: Walk | None, finished: Finished) -> dict[str, Codes]:
        """Round the layers that the walk has reached, and put them in its model."""
        pending = [layer for layer in layers if self.plan.schemes[layer].weights]
        codes = {layer: finished(layer) for layer in pending} if finished else self.round(pending, exact)
        for layer in layers:
            weight = codes[layer].dequantize() if layer in codes else self.source.weight(layer)
            if layer in codes and "A" in (start := codes[layer].nested):
                weight.addmm_(start["B"], start["A"])
            self.walk.replace(layer, Linear(weight, self.source.bias(layer), self.plan.schemes[layer].activations))
        return codes

    def round(self, layers: list[str], exact: Walk | None) -> dict[str, Codes]:
        """Round layers that share the current input. Those in one format go through as one matrix."""
        if not layers:
            return {}
        hessian, drift, output_drift = self._moments(layers, exact if self.options.refit else None)
        routed = self.walk.routed
        distrust(hessian, (drift, output_drift), len(routed.tokens) if routed else self.tokens, bool(routed))
        formats = [self.plan.schemes[layer].weights for layer in layers if not self.grids]
        solver, codes = Solver(hessian, drift, self.options, formats), dict[str, Codes]()
        del hessian
        if self.grids:
            return {layer: solver.round_onto(self.source.weight(layer), self.grids(layer)) for layer in layers}
        for (format, _), alike in groupby(layers, self._kind):
            assert format is not None
            members = list(alike)
            runs = [each for each in map(self._covariances, members) if each is not None]
            covariances, peak = torch.cat(runs) if runs else None, shared_peak(self.source, self.plan, members[0])
            weights = {layer: self.source.weight(layer) for layer in members}
            sizes = {layer: len(weight) for layer, weight in weights.items()}
            stacked = torch.cat([*weights.values()]) if len(weights) > 1 else weights.popitem()[1]
            del weights
            together, start = solver.quantize(stacked, format, output_drift, covariances, peak), 0
            for layer, size in sizes.items():
                codes[layer] = together.rows(start, start := start + size) if len(sizes) > 1 else together
        for layer in self.plan.fitted_ranks.keys() & codes.keys():
            assert self.importance
            wanted, rank = solver.refit(self.source.weight(layer), output_drift), self.plan.fitted_ranks[layer]
            codes[layer] = with_adapter(codes[layer], wanted, solver, self.importance[f"{layer}.covariances"], rank)
        return codes

    def _kind(self, layer: str) -> tuple[Format | None, object]:
        """Layers of one kind can be stacked. NF4 quantizes its scales layer by layer."""
        format, covariances = self.plan.schemes[layer].weights, self._covariances(layer)
        return format, layer if isinstance(format, NF4) else covariances is not None and covariances.shape[1]

    def _covariances(self, layer: str) -> Tensor | None:
        return self.importance.get(f"{layer}.covariances") if self.importance and self.options.two_sided else None

    def _factors(self, layers: list[str]) -> tuple[Tensor, ...] | None:
        """An expert's error counts for as much as the router lets its output count."""
        routed = self.walk.routed
        if self.importance and self.options.loss_aware:
            return token_factors(self.importance, layers, routed)
        return (routed.shares[None, :, None],) if routed else None

    @gpu_products("tf32")
    def _moments(self, layers: list[str], exact: Walk | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """X'X for the rounded inputs X, and E'X for the errors E of the inputs and of the outputs.

        The outputs' is that of the residual stream. A narrowing layer takes its inputs' along, which is less work.
        """
        activations, (rows, columns) = self.plan.schemes[layers[0]].activations, self.plan.shapes[layers[0]]
        walk, factors, device = self.walk, self._factors(layers), self.source.device
        residual = self.plan.architecture.roles.residuals.get(layers[0]) if exact and self.options.loss_aware else None
        is_narrowing = exact and len(layers) == 1 and _NARROWING * rows < columns
        narrowing = self.source.weight(layers[0]) if is_narrowing else None
        drift = torch.zeros(columns, columns, device=device) if exact and narrowing is None else None
        output_drift = torch.zeros(rows, columns, device=device) if residual or narrowing is not None else None

        def weighted(batch: Tensor, index: int) -> Tensor:
            return (batch * factors[index] if factors else batch).flatten(0, 1)

        def inputs() -> Iterator[Tensor]:
            wanted = exact.inputs() if exact else iter(())
            for index, batch in enumerate(walk.inputs()):
                rounded = round_activations(batch, activations) if activations else batch
                x = weighted(rounded, index)
                errors = [] if narrowing is None else [linear(next(wanted) - rounded, narrowing, None)]
                if drift is not None:
                    drift.addmm_(weighted(next(wanted) - rounded, index).T, x)
                if exact and residual:
                    errors.append((exact.residuals()[index] - walk.residuals()[index]) / residual.factor)
                if output_drift is not None:
                    output_drift.addmm_(weighted(reduce(torch.add, errors), index).T, x)
                yield x

        return gram(inputs()), drift, output_drift


class Calibration:
    """Several recipes in step, so that they share one pass of the float model."""

    def __init__(self, source: FloatLayers, quantized: list[QuantizedStream], tokens: Tensor) -> None:
        self.quantized = quantized
        refits = any(each.options.refit for each in quantized)
        self.exact = source.network.walk(tokens.to(source.device)) if refits else None
        self.walks = [each.walk for each in quantized] + ([self.exact] if self.exact else [])

    def block(self, finished: list[Finished]) -> list[dict[str, Codes]]:
        """Move past one block, and return each recipe's codes for it."""
        results: list[dict[str, Codes]] = [{} for _ in self.quantized]
        while layers := self._advance():
            for codes, stream, done in zip(results, self.quantized, finished, strict=True):
                codes |= stream.settle(layers, self.exact, done)
        return results

    @gpu_products("tf32")
    def _advance(self) -> list[str]:
        if self.exact:
            self.exact.advance()
        for stream in self.quantized:
            layers = stream.walk.advance(self.exact if stream.options.refit else None)
        return layers

    def head(self) -> list[dict[str, Codes]]:
        if any(each.plan.own_codes(HEAD) for each in self.quantized):
            for walk in self.walks:
                walk.enter_head()
        return [each.round(each.plan.own_codes(HEAD), self.exact) for each in self.quantized]
