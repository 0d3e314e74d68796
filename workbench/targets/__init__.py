"""Backends: what each can run, and how a model is lowered to it."""

from inspect import isabstract

from workbench.base import plugins
from workbench.base.errors import UserError, unknown
from workbench.targets.custom import Target as CustomTarget
from workbench.targets.executorch.apple import MLX, CoreML
from workbench.targets.executorch.qnn import QNN
from workbench.targets.executorch.vulkan import Vulkan
from workbench.targets.executorch.xnnpack import XNNPACK
from workbench.targets.target import Target
from workbench.targets.torchao import TorchAO

TARGETS = {target.name: target for target in [XNNPACK(), Vulkan(), QNN(), CoreML(), MLX(), TorchAO()]}


def find_target(name: str) -> Target:
    if str(name).lower() == "mps":
        raise UserError("ExecuTorch 1.5 removed its MPS backend. Use mlx for Apple's GPUs, or coreml.")
    if name in TARGETS:
        return TARGETS[name]
    if (added := plugins.find("targets", name)) is None:
        raise unknown("target", name, [*TARGETS, *plugins.names("targets")])
    if not (
        isinstance(added, type) and issubclass(added, CustomTarget) and added.name == name and not isabstract(added)
    ):
        raise UserError(f"The target {name!r} must be a subclass of wb.Target that has this name and a `save`.")
    return added()
