"""How fast this machine multiplies matrices."""

import time

import torch


def operations_per_second(device: str) -> float:
    size = 1024 if device == "cpu" else 8192
    matrix, times = torch.ones(size, size, device=device), []
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
