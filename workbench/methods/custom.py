"""Run a researcher's own rounding function or weight transform."""

import pickle
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.base.progress import track
from workbench.methods.calibration import float_inputs, gram
from workbench.methods.codes import Codes, grouped, nearest_levels, range_scales, storable
from workbench.methods.layers import Derived, FloatLayers
from workbench.methods.quantize import round_part
from workbench.methods.storage import StoredCodes
from workbench.recipes.formats import Int
from workbench.recipes.functions import Function
from workbench.recipes.recipe import EMBEDDING, HEAD


class _Caller:
    """Each call has a fresh copy of the function and its own seed, so that the order of the layers does not matter."""

    def __init__(self, function: Function) -> None:
        self.function, self.snapshot = function, function.snapshot

    def __call__(self, weight: Tensor, **offered: Any) -> Any:
        function = self.function
        if self.snapshot is None:
            raise UserError(
                f"The recipe names the function {function.name}, and files hold no code. "
                "Define it, and put it in the recipe again."
            )
        with torch.random.fork_rng(devices=[weight.device] if weight.is_cuda else []):
            torch.manual_seed(zlib.crc32(offered["name"].encode(), function.seed))
            return pickle.loads(self.snapshot)(weight.clone(), **{name: offered[name] for name in function.asks_for})

    def checked(self, value: Any, like: Tensor, what: str, layer: str) -> Tensor:
        problem = f"{self.function.name} should return {what} of shape {list(like.shape)} for {layer}, and gave"
        if not isinstance(value, Tensor):
            raise UserError(f"{problem} a {type(value).__name__}.")
        if value.shape not in (like.shape, like.flatten(1).shape):
            raise UserError(f"{problem} {list(value.shape)}.")
        if not (value := value.detach().to(like).reshape(like.shape)).isfinite().all():
            raise UserError(f"{problem} NaN or infinite values.")
        return value


class Transformed(Derived):
    def __init__(self, base: FloatLayers, function: Function) -> None:
        super().__init__(base)
        self.call = _Caller(function)

    def weight(self, name: str) -> Tensor:
        weight = self.base.weight(name)
        if name in (EMBEDDING, HEAD):
            return weight
        return self.call.checked(self.call(weight, name=name), weight, "weights", name)


@torch.no_grad()
def round_with(
    function: Function, source: FloatLayers, job: StoredCodes, tokens: Tensor | None, description: str
) -> None:
    """The function rounds the blocks' layers. With `tokens`, it can have the Hessian of the float model's inputs."""
    call, plan, blocks = _Caller(function), job.plan, source.architecture.blocks
    inputs = iter(() if tokens is None else float_inputs(source, tokens, description))
    for block in track(blocks, description, "block") if tokens is None else blocks:
        hessians: dict[str, Tensor] = {}
        while tokens is not None and len(hessians) < len(source.architecture.matrices(block)):
            layers, batches = next(inputs)
            hessians |= dict.fromkeys(layers, gram(batches) / tokens.numel())
        if not job.has(block):
            codes = {name: _round(call, source, job, name, hessians.get(name)) for name in plan.own_codes(block)}
            job.save(block, codes.copy)
    for table in (EMBEDDING, HEAD):
        job.save(table, partial(round_part, source, plan, table))


def _round(call: _Caller, source: FloatLayers, job: StoredCodes, layer: str, hessian: Tensor | None) -> Codes:
    format = job.plan.schemes[layer].weights
    assert format is not None
    groups = grouped(source.weight(layer), format)
    scales, zeros = range_scales(groups, format)
    hessian = None if hessian is None else hessian.clone()
    levels = call(groups, scales=scales.clone(), format=format, name=layer, hessian=hessian)
    if isinstance(levels, tuple) and len(levels) == 2:
        levels, chosen = levels[0], call.checked(levels[1], scales, "scales", layer)
        if (chosen < 0).any():
            raise UserError(f"{call.function.name} gave negative scales for {layer}. Put the sign in the codes.")
        scales = storable(chosen, format)
    levels = call.checked(levels, groups, "codes", layer)
    if isinstance(format, Int) and not levels.equal(levels.round()):
        raise UserError(
            f"{call.function.name} gave fractions for {layer}. Return whole codes, such as (weight / scales).round()."
        )
    return Codes.from_levels(format, nearest_levels(levels, torch.ones_like(scales), zeros, format), scales, zeros)
