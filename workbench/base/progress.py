"""Progress bars: widgets in a notebook, and standard error elsewhere."""

import os
from collections.abc import Iterable
from threading import RLock
from typing import Any

import tqdm as bars

TEXT_ONLY = "WORKBENCH_TEXT_PROGRESS"  # set for kernels that run without a browser
# By default, any library's first bar makes a semaphore, and a process to watch it, which outlives ours.
bars.tqdm.set_lock(RLock())


def progress_bar(description: str, unit: str, total: int | None = None, items: Iterable[Any] | None = None) -> Any:
    if os.environ.get(TEXT_ONLY):
        from tqdm import tqdm
    else:
        from tqdm.auto import tqdm

    return tqdm(items, desc=description, unit=unit, total=total, leave=False, mininterval=0.5)


def track[Item](items: Iterable[Item], description: str, unit: str, total: int | None = None) -> Iterable[Item]:
    return progress_bar(description, unit, total, items)


def spell_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
