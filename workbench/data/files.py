"""The rows of one file, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from workbench.base.errors import UserError, first_line
from workbench.base.files import MAX_DATA_MB
from workbench.data.cells import Row
from workbench.data.text import COMPRESSED, file_type

Numbered = Iterator[tuple[int | None, Any]]  # each value, after the line on which it starts
_NOT_SPACE = re.compile(r"\S")
_TURN_FIELDS = ({"role", "content"}, {"from", "value"})
_QUOTE_REMEDY = 'Put a cell that has a quote between quotes, and double its own: """Hi,"" he said".'


def file_rows(path: Path, name: str) -> Iterator[Row]:
    """A file of text or Markdown is one row. Messages call the file `name`."""
    kind = file_type(path)
    if kind == ".parquet":
        yield from _placed(_parquet(path, name), name)
        return
    with open_text(path, name) as file:
        if kind in (".jsonl", ".json"):
            yield from _placed(_json(file, name), name)
        elif kind in (".csv", ".tsv"):
            yield from _placed(_table(file, name), name)
        else:
            yield Row(f"the file {name}", {"text": read_whole(file, name)})


@contextmanager
def open_text(path: Path, name: str) -> Iterator[TextIO]:
    newline = "" if file_type(path) in (".csv", ".tsv") else None  # a cell's line breaks are its own
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeError:
        raise UserError(f"Cannot read {name}: it is not UTF-8 text. Save it as UTF-8.") from None
    except UserError:
        raise
    except Exception as error:  # each decompressor has its own kinds
        raise UserError(f"Cannot read {name}: {first_line(error)}. Check that it is whole.") from None


def read_whole(file: TextIO, name: str) -> str:
    """A compressed file can hold far more than its size says."""
    pieces: list[str] = []
    while piece := file.read(10**6):
        if len(pieces) == MAX_DATA_MB:
            raise UserError(f"{name} unpacks to over {MAX_DATA_MB:,} MB, the limit for such a file. Use a part of it.")
        pieces.append(piece)
    return "".join(pieces)


def _placed(values: Numbered, name: str) -> Iterator[Row]:
    for number, (line, value) in enumerate(values, 1):
        where = "" if line in (None, number) else f" (line {line})"
        yield Row(f"row {number}{where} of {name}", value if isinstance(value, dict) else {"text": value})


def _parquet(path: Path, name: str) -> Numbered:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            for batch in ParquetFile(file).iter_batches(1000) if file.read(1) else ():
                yield from ((None, row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)}. Save it again as Parquet.") from None


def _json(file: TextIO, name: str) -> Numbered:
    """One array, or values one after another. Arrow's reader would turn text such as "2024-05-01" into timestamps."""
    values = _json_values(file, name)
    first = list(itertools.islice(values, 2))
    array = first[0][1] if len(first) == 1 else None
    if isinstance(array, list) and not all(isinstance(each, dict) and set(each) in _TURN_FIELDS for each in array):
        return ((None, value) for value in array)
    return itertools.chain(first, values)


def _json_values(file: TextIO, name: str) -> Numbered:
    """Line by line for as long as each holds a value, so that a large file is never in memory whole."""
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError:
            yield from _json_spread_over_lines(line + read_whole(file, name), number, name)


def _json_spread_over_lines(text: str, top: int, name: str) -> Numbered:
    decoder, line, start, end = json.JSONDecoder(), top, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"Cannot read {name}: the JSON that starts on line {line} breaks at line {top + error.lineno - 1}, "
                f"column {error.colno} ({error.msg.removesuffix(' at')}). Correct it."
            ) from None
        yield line, value


def _table(file: TextIO, name: str) -> Numbered:
    """Every cell stays as it is written, or "007" would become 7."""
    # A header of one column has no separator, and then neither have the rows: their commas are text.
    top = next(filter(str.strip, file), "")
    separator = max("\x1f,;\t", key=top.count)
    file.seek(0)
    records = _records(file, separator, name)
    if top.strip(" \r\n") == f"sep={separator}":  # Excel's hint
        next(records)
    header = next((cells for _, cells in records if any(map(str.strip, cells))), [])
    columns = [
        f"{column} (column {at + 1})".strip() if column in header[:at] or not column.strip() else column
        for at, column in enumerate(header)
    ]
    for line, cells in records:
        if any(map(str.strip, cells[len(columns) :])):
            raise UserError(
                f"Cannot read {name}: line {line} has {len(cells)} cells, and the header has {len(columns)}. "
                "Put the header first, and quotes around any cell that holds the separator."
            )
        yield line, dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))


def _records(file: TextIO, separator: str, name: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    lines, copy = itertools.tee(file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    padding, line = re.compile(rf'" +(?=[{separator}\r\n]|$)'), 1
    for cells in reader:
        written = list(itertools.islice(copy, reader.line_num + 1 - line))
        # The reader lets an open quote swallow the rows below. Its strict mode would also refuse a padded cell.
        unpadded = [padding.sub('"', each) for each in written]
        try:
            next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
            is_open = separator == "\t" and _look_like_rows(written, len(cells))
        except csv.Error:
            is_open = True
        if is_open:
            raise UserError(
                f"Cannot read {name}: line {line} opens a quote that does not close at the end of its cell "
                f"({written[0].strip()[:60]!r}). {_QUOTE_REMEDY}"
            )
        if written[0].strip():
            yield line, cells
        line = reader.line_num + 1


def _look_like_rows(lines: list[str], columns: int) -> bool:
    """Whether the lines of one record are each a whole row, which two stray quotes have joined."""
    return len(lines) > 1 < columns and all(line.count("\t") == columns - 1 and line[0] != "\t" for line in lines)
