"""From rows to documents: plain text as it is, and chats in the model's own template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from workbench.base.errors import UserError, first_line, unknown

Chat = list[dict[str, str]]
_TEXT_COLUMNS = ("messages", "conversations", "conversation", "text", "content", "sentence", "document")
_QUESTIONS, _DETAILS = ("instruction", "prompt", "question"), ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer")
_ROLES = {"human": "user", "gpt": "assistant"}
# For questions and answers on a model that has no template of its own. A blank line would be tokenized differently
# at the end of a prompt than before an answer.
_PLAIN = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for such use inside a program
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")


class Document(NamedTuple):
    text: str
    answers: list[tuple[int, int]] | None  # in a chat, the spans of characters that the assistant wrote


def documents(rows: Sequence[Mapping[str, Any]], column: str | None, tokenizer: Any, source: str) -> list[Document]:
    if not rows:
        return []
    names = {name.strip().lower(): name for name in rows[0]}

    def find(candidates: Sequence[str]) -> str | None:
        return next((names[candidate] for candidate in candidates if candidate in names), None)

    chosen = find([column.strip().lower()] if column else _TEXT_COLUMNS)
    question, details, answer = find(_QUESTIONS), find(_DETAILS), find(_ANSWERS)
    if column and not chosen:
        raise unknown(f"column of {source}:", column, rows[0])
    if not chosen and question and answer:
        values = [_exchange(row[question], row[details] if details else "", row[answer], source) for row in rows]
    elif chosen:
        values = [row[chosen] for row in rows]
    else:
        listed = ", ".join(repr(name[:40]) for name in rows[0])
        raise UserError(
            f"Cannot tell which column of {source} holds the text, among {listed}. "
            "Name it 'text' in the first row, or pass Text(..., column=...)."
        )
    is_chat = chosen in map(names.get, _TEXT_COLUMNS[:3])
    template = None if chosen or tokenizer.chat_template else _PLAIN
    rendered = [_render(value, is_chat, tokenizer, template, source) for value in values if value]
    return [document for document in rendered if document.text.strip()]


def _exchange(question: Any, details: Any, answer: Any, source: str) -> Chat:
    """The question and the answer are each text, or turns of a chat."""
    if not question or answer in (None, "", []):
        return []
    if isinstance(details, list | dict) or isinstance(question, dict) or isinstance(answer, dict):
        raise UserError(f"{source} has a question, its context or its answer as a structure. Write each as text.")
    if not isinstance(question, list):
        question = [{"role": "user", "content": f"{question}\n\n{details}" if details else str(question)}]
    return question + (answer if isinstance(answer, list) else [{"role": "assistant", "content": str(answer)}])


def _render(value: Any, is_chat: bool, tokenizer: Any, template: str | None, source: str) -> Document:
    if isinstance(value, str) and not is_chat:
        return Document(value.replace("\r\n", "\n"), None)
    try:
        turns = json.loads(value) if isinstance(value, str) else value  # a CSV cell holds a chat as JSON
        if any(turn.get("tool_calls") for turn in turns):
            raise UserError(f"{source} holds tool calls, which are not read. Write them out in each turn's content.")
        roles = [turn.get("role") or turn["from"] for turn in turns]
        contents = [turn["content"] if "content" in turn else turn["value"] for turn in turns]
        contents = [
            text if isinstance(text, str) else "".join(part["text"] for part in text or []) for text in contents
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{source} holds {str(value)[:60]!r}, which is neither text nor a chat. "
            'Write chats as [{"role": "user", "content": "..."}, ...].'
        ) from None
    if not (template or tokenizer.chat_template):
        raise UserError(f"{source} holds chats, and this model has no chat template. Use plain text, or a chat model.")
    chat = []
    for role, text in zip((_ROLES.get(role, role) for role in roles), contents, strict=True):
        text = _MARKS.sub("", text.replace("\r\n", "\n"))
        chat.append({"role": role, "content": f"{_OPEN}{text.strip()}{_CLOSE}" if role == "assistant" else text})
    try:
        return _find_answers(chat, partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False))
    except TemplateError as error:
        raise UserError(f"The model's template rejects a chat in {source}: {first_line(error)}. Correct it.") from None


def _find_answers(chat: Chat, render: Callable[..., str]) -> Document:
    marked = render(chat)
    text, answers, start = _MARKS.sub("", marked), [], None
    turns = (index for index, turn in enumerate(chat) if turn["role"] == "assistant")
    for earlier_marks, mark in enumerate(_MARKS.finditer(marked)):
        position = mark.start() - earlier_marks
        if mark[0] == _OPEN:
            start = position
            continue
        turn = next(turns)
        if start is None:  # a template that rearranges reasoning drops what came before it, and the mark too
            prompt = _MARKS.sub("", render(chat[:turn], add_generation_prompt=True)) if turn else ""
            start = len(prompt) if text.startswith(prompt) else position
        answers.append((start, position))
        start = None
    return Document(text, answers)
