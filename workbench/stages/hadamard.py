"""Orthogonal matrices that spread each channel over many."""

from functools import cache

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

_DENSE = 128  # a larger transform is the Kronecker product of two smaller ones


@cache
def hadamard_matrix(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Sylvester's, for a power of two. It is symmetric, and its own inverse."""
    return torch.tensor(hadamard(size) / size**0.5, dtype=torch.float32, device=device)


def block_hadamard(x: Tensor, block: int) -> Tensor:
    """Transform each run of `block` values on the last axis."""
    inner = min(block, _DENSE)
    mixed = x.reshape(-1, inner) @ hadamard_matrix(inner, x.device)
    if block > inner:
        mixed = hadamard_matrix(block // inner, x.device) @ mixed.view(-1, block // inner, inner)
    return mixed.view(x.shape)


class Hadamard(nn.Module):
    def __init__(self, block: int) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return block_hadamard(x, self.block)


def flat_orthogonal(size: int, generator: torch.Generator) -> Tensor:
    """A Hadamard matrix with random signs. The Hartley transform, which is nearly as flat, covers any odd factor."""
    odd = size // (size & -size)
    angles = torch.outer(torch.arange(odd), torch.arange(odd)).remainder(odd).double() * (2 * torch.pi / odd)
    hartley = ((angles.cos() + angles.sin()) / odd**0.5).float()
    signs = torch.randint(2, (size, 1), generator=generator) * 2 - 1
    return signs * torch.kron(hartley, hadamard_matrix(size // odd))


def random_orthogonal(size: int, generator: torch.Generator) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(size, size, dtype=torch.float64), generator=generator).float()
