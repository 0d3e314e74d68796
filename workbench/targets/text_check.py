"""Does a shipped tokenizer read and write text as the source's does in transformers?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError
from workbench.data.templates import render_chat
from workbench.measure.requests import shared_length
from workbench.model.tokenizer_files import load_tokenizer

SAMPLES = (
    "Hello, world! It's 2024, and I'LL pay $1,234.56 (or  7.5%) for it.",
    " A leading space, two  spaces, and one at the end ",
    "    indented, as code is",
    "Lines:\n\n  1. first\r\n\t2. second\n   33",
    "def f(x_1):\n    return {'key': x_1 ** 2}  # https://example.com/?a=b",
    "Grün, crème brûlée, año, Łódź, tiếng Việt — “quoted”…",
    "Привет, мир! Γειά σου κόσμε.",  # noqa: RUF001
    "你好，世界。がんばって！カタカナ 한국어",  # noqa: RUF001
    "مرحبًا بالعالم שלום",
    "नमस्ते दुनिया สวัสดีชาวโลก",
    "👍🏽 👩‍🔬 ½ x² ≤ 3\u00a0km",
)
_CHATS = (["user"], ["user", "assistant", "user"], ["system", "user", "assistant", "user"])


def transformers_fault(source: Any, folder: Path) -> str | None:
    """What transformers gets wrong with the tokenizer and the chat templates in this folder, if anything."""
    try:
        shipped = load_tokenizer(folder)
    except UserError as error:
        return str(error)
    if shipped.chat_template != source.chat_template:
        return "The export's chat templates are not the source's."
    texts, reader = sample_texts(source), "With the export's files, transformers"
    read = [shipped.encode(text, add_special_tokens=not is_chat, verbose=False) for text, is_chat in texts]
    return misread(reader, source, texts, read) or miswritten(reader, source, pieces(shipped, range(len(source))))


def pieces(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """What each token adds to a text. Some tokenizers would strip a space from one that stood alone."""
    first = tokenizer.encode("a", add_special_tokens=False)
    rows = [first, *([*first, token] for token in tokens)]
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # which transformers would call once for each
        opening, *texts = backend.decode_batch(rows, skip_special_tokens=False)
    else:
        opening, *texts = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
    return [text.removeprefix(opening) for text in texts]


def sample_texts(source: Any) -> list[tuple[str, bool]]:
    """Each with whether it is a chat, which has its start token already. None has a character that the source lacks."""

    def is_known(character: str) -> bool:
        tokens = source.encode(f"a{character}", add_special_tokens=False)
        return source.unk_token_id not in tokens and tokens != source.encode("a", add_special_tokens=False)

    samples = ["".join(filter(is_known, sample)) for sample in SAMPLES]
    texts = [(sample, False) for sample in samples if sample]
    texts += [(f"{token}a{token}", False) for token in source.get_added_vocab() if token != source.unk_token]
    for first, roles in enumerate(_CHATS if source.chat_template else ()):
        chat = [{"role": role, "content": text} for role, text in zip(roles, samples[2 * first :], strict=False)]
        try:
            texts.append((render_chat(source, chat, add_generation_prompt=True), True))
        except Exception:  # a template is a program: it may take no system turn, or need tools
            continue
    return texts


def misread(reader: str, source: Any, texts: list[tuple[str, bool]], read: list[list[int]]) -> str | None:
    for (text, is_chat), got in zip(texts, read, strict=True):
        if got != (want := source.encode(text, add_special_tokens=not is_chat, verbose=False)):
            at = shared_length(got, want)
            got_there, want_there = (source.convert_ids_to_tokens(each[at : at + 3]) for each in (got, want))
            return f"{reader} reads {got_there} in {text[:80]!r}, where the source's tokenizer reads {want_there}."
    return None


def miswritten(reader: str, source: Any, written: list[str]) -> str | None:
    for token, (got, want) in enumerate(zip(written, pieces(source, range(len(written))), strict=True)):
        if got != want:
            return f"{reader} writes token {token} as {got!r}, where the source's tokenizer writes {want!r}."
    return None
