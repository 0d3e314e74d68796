"""A researcher's own function, as a rounding method or a transform of the weights. `calling.py` runs it."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from workbench.base import plugins
from workbench.base.errors import UserError, first_line
from workbench.base.snapshots import SNAPSHOTS, take_snapshot
from workbench.base.values import Seed
from workbench.formats import NF4, Blocks
from workbench.recipes.method import Rounding

if TYPE_CHECKING:
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes
    from workbench.toolkit.workspace import Step, Workspace

OFFERED = {"rounding": ("scales", "format", "name", "hessian"), "transform": ("name",)}  # as parameters


class Function(Rounding):
    """A function as it is now, with the variables and helpers that it uses. Later changes to them do not reach it.

    `asks_for` are its parameters after the first. `seed` starts the random numbers of torch, numpy and Python.
    """

    method: Literal["function"] = "function"
    name: str
    fingerprint: str
    asks_for: tuple[str, ...] = ()
    seed: Seed = 0
    plugin_settings: str | None = None  # as JSON, if it is a registered method, which can then be made again

    def __init__(self, function: Callable[..., Any] | None = None, /, **fields: Any) -> None:
        super().__init__(**({} if function is None else _describe(function)) | fields)

    @classmethod
    def of_plugin(cls, name: str, settings: dict[str, Any]) -> Function:
        """A class takes the settings when it is created, and a function by keyword."""
        added = plugins.find("methods", name)
        try:
            function = added(**settings) if isinstance(added, type) else functools.partial(added, **settings)
            inspect.signature(function)
            return cls(function, name=name, plugin_settings=json.dumps(settings, sort_keys=True))
        except (TypeError, ValueError) as error:
            raise UserError(f"The method {name!r} cannot take the settings {settings}: {first_line(error)}.") from None

    @property
    def snapshot(self) -> bytes | None:
        """None for one that was read from a file, until the same function is wrapped in this process."""
        if self.fingerprint not in SNAPSHOTS and self.plugin_settings and plugins.find("methods", self.name):
            Function.of_plugin(self.name, json.loads(self.plugin_settings))
        return SNAPSHOTS.get(self.fingerprint)

    @property
    def reads_text(self) -> bool:
        return "hessian" in self.asks_for

    def check(self, plan: Plan) -> None:
        for weights in (weights for weights, _ in plan.schemes.values() if isinstance(weights, NF4 | Blocks)):
            raise UserError(
                f"The scales of {str(weights).upper()} have rules of their own, so a function cannot choose them. "
                "Use a wb.Codebook."
            )

    def fill(self, work: Workspace, basis: Step[FloatLayers], jobs: list[StoredCodes], description: str) -> None:
        from workbench.methods.function.calling import round_with

        round_with(self, basis.get(), jobs[0], work.tokens() if self.reads_text else None, description)

    def remarks(self, work: Workspace, rounded: Step[StoredCodes]) -> list[str]:
        count = work.store.json("moved codes", rounded.key, lambda: rounded.get().count_moved())
        moved = f"{count:,} of the rounding function's codes are not in the format, and became the nearest that are."
        return [moved] if count else []


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    name, fingerprint = take_snapshot(function)
    try:
        _, *others = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot use {name} ({first_line(error)}). Give a function of the weight.") from None
    return {
        "name": name,
        "fingerprint": fingerprint,
        "asks_for": tuple(each.name for each in filter(_is_asked, others)),
    }


def _is_asked(parameter: inspect.Parameter) -> bool:
    """A default stands, unless it is only a blank for something that we offer."""
    default = parameter.default
    if default is parameter.empty:
        return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.name in OFFERED["rounding"] and isinstance(default, str | None) and not default
