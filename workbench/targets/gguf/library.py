"""llama.cpp itself, through llama-cpp-python's bindings of its C API. Everything here runs in a child process."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp


class Model:
    def __init__(self, file: Path, vocabulary_only: bool = False) -> None:
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only, settings.n_gpu_layers = vocabulary_only, 0
        self.handle: Any = llama_cpp.llama_model_load_from_file(bytes(file), settings)
        if not self.handle:
            raise SystemExit(f"llama.cpp cannot load {file}.")  # its reason is in the lines before
        self.vocabulary: Any = llama_cpp.llama_model_get_vocab(self.handle)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)

    def tokenize(self, text: str, is_chat: bool) -> list[int]:
        raw = text.encode()
        tokens = (llama_cpp.llama_token * (len(raw) * 3 + 8))()
        count = llama_cpp.llama_tokenize(self.vocabulary, raw, len(raw), tokens, len(tokens), not is_chat, True)
        return tokens[:count]

    def piece(self, token: int) -> bytes:
        text = ctypes.create_string_buffer(4096)
        length = llama_cpp.llama_token_to_piece(self.vocabulary, token, text, len(text), 0, True)
        return ctypes.string_at(text, length)

    def ends(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.vocabulary, token))


def read_vocabulary(file: Path, texts: list[tuple[str, bool]]) -> Iterator[dict[str, Any]]:
    """The tokens that it "read" in each text, what is "written" for each token, and those that are "ends"."""
    model = Model(file, vocabulary_only=True)
    yield {
        "read": [model.tokenize(*each) for each in texts],
        "written": [model.piece(token).decode(errors="replace") for token in range(model.size)],
        "ends": [*filter(model.ends, range(model.size))],
    }
