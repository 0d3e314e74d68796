"""A loss curve that redraws itself in a notebook while training runs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from workbench.base.progress import TEXT_ONLY
from workbench.display import plots
from workbench.display.blocks import Picture

_SECONDS_BETWEEN_DRAWS = 5


@contextmanager
def live_curve(unit: str) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Yields a function to call with the history so far. Outside a live notebook, the progress bar has the loss."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel") or os.environ.get(TEXT_ONLY):
        yield lambda rows: None
        return
    from IPython.display import display
    from ipywidgets import HTML

    widget, drawn = HTML(), -float("inf")

    def draw(rows: list[dict[str, Any]]) -> None:
        nonlocal drawn
        if time.monotonic() - drawn >= _SECONDS_BETWEEN_DRAWS:
            widget.value = Picture(lambda ax: plots.learning(rows, unit, ax), "Loss by step", (7.5, 2.6)).html()
            drawn = time.monotonic()

    display(widget)
    try:
        yield draw
    finally:
        widget.close()
