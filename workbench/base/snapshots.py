"""A user's function as it is now: a copy that can run later, and a fingerprint that the store can key."""

import dis
import functools
import hashlib
import io
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from workbench.base.errors import UserError, first_line

_CACHED: Any = type(functools.cache(print))
_CAPTURING = threading.RLock()  # cloudpickle has one list, for all threads, of the modules that it copies
SNAPSHOTS: dict[str, bytes] = {}  # by fingerprint. They stay in memory: no file ever holds code.


def take_snapshot(function: Callable[..., Any]) -> tuple[str, str]:
    """Its name, and the fingerprint under which `SNAPSHOTS` now holds it."""
    name = getattr(function, "__name__", type(function).__name__)
    with _CAPTURING:
        before = cloudpickle.list_registry_pickle_by_value()
        try:
            _Copier(snapshot := io.BytesIO()).dump(function)
            fingerprinter = _Fingerprinter(content := io.BytesIO())
            fingerprinter.dump(function)
            fingerprinter.dump(sorted(fingerprinter.libraries))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot use {name} ({first_line(error)}). Give a function that uses only plain values, "
                "tensors and other functions."
            ) from None
        finally:
            for module in cloudpickle.list_registry_pickle_by_value() - before:
                cloudpickle.unregister_pickle_by_value(sys.modules[module])
    fingerprint = hashlib.sha256(content.getvalue()).hexdigest()[:32]
    SNAPSHOTS[fingerprint] = snapshot.getvalue()
    return name, fingerprint


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed library."""
    path = Path(file)
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))


def _is_users(package: str, file: str | None) -> bool:
    """An installed library counts by its version, and the user's own module by its code."""
    return Path(file or "").is_absolute() and not (is_installed(str(file)) or package in ("workbench", "torch"))


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles all of the user's own code by value, so that it loads as a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.libraries: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | ModuleType):
            self._meet(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__))
        if isinstance(value, _CACHED):  # which would go by name
            return functools.cache, (value.__wrapped__,)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and reduced[0].__name__ == "_make_skeleton_class":
            # Without its tracking id. With it, loading would write the old attributes into the user's live class.
            return reduced[0], (*reduced[1][:4], None, *reduced[1][5:]), *reduced[2:]
        return reduced

    def _meet(self, module: ModuleType | None) -> None:
        if module is None or module.__name__ == "__main__":
            return
        package = module.__name__.partition(".")[0]
        if _is_users(package, getattr(module, "__file__", None)):
            cloudpickle.register_pickle_by_value(module)
        else:
            self.libraries.add(_release(package))


class _Fingerprinter(_Copier):
    """Leaves out what differs between equal functions: where they were typed, and where their tensors lie."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.libraries |= set(map(_release, _imported_in(value)))
            constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in value.co_consts]
            return tuple, ((value.co_code, constants, value.co_names, value.co_varnames, value.co_freevars),)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return tuple, ((str(value.dtype), tuple(value.shape), hashlib.sha256(data).digest()),)
        return super().reducer_override(value)


def _imported_in(code: CodeType) -> set[str]:
    """The libraries that a function's body imports."""
    packages = {each.argval.partition(".")[0] for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}
    for package in packages:
        found = find_spec(package) if package else None
        places = [found.origin, *(found.submodule_search_locations or [])] if found else []
        if not package or any(_is_users(package, place) for place in places):
            raise UserError(
                f"{code.co_name} imports {package or 'a module'} in its body, where an edit would go unnoticed. "
                "Import it above the function."
            )
    return packages


@functools.cache
def _release(package: str) -> str:
    if package in sys.stdlib_module_names or package == "workbench":
        return package
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:  # it is installed under another name, which is slow to look up
        return " ".join([package, *map(metadata.version, sorted(metadata.packages_distributions().get(package, [])))])
