"""Equal runs of tokens, spread evenly over a text."""

import hashlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.base.errors import UserError
from workbench.base.files import user_path
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.data.text import Role, Text

MIN_TOKENS = 256
DEFAULT_LENGTH = 512
DEFAULT_WINDOWS: dict[Role, int] = {"calibration": 32, "evaluation": 16}
_FEWEST_WINDOWS = 4  # short texts get shorter windows, so that they still give an interval
_PASSAGE = 20_000  # characters
_OVERLAP_RUN = 32  # tokens

Share = Literal["all", "first three quarters", "last quarter"]


@dataclass(frozen=True)
class Windows:
    name: str
    tokens: np.ndarray  # [N, T]

    @property
    def key(self) -> str:
        return digest(self.tokens.tolist())

    def __str__(self) -> str:
        return f"{self.name}: {len(self.tokens)} windows of {self.tokens.shape[1]} tokens"


@dataclass(frozen=True)
class WindowReader:
    """Reads text for one model. The tokenizer is loaded only for text that the store has not seen."""

    store: Store
    tokenizer: Callable[[], Any]
    tokenizer_key: str
    max_context: int

    def read(self, text: Text, role: Role, share: Share = "all") -> Windows:
        if text.length and text.length > self.max_context:
            raise UserError(
                f"Windows of {text.length} tokens exceed the model's context. Use {self.max_context} or fewer."
            )
        stored = self.store.json("windows", self.key(text, role, share), lambda: self._cut(text, role, share))
        name = text.replace(split=stored["split"] or text.split).name(role)
        return Windows(name if share == "all" else f"{name}, {share}", np.array(stored["tokens"], dtype=np.int64))

    def key(self, text: Text, role: Role, *parts: Any) -> str:
        """For anything that is made from this text with this tokenizer."""
        file, folder = text.file(role), user_path(text.source)
        content = [
            (each.name if file else str(each.relative_to(folder)), self.store.file_hash(each))
            for each in text.files(role)
        ] or text.source
        options = text.model_dump(exclude={"source"})
        versions = version_of(".data", "transformers", "tokenizers", "datasets")
        return digest(content, options, role, parts, self.tokenizer_key, self.max_context, versions)

    def _cut(self, text: Text, role: Role, share: Share) -> dict[str, Any]:
        from workbench.data.documents import documents
        from workbench.data.sources import evenly_spaced, read_rows

        rows, split = read_rows(text, role)
        tokenizer, count = self.tokenizer(), text.windows or DEFAULT_WINDOWS[role]
        whole = "\n\n".join(document.text for document in documents(rows, text.column, tokenizer, text.source))
        boundary = len(whole) * 3 // 4
        whole = {"all": whole, "first three quarters": whole[:boundary], "last quarter": whole[boundary:]}[share]
        # Tokenizing all of a large corpus would take longer than using it.
        passages = max(100, 16 * count * (text.length or DEFAULT_LENGTH) // _PASSAGE)
        starts = evenly_spaced(-(-len(whole) // _PASSAGE), passages)
        whole = "".join(whole[start * _PASSAGE : (start + 1) * _PASSAGE] for start in starts)
        ids = np.array(tokenizer(whole, add_special_tokens=False, verbose=False).input_ids, dtype=np.int64)

        needed = max(MIN_TOKENS, 2 * (text.length or 0))
        if len(ids) < needed:
            part = "" if share == "all" else f" in its {share}"
            raise UserError(f"{text.source} has {len(ids)} tokens{part}, and {role} needs {needed}. Give more text.")
        opening = opening_tokens(tokenizer)
        length = (text.length or min(DEFAULT_LENGTH, self.max_context, len(ids) // _FEWEST_WINDOWS)) - len(opening)
        every = ids[: len(ids) // length * length].reshape(-1, length)
        chosen = evenly_spaced(len(every), count)
        if text.seed is not None:
            chosen = sorted(random.Random(text.seed).sample(range(len(every)), len(chosen)))
        return {"split": split, "tokens": [opening + row for row in every[chosen].tolist()]}


def opening_tokens(tokenizer: Any) -> list[int]:
    """The start token, for models that expect one. They score badly without it."""
    return [first for first in tokenizer("a").input_ids[:1] if first == tokenizer.bos_token_id]


class Trace(NamedTuple):
    """Enough of a text to know it again, and not enough to read it: the hashes of its runs of `length` tokens."""

    length: int
    hashes: list[str]

    @classmethod
    def of(cls, tokens: np.ndarray, longest: int = _OVERLAP_RUN) -> "Trace":
        length = min(_OVERLAP_RUN, longest, tokens.shape[1])
        return cls(length, [_hash(run) for row in sliding_window_view(tokens, length, axis=1) for run in row[::length]])

    def share_of(self, windows: Windows) -> float:
        """How much of the windows also stands, word for word, in this text."""
        seen, covered = set(self.hashes), np.zeros(windows.tokens.shape, bool)
        for index, row in enumerate(windows.tokens):
            for start in range(len(row) - self.length + 1):
                if _hash(row[start : start + self.length]) in seen:
                    covered[index, start : start + self.length] = True
        return float(covered.mean())


def _hash(tokens: np.ndarray) -> str:
    return hashlib.blake2b(tokens.tobytes(), digest_size=8).hexdigest()
