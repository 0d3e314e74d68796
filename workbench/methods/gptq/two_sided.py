"""Pass rounding errors between a layer's outputs too, as in YAQA (arXiv 2505.22988).

Where the gradients at two outputs are correlated, an error in one row of weights can be undone in the other. So the
rows are rounded in turns, and those that are left make up for each turn's errors, as GPTQ's columns do.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.formats.codes import Codes

_TURNS = 16  # more would gain little, and each is a loop over the columns
_SHRINKAGE, _DAMPING = 0.3, 0.01  # gradients are heavy-tailed, so their correlations are uncertain


def round_in_turns(weight: Tensor, covariances: Tensor, quantize: Callable[[Tensor], Codes]) -> Codes:
    """`covariances` [runs, size, size] are those of the gradients, within each run of outputs."""
    runs, size, _ = covariances.shape
    order = covariances.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    upper = _inverse_factors(covariances.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2))
    rows = order + size * torch.arange(runs, device=order.device)[:, None]
    left, pieces, step = weight[rows], [], -(-size // _TURNS)  # [runs, size, in]
    for start in range(0, size, step):
        turn, later = slice(start, start + step), slice(start + step, None)
        pieces.append(quantize(left[:, turn].flatten(0, 1)))
        errors = left[:, turn] - pieces[-1].dequantize().unflatten(0, (runs, -1))
        shares = torch.linalg.solve_triangular(upper[:, turn, turn], upper[:, turn, later], upper=True)
        left[:, later] -= shares.mT @ errors
    rounded = torch.cat([each.flatten() for each in rows.split(step, 1)])
    return Codes.concatenate(pieces).select(rounded.argsort())


def shrunk(covariances: Tensor) -> Tensor:
    """Each run's, towards its diagonal."""
    variances = covariances.diagonal(dim1=1, dim2=2)
    mean = variances.mean(1, keepdim=True)
    added = _SHRINKAGE * variances + _DAMPING * mean + (mean == 0)  # the loss may ignore a whole run
    return (1 - _SHRINKAGE) * covariances + added.diag_embed()


def _inverse_factors(covariances: Tensor) -> Tensor:
    """Upper triangular U, for which U'U is the inverse of each, up to a factor."""
    trusted = shrunk(covariances)
    return torch.linalg.cholesky(torch.linalg.inv(trusted / trusted.amax((1, 2), keepdim=True)), upper=True)
