"""Run a researcher's own rounding function or weight transform."""

import pickle
import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.base.progress import track
from workbench.formats import Format, Int
from workbench.formats.codes import Codes, centred, grouped, nearest_levels, range_scales, storable
from workbench.methods.function import Function
from workbench.methods.function.outside import call_watched
from workbench.methods.nearest import round_part
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.stages.layers import Derived, FloatLayers
from workbench.stages.storage import StoredCodes
from workbench.toolkit.inputs import distrust, float_inputs, gram

_CALLING = threading.RLock()  # all threads share the global random numbers
_REPEATS: set[tuple[str, str]] = set()  # the functions, each with a kind of layer, that gave the same result twice
_NOISE = 0.01  # the share of values that may differ, since the last bits of threaded arithmetic do


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global random numbers of torch, numpy and Python, and puts the user's own back afterwards."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for start in (torch.manual_seed, random.seed, np.random.seed):
                start(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _random_state(device: torch.device) -> tuple[Any, ...]:
    of_torch = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, words, *position = np.random.get_state()
    return [each.numpy().tobytes() for each in of_torch], random.getstate(), np.asarray(words).tobytes(), position


def _share_that_differs(first: Any, second: Any) -> float:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return max(map(_share_that_differs, first, second), default=0)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return 0  # `checked` says what is wrong with it
    return 1 - float(first.float().isclose(second.float(), rtol=1e-3, equal_nan=True).double().mean())


class _Caller:
    """Each call has a fresh copy of the function and its own seed, so that the order of the layers does not matter."""

    def __init__(self, function: Function) -> None:
        self.function, self.snapshot = function, function.snapshot

    def __call__(self, weight: Tensor, **offered: Any) -> Any:
        """A second call shows a generator with no seed, or another thread that draws from the global ones."""
        name, layer = self.function.name, offered["name"]
        kind = self.function.fingerprint, layer.rpartition(".")[2]
        result, drawn = self._once(weight, offered)
        if drawn or kind not in _REPEATS:
            again, drawn_again = self._once(weight, offered)
            if _share_that_differs(result, again) > (_NOISE if drawn == drawn_again else 0):
                raise UserError(
                    f"{name} gave two different results for {layer}. Seed any generator that it makes. If other "
                    "threads draw random numbers meanwhile, give it its own, as in torch.Generator().manual_seed(0)."
                )
            _REPEATS.add(kind)
        return result

    @torch.no_grad()
    def _once(self, weight: Tensor, offered: dict[str, Any]) -> tuple[Any, object]:
        """The result, and the state of the global random numbers if any were drawn."""
        function = self.function
        if self.snapshot is None:
            raise UserError(
                f"The recipe names the function {function.name}, and files hold no code. "
                "Define it, and put it in the recipe again."
            )
        asked = {name: offered[name] for name in function.asks_for}
        asked |= {name: value.clone() for name, value in asked.items() if isinstance(value, Tensor)}
        with _CALLING, _seeded(zlib.crc32(offered["name"].encode(), function.seed), weight.device):
            before = _random_state(weight.device)
            result = call_watched(function.name, pickle.loads(self.snapshot), weight.clone(), **asked)
            return result, None if (after := _random_state(weight.device)) == before else after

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
        if name in (EMBEDDING, HEAD) or name not in self.architecture.matrices(part_of(name)):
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
            layers, batches, routed = next(inputs)
            hessian = gram(batches) / tokens.numel()
            if routed:
                distrust(hessian, (), len(routed.tokens), is_expert=True)
            hessians |= dict.fromkeys(layers, hessian if hessian.any() else torch.eye(len(hessian)).to(hessian))
        if not job.has(block):
            codes, moved = {}, {}
            for name in plan.own_codes(block):
                codes[name], moved[name] = _round(call, source, job, name, hessians.get(name))
            job.save(block, codes.copy, moved)
    for table in (EMBEDDING, HEAD):
        job.save(table, partial(round_part, source, plan, table))


def _round(
    call: _Caller, source: FloatLayers, job: StoredCodes, layer: str, hessian: Tensor | None
) -> tuple[Codes, int]:
    """The layer's codes, and how many of the function's had to be moved to the nearest that the format has."""
    format = job.plan.schemes[layer].weights
    assert format is not None
    groups = grouped(source.weight(layer), format)
    scales, zeros = range_scales(groups, format)
    levels = call(groups, scales=scales, format=format, name=layer, hessian=hessian)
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
    held = nearest_levels(levels, torch.ones_like(scales), zeros, format)
    moved = (levels - centred(held, zeros)).abs()
    # Rounding can end one step outside, and narrower scales leave weights further out. Other codes are a mistake.
    is_stray = _is_outside(levels, zeros, format) & (moved > 1) & ((levels - groups / scales).abs() > 1)
    if is_stray.any():
        low, high = format.limits
        where = f"{low} to {high}" + ("" if zeros is None else ", less each group's zero point")
        raise UserError(
            f"{call.function.name} gave the code {float(levels[is_stray][0]):g} for {layer}, and {format} holds "
            f"{where}. Return codes near weight / scales, or clamp them in the function."
        )
    return Codes.from_levels(format, held, scales, zeros), int(moved.count_nonzero())


def _is_outside(levels: Tensor, zeros: Tensor | None, format: Format) -> Tensor:
    stored = levels if zeros is None else levels + zeros
    return stored != stored.clamp(*format.limits)
