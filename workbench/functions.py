"""A researcher's own function, as a value that a recipe can hold and the store can key."""

import hashlib
import inspect
import io
import pickle
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

import cloudpickle
from pydantic import Field

from workbench.errors import UserError, first_line
from workbench.values import Value

_SNAPSHOTS: dict[str, bytes] = {}  # by fingerprint. They stay in memory: no file ever holds code.


class Function(Value):
    """A function as it is now, with the variables and helpers that it uses. Later changes to them do not reach it.

    `asks_for` are its parameters after the first. `seed` starts torch's random numbers.
    """

    method: Literal["function"] = "function"
    name: str
    fingerprint: str
    asks_for: tuple[str, ...] = ()
    seed: int = Field(default=0, ge=0, lt=2**32)

    def __init__(self, function: Callable[..., Any] | None = None, /, **fields: Any) -> None:
        super().__init__(**({} if function is None else _capture(function)) | fields)

    @property
    def snapshot(self) -> bytes | None:
        """None for one that was read from a file, until the same function is wrapped in this process."""
        return _SNAPSHOTS.get(self.fingerprint)


def _capture(function: Callable[..., Any]) -> dict[str, Any]:
    name = getattr(function, "__name__", type(function).__name__)
    before = cloudpickle.list_registry_pickle_by_value()
    try:
        _, *others = inspect.signature(function).parameters.values()
        fingerprinter = _Fingerprinter(content := io.BytesIO())
        fingerprinter.dump(function)
        fingerprinter.dump(sorted(fingerprinter.libraries))
        fingerprint = hashlib.sha256(content.getvalue()).hexdigest()[:32]
        _SNAPSHOTS[fingerprint] = cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot use {name} ({first_line(error)}). Give a function of the weight that uses only plain values, "
            "tensors and other functions."
        ) from None
    finally:
        for module in cloudpickle.list_registry_pickle_by_value() - before:
            cloudpickle.unregister_pickle_by_value(sys.modules[module])
    needed = [
        each
        for each in others
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return {"name": name, "fingerprint": fingerprint, "asks_for": tuple(each.name for each in needed)}


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between equal functions: where they were typed, and where their tensors lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.libraries: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars),)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return tuple, ((str(value.dtype), tuple(value.shape), hashlib.sha256(data).digest()),)
        if isinstance(value, FunctionType | type | ModuleType):
            self._meet(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__))
        return super().reducer_override(value)

    def _meet(self, module: ModuleType | None) -> None:
        """An installed library counts by its version, and the user's own module by its code."""
        if module is None or module.__name__ == "__main__":
            return
        package, file = module.__name__.partition(".")[0], Path(getattr(module, "__file__", None) or "")
        is_installed = {"site-packages", "dist-packages"} & set(file.parts) or package in ("workbench", "torch")
        if is_installed or not file.is_absolute() or file.is_relative_to(sysconfig.get_path("stdlib")):
            self.libraries.add(f"{package} {getattr(sys.modules.get(package), '__version__', '')}")
        else:
            cloudpickle.register_pickle_by_value(module)
