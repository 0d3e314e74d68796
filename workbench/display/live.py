"""A loss curve that redraws itself in a notebook while training runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from workbench.base.progress import Slot, style
from workbench.display import plots
from workbench.display.blocks import Picture

_SECONDS_BETWEEN_DRAWS = 5


@contextmanager
def live_curve(unit: str) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Yields a function to call with the history so far. Outside a live notebook, the progress bar has the loss."""
    if style() != "notebook":
        yield lambda rows: None
        return
    slot, drawn = Slot("curve"), -float("inf")

    def draw(rows: list[dict[str, Any]]) -> None:
        nonlocal drawn
        if time.monotonic() - drawn >= _SECONDS_BETWEEN_DRAWS:
            picture = Picture(lambda ax: plots.learning(rows, unit, ax), "Loss by step", (7.5, 2.6))
            slot.show({"text/html": picture.html()})
            drawn = time.monotonic()

    try:
        yield draw
    finally:
        slot.clear()
