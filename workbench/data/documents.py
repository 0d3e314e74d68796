"""From rows to documents: plain text as it is, and chats in the model's own template."""

from typing import Any, NamedTuple

from workbench.base.errors import UserError, unknown
from workbench.data.cells import Columns, Row, RowError, check_characters, plain_name, some_of
from workbench.data.chats import ChatWriter, Span
from workbench.data.layouts import has_layout, read_row
from workbench.data.sources import read_rows
from workbench.data.text import Role, Text
from workbench.data.turns import CALLS, INSTRUCTING, REASONING, Chat


class Document(NamedTuple):
    place: str
    text: str
    answers: list[Span] | None = None  # in a chat, the spans of characters that the assistant wrote
    said: str | None = None  # in a chat, its own words: without the template, the system prompt and the tools


class Reading(NamedTuple):
    documents: list[Document]
    split: str | None
    notes: list[str]  # sentences on all that was left out
    losses: list[str]  # the gravest of that in a few words, for the text's name


def read_documents(text: Text, role: Role, tokenizer: Any) -> Reading:
    """Each row is read in its own layout."""
    source, writer = read_rows(text, role), ChatWriter(tokenizer)
    documents, skipped, without_reasoning = [], [], []
    unused: dict[str, None] = {}
    read_columns: set[str] = set()
    for row in source.rows:
        columns = Columns(row.cells)
        try:
            content = read_row(columns, text.column)
            if isinstance(content, Chat):
                written = writer.write(content)
                documents.append(Document(row.place, written.text, written.answers, _said(content)))
                unused |= dict.fromkeys(sorted(written.unused))
                without_reasoning += [row.place] * written.drops_reasoning
            elif content:
                check_characters(content)
                documents.append(Document(row.place, content))
        except RowError as error:
            raise error.at(row.place) from None
        if content:
            read_columns |= columns.names
            unused |= dict.fromkeys(columns.unused)
        elif columns.unused:
            skipped.append(row)
    _check_layouts(source.rows, skipped, read_columns, text)

    empty = len(source.rows) - len(documents) - len(skipped)
    lists = {
        "These columns and fields were not used": [repr(name[:40]) for name in unused],
        "Left out, for lack of a text, a question or an answer": [row.place for row in skipped],
        "The model's template leaves out reasoning in": without_reasoning,
    }
    notes = source.notes + [f"{what}: {some_of(names)}." for what, names in lists.items() if names]
    notes += [f"Empty rows were left out: {empty:,}."] if empty else []
    counts = {"incomplete rows": len(skipped), "files not read": len(source.unread)}
    return Reading(documents, source.split, notes, [f"{what}: {count:,}" for what, count in counts.items() if count])


def _check_layouts(rows: list[Row], skipped: list[Row], read_columns: set[str], text: Text) -> None:
    """A row with empty cells can be left out. One whose text is under a name that we do not know cannot."""
    if text.column:
        names = dict.fromkeys(name for row in rows for name in row.cells)
        if rows and plain_name(text.column) not in map(plain_name, names):
            raise unknown(f"column of {text.source}:", text.column, names)
        return
    for row in skipped:
        columns = Columns(row.cells)
        if not has_layout(columns) and not read_columns.issuperset(columns.unused.values()):
            listed = ", ".join(repr(name[:40]) for name in row.cells)
            raise UserError(
                f"Cannot tell which column holds the text in {row.place}, among {listed}. "
                "Name it 'text', in a table's first row, or pass Text(..., column=...)."
            )


def _said(chat: Chat) -> str:
    turns = [turn for turn in chat.turns if turn["role"] not in INSTRUCTING]
    return "\n".join(str(turn[name]) for turn in turns for name in (*REASONING, "content", CALLS) if name in turn)
