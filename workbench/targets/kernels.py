"""ExecuTorch's native kernels, which both lowering and running need."""

from importlib import import_module


def load_kernels() -> None:
    """Register the quantized and attention kernels. The runtime must come first."""
    for module in ("extension.pybindings.portable_lib", "kernels.quantized", "extension.llm.custom_ops.custom_ops"):
        import_module(f"executorch.{module}")
