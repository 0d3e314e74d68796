"""Quantize a language model, compare the recipes, and export and check the winner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.data.text import Text
    from workbench.errors import UserError
    from workbench.export import Export
    from workbench.formats import FP8, Int
    from workbench.recipe import GPTQ, HQQ, PRESETS, Nearest, Recipe
    from workbench.study import Study

__version__ = "0.1.0"
__all__ = ["FP8", "GPTQ", "HQQ", "PRESETS", "Export", "Int", "Nearest", "Recipe", "Study", "Text", "UserError"]

_HOMES = {"Text": "data.text", "UserError": "errors", "Export": "export", "Study": "study"}


def __getattr__(name: str) -> Any:
    """Names load on first use, which keeps `import workbench` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES.get(name, 'recipe')}"), name)


def __dir__() -> list[str]:
    return __all__
