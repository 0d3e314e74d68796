"""A chat as the model's template writes it: that nothing of it is lost, and where the assistant speaks."""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from workbench.base.errors import first_line
from workbench.data.cells import RowError, check_characters, nested
from workbench.data.templates import render_chat
from workbench.data.turns import CALLS, REASONING, ROLES, Chat, Turn, is_learned, say

Span = tuple[int, int]  # of characters
# For questions and answers on a model that has no template of its own. A blank line would be tokenized differently
# at the end of a prompt than before an answer.
_PLAIN = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
# Marks follow each part of a chat through the template. They are in ASCII, which no filter escapes.
_MARK, _MARKS = "zqmark{}qz", re.compile(r"zqmark(\w+?)qz")
_END_OF_THOUGHT = "</think>"


class Written(NamedTuple):
    text: str
    answers: list[Span]
    unused: set[str]  # fields of its turns that the template does not read
    drops_reasoning: bool


class ChatWriter:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else _PLAIN
        self._source = str(self._template or tokenizer.chat_template)

    def write(self, chat: Chat) -> Written:
        if self._template and not chat.is_exchange:
            raise RowError("holds a chat, and this model has no chat template. Use plain text, or a chat model.")
        for role in (turn["role"] for turn in chat.turns if turn["role"] not in ROLES):
            if not re.search(rf"""["']{re.escape(role)}["']""", self._source):
                raise RowError(f"has the unknown role {role!r}. Rename it to system, user, assistant or tool.")
        chat = chat._replace(turns=[self._with_arguments(turn) for turn in chat.turns])
        check_characters(text := self._render(chat))
        marked = self._render(_marked(chat))
        found = set(_MARKS.findall(marked))
        self._check_whole(chat, found)
        places = _places(marked) if _MARKS.sub("", marked) == text else {}
        answers = [
            self._answer(chat, index, text, places)
            for index, turn in enumerate(chat.turns)
            if is_learned(turn) and (turn["content"] or _has_more_than_text(turn))
        ]
        fields = {name for turn in chat.turns for name in turn} - {"role", "content", "weight", CALLS, *REASONING}
        drops = any(_loses_reasoning(turn, index, text, found) for index, turn in enumerate(chat.turns))
        return Written(text, answers, {name for name in fields if self._is_unused(name, chat, text)}, drops)

    def _render(self, chat: Chat, **options: Any) -> str:
        try:
            tools = chat.tools or None
            return render_chat(self.tokenizer, chat.turns, tools=tools, chat_template=self._template, **options)
        except Exception as error:  # a template is a program, and can raise anything
            calls = "has tool calls, and " if any(CALLS in turn for turn in chat.turns) else ""
            raise RowError(f"{calls}is rejected by the model's template: {first_line(error)}. Correct it.") from None

    def _try(self, chat: Chat) -> str:
        try:
            return self._render(chat)
        except RowError:
            return ""

    def _answering(self, **fields: Any) -> str:
        """What the template makes of a last answer with these fields."""
        return self._try(Chat([say("user", "Hi"), say("assistant", "") | fields], []))

    @cached_property
    def _has_reasoning(self) -> bool:
        return _MARK in self._answering(**dict.fromkeys(REASONING, _MARK))

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        call, arguments = {"id": "123456789", "type": "function", "function": {"name": "f"}}, {"a": "b"}
        of_text, of_object = (
            self._answering(tool_calls=[_changed(call, arguments=each)]) for each in (json.dumps(arguments), arguments)
        )
        return json.dumps(arguments) in of_text and (of_object in (of_text, "") or repr(arguments) in of_object)

    def _is_unused(self, field: str, chat: Chat, text: str) -> bool:
        turns = [{name: value for name, value in turn.items() if name != field} for turn in chat.turns]
        return field not in self._source or self._try(chat._replace(turns=turns)) == text

    def _with_arguments(self, turn: Turn) -> Turn:
        """OpenAI writes a call's arguments as JSON text, which most templates would put in quotes again."""
        if CALLS not in turn or self._takes_arguments_as_text:
            return turn
        return turn | {CALLS: [_changed(call, arguments=nested(call["function"]["arguments"])) for call in turn[CALLS]]}

    def _check_whole(self, chat: Chat, found: set[str]) -> None:
        missing = []
        for index, turn in enumerate(chat.turns):
            where = f"turn {index + 1} ({turn['role']})"
            if any(f"call{index}_{each}" not in found for each in range(len(turn.get(CALLS, ())))):
                missing.append(f"tool calls (tool_calls or function_call) in {where}")
            if turn["content"].strip() and f"end{index}" not in found:
                missing.append(f"text in {where}")
            for name in turn.keys() & REASONING:  # many templates keep only the latest reasoning, as they were trained
                if f"thought{index}" not in found and not self._has_reasoning:
                    missing.append(f"{name!r} in {where}")
        if any(f"tool{index}" not in found for index in range(len(chat.tools))):
            missing.append("tools")
        if missing:
            raise RowError(
                f"has {missing[0]}, for which the model's template has no place. "
                "Write that into the content of a user's or assistant's turn, remove it, or use another model."
            )

    def _answer(self, chat: Chat, index: int, text: str, places: dict[str, int]) -> Span:
        """What the assistant wrote in one turn, up to the token that ends it."""
        turn = chat.turns[index]
        if not _has_more_than_text(turn) and {f"start{index}", f"end{index}"} <= places.keys():
            return places[f"start{index}"], places[f"end{index}"]
        start, end = self._by_difference(chat, index, text)
        if index and (_has_more_than_text(turn) or _END_OF_THOUGHT in turn["content"]):
            # The template's own tags around reasoning and calls are the model's to write, unless the prompt has them.
            prompt = self._render(chat._replace(turns=chat.turns[:index]), add_generation_prompt=True)
            start = len(prompt) if text.startswith(prompt) else start
        return start, end

    def _by_difference(self, chat: Chat, index: int, text: str) -> Span:
        """The part of the text that changes when a mark takes the turn's place."""
        # Later turns can depend on this one, as a tool's result does on its call. So leave them out where we can.
        shorter = chat._replace(turns=chat.turns[: index + 1])
        if text.startswith(so_far := self._render(shorter)):
            chat, text = shorter, so_far
        turns = [*chat.turns[:index], say("assistant", _MARK), *chat.turns[index + 1 :]]
        before, _, after = self._render(chat._replace(turns=turns)).partition(_MARK)
        start = _alike(before, text)
        end = len(text) - _alike(after[::-1], text[start:][::-1])
        if not text.endswith(after):  # a call can have an end token of its own, which only ends like the usual one
            tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            end = max(first for first, _ in tokens.offset_mapping if first <= end)
        return start, end


def _alike(one: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _has_more_than_text(turn: Turn) -> bool:
    return bool(turn.keys() & {CALLS, *REASONING})


def _loses_reasoning(turn: Turn, index: int, text: str, found: set[str]) -> bool:
    if turn.keys() & REASONING:
        return f"thought{index}" not in found
    thought = turn["content"].partition(_END_OF_THOUGHT)[0].removeprefix("<think>").strip()
    return turn["role"] == "assistant" and _END_OF_THOUGHT in turn["content"] and thought not in text


def _changed(whole: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return whole | {"function": whole["function"] | changes}


def _marked(chat: Chat) -> Chat:
    def after(text: str, mark: str) -> str:  # but before any space, which the template may trim
        words = text.rstrip()
        return words and words + _MARK.format(mark) + text[len(words) :]

    def named(wholes: list[dict[str, Any]], mark: str) -> list[dict[str, Any]]:
        return [_changed(each, name=after(each["function"]["name"], f"{mark}{at}")) for at, each in enumerate(wholes)]

    turns = []
    for index, turn in enumerate(chat.turns):
        start = _MARK.format(f"start{index}") if turn["role"] == "assistant" and turn["content"] else ""
        marked = turn | {"content": start + after(turn["content"], f"end{index}")}
        marked |= {name: after(turn[name], f"thought{index}") for name in turn.keys() & REASONING}
        turns.append(marked | ({CALLS: named(turn[CALLS], f"call{index}_")} if CALLS in turn else {}))
    return chat._replace(turns=turns, tools=named(chat.tools, "tool"))


def _places(marked: str) -> dict[str, int]:
    """Where each mark stands in the text without marks."""
    places, removed = {}, 0
    for mark in _MARKS.finditer(marked):
        places[mark[1]] = mark.start() - removed
        removed += len(mark[0])
    return places
