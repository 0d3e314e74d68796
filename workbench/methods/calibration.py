"""Carry calibration text through the float model and the quantized ones side by side, rounding layers on the way."""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor

from workbench.formats import Format
from workbench.methods.codes import Codes, round_activations
from workbench.methods.gptq import Solver
from workbench.methods.stages import FloatLayers, Linear, PreparedLayers
from workbench.model.decoder import Block, Embed, Head
from workbench.model.walk import batches
from workbench.recipe import GPTQ, HEAD

_GRAM_TILE = 192
Finished = Callable[[str], Codes] | None  # the codes of a part that an interrupted run had already rounded


class Stream:
    """The calibration text on its way through one model. `inputs` are batches of [B, T, width] where it has got to."""

    def __init__(self, source: FloatLayers, first: FloatLayers, tokens: Tensor) -> None:
        self.source = source
        self.inputs = list(map(Embed(source.architecture, first), batches(tokens.to(source.device))))

    def enter(self, name: str) -> None:
        self.block = Block(self.source.architecture, name, self.source)
        self.passes = [self.block.steps(x) for x in self.inputs]

    def advance(self) -> tuple[str, ...]:
        """Run up to the block's next linear layers, and return their names. There are none at its end."""
        self.inputs = []  # only the paused passes now hold the old inputs, so each is freed as its pass moves on
        for each in self.passes:
            linears, x = next(each)
            self.inputs.append(x)
        if not linears:
            self.passes = []
        return linears


class QuantizedStream(Stream):
    def __init__(self, source: FloatLayers, prepared: PreparedLayers, tokens: Tensor) -> None:
        super().__init__(source, prepared, tokens)
        assert isinstance(prepared.plan.recipe.rounding, GPTQ)
        self.plan, self.options = prepared.plan, prepared.plan.recipe.rounding

    def settle(self, name: str, linears: tuple[str, ...], exact: Stream | None, finished: Finished) -> dict[str, Codes]:
        """Round the layers that the stream has reached, and put them in its block."""
        layers = {f"{name}.{linear}": linear for linear in linears}
        pending = [layer for layer in layers if self.plan.schemes[layer].weights]
        codes = {layer: finished(layer) for layer in pending} if finished else self.round(pending, exact)
        for layer, linear in layers.items():
            weight = codes[layer].dequantize() if layer in codes else self.source.weight(layer)
            rounded = Linear(weight, self.source.bias(layer), self.plan.schemes[layer].activations)
            self.block.set_submodule(linear, rounded)
        return codes

    def round(self, layers: list[str], exact: Stream | None) -> dict[str, Codes]:
        """Round layers that share the current input. Those in one format go through as one matrix."""
        if not layers:
            return {}
        moments = self._moments(self.plan.schemes[layers[0]].activations, exact if self.options.refit else None)
        solver, codes = Solver(*moments, self.options), {}
        for format, members in groupby(layers, lambda layer: self.plan.schemes[layer].weights):
            assert format is not None
            weights = {layer: self.source.weight(layer) for layer in members}
            together, start = solver.quantize(torch.cat(list(weights.values())), format), 0
            for layer, weight in weights.items():
                codes[layer] = together.rows(start, start := start + len(weight))
        return codes

    def _moments(self, activations: Format | None, exact: Stream | None) -> tuple[Tensor, Tensor | None]:
        width = self.inputs[0].shape[-1]
        hessian = self.inputs[0].new_zeros(width, width)
        drift = torch.zeros_like(hessian) if exact else None
        for index, batch in enumerate(self.inputs):
            x = (round_activations(batch, activations) if activations else batch).flatten(0, 1)
            for start in range(0, width, _GRAM_TILE):  # X'X is symmetric, so compute only its upper tiles
                hessian[start : start + _GRAM_TILE, start:].addmm_(x[:, start : start + _GRAM_TILE].T, x[:, start:])
            if exact and drift is not None:
                drift.addmm_((exact.inputs[index].flatten(0, 1) - x).T, x)
        return hessian.triu() + hessian.triu(1).T, drift


class Calibration:
    """Several GPTQ recipes in step, so that they share one pass of the float model."""

    def __init__(self, source: FloatLayers, prepared: list[PreparedLayers], tokens: Tensor) -> None:
        self.source = source
        self.quantized = [QuantizedStream(source, layers, tokens) for layers in prepared]
        self.exact = Stream(source, source, tokens) if any(each.options.refit for each in self.quantized) else None
        self.streams: list[Stream] = [*self.quantized, *([self.exact] if self.exact else [])]

    def block(self, name: str, finished: list[Finished]) -> list[dict[str, Codes]]:
        """Move past one block, and return each recipe's codes for it."""
        for stream in self.streams:
            stream.enter(name)
        results: list[dict[str, Codes]] = [{} for _ in self.quantized]
        while linears := self._advance():
            for codes, stream, done in zip(results, self.quantized, finished, strict=True):
                codes |= stream.settle(name, linears, self.exact, done)
        return results

    def _advance(self) -> tuple[str, ...]:
        for stream in self.streams:
            linears = stream.advance()
        return linears

    def head(self) -> list[dict[str, Codes]]:
        if any(each.plan.own_codes(HEAD) for each in self.quantized):
            norm = Head(self.source.architecture, self.source).norm
            for stream in self.streams:
                stream.inputs = list(map(norm, stream.inputs))
        return [each.round(each.plan.own_codes(HEAD), self.exact) for each in self.quantized]
