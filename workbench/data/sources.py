"""Read rows from files and the hub."""

import csv
import glob
import itertools
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from workbench.base.errors import UserError, first_line
from workbench.data.text import NAMED_SETS, Role, Text

Row = Mapping[str, Any]
MAX_ROWS = 20_000
_ENCODING = "utf-8-sig"
_NOT_SPACE = re.compile(r"\S")
_SPLIT_PREFERENCE: dict[Role, list[str]] = {
    "calibration": ["train"],
    "evaluation": ["test", "validation", "train"],
}


def read_rows(text: Text, role: Role) -> tuple[list[Row], str | None]:
    """Up to MAX_ROWS rows, and the split of a hub data set that they are from."""
    path = text.file(role)
    try:
        with silence():
            return (_read_file(path), None) if path else _read_hub(text, role)
    except UserError:
        raise
    except Exception as error:  # datasets passes on whatever pandas, pyarrow or the network raised
        remedy = (
            f"Save it as UTF-8, in the format that {path.suffix} names"
            if path
            else "Check its name and the connection, or use 'builtin' or a local file"
        )
        if path and path.suffix.lower() in (".csv", ".tsv"):
            remedy += ", with its header first and quotes around any cell that holds the separator"
        raise UserError(f"Cannot read {text.source}: {first_line(error.__cause__ or error)}. {remedy}.") from None


def _read_file(path: Path) -> list[Row]:
    if path.stat().st_size == 0:
        return []
    suffix, pattern = path.suffix.lower(), glob.escape(str(path.resolve()))
    if suffix in (".jsonl", ".json"):
        return _read_json(path)
    with tempfile.TemporaryDirectory() as scratch:  # its own cache would keep a copy of the user's text
        if suffix == ".parquet":
            table = datasets.Dataset.from_parquet(pattern, cache_dir=scratch)
        elif suffix in (".csv", ".tsv"):
            with path.open(encoding=_ENCODING) as file:
                header, *first_row = list(itertools.islice(filter(str.strip, file), 2)) or [""]
            if not first_row:
                return []
            # A header of one column has no separator, and then neither have the rows: their commas are text.
            separator = max("\x1f,;\t", key=header.count)
            columns = len(next(csv.reader([header], delimiter=separator, skipinitialspace=True), []))
            as_written = dict.fromkeys(range(columns), str)  # or "007" would become 7
            options = {"converters": as_written, "keep_default_na": False, "index_col": False, "skipinitialspace": True}
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Length of header")  # or the first row's extra cells would be dropped
                table = datasets.Dataset.from_csv(
                    pattern, cache_dir=scratch, encoding=_ENCODING, sep=separator, **options
                )
        else:
            table = datasets.Dataset.from_text(pattern, cache_dir=scratch, encoding=_ENCODING, sample_by="document")
        return list(table.select(evenly_spaced(len(table), MAX_ROWS)))


def _read_json(path: Path) -> list[Row]:
    """One array, or values one after another. Arrow's reader would turn text such as "2024-05-01" into timestamps."""
    text, decoder, end = path.read_text(encoding=_ENCODING), json.JSONDecoder(), 0
    values: list[Any] = []
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    rows = [values[index] for index in evenly_spaced(len(values), MAX_ROWS)]
    rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
    blank = dict.fromkeys(name for row in rows for name in row)
    return [blank | row for row in rows]


def _read_hub(text: Text, role: Role) -> tuple[list[Row], str]:
    named = NAMED_SETS.get(text.source)
    repository, subset = (named.repository, text.subset or named.subset) if named else (text.source, text.subset)
    splits = datasets.load_dataset(repository, subset, streaming=True)
    wanted = [text.split] if text.split else [named.splits[role]] if named else _SPLIT_PREFERENCE[role]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise UserError(f"{text.source} has no split {wanted[0]!r}. Set `split` to one of: {', '.join(splits)}.")
    return list(itertools.islice(splits[split], MAX_ROWS)), split


def evenly_spaced(available: int, wanted: int) -> list[int]:
    return [int(index) for index in np.linspace(0, available - 1, min(available, wanted))]


@contextmanager
def silence() -> Iterator[None]:
    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
