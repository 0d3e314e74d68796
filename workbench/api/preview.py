"""What a model will see of a text or a task, read by the code that trains and scores on it."""

from pathlib import Path
from typing import Any

from workbench.base.arguments import checked
from workbench.base.errors import UserError
from workbench.base.store import Store
from workbench.data.documents import read_documents
from workbench.data.examples import LONGEST_CHAT, tokenize_chat, training_notes
from workbench.data.questions import read_questions
from workbench.data.tasks import Task, as_task
from workbench.data.text import Text, as_text
from workbench.data.windows import opening_tokens
from workbench.display.preview import Preview, TaskPreview, TextPreview
from workbench.model.checkpoint import without_weights
from workbench.model.tokenizer_files import load_tokenizer


@checked
def preview(
    model: str | Path,
    source: str | Path | Text | Task,
    task: bool = False,
    *,
    column: str | None = None,
    split: str | None = None,
    store: str | Path | None = None,
) -> Preview:
    """Rows of `text` and `learned`, or with `task`, of `context`, `choices` and `answer`. No weights are read."""
    options = {name: value for name, value in {"column": column, "split": split}.items() if value is not None}
    if task or isinstance(source, Task):
        if options or isinstance(source, Text):
            raise UserError("`column`, `split` and `Text` are for text. Give a task by its name or its file.")
        without_weights(model, Store(store))  # questions are worded alike for all models, but a typo is named
        return _preview_task(as_task(source))
    text = as_text(source).replace(**options)
    text.file("calibration")  # a wrong path is refused before any download
    return _preview_text(text, *without_weights(model, Store(store)))


def _preview_text(text: Text, config: dict[str, Any], folder: Path) -> TextPreview:
    tokenizer = load_tokenizer(folder)
    longest = min(LONGEST_CHAT, (config.get("text_config") or config).get("max_position_embeddings", LONGEST_CHAT))
    reading, opening = read_documents(text, "calibration", tokenizer), opening_tokens(tokenizer)
    if not reading.documents:
        raise UserError(" ".join([f"{text.source} has no text.", *reading.notes, "Check the file."]))
    rows, spans, cut = [], [], 0
    for document in reading.documents:
        if document.answers is None:
            spans.append([(0, len(document.text))])
        else:
            chat = tokenize_chat(tokenizer, document, opening, longest)
            spans.append(chat.learned)
            cut += chat.is_cut
        rows.append({"text": document.text, "learned": "".join(document.text[at:to] for at, to in spans[-1])})
    notes = reading.notes + training_notes(reading.documents, cut, spans.count([]), longest)
    name = text.replace(split=reading.split or text.split).name("calibration")
    return TextPreview(rows, name, notes, [document.place for document in reading.documents], spans)


def _preview_task(task: Task) -> TaskPreview:
    if task.in_harness:
        raise UserError("lm-eval words its own tasks. To see them, score a few items and call `.items()`.")
    _, questions, notes = read_questions(task)
    if not questions:
        raise UserError(f"{task.source} has no questions. Check the file.")
    rows = [
        {"context": each.context, "choices": each.choices, "answer": each.choices[each.answer]}
        for each in map(questions.__getitem__, task.sample(len(questions)))
    ]
    return TaskPreview(rows, Path(task.source).name, [f"{note[0].upper()}{note[1:]}." for note in notes])
