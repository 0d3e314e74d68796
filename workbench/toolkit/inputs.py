"""What reaches each layer on calibration text, and its second moments."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from workbench.base.progress import track
from workbench.model.architecture import HEAD
from workbench.model.protocols import batches
from workbench.model.walk import Routed
from workbench.stages.layers import FloatLayers

_GRAM_TILE, _TOKENS_PER_INPUT = 192, 0.25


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
    for _ in track(source.architecture.blocks, description, "block"):
        while layers := walk.advance():
            yield layers, list(walk.inputs()), walk.routed
    walk.enter_head()
    yield [HEAD], list(walk.inputs()), None
