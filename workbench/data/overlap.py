"""Enough of a text to know it again, without the text: how much of the evaluation a recipe has learned from."""

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.data.documents import Document

_SENTENCE = re.compile(r"\S[^\n.!?。]*(?:[.!?](?!\s)[^\n.!?。]*)*")
_SHORT_CHAT, _LONG_SENTENCE = 200, 400  # characters
_WORDS_IN_A_PIECE = 16  # on average, where text has no sentences
_MOST_CHARACTERS = 10_000_000  # of a larger text, only that share of the hashes is kept
_MOST_REPEATS = 2  # a sentence in more documents than this is boilerplate
_HASH_BYTES = 6


class Trace(NamedTuple):
    """The hashes of a text's documents and sentences, as far as they are below `ceiling`."""

    ceiling: int
    hashes: list[int]


class Sentences(NamedTuple):
    """A trace, and how many characters of the text each of its hashes stands for."""

    ceiling: int
    hashes: list[int]
    weights: list[int]

    @classmethod
    def of(cls, documents: list[Document]) -> "Sentences":
        texts = {each.text if each.said is None else each.said: each.said is not None for each in documents}
        ceiling = int(256**_HASH_BYTES * min(1, _MOST_CHARACTERS / max(1, sum(map(len, texts)))))
        # Whole documents weigh next to nothing. They decide where every sentence is boilerplate.
        weights, repeats = dict.fromkeys(map(_hash, texts), 1), Counter[int]()
        for text, is_chat in texts.items():
            own = {key: len(piece) for piece in _sentences(text) if (key := _hash(piece)) < ceiling}
            if is_chat and len(text) <= _SHORT_CHAT:  # distinct ones often share a question or an answer
                own = {key: weights.get(key, 0) for key in own} | {_hash(text): len(text)}
            weights |= own
            repeats.update(own.keys())
        kept = sorted(key for key in weights if key < ceiling)  # in an order that tells nothing of the text
        return cls(ceiling, kept, [weights[key] * (repeats[key] <= _MOST_REPEATS) for key in kept])

    @property
    def trace(self) -> Trace:
        return Trace(self.ceiling, self.hashes)

    def share_in(self, trace: Trace) -> float:
        seen = set(trace.hashes)
        known = {key: weight for key, weight in zip(self.hashes, self.weights, strict=True) if key < trace.ceiling}
        return sum(weight for key, weight in known.items() if key in seen) / max(1, sum(known.values()))


def _sentences(text: str) -> Iterator[str]:
    for match in _SENTENCE.finditer(text):
        if len(sentence := match[0]) <= _LONG_SENTENCE:
            yield sentence
            continue
        start = 0
        for word in re.finditer(r"\S+", sentence):  # cut by what the words are, so that a shifted copy is cut alike
            if zlib.crc32(word[0].encode()) % _WORDS_IN_A_PIECE == 0:
                yield sentence[start : word.end()]
                start = word.end()
        yield sentence[start:]


def _hash(text: str) -> int:
    words = " ".join(text.split()) if len(text) < _MOST_CHARACTERS // 100 else text
    return int.from_bytes(hashlib.blake2b(words.encode(errors="replace"), digest_size=_HASH_BYTES).digest())


class TokenTrace(NamedTuple):
    """What saved results of format 1 hold: the hashes of runs of `length` tokens."""

    length: int
    hashes: list[str]

    def share_of(self, windows: np.ndarray) -> float:
        """How much of the windows also stands, token for token, in this text."""
        seen, covered = set(self.hashes), np.zeros(windows.shape, bool)
        for index, row in enumerate(windows):
            for start in range(len(row) - self.length + 1):
                if hashlib.blake2b(row[start : start + self.length].tobytes(), digest_size=8).hexdigest() in seen:
                    covered[index, start : start + self.length] = True
        return float(covered.mean())


Traces = list[tuple[str, Trace | TokenTrace]]  # each after the role of its text


def spell_traces(traces: Traces) -> list[Any]:
    return [(role, trace._asdict() if isinstance(trace, Trace) else trace) for role, trace in traces]


def parse_traces(spelled: list[Any]) -> Traces:
    return [(role, Trace(**each) if isinstance(each, dict) else TokenTrace(*each)) for role, each in spelled]
