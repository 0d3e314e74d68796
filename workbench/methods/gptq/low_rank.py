"""Fit an adapter to a layer's rounding error, at once, so that later layers do not make up for that error too."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.formats.codes import Codes
from workbench.methods.gptq.solver import Solver
from workbench.methods.gptq.two_sided import shrunk


def with_adapter(codes: Codes, wanted: Tensor, solver: Solver, covariances: Tensor, rank: int) -> Codes:
    """With "A" and "B" in `nested`, for which the codes plus BA cost the least KL, to second order.

    That is a truncated SVD, once the error is weighted by the inputs on one side and by the gradients on the other.
    """
    roots, runs = torch.linalg.cholesky(shrunk(covariances)), covariances.shape[:2]
    error = (roots.mT @ (wanted - codes.dequantize()).unflatten(0, runs)).flatten(0, 1)
    leading = _leading_columns(solver.whitened(error), rank)  # [out, rank]
    first = leading.T @ error
    second = torch.linalg.solve_triangular(roots.mT, leading.unflatten(0, runs), upper=True).flatten(0, 1)
    lengths = first.norm(dim=1, keepdim=True).clamp(min=1e-30)  # training expects A's rows to have length 1
    return replace(codes, nested=codes.nested | {"A": first / lengths, "B": second * lengths.T})


def _leading_columns(matrix: Tensor, count: int) -> Tensor:
    """The first left singular vectors, from the smaller of its two Gram matrices. Zeros fill up a short list."""
    matrix = matrix / matrix.abs().amax().clamp(min=1e-30)
    if len(matrix) <= matrix.shape[1]:
        vectors = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -count:]
    else:
        vectors = torch.linalg.qr(matrix @ torch.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -count:]).Q
    return torch.nn.functional.pad(vectors, (0, count - vectors.shape[1]))
