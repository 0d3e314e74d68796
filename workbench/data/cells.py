"""What a cell of a row holds, whichever tool wrote it."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.base.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED}))+\s*\]")
_MOST_LISTED = 5


class Row(NamedTuple):
    place: str  # for messages, as in "row 3 of chats.jsonl"
    cells: Mapping[str, Any]


class RowError(Exception):
    """What is wrong with a row and how to mend it, worded to follow the row's place."""

    def at(self, place: str) -> UserError:
        return UserError(f"{place[0].upper()}{place[1:]} {self}")


class Columns:
    """A row's cells by their plain names. It remembers which were taken, so that the others can be named."""

    def __init__(self, cells: Mapping[str, Any]) -> None:
        self._cells = cells
        self.names = frozenset(map(plain_name, cells))
        self.unused = {name: plain_name(name) for name, value in cells.items() if not is_blank(value)}

    def peek(self, *names: str) -> Any:
        return None if (found := self._find(names)) is None else self._cells[found]

    def take(self, *names: str) -> Any:
        """The first of these cells that is filled, or None."""
        if (found := self._find(names)) is None:
            return None
        del self.unused[found]
        return self._cells[found]

    def spaces(self, name: str) -> str | None:
        """The cell, if it holds only white space."""
        cells = (value for written, value in self._cells.items() if plain_name(written) == name)
        return next((value for value in cells if isinstance(value, str) and value.isspace()), None)

    def _find(self, names: tuple[str, ...]) -> str | None:
        return next((written for name in names for written, plain in self.unused.items() if plain == name), None)


def is_blank(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


@lru_cache(1024)
def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def as_written(value: Any) -> str:
    return "" if is_blank(value) and not isinstance(value, str) else str(value).replace("\r\n", "\n")


def nested(value: Any) -> Any:
    """The list or object that a CSV cell spells in JSON, or as pandas or NumPy print it. Other values are kept."""
    if not (isinstance(value, str) and (text := value.strip()).startswith(("[", "{"))):
        return value
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):
        if _NUMPY_LIST.fullmatch(text):  # it has no commas, so Python would join its strings
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, text)]
        return ast.literal_eval(text)
    return value


def check_characters(text: str) -> None:
    """JSON can spell half of an emoji, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"holds half of a character (the lone surrogate {text[error.start]!a}). Remove it, or complete it."
        ) from None


def some_of(names: Iterable[str]) -> str:
    """A list that is short enough for a message."""
    listed = list(names)
    more = len(listed) - _MOST_LISTED
    return ", ".join(listed[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
