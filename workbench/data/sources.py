"""Rows from a file, a folder or the hub, and what was left out of them."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.base.errors import UserError, first_line
from workbench.base.files import user_path
from workbench.data import folders
from workbench.data.cells import Row, some_of
from workbench.data.files import file_rows
from workbench.data.text import FILE_TYPES, NAMED_SETS, Role, Text, file_type

MAX_ROWS = 20_000
_SPLIT_PREFERENCE: dict[Role, list[str]] = {
    "calibration": ["train"],
    "evaluation": ["test", "validation", "train"],
}


class Source(NamedTuple):
    rows: list[Row]
    split: str | None = None
    sampled: str | None = None  # a few words, if there were more than MAX_ROWS
    unread: tuple[str, ...] = ()  # the files of a folder that belong to no split, or are of another format

    @property
    def notes(self) -> list[str]:
        files = f"These files were not read: {some_of(self.unread)}." if self.unread else None
        return list(filter(None, [self.sampled and f"Only {self.sampled} were read.", files]))


def read_rows(text: Text, role: Role) -> Source:
    if path := text.file(role):
        return _read_file(path)
    folder = user_path(text.source)
    if text.source in NAMED_SETS or not folder.is_dir():
        return _read_hub(text, role)
    files = folders.visible_files(folder)
    if text.subset or folders.has_hub_layout(files):
        return _read_hub_layout(text, role, files)
    names = folders.data_files(files)
    split = _choose_split(text, role, ["train"])  # as the hub calls a data set that is not divided
    return _read_folder(files, names, split if any(map(folders.is_table, names)) else None, names)


def _read_file(path: Path) -> Source:
    rows = file_rows(path, path.name)
    first = list(itertools.islice(rows, MAX_ROWS))
    if (count := len(first) + sum(1 for _ in rows)) <= MAX_ROWS:
        return Source(first)
    chosen = set(evenly_spaced(count, MAX_ROWS))
    sample = [row for index, row in enumerate(file_rows(path, path.name)) if index in chosen]
    return Source(sample, sampled=f"{MAX_ROWS:,} evenly spaced rows of {count:,}")


def _first_rows(rows: Iterable[Row], split: str | None) -> Source:
    first = list(itertools.islice(rows, MAX_ROWS + 1))
    sampled = f"the first {MAX_ROWS:,} rows" if len(first) > MAX_ROWS else None
    return Source(first[:MAX_ROWS], split, sampled)


def _read_folder(files: dict[str, Path], names: list[str], split: str | None, data: Collection[str]) -> Source:
    rows = (row for name in names for row in file_rows(files[name], name))
    return _first_rows(rows, split)._replace(unread=_unread(files, data))


def _unread(files: dict[str, Path], data: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in sorted(files.keys() - data) if not folders.describes_the_data(name))


def _read_hub_layout(text: Text, role: Role, files: dict[str, Path]) -> Source:
    """The hub's library says which files make each split. Its readers would force all rows into one layout."""
    import datasets

    with _through_datasets(text, f"Give a folder of {', '.join(FILE_TYPES)} files, or one of them"):
        splits = datasets.load_dataset_builder(str(user_path(text.source)), text.subset).config.data_files
    by_path = {file.resolve(): name for name, file in files.items()}
    names = {str(split): [by_path.get(Path(path).resolve(), "") for path in paths] for split, paths in splits.items()}
    split, data = _choose_split(text, role, names), {name for each in names.values() for name in each}
    if all(file_type(Path(name)) in FILE_TYPES and not folders.holds_a_row_per_line(name) for name in names[split]):
        return _read_folder(files, names[split], split, data)
    return _read_hub(text, role)._replace(unread=_unread(files, data))


def _read_hub(text: Text, role: Role) -> Source:
    import datasets

    named = NAMED_SETS.get(text.source)
    repository, subset = (named.repository, text.subset or named.subset) if named else (text.source, text.subset)
    with _through_datasets(text, "Check its name and the connection, or use 'builtin' or a local file"):
        splits = datasets.load_dataset(repository, subset, streaming=True)
        split = _choose_split(text, role, splits)
        rows = (Row(f"row {number} of {text.source}", row) for number, row in enumerate(splits[split], 1))
        return _first_rows(rows, split)


def _choose_split(text: Text, role: Role, splits: Collection[str]) -> str:
    named = NAMED_SETS.get(text.source)
    wanted = [text.split] if text.split else [named.splits[role]] if named else _SPLIT_PREFERENCE[role]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise UserError(f"{text.source} has no split {wanted[0]!r}. Set `split` to one of: {', '.join(splits)}.")
    return split


def evenly_spaced(available: int, wanted: int) -> list[int]:
    return [int(index) for index in np.linspace(0, available - 1, min(available, wanted))]


@contextmanager
def _through_datasets(text: Text, remedy: str) -> Iterator[None]:
    try:
        with silence():
            yield
    except UserError:
        raise
    except Exception as error:  # datasets passes on whatever pandas, pyarrow or the network raised
        raise UserError(f"Cannot read {text.source}: {first_line(error.__cause__ or error)}. {remedy}.") from None


@contextmanager
def silence() -> Iterator[None]:
    import datasets

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
