"""Progress: a bar on a terminal, a line that clears itself in a notebook, and an occasional line in a log."""

import os
import sys
from collections.abc import Iterable
from threading import RLock
from typing import Any

from tqdm import tqdm

STYLE = "WORKBENCH_PROGRESS"  # set for kernels that run without a browser, to their parent's `style()`
_SECONDS_BETWEEN_LINES = 30
# By default, any library's first bar makes a semaphore, and a process to watch it, which outlives ours.
tqdm.set_lock(RLock())


def style() -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return os.environ.get(STYLE) or (
        "notebook" if hasattr(shell, "kernel") else "bar" if sys.stderr.isatty() else "log"
    )


class Slot:
    """One place in a cell's output, for what is shown only while it runs. A widget would be saved as an error."""

    _opened: dict[str, tuple[object, Any]] = {}  # noqa: RUF012  # by name: the running cell, and its display

    def __init__(self, name: str) -> None:
        self.name = name

    def show(self, content: dict[str, str]) -> None:
        from IPython.display import display

        cell = sys.modules["IPython"].get_ipython().get_parent()["header"]["msg_id"]
        if (opened := self._opened.get(self.name)) and opened[0] == cell:
            opened[1].update(content, raw=True)
        else:
            self._opened[self.name] = cell, display(content, raw=True, display_id=True)

    def clear(self) -> None:
        if opened := self._opened.get(self.name):
            opened[1].update({"text/plain": ""}, raw=True)


class _InANotebook(tqdm):  # type: ignore[misc]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        Slot("progress").show({"text/plain": str(self)}) if msg is None else Slot("progress").clear()


class _InALog(tqdm):  # type: ignore[misc]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def bar_class(delay: float = 0) -> type:
    """tqdm's, in the style of this place. It shows after `delay` seconds."""
    kind, options = {
        "notebook": (_InANotebook, {"ncols": 100, "ascii": False}),
        "log": (_InALog, {"delay": _SECONDS_BETWEEN_LINES, "mininterval": _SECONDS_BETWEEN_LINES, "ncols": 0}),
    }.get(style(), (tqdm, {}))

    class Bar(kind):  # type: ignore[misc,valid-type]
        monitor_interval = 0  # or each class would start a thread

        def __init__(self, *arguments: Any, name: str | None = None, **given: Any) -> None:  # the hub names its bars
            super().__init__(*arguments, **given | {"leave": False, "mininterval": 0.5, "delay": delay} | options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if not self.delay or self._time() >= self.start_t + self.delay:  # which `refresh` would not wait for
                super().display(msg, pos)

    return Bar


def progress_bar(description: str, unit: str, total: int | None = None, items: Iterable[Any] | None = None) -> Any:
    return bar_class()(items, desc=description, unit=unit, total=total)


def track[Item](items: Iterable[Item], description: str, unit: str, total: int | None = None) -> Iterable[Item]:
    return progress_bar(description, unit, total, items)


def say_in_a_log(text: str) -> None:
    """What a bar's description shows at once elsewhere. In a log, the bar's first line comes late."""
    if style() == "log":
        print(text, file=sys.stderr, flush=True)


def spell_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
