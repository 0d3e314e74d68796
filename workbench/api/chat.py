"""Talking to a stage or to an export: one reply, or a conversation."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from typing import Any, Literal, Self
from unicodedata import normalize

from pydantic import Field

from workbench.base.arguments import checked
from workbench.base.errors import UserError
from workbench.base.values import Value
from workbench.data.cells import RowError
from workbench.data.turns import Turn, read_turns, say
from workbench.display.blocks import harmless
from workbench.measure.requests import Prompt, Query

Reason = Literal["end_token", "max_tokens", "context"]
Writer = Callable[[Prompt], Generator[int, None, None]]
Stream = bool | Callable[[str], object]
Asked = str | Iterable[Mapping[str, Any]]  # a text, or messages


class Reply(str):
    """The text. Its `reason` for stopping is "end_token", "max_tokens", or a full "context"."""

    reason: Reason

    def __new__(cls, text: str, reason: Reason = "end_token") -> Self:
        reply = super().__new__(cls, text)
        reply.reason = reason
        return reply


class Sampling(Value):
    """Temperature 0 always takes the likeliest token. `top_k=0` and `top_p=1` leave no token out."""

    max_tokens: int = Field(default=128, ge=0)
    temperature: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    top_k: int = Field(default=0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int = Field(default=0, ge=0, lt=2**62)


@dataclass
class Speaker:
    """A stage or an export. `open` loads it, for as many replies as are wanted."""

    tokenizer: Any
    context: int
    end_tokens: list[int]
    open: Callable[[], AbstractContextManager[Writer]]
    unicode_form: Any = None

    def query(self, prompt: Asked, chat: bool = True) -> Query:
        try:
            turns = [say("user", prompt)] if isinstance(prompt, str) else read_turns(list(prompt))
        except RowError as error:
            raise error.at("the chat") from None
        if self.unicode_form:
            turns = [turn | {"content": normalize(self.unicode_form, turn["content"])} for turn in turns]
        query = Query.of(self.tokenizer, turns, chat)
        if len(query.tokens) >= self.context:
            raise UserError(
                f"The context is full: {len(query.tokens)} tokens leave no room in {self.context}. "
                "Shorten the prompt, or export with a larger context."
            )
        return query

    def reason(self, query: Query, sampling: Sampling, has_ended: bool) -> Reason:
        has_room = len(query.tokens) + sampling.max_tokens <= self.context
        return "end_token" if has_ended else "max_tokens" if has_room else "context"

    def reply(self, write: Writer, query: Query, sampling: Sampling, stream: Stream) -> Reply:
        limit, tokens, shown = min(sampling.max_tokens, self.context - len(query.tokens)), list[int](), 0
        show = _print if stream is True else stream
        prompt = Prompt(query.tokens, limit, self.end_tokens, **sampling.model_dump(exclude={"max_tokens"}))
        with closing(write(prompt)) as written:
            for token in written if limit else ():
                tokens.append(token)
                # A token can be a part of a character.
                if show and (whole := self._text(tokens).rstrip("\ufffd"))[shown:]:
                    show(whole[shown:])
                    shown = len(whole)
        if show and self._text(tokens)[shown:]:
            show(self._text(tokens)[shown:])
        if stream is True:
            print()
        return Reply(self._text(tokens), self.reason(query, sampling, len(tokens) < limit))

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def generate(self, query: Query, sampling: Sampling, stream: Stream) -> Reply:
        with self.open() as write:
            return self.reply(write, query, sampling, stream)


def _print(text: str) -> None:
    sys.stdout.write(harmless(text))
    sys.stdout.flush()


@checked
class Chat:
    """A conversation, from `Result.chat` or `Export.chat`. The model stays loaded until `close`, or a `with` ends."""

    def __init__(self, speaker: Speaker, system: str | None, sampling: Sampling) -> None:
        if not speaker.tokenizer.chat_template:
            raise UserError("This model has no chat template. Use `generate` to continue a text, or use a chat model.")
        self._speaker, self._sampling, self._loaded = speaker, sampling, ExitStack()
        self._opening = [say("system", system)] if system else []
        self._write: Writer | None = None
        self.messages: list[Turn] = list(self._opening)
        weakref.finalize(self, self._loaded.close)

    def send(self, text: str, *, stream: Stream = False) -> Reply:
        """The model's answer. Both turns join `messages`, unless it fails or is interrupted."""
        query = self._speaker.query([*self.messages, asked := say("user", text)])
        self._write = self._write or self._loaded.enter_context(self._speaker.open())
        sampling = self._sampling.replace(seed=self._sampling.seed + len(self.messages) // 2)
        reply = self._speaker.reply(self._write, query, sampling, stream)
        self.messages += [asked, say("assistant", reply)]
        return reply

    def reset(self) -> None:
        """Start a new conversation."""
        self.messages = list(self._opening)

    def close(self) -> None:
        self._loaded.close()
        self._write = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "\n\n".join(f"{turn['role']}: {harmless(turn['content'])}" for turn in self.messages) or "An empty chat."
