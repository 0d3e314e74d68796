"""Keep tensors on a GPU, in their stored types, while a job reads them again and again."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class _Shelf:
    room: float  # bytes
    tensors: dict[Hashable, dict[str, Tensor]] = field(default_factory=dict)


_SHELVES: dict[str, _Shelf] = {}  # by device. Not a context variable: backward passes run in threads of torch's own.


def free_bytes(device: str) -> int:
    if not device.startswith("cuda"):
        return 0  # the CPU's files stay in the system's cache
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


@contextmanager
def resident(device: str, reserved: int = 0) -> Iterator[None]:
    """They may fill half of what is free beyond `reserved` bytes. Those that do not fit are uploaded each time."""
    _SHELVES[device] = _Shelf((free_bytes(device) - reserved) / 2)
    try:
        yield
    finally:
        _SHELVES.pop(device, None)


def uploaded(key: Hashable, read: Callable[[], dict[str, Tensor]], device: str) -> dict[str, Tensor]:
    """What `read` gives, on the device. Do not write to it."""
    shelf = _SHELVES.get(device) or _Shelf(0)
    if key in shelf.tensors:
        return dict(shelf.tensors[key])
    tensors = {name: each.to(device) for name, each in read().items()}
    if (size := sum(each.nbytes for each in tensors.values())) <= shelf.room:
        shelf.tensors[key], shelf.room = dict(tensors), shelf.room - size
    return tensors
