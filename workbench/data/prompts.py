"""What a model is asked, to compare its answers: questions or chats, each with the expected answer if there is one."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from workbench.base.arguments import checked
from workbench.base.bundled import bundled
from workbench.base.errors import UserError
from workbench.base.values import Value
from workbench.data.cells import Columns, Row, RowError, check_characters, some_of
from workbench.data.layouts import read_question
from workbench.data.sources import evenly_spaced, read_rows
from workbench.data.text import BUILTIN, TEXT_TYPES, Text, file_type
from workbench.data.turns import Chat


class Question(NamedTuple):
    place: str
    chat: Chat  # up to the answer
    expected: list[str]  # any one of them is right

    @property
    def text(self) -> str:
        return str(self.chat.turns[-1]["content"])


Listed = Iterable[str | Mapping[str, Any] | Iterable[Mapping[str, Any]]]  # texts, rows or chats


@checked
class Prompts(Value):
    """`limit` evenly spaced prompts from "builtin", a file, a folder or a hub data set, or from a list.

    Each answer is cut off after `max_tokens`.
    """

    source: str | tuple[Any, ...] = Field(default=BUILTIN, min_length=1)
    limit: int = Field(default=50, ge=2)
    max_tokens: int = Field(default=192, ge=1)
    column: str | None = None
    subset: str | None = None
    split: str | None = None

    def __init__(self, source: str | Path | Listed = BUILTIN, **options: Any) -> None:
        super().__init__(source=str(source) if isinstance(source, Path) else source, **options)

    @property
    def text(self) -> Text | None:
        if not isinstance(self.source, str):
            return None
        source = bundled("data/corpus/prompts.jsonl") if self.source == BUILTIN else self.source
        return Text(source, subset=self.subset, split=self.split)

    @property
    def name(self) -> str:
        if self.source == BUILTIN:
            return "the built-in prompts (model-written)"
        return self.text.name("evaluation") if self.text else "your list"


PromptsLike = Prompts | str | Path | Listed


def as_prompts(prompts: PromptsLike) -> Prompts:
    if isinstance(prompts, Prompts):
        return prompts
    return Prompts(prompts)


def _rows(prompts: Prompts) -> tuple[list[Row], list[str]]:
    if not (text := prompts.text):
        listed = enumerate(prompts.source, 1)
        return [Row(f"prompt {at}", each if isinstance(each, Mapping) else {"text": each}) for at, each in listed], []
    source = read_rows(text, "evaluation")
    if (file := text.file("evaluation")) and file_type(file) in TEXT_TYPES:
        lines = enumerate(source.rows[0].cells["text"].split("\n"), 1)
        return [Row(f"line {number} of {file.name}", {"text": line.strip()}) for number, line in lines], []
    return source.rows, source.notes


def read_prompts(prompts: Prompts) -> tuple[list[Question], list[str]]:
    """With notes on all that was left out. A text file has a prompt on each line."""
    (rows, notes), questions, skipped, unused = _rows(prompts), [], [], dict[str, None]()
    for row in rows:
        columns = Columns(row.cells)
        try:
            if found := read_question(columns, prompts.column):
                check_characters("".join(turn["content"] for turn in found[0].turns))
                questions.append(Question(row.place, *found))
                unused |= dict.fromkeys(columns.unused)
        except RowError as error:
            raise error.at(row.place) from None
        skipped += [row] if not found and any(Columns(row.cells).unused) else []
    if len(questions) < 2:
        listed = f" Its columns are {some_of(map(repr, skipped[0].cells))}." if skipped else ""
        listed += " If a title stands above the header, remove it." * bool(skipped and prompts.text)
        raise UserError(
            f"Comparing answers needs 2 prompts or more, and {prompts.name} has {len(questions)}.{listed} "
            "Put each in a column named 'prompt' or 'messages', or on a line of a text file."
        )
    notes += [f"Left out, for lack of a prompt: {some_of(row.place for row in skipped)}."] if skipped else []
    notes += [f"These columns were not used: {some_of(repr(name[:40]) for name in unused)}."] if unused else []
    if len(questions) > prompts.limit:
        notes.append(f"{prompts.limit} evenly spaced prompts of {len(questions):,} were asked.")
    return [questions[index] for index in evenly_spaced(len(questions), prompts.limit)], notes
