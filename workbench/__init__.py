"""Quantize a language model, compare the recipes, and export and check the winner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.benchmark import bench
    from workbench.cluster import Ray
    from workbench.data.tasks import Task
    from workbench.data.text import Text
    from workbench.errors import UserError
    from workbench.export import Export
    from workbench.formats import FP8, NF4, Int, Static
    from workbench.functions import Function
    from workbench.logs import read_logs
    from workbench.options import AWQ, GPTQ, HQQ, PEFT, Nearest, OnlineHadamard, QLoRA, QuaRot, SmoothQuant, SpinQuant
    from workbench.recipe import PRESETS, Recipe
    from workbench.runtimes.adb import Phone
    from workbench.servers import read_vllm, serve_bench
    from workbench.study import Study

__version__ = "0.1.0"
__all__ = [
    "AWQ",
    "FP8",
    "GPTQ",
    "HQQ",
    "NF4",
    "PEFT",
    "PRESETS",
    "Export",
    "Function",
    "Int",
    "Nearest",
    "OnlineHadamard",
    "Phone",
    "QLoRA",
    "QuaRot",
    "Ray",
    "Recipe",
    "SmoothQuant",
    "SpinQuant",
    "Static",
    "Study",
    "Task",
    "Text",
    "UserError",
    "bench",
    "read_logs",
    "read_vllm",
    "serve_bench",
]

_HOMES = {"Text": "data.text", "UserError": "errors", "Export": "export", "Study": "study", "Phone": "runtimes.adb"}
_HOMES |= dict.fromkeys(["FP8", "NF4", "Int", "Static"], "formats") | {"PRESETS": "recipe", "Recipe": "recipe"}
_HOMES |= {"Task": "data.tasks", "Function": "functions", "bench": "benchmark", "read_logs": "logs"}
_HOMES |= {"Ray": "cluster", "read_vllm": "servers", "serve_bench": "servers"}


def __getattr__(name: str) -> Any:
    """Names load on first use, which keeps `import workbench` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES.get(name, 'options')}"), name)


def __dir__() -> list[str]:
    return __all__
