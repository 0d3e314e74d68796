"""Backends: what each can run, and how a model is lowered to it."""

from workbench.base.errors import UserError, unknown
from workbench.targets.apple import MLX, CoreML
from workbench.targets.qnn import QNN
from workbench.targets.target import Target
from workbench.targets.torchao import TorchAO
from workbench.targets.vulkan import Vulkan
from workbench.targets.xnnpack import XNNPACK

TARGETS = {target.name: target for target in [XNNPACK(), Vulkan(), QNN(), CoreML(), MLX(), TorchAO()]}


def find_target(name: str) -> Target:
    if str(name).lower() == "mps":
        raise UserError("ExecuTorch 1.5 removed its MPS backend. Use mlx for Apple's GPUs, or coreml.")
    if name not in TARGETS:
        raise unknown("target", name, TARGETS)
    return TARGETS[name]
