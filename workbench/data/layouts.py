"""What one row says, going by the names of its columns: plain text, or a chat."""

from typing import Any

from workbench.data.cells import Columns, RowError, as_written, nested, plain_name
from workbench.data.turns import INSTRUCTING, Chat, Turn, read_history, read_tools, read_turns, say

_CHATS, _TEXTS = ("messages", "conversations", "conversation"), ("text", "content", "sentence", "document")
_QUESTIONS, _DETAILS = ("instruction", "prompt", "question", "input"), ("input", "context")
_ANSWERS, _EXPECTED = ("output", "response", "completion", "answer"), ("expected", "expected_answer", "reference")
_SYSTEM, _TOOLS = ("system", "system_prompt", "system_message"), ("tools", "functions")


def has_layout(columns: Columns) -> bool:
    """Whether the columns are ones that we read, even if their cells are empty."""
    names = columns.names
    return bool(names & {*_CHATS, *_TEXTS} or (names & {*_QUESTIONS} and names & {*_ANSWERS}))


def read_row(columns: Columns, column: str | None) -> str | Chat | None:
    """None if the row has nothing to read, or half of an exchange."""
    if column:
        return _text_or_chat(columns, (plain_name(column),))
    if columns.peek(*_CHATS) is not None:
        return _text_or_chat(columns, _CHATS)
    question, answer, text = (columns.peek(*names) for names in (_QUESTIONS, _ANSWERS, _TEXTS))
    # Some data sets also have the whole exchange written out as text. Otherwise that column is about the exchange.
    is_written_out = text is not None and all(
        as_written(each).strip() in as_written(text) for each in (question, answer)
    )
    is_exchange = question is not None and columns.names & {*_ANSWERS}
    if text is not None and (not is_exchange or is_written_out):
        return _text_or_chat(columns, _TEXTS)
    if answer is None or question is None:
        return None
    return _with_preamble(columns, _exchange(columns))._replace(is_exchange=True)


def read_question(columns: Columns, column: str | None) -> tuple[Chat, list[str]] | None:
    """The chat up to the answer, and the answers that count as right. None if it asks nothing."""
    names = (plain_name(column),) if column else _CHATS if columns.peek(*_CHATS) else _TEXTS
    if not column and names is _TEXTS and columns.peek(*_QUESTIONS) is not None:
        chat = _with_preamble(columns, _asked(columns))
    elif not (found := _text_or_chat(columns, names)):
        return None
    else:
        chat = found if isinstance(found, Chat) else _with_preamble(columns, [say("user", found)])
    answer, turns = _text_or_turns(columns.take(*_EXPECTED, *_ANSWERS)), chat.turns
    if isinstance(answer, str) and isinstance(listed := nested(answer), list):  # as a CSV cell spells one
        answer = [answer, *listed] if all(isinstance(each, str) for each in listed) else answer
    if isinstance(answer, dict):
        raise _a_structure()
    if isinstance(answer, list) and isinstance(answer[0], dict):
        turns, answer = turns + read_turns(answer), None
    if len(turns) > 1 and turns[-1]["role"] == "assistant":
        turns, answer = turns[:-1], turns[-1]["content"] if answer is None else answer
    accepted = (as_written(each).strip() for each in (answer if isinstance(answer, list) else [answer]))
    return chat._replace(turns=turns), [*filter(None, accepted)]


def _text_or_chat(columns: Columns, names: tuple[str, ...]) -> str | Chat | None:
    if (value := columns.take(*names)) is None:
        return None
    if isinstance(value, str) and names[0] not in _CHATS:
        return as_written(value)
    return _with_preamble(columns, turns) if (turns := read_turns(value)) else None


def _exchange(columns: Columns) -> list[Turn]:
    """The question and the answer are each text, or turns of a chat."""
    turns, answer = _asked(columns), _text_or_turns(columns.take(*_ANSWERS))
    if isinstance(answer, dict):
        raise _a_structure()
    return turns + (read_turns(answer) if isinstance(answer, list) else [say("assistant", answer)])


def _a_structure() -> RowError:
    return RowError("has a question, its context or its answer as a structure. Write each as text.")


def _asked(columns: Columns) -> list[Turn]:
    question = _text_or_turns(columns.take(*_QUESTIONS))
    details = [] if isinstance(question, list) else [columns.take(name) for name in _DETAILS]
    if all(each is None for each in details):  # exports record the hash of these tokens, so even spaces must stay
        details = [columns.spaces(next((name for name in _DETAILS if name in columns.names), ""))]
    if isinstance(question, dict) or any(isinstance(each, list | dict) for each in details):
        raise _a_structure()
    asked = "\n\n".join(as_written(each) for each in (question, *details) if each is not None)
    return read_turns(question) if isinstance(question, list) else [say("user", asked)]


def _text_or_turns(value: Any) -> Any:
    """In a CSV file, turns are text too."""
    turns = nested(value) if isinstance(value, str) and "role" in value[:2000] else None
    are_turns = isinstance(turns, list) and all(isinstance(t, dict) and {"role", "content"} <= set(t) for t in turns)
    return turns if are_turns else value


def _with_preamble(columns: Columns, turns: list[Turn]) -> Chat:
    """With what the row's other columns put before the turns."""
    history = read_history(nested(columns.take("history"))) if isinstance(nested(columns.peek("history")), list) else []
    system = [turn for turn in turns[:1] if turn["role"] in INSTRUCTING]
    turns = system + history + turns[len(system) :]
    if turns[0]["role"] not in INSTRUCTING and (prompt := columns.take(*_SYSTEM)) is not None:
        turns.insert(0, say("system", prompt))
    # A list of names, as in "tools": ["hammer"], is a label like any other, and is reported as not used.
    has_tools = "{" in str(columns.peek(*_TOOLS)) or nested(columns.peek(*_TOOLS)) == []
    return Chat(turns, read_tools(columns.take(*_TOOLS)) if has_tools else [])
