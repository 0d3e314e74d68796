"""How this machine multiplies matrices, and how fast."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_CPU = torch.cpu.get_capabilities()
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f")
# oneDNN keeps a kernel for each shape, and a thousand of those pin gigabytes of heap. So rows are padded.
_FEW_ROWS, _ROW_STEP = 8, 64
_LEAST_WEIGHTS, _LEAST_PRODUCTS = 2**21, 2**27  # below both, the detour costs more than it saves


class _InOneDNN(TorchDispatchMode):
    """A mode, because torchao's tensors do their own rounding and only then multiply."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first product would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not (types or kwargs):
            *bias, x, transposed = args
            if (rows := len(x)) > _FEW_ROWS and rows % _ROW_STEP:
                x = F.pad(x, (0, 0, 0, -rows % _ROW_STEP))
            return torch.ops.mkldnn._linear_pointwise(x, transposed.T, next(iter(bias), None), "none", [], "")[:rows]
        return func(*args, **kwargs or {})


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, in the same precision. On AMD's AVX-512 processors, oneDNN is faster than torch's default, MKL."""
    with _InOneDNN() if _gains(x, weight) else nullcontext():
        return F.linear(x, weight, bias)


def _gains(x: Tensor, weight: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor
    if is_traced or not (_PREFERS_ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return False
    rows = x.shape[:-1].numel()
    if 0 < rows <= _FEW_ROWS:
        return weight.numel() >= _LEAST_WEIGHTS
    return rows >= _ROW_STEP and rows * weight.numel() >= _LEAST_PRODUCTS


@contextmanager
def gpu_products(precision: Literal["tf32", "ieee"]) -> Iterator[None]:
    """TF32 rounds each factor to 11 bits, far finer than any quantizer. It is for calibration and training."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def operations_per_second(device: str) -> float:
    size = 1024 if device == "cpu" else 8192
    matrix, times = torch.ones(size, size, device=device), []
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
