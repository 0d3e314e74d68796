"""The default text of a chat model: the built-in corpus, and built-in chats in the model's own template."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.base.bundled import bundled
from workbench.base.errors import UserError
from workbench.data.documents import read_documents
from workbench.data.examples import tokenize_chat
from workbench.data.text import Role, Text
from workbench.data.windows import WindowReader, Windows, opening_tokens


def with_chats(reader: WindowReader, prose: Windows, role: Role) -> Windows:
    """Chats take the place of up to half of the windows. In those, only the answers are scored."""
    (count, length), text = prose.tokens.shape, Text(bundled(f"data/corpus/{role}-chats.jsonl"))
    key = reader.key(text, role, "packed", length)
    chats = reader.store.json("windows", key, lambda: _packed(reader.tokenizer(), text, role, length))
    # By the Thue-Morse sequence, so that the first few windows and every second one have both kinds.
    places = [index for index in range(count) if index.bit_count() % 2][: len(chats)]
    if not places:
        return prose
    tokens, counted = prose.tokens.copy(), np.ones((count, length), bool)
    tokens[places], counted[places] = zip(*chats[: len(places)], strict=True)
    name = f"{prose.name}, with {len(places)} windows of built-in chats (model-written)"
    return replace(prose, name=name, tokens=tokens, counted=counted)


def _packed(tokenizer: Any, text: Text, role: Role, length: int) -> list[tuple[list[int], list[bool]]]:
    """Each window starts with a chat, and says after which of its tokens a part of an answer comes."""
    try:
        documents = read_documents(text, role, tokenizer).documents
    except UserError:  # the template needs a system turn, or tools
        return []
    windows, tokens, answers = [], list[int](), list[bool]()
    for document in documents:
        example = tokenize_chat(tokenizer, document, opening_tokens(tokenizer), length + 1).run.example()
        tokens, answers = tokens + example["tokens"], answers + example["answer"]
        if len(tokens) > length:
            windows += [(tokens[:length], answers[1 : length + 1])] * any(answers[:length])
            tokens, answers = [], []
    return windows
