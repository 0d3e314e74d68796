"""Equal runs of tokens, spread evenly over a text."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from workbench.base.errors import UserError
from workbench.base.files import user_path
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.data.documents import Document, read_documents
from workbench.data.overlap import Sentences
from workbench.data.sources import evenly_spaced
from workbench.data.text import Role, Text

MIN_TOKENS = 256
DEFAULT_LENGTH = 512
DEFAULT_WINDOWS: dict[Role, int] = {"calibration": 32, "evaluation": 16}
_FEWEST_WINDOWS = 4  # short texts get shorter windows, so that they still give an interval
_PASSAGE = 20_000  # characters
_BETWEEN = "\n\n"  # documents

Share = Literal["all", "first three quarters", "last quarter"]


@dataclass(frozen=True)
class Windows:
    name: str
    tokens: np.ndarray  # [N, T]
    origin: tuple[Text, Role, Share] | None = None  # the text that they were cut from
    counted: np.ndarray | None = None  # [N, T]: the predictions that are scored, if not all

    def first(self, windows: int, length: int) -> "Windows":
        counted = None if self.counted is None else self.counted[:windows, :length]
        return Windows(self.name, self.tokens[:windows, :length].copy(), counted=counted)

    @cached_property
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
        name += "" if share == "all" else f", {share}"
        name += f" ({', '.join(stored['losses'])})" if stored["losses"] else ""
        whole = text.replace(windows=None, length=None, seed=None)
        return Windows(name, np.array(stored["tokens"], dtype=np.int64), (whole, role, share))

    def sentences(self, text: Text, role: Role, share: Share = "all") -> Sentences:
        def compute() -> Sentences:
            return Sentences.of(_share_of(read_documents(text, role, self.tokenizer()).documents, share))

        return Sentences(*self.store.json("sentences", self.key(text, role, share), compute))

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
        tokenizer, count = self.tokenizer(), text.windows or DEFAULT_WINDOWS[role]
        reading = read_documents(text, role, tokenizer)
        whole = _BETWEEN.join(document.text for document in reading.documents)
        whole = whole[slice(*_bounds(len(whole), share))]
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
        every = []
        for start in range(0, len(ids) - length + 1, length):
            added = [] if ids[start : start + 1].tolist() == opening else opening  # a template may have written it
            if (end := start + length + len(opening) - len(added)) <= len(ids):
                every.append((added, ids[start:end]))
        chosen = evenly_spaced(len(every), count)
        if text.seed is not None:
            chosen = sorted(random.Random(text.seed).sample(range(len(every)), len(chosen)))
        tokens = [added + run.tolist() for added, run in map(every.__getitem__, chosen)]
        return {"split": reading.split, "losses": reading.losses, "tokens": tokens}


def _bounds(length: int, share: Share) -> tuple[int, int]:
    boundary = length * 3 // 4
    return {"all": (0, length), "first three quarters": (0, boundary), "last quarter": (boundary, length)}[share]


def _share_of(documents: list[Document], share: Share) -> list[Document]:
    """Plain text is cut at the boundary, and a chat counts where it starts."""
    first, last = _bounds(sum(len(each.text) + len(_BETWEEN) for each in documents) - len(_BETWEEN), share)
    kept, start = [], 0
    for document in documents:
        text = document.text[max(0, first - start) : max(0, last - start)]
        if text and (document.said is None or start >= first):
            kept.append(document._replace(text=text))
        start += len(document.text) + len(_BETWEEN)
    return kept


def opening_tokens(tokenizer: Any) -> list[int]:
    """The start token, for models that expect one. They score badly without it."""
    return [first for first in tokenizer("a").input_ids[:1] if first == tokenizer.bos_token_id]
