"""One file or folder for each method, with its settings and its algorithm. `recipes/method.py` has their duties."""

from collections.abc import Mapping
from typing import Any

from workbench.base import plugins
from workbench.base.errors import unknown
from workbench.methods.adapters import PEFT, QLoRA
from workbench.methods.function import Function
from workbench.methods.gptq import GPTQ
from workbench.methods.nearest import HQQ, Nearest
from workbench.methods.rotation import OnlineHadamard, QuaRot, SpinQuant
from workbench.methods.scaling import AWQ, OutlierScaling, SmoothQuant
from workbench.recipes.method import Method, Rounding

_CLASSES: list[type[Method]] = [Nearest, HQQ, GPTQ, Function, SpinQuant, QuaRot, OnlineHadamard]
_CLASSES += [AWQ, SmoothQuant, OutlierScaling, QLoRA, PEFT]
METHODS: dict[str, type[Method]] = {each.model_fields["method"].default: each for each in _CLASSES}


def parse_method(field: str, kind: type[Method], value: Any) -> Any:
    """Lets a file write `"gptq"` or `{method = "gptq", refit = 1}`, and "none" for no method."""
    known = {name: each for name, each in METHODS.items() if issubclass(each, kind)}
    if (takes_functions := issubclass(Function, kind)) and callable(value) and not isinstance(value, type):
        return Function(value)
    if not isinstance(value, str | Mapping):
        return value
    options: dict[str, Any] = {"method": value} if isinstance(value, str) else dict(value)
    name = str(options.pop("method", "")).lower()
    if name == "none" and kind is not Rounding:
        return None
    if name in known:
        return known[name](**options)
    if takes_functions and plugins.find("methods", name):
        return Function.of_plugin(name, options)
    raise unknown(f"{field} method", name, [*known, *(plugins.names("methods") if takes_functions else [])])
