"""Backends: what each can run, and how a model is lowered to it."""

from inspect import isabstract

from workbench.base import plugins
from workbench.base.errors import UserError, unknown
from workbench.targets.checkpoints.compressed import CompressedTensors
from workbench.targets.checkpoints.mlx_lm import MLXLM
from workbench.targets.custom import Target as CustomTarget
from workbench.targets.executorch.apple import MLX, CoreML
from workbench.targets.executorch.qnn import QNN
from workbench.targets.executorch.vulkan import Vulkan
from workbench.targets.executorch.xnnpack import XNNPACK
from workbench.targets.gguf import GGUF
from workbench.targets.target import Target
from workbench.targets.torchao import TorchAO

_CLASSES = XNNPACK, Vulkan, QNN, CoreML, MLX, GGUF, CompressedTensors, MLXLM, TorchAO
TARGETS: dict[str, Target] = {each.name: each() for each in _CLASSES}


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


def own_formats(name: str | None) -> str | None:
    """The name, if `auto` has formats for that target. Other targets take what it gives for XNNPACK."""
    return name if name and type(find_target(name)).formats_of_auto is not Target.formats_of_auto else None
