"""What can be asked of any stage: how likely a continuation is, and what it would write."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.base.errors import UserError, first_line
from workbench.data.templates import render_chat
from workbench.data.turns import INSTRUCTING, Turn

if TYPE_CHECKING:
    from torch import Tensor


class Request(NamedTuple):
    context: list[int]
    continuation: list[int]

    @property
    def inputs(self) -> list[int]:
        """The tokens that the model reads."""
        return self.context + self.continuation[:-1]


def shared_length[Item](first: list[Item], second: list[Item]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def split_at_difference(first: str, second: str) -> list[tuple[str, str, str]]:
    """Each text as what they share, its first word that differs, and the rest."""
    words = [re.findall(r"\s*\S+|\s+", each) for each in (first, second)]
    at = shared_length(*words)
    return [("".join(each[:at]), "".join(each[at : at + 1]), "".join(each[at + 1 :])) for each in words]


class Prompt(NamedTuple):
    """Writing ends at the limit, before an end token, or on any text in `stops`. Temperature 0 is greedy."""

    tokens: list[int]
    limit: int
    end_tokens: list[int]
    stops: tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Query(NamedTuple):
    """A prompt as an app gives it to a runner, and the tokens that transformers reads in it."""

    text: str
    is_chat: bool  # it is in the chat template, so the tokenizer adds no start token
    tokens: list[int]

    @classmethod
    def of(cls, tokenizer: Any, asked: str | list[Turn], chat: bool = True, tools: list[Any] | None = None) -> Query:
        """Through the chat template, if there is one and `chat` is set. Without it, only a lone question will do."""
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        if not turns or turns[-1]["role"] == "assistant":
            raise UserError("The chat must end with a turn for the model to answer. Add the user's.")
        is_lone, prompt = [turn["role"] for turn in turns] == ["user"] and not tools, turns[-1]["content"]
        if is_chat := bool(chat and tokenizer.chat_template):
            try:
                prompt = render_chat(tokenizer, turns, tools=tools or None, add_generation_prompt=True)
            except Exception as error:  # a template is a program, and can raise anything
                raise UserError(
                    f"The model's chat template rejects {'a lone user turn' if is_lone else 'this chat'}: "
                    f"{first_line(error)}. Write the prompt out in full, and pass chat=False."
                ) from None
            for turn in _dropped(tokenizer, turns, tools, prompt):
                raise UserError(f"The model's chat template drops a {turn['role']} turn. Put that text in the user's.")
        elif not is_lone:
            raise UserError("Messages need a chat template. Give plain text, or use a chat model with chat=True.")
        if not (tokens := tokenizer.encode(prompt, add_special_tokens=not is_chat, verbose=False)):
            raise UserError("The prompt is empty. Give some text to continue.")
        return cls(prompt, is_chat, tokens)


def _dropped(tokenizer: Any, turns: list[Turn], tools: list[Any] | None, prompt: str) -> Iterator[Turn]:
    """A template may edit a turn that it keeps, as SmolLM3's takes out "/no_think". So a mark is looked for."""
    for at, turn in enumerate(turns):
        if turn["role"] in INSTRUCTING and turn["content"].strip() not in prompt:
            marked = [*turns[:at], {**turn, "content": f"{turn['content']} {_MARK}"}, *turns[at + 1 :]]
            if _MARK not in render_chat(tokenizer, marked, tools=tools or None, add_generation_prompt=True):
                yield turn


_MARK = "\ufdd0"  # a noncharacter, which no text has
Reader = Callable[[dict[int, list[int]]], "Tensor"]  # the logits [B, V] after some texts, which go by their numbers


def write(read: Reader, prompts: dict[int, Prompt], decode: Callable[[list[int]], str]) -> Iterator[tuple[int, int]]:
    """Continue some prompts together, on any stage. Yields each prompt's number with each of its new tokens."""
    active = {number: _Writing(prompt, decode) for number, prompt in prompts.items() if prompt.limit > 0}
    while active:
        rows = read({number: each.prompt.tokens + each.tokens for number, each in active.items()})
        for (number, writing), logits in zip(list(active.items()), rows, strict=True):
            written = len(writing.tokens)
            if not writing.step(logits):
                del active[number]
            yield from ((number, token) for token in writing.tokens[written:])


class _Writing:
    """One prompt's continuation so far."""

    def __init__(self, prompt: Prompt, decode: Callable[[list[int]], str]) -> None:
        import torch

        self.prompt, self.decode, self.generator = prompt, decode, torch.Generator().manual_seed(prompt.seed)
        self.tokens: list[int] = []

    def step(self, logits: Tensor) -> bool:
        """Take a token from the logits [V], and say whether more should follow."""
        prompt = self.prompt
        token = self._sample(logits.cpu()) if prompt.temperature else int(logits.argmax())
        if token in prompt.end_tokens:
            return False
        self.tokens.append(token)
        text = self.decode(self.tokens) if prompt.stops else ""
        return len(self.tokens) < prompt.limit and not any(stop in text for stop in prompt.stops)

    def _sample(self, logits: Tensor) -> int:
        best, tokens = logits.topk(self.prompt.top_k if 0 < self.prompt.top_k < len(logits) else len(logits))
        chances = (best / self.prompt.temperature).softmax(-1)
        chances = chances * (chances.cumsum(0) - chances < self.prompt.top_p)
        return int(tokens[chances.multinomial(1, generator=self.generator)])
