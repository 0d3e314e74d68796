"""Small text files, and models that are only a config and a tokenizer."""

import json

from numpy.lib.stride_tricks import sliding_window_view

from tests import tiny


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def save_tokenizer(folder, template=tiny.CHAT_TEMPLATE, context=2048):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": context}))
    return tokenizer


def common_runs(one, other, length=32):
    """The runs of tokens that stand in both sets of windows."""
    runs = ({bytes(run) for row in sliding_window_view(each.tokens, length, 1) for run in row} for each in (one, other))
    return set.intersection(*runs)
