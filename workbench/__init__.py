"""Quantize a language model, compare the recipes, and export and check the winner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.base import __version__ as __version__

if TYPE_CHECKING:
    from workbench.api.benchmark import bench
    from workbench.api.cluster import Ray
    from workbench.api.export import Export
    from workbench.api.housekeeping import list_store, prune_store
    from workbench.api.logs import read_logs
    from workbench.api.plugins import register
    from workbench.api.preview import preview
    from workbench.api.servers import read_vllm, serve_bench
    from workbench.api.study import Study
    from workbench.base.errors import UserError
    from workbench.data.tasks import Task
    from workbench.data.text import Text
    from workbench.recipes.formats import FP8, NF4, Codebook, Int, Static
    from workbench.recipes.functions import Function
    from workbench.recipes.options import (
        AWQ,
        GPTQ,
        HQQ,
        PEFT,
        Nearest,
        OnlineHadamard,
        QLoRA,
        QuaRot,
        SmoothQuant,
        SpinQuant,
    )
    from workbench.recipes.recipe import PRESETS, Recipe
    from workbench.runtimes.adb import Phone
    from workbench.targets.custom import Target

__all__ = [
    "AWQ",
    "FP8",
    "GPTQ",
    "HQQ",
    "NF4",
    "PEFT",
    "PRESETS",
    "Codebook",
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
    "Target",
    "Task",
    "Text",
    "UserError",
    "bench",
    "list_store",
    "preview",
    "prune_store",
    "read_logs",
    "read_vllm",
    "register",
    "serve_bench",
]

_HOMES = {
    "api.benchmark": ["bench"],
    "api.cluster": ["Ray"],
    "api.export": ["Export"],
    "api.housekeeping": ["list_store", "prune_store"],
    "api.logs": ["read_logs"],
    "api.plugins": ["register"],
    "api.preview": ["preview"],
    "api.servers": ["read_vllm", "serve_bench"],
    "api.study": ["Study"],
    "base.errors": ["UserError"],
    "data.tasks": ["Task"],
    "data.text": ["Text"],
    "recipes.formats": ["FP8", "NF4", "Codebook", "Int", "Static"],
    "recipes.functions": ["Function"],
    "recipes.recipe": ["PRESETS", "Recipe"],
    "runtimes.adb": ["Phone"],
    "targets.custom": ["Target"],
}


def __getattr__(name: str) -> Any:
    """Names load on first use, which keeps `import workbench` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "recipes.options")
    return getattr(import_module(f"workbench.{home}"), name)


def __dir__() -> list[str]:
    return __all__
