"""Data-parallel training under torchrun. With one process, all of this does nothing."""

import os

import torch
import torch.distributed as dist
from torch import Tensor


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    return dist.get_rank(), dist.get_world_size()


def summed(tensor: Tensor) -> Tensor:
    """Over the processes, in place."""
    if place()[1] > 1:
        dist.all_reduce(tensor)
    return tensor


def in_any(condition: bool) -> bool:
    return bool(summed(torch.tensor(int(condition))))
