"""Exports and baselines record hashes of windows and examples, so the tokens of a clean file must never change."""

import json

import pandas as pd
import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import workbench as wb
from tests import tiny
from tests.texts import assistant, user, write
from workbench.base.keys import digest
from workbench.base.store import Store
from workbench.data import examples
from workbench.data.windows import WindowReader

LINES = tiny.sentences(120)
ALPACA = [
    {"id": at, "instruction": line[:20], "input": ["", line[:5], " "][at % 3], "output": f" {line[20:]}\r\nmore"}
    for at, line in enumerate(LINES)
]
SYSTEM = {"role": "system", "content": "Be brief. "}
CHATS = [
    {"messages": [SYSTEM, user(line[:9]), assistant(line[9:30]), user("And?"), assistant(line[30:])]} for line in LINES
]
WRITERS = {
    "notes.txt": lambda path: path.write_text("\n".join(LINES), encoding="utf-8"),
    "text.jsonl": lambda path: write(path, [{"text": line} for line in ["", *LINES]]),
    "chats.jsonl": lambda path: write(path, CHATS),
    "alpaca.json": lambda path: path.write_text(json.dumps(ALPACA)),
    "alpaca.csv": lambda path: pd.DataFrame(ALPACA).to_csv(path),
    "alpaca.parquet": lambda path: pd.DataFrame(ALPACA).to_parquet(path),
    "hub": lambda path: [write(path / "train.jsonl", CHATS[:70]), write(path / "test.jsonl", CHATS[70:])],
}
# As the code of saved results' first format gave them.
HASHES = {
    "builtin": "f97716be84f5043db5d67476078a7188",
    "notes.txt": "8ebbcf7d12274089ca46a2c387f6fdfe",
    "text.jsonl": "c9ec81620800b51cfa39f3dfc57939a1",
    "chats.jsonl": "0981879867b264f2ed40c672befa77f8",
    "alpaca.json": "46bac5e8aac0cc53339e43ac461bb0cc",
    "alpaca.csv": "df83f6d22d7b35664e4fb99521bec51c",
    "alpaca.parquet": "46bac5e8aac0cc53339e43ac461bb0cc",
    "hub": "186a4dd2be2136e9f3c000c6a9a8c432",
}


def reader_for(tokenizer):
    return WindowReader(
        Store(), lambda: tokenizer, digest(tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template), 128
    )


def hash_of(name, folder):
    if name in WRITERS:
        WRITERS[name](folder / name)
    reader, text = reader_for(tiny.make_tokenizer(adds_bos=True)), wb.Text(folder / name if name in WRITERS else name)
    windows = [reader.read(text, "calibration"), reader.read(text.replace(seed=1), "evaluation", "last quarter")]
    found = examples.read_examples(reader, text, 4000)
    return digest([each.key for each in windows], found["training"], found["validation"])


@pytest.mark.parametrize("name", HASHES)
def test_clean_files_keep_their_tokens(name, tmp_path):
    assert hash_of(name, tmp_path) == HASHES[name]


def test_a_start_token_that_the_template_wrote_is_not_added_again(tmp_path):
    tokenizer = tiny.make_tokenizer(adds_bos=True)
    tokenizer.chat_template = "{{ bos_token }}" + tiny.CHAT_TEMPLATE
    tokens = reader_for(tokenizer).read(wb.Text(write(tmp_path / "a.jsonl", CHATS), windows=999), "evaluation").tokens
    whole = tokenizer.apply_chat_template(CHATS[0]["messages"][:2], tokenize=False)
    opening = tokenizer(whole, add_special_tokens=False).input_ids
    assert tokens[0, : len(opening)].tolist() == opening
    assert (tokens[:, 0] == 0).all()
    assert (tokens[:, 1] != 0).all()


def like_llama2():
    """It puts a space before any text, and does not divide it into words."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator(LINES, trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>"], show_progress=False))
    core.pre_tokenizer = None
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def with_trimmed_offsets():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


@pytest.mark.parametrize("make", [tiny.make_tokenizer, like_llama2, with_trimmed_offsets])
def test_a_long_text_is_tokenized_in_short_pieces_to_the_same_tokens(make, monkeypatch):
    monkeypatch.setattr(examples, "_PIECE", 300)
    monkeypatch.setattr(examples, "_MARGIN", 40)
    tokenizer, text, lengths = make(), " " + "  한국어 🙂\n\n".join(LINES) + "  ", []

    def watched(piece, **options):
        lengths.append(len(piece))
        return tokenizer(piece, **options)

    assert examples.tokenize_in_pieces(watched, text).tolist() == tokenizer(text, add_special_tokens=False).input_ids
    assert max(lengths) < 400
