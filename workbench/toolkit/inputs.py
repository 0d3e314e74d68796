"""What reaches each layer on calibration text, and its second moments."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from workbench.base.progress import track
from workbench.model.architecture import HEAD
from workbench.model.protocols import batches
from workbench.model.walk import Routed
from workbench.stages.layers import FloatLayers

_CPU_TILE, _GPU_TILE = 192, 2048
_TOKENS_PER_INPUT, _ENOUGH_PER_INPUT = 0.25, 4


def gram(inputs: Iterable[Tensor]) -> Tensor:
    """X'X, over batches of [..., width]. It is symmetric, so only its upper tiles are computed."""
    total = None
    for batch in inputs:
        x, tile = batch.flatten(0, -2), _CPU_TILE if batch.is_cpu else _GPU_TILE
        total = x.new_zeros(x.shape[1], x.shape[1]) if total is None else total
        for start in range(0, x.shape[1], tile):
            total[start : start + tile, start:].addmm_(x[:, start : start + tile].T, x[:, start:])
    assert total is not None
    for start in range(0, len(total), tile):
        stop = start + tile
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


def distrust(hessian: Tensor, drifts: Iterable[Tensor | None], tokens: int, is_expert: bool) -> None:
    """Few tokens show correlations that are not there, so the rounding then tends to that to nearest."""
    diagonal = hessian.diagonal()
    if not is_expert and tokens >= _ENOUGH_PER_INPUT * len(diagonal):
        return
    diagonal.add_(diagonal + diagonal.mean(), alpha=_TOKENS_PER_INPUT * len(diagonal) / (tokens + 1))
    for drift in drifts:
        if drift is not None:
            drift.mul_(min(1, tokens / len(diagonal)))


def sampled(tokens: Tensor, most: int) -> slice:
    """Evenly spaced windows."""
    return slice(None, None, -(-len(tokens) // most))


def float_inputs(
    source: FloatLayers, tokens: Tensor, description: str
) -> Iterator[tuple[list[str], list[Tensor], Routed | None]]:
    """Each group of linear layers in turn, the head last, with the batches of input that they share."""
    walk = source.network.walk(tokens.to(source.device))
    for _ in track(source.architecture.blocks, description, "block"):
        while layers := walk.advance():
            yield layers, list(walk.inputs()), walk.routed
    walk.enter_head()
    yield [HEAD], list(walk.inputs()), None
