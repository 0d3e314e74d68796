"""Examples to fine-tune on: tokens, and which of them the model should learn to write."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.base.errors import UserError
from workbench.data.chats import Span
from workbench.data.documents import Document, read_documents
from workbench.data.text import Text
from workbench.data.windows import DEFAULT_LENGTH, WindowReader, opening_tokens

Example = dict[str, list[Any]]  # "tokens", and "answer" with a bool for each
LONGEST_CHAT = 2048  # tokens
_FEWEST, _MOST_HELD_OUT = 8, 24
_PIECE, _MARGIN = 100_000, 1_000  # characters
_END_OF_WORD = re.compile(r"(?<=\S)\s|\Z")


class _Run(NamedTuple):
    """An example, in the compact form that most of a large text never leaves."""

    opening: list[int]
    ids: np.ndarray
    learned: Sequence[bool] | None = None  # or all of them

    def example(self) -> Example:
        tokens = self.opening + self.ids.tolist()
        return {"tokens": tokens, "answer": list(self.learned or [index > 0 for index in range(len(tokens))])}

    @property
    def teaches(self) -> bool:
        return len(self.opening) + len(self.ids) > 1 if self.learned is None else any(self.learned)


class ChatTokens(NamedTuple):
    run: _Run
    length: int  # of the chat's own tokens, before any cut
    is_cut: bool
    learned: list[Span]  # the characters of the tokens that are learned


def read_examples(reader: WindowReader, text: Text, tokens: int) -> dict[str, Any]:
    """ "training" examples of about `tokens` tokens, if there are that many, and others for "validation"."""
    key = reader.key(text, "calibration", "examples", tokens)
    return reader.store.json("examples", key, lambda: _cut(reader, text, tokens)) | {"key": key}


def tokenize_chat(tokenizer: Any, chat: Document, opening: list[int], longest: int) -> ChatTokens:
    encoded = tokenizer(chat.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, added = encoded.input_ids, [] if encoded.input_ids[:1] == opening else opening
    offsets = encoded.offset_mapping[: longest - len(added)]
    inside = [any(start < to and end > at for at, to in chat.answers or ()) for start, end in offsets]
    # The token after an answer ends the turn, and a model that never learns it never stops.
    learned = [False] * len(added) + [now or before for now, before in zip(inside, [False, *inside], strict=False)]
    learned[:1] = [False]  # nothing comes before the first token
    spans: list[Span] = []
    for index, (start, end) in enumerate(offsets, len(added)):
        if learned[index]:
            spans.append((spans.pop()[0] if learned[index - 1] else start, end))
    return ChatTokens(_Run(added, np.array(ids[: len(offsets)]), learned), len(ids), len(offsets) < len(ids), spans)


def tokenize_in_pieces(tokenizer: Any, text: str) -> np.ndarray:
    """The tokens of the whole text. In one call, a tokenizer takes about 170 bytes for each character."""
    pieces, start = [], 0
    while start < len(text):
        end = next(_END_OF_WORD.finditer(text, min(start + _PIECE, len(text)))).start()
        first = max(0, start - _MARGIN)  # the text on both sides can change the tokens at a seam
        encoded = tokenizer(
            text[first : end + _MARGIN], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        at = first + np.array([offset for offset, _ in encoded.offset_mapping], np.int64)
        pieces.append(np.array(encoded.input_ids, np.int32)[(start <= at) & ((at < end) | (end == len(text)))])
        start = end
    return np.concatenate(pieces)


def _cut(reader: WindowReader, text: Text, tokens: int) -> dict[str, Any]:
    tokenizer = reader.tokenizer()
    opening, longest = opening_tokens(tokenizer), min(LONGEST_CHAT, reader.max_context)
    reading = read_documents(text, "calibration", tokenizer)
    found = list({each.text: each for each in reading.documents}.values())  # a repeat could land on both sides
    random.Random(0).shuffle(found)
    runs: list[_Run] = []
    cut, idle, wanted = 0, 0, tokens + _MOST_HELD_OUT * longest
    for document in found:
        if document.answers is None:
            ids = tokenize_in_pieces(tokenizer, document.text)
            added = [] if ids[:1].tolist() == opening else opening
            count, length = len(ids), min(DEFAULT_LENGTH, longest) - len(added)
            runs += [_Run(added, ids[start : start + length]) for start in range(0, count, length)]
        else:
            run, count, is_cut, _ = tokenize_chat(tokenizer, document, opening, longest)
            runs.append(run)
            cut, idle = cut + is_cut, idle + (not run.teaches)
        if (wanted := wanted - min(count, longest)) < 0:
            break
    runs = [run for run in runs if run.teaches]
    if len(runs) < _FEWEST:
        raise UserError(
            f"{text.source} gives {len(runs)} examples with something to learn in their first {longest} tokens, "
            f"and training needs {_FEWEST}. Give more text, or chats with assistant turns."
        )
    random.Random(0).shuffle(runs)
    held_out = min(_MOST_HELD_OUT, max(2, len(runs) // 10))
    training = []
    for run in runs[held_out:]:
        if tokens > 0:
            training.append(run.example())
            tokens -= len(training[-1]["tokens"])
    used = sum(len(example["tokens"]) for example in training)
    is_all = wanted >= 0 and len(training) + held_out == len(runs)
    notes = [f"Trained on {len(training):,} examples of {used:,} tokens in all, and validated on {held_out}."]
    notes += [] if is_all else ["The text has more: raise `steps` or `batch` to use it."]
    notes += training_notes(reading.documents, cut, idle, longest) + reading.notes
    return {"training": training, "validation": [run.example() for run in runs[:held_out]], "note": " ".join(notes)}


def training_notes(documents: list[Document], cut: int, idle: int, longest: int) -> list[str]:
    counts = {
        f"Chats that were cut at {longest} tokens": cut,
        "Chats that were left out, since they have no answer to learn": idle,
        "Repeated documents, which count once": len(documents) - len({each.text for each in documents}),
    }
    return [f"{what}: {count:,}." for what, count in counts.items() if count]
