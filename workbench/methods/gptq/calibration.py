"""Carry calibration text through the float model and the quantized ones side by side, rounding layers on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.methods.codes import Codes, round_activations
from workbench.methods.gptq import Solver
from workbench.methods.layers import FloatLayers, Linear
from workbench.methods.stages import CacheRounded, PreparedLayers
from workbench.model.network import Routed, Walk, batches
from workbench.recipes.formats import NF4
from workbench.recipes.options import GPTQ
from workbench.recipes.recipe import HEAD

_GRAM_TILE, _TOKENS_PER_INPUT = 192, 0.25
Finished = Callable[[str], Codes] | None  # the codes of a part that an interrupted run had already rounded


def gram(inputs: Iterable[Tensor]) -> Tensor:
    """X'X, over batches of [..., width]. It is symmetric, so only its upper tiles are computed."""
    total = None
    for batch in inputs:
        x = batch.flatten(0, -2)
        total = x.new_zeros(x.shape[1], x.shape[1]) if total is None else total
        for start in range(0, x.shape[1], _GRAM_TILE):
            total[start : start + _GRAM_TILE, start:].addmm_(x[:, start : start + _GRAM_TILE].T, x[:, start:])
    assert total is not None
    for start in range(0, len(total), _GRAM_TILE):
        stop = start + _GRAM_TILE
        corner = total[start:stop, start:stop]
        corner.copy_(corner.triu() + corner.triu(1).T)
        total[stop:, start:stop] = total[start:stop, stop:].T
    return total


def token_factors(
    importance: Mapping[str, Tensor], layers: Iterable[str], routed: Routed | None = None
) -> tuple[Tensor, ...]:
    """What to multiply each batch of inputs by, [B, T, 1], so that X'X weights tokens by their importance.

    The weight is its square root: in full, a handful of tokens would be the whole sample.
    """
    total = torch.stack([importance[f"{layer}.tokens"] for layer in layers]).sum(0)
    total = total.flatten()[None, routed.tokens] if routed else total
    factors = (total / total.mean()).nan_to_num(1.0).pow(0.25)[..., None]
    return (factors,) if routed else batches(factors)


def distrust(hessian: Tensor, drift: Tensor | None, tokens: int) -> None:
    """Few tokens show correlations that are not there, so an expert's rounding then tends to that to nearest."""
    diagonal = hessian.diagonal()
    diagonal.add_(diagonal + diagonal.mean(), alpha=_TOKENS_PER_INPUT * len(diagonal) / (tokens + 1))
    if drift is not None:
        drift.mul_(min(1, tokens / len(diagonal)))


def float_inputs(
    source: FloatLayers, tokens: Tensor, description: str
) -> Iterator[tuple[list[str], list[Tensor], Routed | None]]:
    """Each group of linear layers in turn, the head last, with the batches of input that they share."""
    walk = source.network.walk(tokens.to(source.device))
    for block in track(source.architecture.blocks, description, "block"):
        walk.enter(block)
        while layers := walk.advance():
            yield layers, walk.inputs, walk.routed
    walk.enter_head()
    yield [HEAD], walk.inputs, None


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

    def settle(self, layers: list[str], exact: Walk | None, finished: Finished) -> dict[str, Codes]:
        """Round the layers that the walk has reached, and put them in its model."""
        pending = [layer for layer in layers if self.plan.schemes[layer].weights]
        codes = {layer: finished(layer) for layer in pending} if finished else self.round(pending, exact)
        for layer in layers:
            weight = codes[layer].dequantize() if layer in codes else self.source.weight(layer)
            self.walk.replace(layer, Linear(weight, self.source.bias(layer), self.plan.schemes[layer].activations))
        return codes

    def round(self, layers: list[str], exact: Walk | None) -> dict[str, Codes]:
        """Round layers that share the current input. Those in one format go through as one matrix."""
        if not layers:
            return {}
        hessian, drift, residual_drift = self._moments(layers, exact if self.options.refit else None)
        if self.walk.routed:
            distrust(hessian, drift, len(self.walk.routed.tokens))
        solver, codes = Solver(hessian, drift, self.options), dict[str, Codes]()
        del hessian
        if self.grids:
            return {layer: solver.round_onto(self.source.weight(layer), self.grids(layer)) for layer in layers}
        for format, members in groupby(layers, lambda layer: self.plan.schemes[layer].weights):
            assert format is not None
            if isinstance(format, NF4):  # its scales are quantized layer by layer
                codes |= {
                    layer: solver.quantize(self.source.weight(layer), format, residual_drift) for layer in members
                }
                continue
            weights = {layer: self.source.weight(layer) for layer in members}
            sizes = {layer: len(weight) for layer, weight in weights.items()}
            stacked = torch.cat([*weights.values()]) if len(weights) > 1 else weights.popitem()[1]
            del weights
            together, start = solver.quantize(stacked, format, residual_drift), 0
            for layer, size in sizes.items():
                codes[layer] = together.rows(start, start := start + size)
        return codes

    def _factors(self, layers: list[str]) -> tuple[Tensor, ...] | None:
        """An expert's error counts for as much as the router lets its output count."""
        routed = self.walk.routed
        if self.importance:
            return token_factors(self.importance, layers, routed)
        return (routed.shares[None, :, None],) if routed else None

    def _moments(self, layers: list[str], exact: Walk | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """X'X for the rounded inputs X, and E'X for the errors E of the inputs and of the residual stream."""
        architecture, activations = self.plan.architecture, self.plan.schemes[layers[0]].activations
        walk, factors = self.walk, self._factors(layers)
        first = walk.inputs[0]
        drift = first.new_zeros(first.shape[-1], first.shape[-1]) if exact else None
        follows_residual = exact and walk.residuals and self.options.loss_aware
        residual_drift = first.new_zeros(architecture.width, first.shape[-1]) if follows_residual else None

        def weighted(batch: Tensor, index: int) -> Tensor:
            return (batch * factors[index] if factors else batch).flatten(0, 1)

        def inputs() -> Iterator[Tensor]:
            for index, batch in enumerate(walk.inputs):
                rounded = round_activations(batch, activations) if activations else batch
                x = weighted(rounded, index)
                if exact and drift is not None:
                    drift.addmm_(weighted(exact.inputs[index] - rounded, index).T, x)
                if exact and residual_drift is not None:
                    error = weighted(exact.residuals[index] - walk.residuals[index], index)
                    residual_drift.addmm_(error.T, x, alpha=1 / architecture.dense.residual_scale)
                yield x

        return gram(inputs()), drift, residual_drift


class Calibration:
    """Several recipes in step, so that they share one pass of the float model."""

    def __init__(self, source: FloatLayers, quantized: list[QuantizedStream], tokens: Tensor) -> None:
        self.quantized = quantized
        refits = any(each.options.refit for each in quantized)
        self.exact = source.network.walk(tokens.to(source.device)) if refits else None
        self.walks = [each.walk for each in quantized] + ([self.exact] if self.exact else [])

    def block(self, name: str, finished: list[Finished]) -> list[dict[str, Codes]]:
        """Move past one block, and return each recipe's codes for it."""
        for walk in self.walks:
            walk.enter(name)
        results: list[dict[str, Codes]] = [{} for _ in self.quantized]
        while layers := self._advance():
            for codes, stream, done in zip(results, self.quantized, finished, strict=True):
                codes |= stream.settle(layers, self.exact, done)
        return results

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
