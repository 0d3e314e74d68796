"""The choices of a user's own question, and which of them its answer means."""

import itertools
import re
from collections.abc import Callable, Mapping
from functools import cache
from string import ascii_lowercase
from typing import Any, NamedTuple

from workbench.base.errors import UserError
from workbench.data.cells import Columns, RowError, as_written, is_blank, nested, plain_name

_LISTS = ("choices", "options", "endings")
_CHOICE_COLUMN = re.compile(r"(choice|option|opt|answer|ending|)_?([a-z]|\d{1,2})")


class Choice(NamedTuple):
    label: str  # in lower case; a list's are letters
    text: str  # a blank choice keeps its place, since answers count it
    is_correct: bool = False


class Item(NamedTuple):
    number: int
    choices: list[Choice]
    answer: str  # as written


def cell_text(value: Any) -> str:
    return as_written(value).strip()


def has_choices(columns: Columns) -> bool:
    return bool(columns.names & {*_LISTS} or _choice_columns(columns.names))


def read_choices(columns: Columns) -> list[Choice]:
    if (listed := nested(columns.take(*_LISTS))) is None:
        return [_choice(label, name and columns.take(name)) for label, name in _choice_columns(columns.names).items()]
    if isinstance(listed, Mapping) and isinstance(listed.get("text"), list):  # as in ARC
        listed = [dict(zip(listed, each, strict=True)) for each in itertools.zip_longest(*listed.values())]
    if isinstance(listed, Mapping):
        return [_choice(label, value) for label, value in listed.items()]
    labels = itertools.chain(ascii_lowercase, itertools.repeat(""))
    return list(map(_choice, labels, listed)) if isinstance(listed, list | tuple) else []


@cache
def _choice_columns(names: frozenset[str]) -> dict[str, str]:
    """The columns that make a series, by their labels. One that the row lacks keeps its place, with no name."""
    members: dict[tuple[str, bool], dict[str, str]] = {}
    for match in filter(None, map(_CHOICE_COLUMN.fullmatch, names)):
        prefix, label = match.groups()
        members.setdefault((prefix, label.isdigit()), {})[label.lstrip("0") or "0"] = match[0]
    found = []
    for (prefix, is_numbered), named in members.items():
        series: dict[str, str] = {}
        gaps = 0
        for label in map(str, range("0" not in named, 100)) if is_numbered else ascii_lowercase:
            gaps += label not in named
            if prefix or gaps < 2:  # so a column "i" beside "A" and "B" is no choice
                series[label] = named.get(label, "")
        while series and not series[next(reversed(series))]:
            series.popitem()
        found += [series] if sum(map(bool, series.values())) > 1 else []
    if len(found) > 1:
        listed = " and ".join(sorted(", ".join(filter(None, each.values())) for each in found))
        raise RowError(f"has more than one series of choices: {listed}. Rename those that are not choices.")
    return found[0] if found else {}


def _choice(label: Any, value: Any) -> Choice:
    fields = (
        {plain_name(str(name)): each for name, each in value.items()} if isinstance(value, Mapping) else {"text": value}
    )
    name = next((name for name in ("text", "content", "value", "choice", "option", "answer") if name in fields), None)
    if name is None or (isinstance(fields[name], list | Mapping) and not is_blank(fields[name])):
        raise RowError(f"has the choice {str(value)[:60]!r}. Write it as text, or as an object with 'text'.")
    is_correct = any(fields.get(flag) in (True, "true") for flag in ("is_correct", "iscorrect", "correct"))
    return Choice((cell_text(fields.get("label")) or cell_text(label)).lower(), cell_text(fields[name]), is_correct)


def read_answers(items: list[Item], source: str) -> list[int]:
    """Each answer's place among all its item's choices. The whole file must have one meaning in one way of writing."""
    readings = {name: [_place(way, item) for item in items] for name, way in _WAYS.items()}
    whole = {name: reading for name, reading in readings.items() if None not in reading}
    if "labels" in whole:  # which say more than a count does, and as letters, more than the text
        rivals = [_BY_TEXT] if all(item.answer.isdigit() for item in items) else []
        whole = {name: whole[name] for name in ("labels", *rivals) if name in whole}
    if len(set(map(tuple, whole.values()))) > 1:
        raise UserError(
            f"The answers in {source} could be {' or '.join(whole)}. Write them as letters: A, B and so on."
        )
    if not whole:
        way, closest = min(readings.items(), key=lambda reading: reading[1].count(None))
        item = items[closest.index(None)]
        fault = "its choice that is marked as correct" if _marked(item) else "one of its choices"
        raise UserError(
            f"The answer {item.answer!r} of item {item.number} in {source} is not {fault}, when read as {way}. "
            "Write every answer in the same way: as a letter, a number, or the choice's text."
        )
    return [place for place in next(iter(whole.values())) if place is not None]


def _marked(item: Item) -> list[int]:
    return [place for place, choice in enumerate(item.choices) if choice.is_correct]


def _place(way: Callable[[Item], int | None], item: Item) -> int | None:
    marked = _marked(item)
    place = way(item) if item.answer else marked[0] if len(marked) == 1 else None
    is_choice = place is not None and place in range(len(item.choices)) and item.choices[place].text
    return place if is_choice and (not marked or place in marked) else None


def _find(wanted: str, among: list[str]) -> int | None:
    return among.index(wanted) if wanted in among else None


def _label(item: Item) -> str:
    return item.answer.lower().strip("().").removesuffix(".0")


def _by_text(item: Item) -> int | None:
    texts = [choice.text for choice in item.choices]
    exact = _find(item.answer, texts)
    return _find(item.answer.lower(), [text.lower() for text in texts]) if exact is None else exact


def _by_letter(item: Item) -> int | None:
    labels = [choice.label for choice in item.choices]
    return _find(_label(item), labels if set(labels) & set(ascii_lowercase) else list(ascii_lowercase))


def _counted(first: int) -> Callable[[Item], int | None]:
    return lambda item: int(number) - first if (number := item.answer.removesuffix(".0")).isdecimal() else None


_BY_TEXT = "the choices' text"
_WAYS: dict[str, Callable[[Item], int | None]] = {
    "labels": lambda item: _find(_label(item), [choice.label for choice in item.choices]),
    "letters": _by_letter,
    _BY_TEXT: _by_text,
    "numbers from 0": _counted(0),
    "numbers from 1": _counted(1),
}
