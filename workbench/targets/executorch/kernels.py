"""ExecuTorch's native runtime and kernels, which both lowering and running need."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any


@cache
def start_runtime() -> Any:
    """The binding itself. Its public wrapper imports the whole compiler, which triples the time to start."""
    import torch

    runtime = import_module("executorch.extension.pybindings._C")
    import_module("executorch.kernels.quantized")
    (attention,) = Path(str(runtime.__file__)).parents[1].glob("llm/custom_ops/*custom_ops_aot_lib.*")
    torch.ops.load_library(attention)
    return runtime


def load_program(program: Path, weights: Path | None = None, trace: bool = False) -> Any:
    runtime = start_runtime()
    checks = runtime.Verification.InternalConsistency
    return runtime._load_program(str(program), trace, 0, checks, weights and str(weights))


def load_kernels() -> None:
    """Also the shape rules with which the attention kernels are traced."""
    start_runtime()
    import_module("executorch.extension.llm.custom_ops.custom_ops")
