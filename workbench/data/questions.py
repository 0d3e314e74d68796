"""From a task's rows to questions. The public tasks are worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.base.errors import UserError, first_line
from workbench.data.cells import Columns, RowError, check_characters, is_blank, nested, plain_name
from workbench.data.choices import Item, cell_text, has_choices, read_answers, read_choices
from workbench.data.files import open_text, read_whole
from workbench.data.sources import read_rows
from workbench.data.tasks import NAMED_TASKS, Task
from workbench.data.text import COMPRESSED, Text, file_type

Row = Mapping[str, Any]
_MARKS = {"hellaswag": {"activity_label", "endings"}, "piqa": {"sol1", "sol2"}}  # their columns
_ASKED = ("question", "question_stem", "query", "goal")
_CONTINUED = ("context", "passage", "article", "story", "prompt")
_ANSWERS = (
    "answer",
    "correct",
    "correct_answer",
    "label",
    "gold",
    "answerkey",
    "answer_key",
    "answer_index",
    "answer_idx",
)
_ARTICLE = re.compile(r"(?<=\n \n)(?= = [^=\n].* = \n \n)")
# WikiText is published as tokens with spaces between them. These undo that, in the order that published scores assume.
_DETOKENIZE = [
    ("s '", "s'"),
    (r" @([-,.])@ ", r"\1"),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in ("()", "[]", "{}", '""', "''")),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


class Question(NamedTuple):
    """With no context, its one choice is a document of `words` words."""

    context: str
    choices: list[str]
    answer: int = 0
    words: int = 0


class Questions(NamedTuple):
    layout: str
    questions: list[Question]
    notes: list[str]  # a few words on each thing that was left out


def read_questions(task: Task) -> Questions:
    name, file = task.parts()
    layout = NAMED_TASKS[name].layout if name else None
    if file and (file_type(file) in (".txt", ".raw") or (file.suffix.lower() in COMPRESSED and not file_type(file))):
        return Questions(*_read_plain(file, layout), [])
    source = read_rows(Text(file) if file else NAMED_TASKS[str(name)].hub, "evaluation")
    rows = {
        number: row.cells for number, row in enumerate(source.rows, 1) if not all(map(is_blank, row.cells.values()))
    }
    layout = layout or (_public_layout(Columns(next(iter(rows.values())))) if rows else None)
    unused: list[str] = []
    if layout:
        questions = [_read_public(layout, row, f"Item {at} of {task.source}") for at, row in rows.items()]
    else:
        questions, unused = _read_own(rows, task.source)
    for number, question in zip(rows, questions, strict=True):
        try:
            check_characters("".join([question.context, *question.choices]))
        except RowError as error:
            raise error.at(f"item {number} of {task.source}") from None
    notes = [f"columns not used: {', '.join(unused)}"] if unused else []
    return Questions(
        layout or "own", questions, notes + ([f"only {source.sampled} were read"] if source.sampled else [])
    )


def _public_layout(columns: Columns) -> str | None:
    question, choices = columns.peek("question"), nested(columns.peek("choices"))
    has_arcs_choices = isinstance(question, Mapping) or (
        question and isinstance(choices, Mapping) and "text" in choices
    )
    if "answerkey" in columns.names and has_arcs_choices and not columns.names & {*_CONTINUED}:
        return "arc"
    marked = next((layout for layout, marks in _MARKS.items() if marks <= columns.names), None)
    return "wikitext" if columns.names == {"page"} else marked


def _read_public(layout: str, row: Row, place: str) -> Question:
    try:
        question = _PARSERS[layout]({plain_name(column): value for column, value in row.items()})
        if not 0 <= question.answer < len(question.choices):
            raise ValueError("its answer is not among the choices")
        if not all(isinstance(choice, str) for choice in question.choices):
            raise ValueError("one of its choices is not text")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"{place} is not in the layout of {layout}: {cause}. Use a split with answers, in its original fields."
        ) from None
    return question


def _asking(question: str) -> str:
    return "Question: " + question + "\nAnswer:"  # so that None is refused


def _hellaswag(row: Row) -> Question:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = row["activity_label"] + ": " + row["ctx_a"] + " " + row["ctx_b"].capitalize()  # so that None is refused
    return Question(clean(context), list(map(clean, nested(row["endings"]))), int(row["label"]))


def _arc(row: Row) -> Question:
    question = row["question"]
    if isinstance(question, Mapping):  # AI2's own files
        labels, texts = ([choice[field] for choice in question["choices"]] for field in ("label", "text"))
        question = question["stem"]
    else:
        labels, texts = (nested(row["choices"])[field] for field in ("label", "text"))
    return Question(_asking(question), list(texts), list(map(str, labels)).index(cell_text(row["answerkey"])))


def _lambada(row: Row) -> Question:
    passage, _, last_word = row["text"].rpartition(" ")
    if not passage:
        raise ValueError("it has only one word")
    return Question(passage, [last_word])


def _wikitext(row: Row) -> Question:
    text = row["page"]
    for pattern, replacement in _DETOKENIZE:
        text = re.sub(pattern, replacement, text)
    return Question("", [text], words=len(re.split(r"\s+", row["page"])))


_PARSERS: dict[str, Callable[[Row], Question]] = {
    "hellaswag": _hellaswag,
    "arc": _arc,
    "piqa": lambda row: Question(_asking(row["goal"]), [row["sol1"], row["sol2"]], int(row["label"])),
    "lambada": _lambada,
    "wikitext": _wikitext,
}


def _read_plain(file: Path, layout: str | None) -> tuple[str, list[Question]]:
    """WikiText's raw files, LAMBADA's passages one to a line, or HellaSwag in llama.cpp's six lines to an item."""
    with open_text(file, file.name) as opened:
        text = read_whole(opened, file.name)
    lines = [line for line in text.split("\n") if line.strip()]
    if layout == "lambada":
        return layout, [
            _read_public(layout, {"text": line.strip()}, f"Item {at} of {file}") for at, line in enumerate(lines, 1)
        ]
    if layout in (None, "hellaswag") and len(lines) % 6 == 0 and {each.strip() for each in lines[1::6]} <= set("0123"):
        starts = range(0, len(lines), 6)
        return "hellaswag", [Question(lines[at], lines[at + 2 : at + 6], int(lines[at + 1])) for at in starts]
    if layout in (None, "wikitext") and len(pages := _ARTICLE.split(f"\n{text}")) > 1:
        return "wikitext", [_wikitext({"page": page}) for page in pages if page.strip()]
    raise UserError(
        f"{file} is neither raw WikiText nor HellaSwag in six lines to an item. "
        "Save questions as jsonl, csv or parquet, or name the task, as in lambada=FILE."
    )


def _read_own(rows: Mapping[int, Row], source: str) -> tuple[list[Question], list[str]]:
    """The questions, each row in its own layout, and the columns that were not used."""
    contexts, items = [], []
    unused: dict[str, str] = {}
    for number, row in rows.items():
        try:
            context, item = _read_item(columns := Columns(row), number)
        except RowError as error:
            raise error.at(f"item {number} of {source}") from None
        contexts.append(context)
        items.append(item)
        unused |= columns.unused
    questions = []
    for context, item, place in zip(contexts, items, read_answers(items, source), strict=True):
        texts = [choice.text for choice in item.choices]
        questions.append(Question(context, list(filter(None, texts)), sum(map(bool, texts[:place]))))
    return questions, list(unused)


def _read_item(columns: Columns, number: int) -> tuple[str, Item]:
    names, choices = ", ".join(repr(name[:30]) for name in columns.unused), read_choices(columns)
    has_answer = columns.names & {*_ANSWERS} or any(choice.is_correct for choice in choices)
    if not (columns.names & {*_ASKED, *_CONTINUED} and has_choices(columns) and has_answer):
        raise RowError(
            f"has the columns {names}. Name them 'question', 'A', 'B' and so on (or one list, 'choices'), "
            "and 'answer', in a table's first row. For LAMBADA, write lambada=FILE."
        )
    parts = [*map(columns.take, _CONTINUED), columns.take(*_ASKED)]
    if any(isinstance(part, list | Mapping) for part in parts):
        raise RowError("has its question or its passage as a structure. Write it as text.")
    *passages, question = map(cell_text, parts)
    context = "\n".join(filter(None, [*passages, question and _asking(question)]))
    if not context or sum(bool(choice.text) for choice in choices) < 2:
        raise RowError('needs a question, and two choices or more. Write a list of choices as ["one", "other"].')
    return context, Item(number, choices, cell_text(columns.take(*_ANSWERS)))
