"""Carry calibration text through the float and the quantized model side by side, and round each layer on the way."""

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


class Calibration:
    """The two models' hidden states, as batches of [B, T, D], at the entrance of the next part."""

    def __init__(self, source: FloatLayers, prepared: PreparedLayers, tokens: Tensor, options: GPTQ) -> None:
        self.source, self.plan, self.options = source, prepared.plan, options
        self.architecture = source.architecture
        inputs = batches(tokens.to(source.device))
        self.quantized = list(map(Embed(self.architecture, prepared), inputs))
        self.exact = list(map(Embed(self.architecture, source), inputs)) if options.refit else []

    def block(self, name: str, finished: Callable[[str], Codes] | None = None) -> dict[str, Codes]:
        """Round one block and move past it. An interrupted run passes the `finished` codes, to catch up."""
        block, reference = Block(self.architecture, name, self.source), Block(self.architecture, name, self.source)
        # Only the paused passes hold the hidden states, so each is freed as its pass moves on.
        passes, exact_passes = [block.steps(x) for x in self.quantized], [reference.steps(x) for x in self.exact]
        codes: dict[str, Codes] = {}
        while True:
            self.quantized, self.exact = [], []
            for each in passes:
                linears, x = next(each)
                self.quantized.append(x)
            self.exact = [next(each).input for each in exact_passes]
            if not linears:
                return codes
            layers = [f"{name}.{linear}" for linear in linears]
            pending = [layer for layer in layers if self.plan.schemes[layer].weights]
            codes |= {layer: finished(layer) for layer in pending} if finished else self._round(pending)
            for linear, layer in zip(linears, layers, strict=True):
                weight = codes[layer].dequantize() if layer in codes else self.source.weight(layer)
                block.set_submodule(
                    linear, Linear(weight, self.source.bias(layer), self.plan.schemes[layer].activations)
                )

    def head(self) -> dict[str, Codes]:
        norm = Head(self.architecture, self.source).norm
        self.quantized, self.exact = list(map(norm, self.quantized)), list(map(norm, self.exact))
        return self._round([HEAD])

    def _round(self, layers: list[str]) -> dict[str, Codes]:
        """Round layers that share the current input. Those in one format go through as one matrix."""
        if not layers:
            return {}
        solver = Solver(*self._moments(self.plan.schemes[layers[0]].activations), self.options)
        codes = {}
        for format, members in groupby(layers, lambda layer: self.plan.schemes[layer].weights):
            assert format is not None
            weights = {layer: self.source.weight(layer) for layer in members}
            together, start = solver.quantize(torch.cat(list(weights.values())), format), 0
            for layer, weight in weights.items():
                codes[layer] = together.rows(start, start := start + len(weight))
        return codes

    def _moments(self, activations: Format | None) -> tuple[Tensor, Tensor | None]:
        width = self.quantized[0].shape[-1]
        hessian = self.quantized[0].new_zeros(width, width)
        drift = torch.zeros_like(hessian) if self.exact else None
        for index, batch in enumerate(self.quantized):
            x = (round_activations(batch, activations) if activations else batch).flatten(0, 1)
            for start in range(0, width, _GRAM_TILE):  # X'X is symmetric, so compute only its upper tiles
                hessian[start : start + _GRAM_TILE, start:].addmm_(x[:, start : start + _GRAM_TILE].T, x[:, start:])
            if drift is not None:
                drift.addmm_((self.exact[index].flatten(0, 1) - x).T, x)
        return hessian.triu() + hessian.triu(1).T, drift
