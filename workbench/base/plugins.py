"""Formats, methods and targets from outside this package: registered in this process, or named by an entry point."""

from importlib import metadata
from typing import Any, Literal

from workbench.base.errors import UserError, first_line

Kind = Literal["formats", "methods", "targets"]
REGISTERED: dict[Kind, dict[str, Any]] = {"formats": {}, "methods": {}, "targets": {}}


def names(kind: Kind) -> list[str]:
    return sorted({*REGISTERED[kind], *metadata.entry_points(group=f"workbench.{kind}").names})


def find(kind: Kind, name: str) -> Any:
    """None if there is none. A package is imported only when its entry point is asked for."""
    if name in REGISTERED[kind]:
        return REGISTERED[kind][name]
    for entry in metadata.entry_points(group=f"workbench.{kind}", name=name):
        try:
            return entry.load()
        except Exception as error:  # another package's import
            raise UserError(
                f"{name!r} cannot be loaded from {entry.value}: {first_line(error)}. Install it again."
            ) from error
    return None
