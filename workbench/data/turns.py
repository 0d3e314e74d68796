"""A chat's turns and tools, from the ways in which people write them to the one that templates read."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.data.cells import RowError, as_written, is_blank, nested

Turn = dict[str, Any]  # "role" and "content", and whatever else the row gave it
CALLS, REASONING = "tool_calls", ("reasoning_content", "thinking", "reasoning")
INSTRUCTING = ("system", "developer")
ROLES = (*INSTRUCTING, "user", "assistant", "tool", "ipython")
_CALLING = ("function_call", "tool_call")
_WEIGHTS = {"0": 0, "false": 0, "1": 1, "true": 1}
_OTHER_NAMES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALLING),
    "tool": ("function", "observation", "function_response", "tool_response"),
}
_ROLE_NAMED = {name: role for role, names in _OTHER_NAMES.items() for name in names} | {role: role for role in ROLES}


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]]
    is_exchange: bool = False  # made from a question and its answer, so that it needs no template


def read_turns(value: Any) -> list[Turn]:
    if not isinstance(turns := nested(value), list):
        raise _not_a_chat(value)
    return [_read_turn(nested(turn)) for turn in turns]


def read_history(pairs: list[Any]) -> list[Turn]:
    """Earlier turns, or Alpaca's pairs of a question and its answer."""
    turns = []
    for each in pairs:
        is_pair = isinstance(each, list | tuple) and len(each) == 2
        turns += [say("user", each[0]), say("assistant", each[1])] if is_pair else [_read_turn(each)]
    return turns


def read_tools(value: Any) -> list[dict[str, Any]]:
    return [_function(each, "tool") for each in _as_list(value)]


def say(role: str, content: Any) -> Turn:
    text = _content(content, role)
    return {"role": role, "content": text.strip() if role == "assistant" else text}


def is_learned(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight", 1) != 0


def _read_turn(written: Any) -> Turn:
    if not (isinstance(written, Mapping) and all(isinstance(name, str) for name in written)):
        raise _not_a_chat(written)
    names = {name.lower() for name in written}
    fields = {name.lower(): value for name, value in written.items() if isinstance(value, str) or not is_blank(value)}
    speaker = _take(fields, "role", "from")
    if not isinstance(speaker, str) or not names & {"content", "value", "text", CALLS, "function_call"}:
        raise _not_a_chat(written)
    role, content = _ROLE_NAMED.get(speaker.strip().lower(), speaker), _take(fields, "content", "value", "text")
    calls = _as_list(fields.pop(CALLS, None)) + _as_list(fields.pop("function_call", None))
    if speaker.strip().lower() in _CALLING:
        calls, content = calls + _as_list(content), None
    if role == "assistant" and (weight := _take(fields, "weight", "train")) is not None:
        if (known := _WEIGHTS.get(str(weight).lower().removesuffix(".0"))) is None:
            raise RowError(f"has a turn of weight {weight!r}. Write 1 to learn a turn, or 0 to leave it as context.")
        fields["weight"] = known
    for name in fields.keys() & REASONING:
        fields[name] = _content(fields[name], role)
    turn = say(role, content) | {name: value for name, value in fields.items() if not is_blank(value)}
    return turn | ({CALLS: [_call(each) for each in calls]} if calls else {})


def _take(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _content(value: Any, role: str) -> str:
    if is_blank(value) or not isinstance(value, list | Mapping):
        return as_written(value)
    if isinstance(value, list) and all(isinstance(part, Mapping) and part.get("text") is not None for part in value):
        return "".join(as_written(part["text"]) for part in value)
    if role == "tool":
        return json.dumps(value, ensure_ascii=False, default=str)
    parts = value if isinstance(value, list) else [value]
    other = next((part for part in parts if not isinstance(part, Mapping) or part.get("text") is None), value)
    raise RowError(f"has a turn with the part {str(other)[:60]!r}, which is not text. Write it as text, or remove it.")


def _as_list(value: Any) -> list[Any]:
    value = nested(value)
    return [] if is_blank(value) else [nested(each) for each in value] if isinstance(value, list) else [value]


def _function(written: Any, kind: str) -> dict[str, Any]:
    """ShareGPT and OpenAI's older layout give the function without the object around it."""
    whole = (
        written if isinstance(written, dict) and "function" in written else {"type": "function", "function": written}
    )
    if not (isinstance(whole["function"], dict) and isinstance(whole["function"].get("name"), str)):
        raise RowError(f'has {str(written)[:60]!r} among its {kind}s. Write each as JSON: {{"name": "...", ...}}.')
    return whole


def _call(written: Any) -> dict[str, Any]:
    call = _function(written, "tool call")
    function = dict(call["function"])
    arguments = _take(function, "arguments", "parameters", "args")
    return call | {"function": function | {"arguments": {} if is_blank(arguments) else arguments}}


def _not_a_chat(value: Any) -> RowError:
    return RowError(
        f"holds {str(value)[:60]!r}, which is neither text nor a chat. "
        'Write chats as [{"role": "user", "content": "..."}, ...].'
    )
