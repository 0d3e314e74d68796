"""Try a shipped tokenizer.json in the C++ tokenizer of ExecuTorch's runners."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.base.errors import NativeError
from workbench.base.isolation import stream
from workbench.targets.executorch.tokenizer import unicode_form
from workbench.targets.text_check import misread, miswritten, sample_texts


def runner_fault(source: Any, file: Path) -> str | None:
    """What the C++ tokenizer of ExecuTorch's runners gets wrong with this tokenizer.json, if anything."""
    form, texts = unicode_form(source.backend_tokenizer), sample_texts(source)
    texts = [(unicodedata.normalize("NFC", text) if form else text, is_chat) for text, is_chat in texts]
    try:
        ((read, written),) = stream(f"{__name__}:use_the_runners_tokenizer", file, texts, len(source))
    except NativeError as error:
        causes = [line.partition("] ")[2] for line in str(error).splitlines() if line.startswith("E tokenizers")]
        return f"ExecuTorch's runner cannot use {file.name} ({(causes or str(error).splitlines())[-1]})."
    reader = "ExecuTorch's runner"
    return misread(reader, source, texts, read) or miswritten(reader, source, written)


def use_the_runners_tokenizer(
    file: Path, texts: list[tuple[str, bool]], vocabulary: int
) -> Iterator[tuple[list[list[int]], list[str]]]:
    """In a child process: the tokens of each text, and the text of each token."""
    from pytorch_tokenizers import CppHFTokenizer

    tokenizer = CppHFTokenizer()
    tokenizer.load(str(file))

    def piece(token: int) -> str:
        try:
            return str(tokenizer.decode(token))
        except UnicodeDecodeError as error:  # a part of a character
            return error.object.decode(errors="replace")

    yield [tokenizer.encode(text, int(not is_chat), 0) for text, is_chat in texts], [*map(piece, range(vocabulary))]
