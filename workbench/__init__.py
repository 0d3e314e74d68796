"""Quantize a language model, compare the recipes, and export and check the winner."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.base import __version__ as __version__

# OpenMP's threads spin for milliseconds as they wait. On a busy machine, that holds the core that another one needs.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # read when torch is imported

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
    from workbench.api.studyfile import StudyFile
    from workbench.base.errors import UserError
    from workbench.data.prompts import Prompts
    from workbench.data.tasks import Task
    from workbench.data.text import Text
    from workbench.formats import FP8, NF4, Blocks, Codebook, Int, Static
    from workbench.methods.adapters import PEFT, QLoRA
    from workbench.methods.function import Function
    from workbench.methods.gptq import GPTQ
    from workbench.methods.nearest import HQQ, Nearest
    from workbench.methods.rotation import OnlineHadamard, QuaRot, SpinQuant
    from workbench.methods.scaling import AWQ, OutlierScaling, SmoothQuant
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
    "Blocks",
    "Codebook",
    "Export",
    "Function",
    "Int",
    "Nearest",
    "OnlineHadamard",
    "OutlierScaling",
    "Phone",
    "Prompts",
    "QLoRA",
    "QuaRot",
    "Ray",
    "Recipe",
    "SmoothQuant",
    "SpinQuant",
    "Static",
    "Study",
    "StudyFile",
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
    "api.studyfile": ["StudyFile"],
    "base.errors": ["UserError"],
    "data.prompts": ["Prompts"],
    "data.tasks": ["Task"],
    "data.text": ["Text"],
    "formats": ["FP8", "NF4", "Blocks", "Codebook", "Int", "Static"],
    "recipes.recipe": ["PRESETS", "Recipe"],
    "runtimes.adb": ["Phone"],
    "targets.custom": ["Target"],
}


def __getattr__(name: str) -> Any:
    """Names load on first use, which keeps `import workbench` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "methods")
    return getattr(import_module(f"workbench.{home}"), name)


def __dir__() -> list[str]:
    return __all__
