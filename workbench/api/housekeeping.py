"""What a store holds, and making it smaller."""

import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from workbench.base.arguments import checked
from workbench.base.entries import UNFINISHED, lock_of, own_files, read_record, remove
from workbench.base.errors import UserError, unknown
from workbench.base.files import stamp
from workbench.base.store import FORMAT, Store
from workbench.base.values import Row
from workbench.display.blocks import Block, Lead, Table
from workbench.display.views import Rows

_NAME = re.compile(rf"[0-9a-f]{{32}}(-\d+)?({re.escape(UNFINISHED)}|\.partial)?")  # the last is an earlier release's
_DAY = 86_400


class _Entry(NamedTuple):
    used: float
    folder: Path
    size: int
    model: str
    recipe: str

    @property
    def is_unfinished(self) -> bool:
        return bool(self.folder.suffix)


@dataclass(repr=False)
class Contents(Rows):
    summary: str

    def blocks(self) -> list[Block]:
        table = [
            {"Model": row["model"] or "any", "Recipe": row["recipe"] or "any", "MB": f"{row['mb']:,.1f}"}
            | {"Last used": row["last_used"]}
            for row in self.rows
        ]
        return [Lead(self.summary), Table(table, left=2)] if table else [Lead(self.summary)]


@checked
def list_store(store: str | Path | None = None) -> Contents:
    """A row for each model and recipe. What several recipes share counts under the first that needed it."""
    if not (entries := _entries(opened := Store(store, create=False))):
        return Contents([], f"There are no stored results in {opened.root}.")
    return Contents(_rows(entries), f"The store at {opened.root} holds {_megabytes(entries):,.1f} MB.")


@checked
def prune_store(
    store: str | Path | None = None,
    *,
    model: str | None = None,
    recipe: str | None = None,
    unused_days: float | None = None,
    max_mb: float | None = None,
) -> Contents:
    """Remove what meets all the conditions: with `max_mb`, the longest unused first, until the store is that small.

    What killed runs left half-written always goes, and what is being written stays. Returns what was removed.
    """
    if not all(limit is None or limit >= 0 for limit in (unused_days, max_mb)):
        raise UserError("The days and the size cannot be negative.")
    entries = _entries(opened := Store(store, create=False))
    for field, name in (("model", model), ("recipe", recipe)):
        if name is not None and name not in (known := sorted({getattr(each, field) for each in entries} - {""})):
            raise unknown(f"{field} in the store:", name, known)
    if not entries:
        return Contents([], f"There are no stored results in {opened.root}, so nothing was removed.")
    has_condition = any(each is not None for each in (model, recipe, unused_days, max_mb))
    removed, left, latest = [], sum(each.size for each in entries), time.time() - _DAY * (unused_days or 0)
    for each in sorted(entries, key=lambda each: (not each.is_unfinished, each.used)):
        is_named = model in (None, each.model) and recipe in (None, each.recipe) and each.used <= latest
        if each.is_unfinished or (has_condition and is_named and left > 1e6 * (max_mb or 0)):
            with suppress(Timeout), opened.locked(each.folder.parent.name, each.folder.stem, timeout=0):
                remove(each.folder)
                lock_of(each.folder).unlink(missing_ok=True)
                removed.append(each)
                left -= each.size
    return Contents(_rows(removed), f"Removed {_megabytes(removed):,.1f} MB. The store holds {left / 1e6:,.1f}.")


def _entries(store: Store) -> list[_Entry]:
    entries = []
    for folder in (store.root / FORMAT).glob("*/*"):
        if not _NAME.fullmatch(folder.name) or folder.parent.is_symlink() or _has_foreign_lock(folder):
            continue
        if (files := own_files(folder)) is not None and (found := stamp(folder)):
            record, size = read_record(folder), sum(map(_size, files))
            labels = str(record.get("model", "")), str(record.get("recipe", ""))
            entries.append(_Entry(found[1] / 1e9, folder, size, *labels))
    return entries


def _has_foreign_lock(folder: Path) -> bool:
    """Ours are empty files, and taking a lock would empty another."""
    return (lock := lock_of(folder)).is_symlink() or _size(lock) > 0


def _size(file: Path) -> int:
    return (stamp(file) or (0, 0))[0]


def _megabytes(entries: list[_Entry]) -> float:
    return sum(each.size for each in entries) / 1e6


def _rows(entries: list[_Entry]) -> list[Row]:
    groups = defaultdict(list)
    for each in entries:
        groups[each.model, each.recipe].append(each)
    rows: list[Row] = [
        {"model": model or None, "recipe": recipe or None, "entries": len(group), "mb": _megabytes(group)}
        | {"last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(max(group).used))}
        for (model, recipe), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["mb"])
