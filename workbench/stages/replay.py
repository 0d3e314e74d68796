"""Run hundreds of tiny kernels as one CUDA graph. Launching each from Python takes longer than running it."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from threading import get_ident
from typing import Any

import torch
from torch import Tensor


def replay(function: Callable[..., Any], setting: Hashable, *tensors: Tensor) -> Any:
    """`function(setting, *tensors)`, on copies of the tensors. What it gives holds only until the next call."""
    like = tuple((each.shape, each.dtype) for each in tensors)
    graph, inputs, outputs = _record(function, setting, like, tensors[0].device, get_ident())
    for held, given in zip(inputs, tensors, strict=True):
        held.copy_(given)
    graph.replay()
    return outputs


def forget_graphs() -> None:
    """Each holds memory of its own."""
    _record.cache_clear()


@lru_cache(maxsize=32)
def _record(
    function: Callable[..., Any],
    setting: Hashable,
    like: tuple[tuple[torch.Size, torch.dtype], ...],
    device: torch.device,
    _thread: int,  # each has its own buffers
) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
    graph, inputs = torch.cuda.CUDAGraph(), [torch.ones(shape, dtype=dtype, device=device) for shape, dtype in like]
    function(setting, *inputs)  # kernels are loaded on first use, which a recording does not allow
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        outputs = function(setting, *inputs)
    return graph, inputs, outputs
