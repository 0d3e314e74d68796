"""From a task's rows to questions. The public tasks are worded as lm-evaluation-harness words them."""

import bz2
import json
import re
import string
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.base.errors import UserError, first_line
from workbench.data.sources import read_rows
from workbench.data.tasks import NAMED_TASKS, Task
from workbench.data.text import Text

Row = Mapping[str, Any]
Reader = Callable[[str, dict[str, str]], int | None]  # from an answer and its choices by label, to its place
_MARKS = {"hellaswag": {"activity_label", "endings"}, "arc": {"answerkey"}, "piqa": {"sol1", "sol2"}}  # their columns
_ASKED, _CONTINUED = ("question", "query", "goal"), ("context", "passage", "article", "story", "prompt")
_LISTS, _ANSWERS = ("choices", "options", "endings"), ("answer", "correct", "correct_answer", "label", "gold")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|answer|ending)_?)?([a-j]|\d)")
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


def read_questions(task: Task) -> tuple[str, list[Question], list[str]]:
    """The layout, every question, and the columns of a user's own file that were not used."""
    name, file = task.parts()
    layout = NAMED_TASKS[name].layout if name else None
    if file and file.suffix.lower() in (".txt", ".raw", ".bz2"):
        return *_read_plain(file, layout), []
    found = read_rows(Text(file) if file else NAMED_TASKS[str(name)].hub, "evaluation")[0]
    rows = {
        number: {re.sub(r"[\s-]+", "_", column.strip().lower()): value for column, value in row.items()}
        for number, row in enumerate(found, 1)
        if any(map(_text, row.values()))
    }
    if not rows:
        return layout or "own", [], []
    columns = next(iter(rows.values())).keys()
    marked = next((each for each, marks in _MARKS.items() if marks <= columns), None)
    layout = layout or ("wikitext" if columns == {"page"} else marked)
    if layout is None:
        return "own", *_read_own(rows, task.source)
    questions = []
    for number, row in rows.items():
        try:
            questions.append(_PARSERS[layout](row))
            if not 0 <= questions[-1].answer < len(questions[-1].choices):
                raise ValueError("its answer is not among the choices")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(
                f"Item {number} of {task.source} is not in the layout of {layout}: {cause}. "
                "Use a split with answers, in its original fields."
            ) from None
    return layout, questions, []


def _text(value: Any) -> str:
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _nested(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value  # a CSV cell holds a list as JSON


def _asking(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def _hellaswag(row: Row) -> Question:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = row["activity_label"] + ": " + row["ctx_a"] + " " + row["ctx_b"].capitalize()  # so that None is refused
    return Question(clean(context), list(map(clean, _nested(row["endings"]))), int(row["label"]))


def _arc(row: Row) -> Question:
    question = row["question"]
    if isinstance(question, Mapping):  # AI2's own files
        labels, texts = ([choice[field] for choice in question["choices"]] for field in ("label", "text"))
        question = question["stem"]
    else:
        labels, texts = (_nested(row["choices"])[field] for field in ("label", "text"))
    return Question(_asking(question), list(texts), list(map(str, labels)).index(_text(row["answerkey"])))


def _lambada(row: Row) -> Question:
    passage, last_word = row["text"].rsplit(" ", 1)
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
    try:
        with (bz2.open if file.suffix.lower() == ".bz2" else open)(file, "rt", encoding="utf-8-sig") as opened:
            text = opened.read()
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}. Save it as UTF-8.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    if layout == "lambada":
        return layout, [_lambada({"text": line.strip()}) for line in lines if " " in line.strip()]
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
    columns = list(next(iter(rows.values())))
    asked, listed, answer = (next((n for n in names if n in columns), None) for names in (_ASKED, _LISTS, _ANSWERS))
    continued = [name for name in _CONTINUED if name in columns]
    labelled = {match[1]: name for name in sorted(columns) if (match := _CHOICE_COLUMN.fullmatch(name))}
    if not ((asked or continued) and (listed or len(labelled) > 1) and answer):
        raise UserError(
            f"{source} has the columns {', '.join(repr(name[:30]) for name in columns)}. Name them 'question', "
            "'A', 'B' and so on (or one list, 'choices'), and 'answer', in the first row. "
            "For LAMBADA, write lambada=FILE."
        )

    contexts, options = [], []
    for number, row in rows.items():
        try:
            cells = _nested(row[listed]) if listed else {label: row[name] for label, name in labelled.items()}
        except ValueError:
            cells = None
        cells = dict(zip(string.ascii_lowercase, cells, strict=False)) if isinstance(cells, list) else cells
        choices = {k.lower(): _text(v) for k, v in cells.items() if _text(v)} if isinstance(cells, Mapping) else {}
        passage, question = "\n".join(filter(None, (_text(row[n]) for n in continued))), _text(row.get(str(asked)))
        if len(choices) < 2 or not (passage or question):
            raise UserError(
                f"Item {number} of {source} needs a question, and two choices or more. "
                'Write a list of choices as ["one", "other"].'
            )
        contexts.append("\n".join(filter(None, [passage, question and _asking(question)])))
        options.append(choices)
    answers = _read_answers({number: _text(row[answer]) for number, row in rows.items()}, options, source)
    used = {asked, answer, *continued, *([listed] if listed else labelled.values())}
    questions = list(map(Question, contexts, ([*each.values()] for each in options), answers))
    return questions, [name for name in columns if name and name not in used]


def _read_answers(cells: Mapping[int, str], options: list[dict[str, str]], source: str) -> list[int]:
    """Every way of writing an answer is tried on the whole file, which must then have one meaning."""

    def find(wanted: str, among: list[str]) -> int | None:
        return among.index(wanted) if wanted in among else None

    def by_label(cell: str, choices: dict[str, str]) -> int | None:
        return find(cell.lower().strip("().").removesuffix(".0"), list(choices))

    def by_text(cell: str, choices: dict[str, str]) -> int | None:
        exact = find(cell, list(choices.values()))
        return find(cell.lower(), [each.lower() for each in choices.values()]) if exact is None else exact

    def counted(first: int) -> Reader:
        letters = {str(first + index): letter for index, letter in enumerate(string.ascii_lowercase)}
        return lambda cell, choices: find(letters.get(cell.removesuffix(".0"), ""), list(choices))

    def by_letter(cell: str, choices: dict[str, str]) -> int | None:  # of columns that are numbered
        return find(cell.lower(), list(string.ascii_lowercase[: len(choices)])) if "a" not in choices else None

    ways: dict[str, Reader] = {"labels": by_label, "letters": by_letter, "the choices' text": by_text}
    ways |= {"numbers from 0": counted(0), "numbers from 1": counted(1)}
    readings = {name: list(map(way, cells.values(), options)) for name, way in ways.items()}
    whole = {name: reading for name, reading in readings.items() if None not in reading}
    if "labels" in whole and not all(cell.isdigit() for cell in cells.values()):
        whole = {"labels": whole["labels"]}
    if len(set(map(tuple, whole.values()))) > 1:
        raise UserError(
            f"The answers in {source} could be {' or '.join(whole)}. Write them as letters: A, B and so on."
        )
    if not whole:
        way, closest = min(readings.items(), key=lambda reading: reading[1].count(None))
        number, cell = list(cells.items())[closest.index(None)]
        raise UserError(
            f"The answer {cell!r} of item {number} in {source} is not one of its choices, when read as {way}. "
            "Write every answer in the same way: as a letter, a number, or the choice's text."
        )
    return [index for index in next(iter(whole.values())) if index is not None]
