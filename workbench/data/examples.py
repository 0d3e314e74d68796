"""Examples to fine-tune on: tokens, and which of them the model should learn to write."""

import random
from typing import Any

from workbench.base.errors import UserError
from workbench.data.text import Text
from workbench.data.windows import DEFAULT_LENGTH, WindowReader, opening_tokens

Example = dict[str, list[Any]]  # "tokens", and "answer" with a bool for each
_LONGEST_CHAT = 2048  # tokens
_FEWEST, _MOST_HELD_OUT = 8, 24


def read_examples(reader: WindowReader, text: Text, tokens: int) -> dict[str, Any]:
    """ "training" examples of about `tokens` tokens, if there are that many, and others for "validation"."""
    key = reader.key(text, "calibration", "examples", tokens)
    return reader.store.json("examples", key, lambda: _cut(reader, text, tokens)) | {"key": key}


def _cut(reader: WindowReader, text: Text, tokens: int) -> dict[str, Any]:
    from workbench.data.documents import documents
    from workbench.data.sources import read_rows

    tokenizer = reader.tokenizer()
    opening, longest = opening_tokens(tokenizer), min(_LONGEST_CHAT, reader.max_context)
    found = documents(read_rows(text, "calibration")[0], text.column, tokenizer, text.source)
    found = list({document.text: document for document in found}.values())  # a repeat could land on both sides
    random.Random(0).shuffle(found)
    examples: list[Example] = []
    cut, wanted = 0, tokens + _MOST_HELD_OUT * longest
    for document in found:
        encoded = tokenizer(document.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, added = encoded.input_ids, [] if encoded.input_ids[:1] == opening else opening
        if document.answers is None:
            length = min(DEFAULT_LENGTH, longest) - len(added)
            runs = [added + ids[start : start + length] for start in range(0, len(ids), length)]
            examples += [{"tokens": run, "answer": [index > 0 for index in range(len(run))]} for run in runs]
        else:
            # The token after an answer ends the turn, and a model that never learns it never stops.
            inside = [
                any(start < to and end > at for at, to in document.answers) for start, end in encoded.offset_mapping
            ]
            answer = [False] * len(added) + [
                now or before for now, before in zip(inside, [False, *inside], strict=False)
            ]
            examples.append({"tokens": (added + ids)[:longest], "answer": [False, *answer[1:longest]]})
            cut += len(answer) > longest
        if (wanted := wanted - min(len(ids), longest)) < 0:
            break
    examples = [example for example in examples if any(example["answer"])]
    if len(examples) < _FEWEST:
        raise UserError(
            f"{text.source} gives {len(examples)} examples with something to learn in their first {longest} tokens, "
            f"and training needs {_FEWEST}. Give more text, or chats with assistant turns."
        )
    random.Random(0).shuffle(examples)
    held_out = min(_MOST_HELD_OUT, max(2, len(examples) // 10))
    training = []
    for example in examples[held_out:]:
        if tokens > 0:
            training.append(example)
            tokens -= len(example["tokens"])
    used = sum(len(example["tokens"]) for example in training)
    is_all = wanted >= 0 and len(training) + held_out == len(examples)
    note = f"Trained on {len(training):,} examples of {used:,} tokens in all, and validated on {held_out}."
    note += "" if is_all else " The text has more: raise `steps` or `batch` to use it."
    note += f" {cut:,} of the chats that were read were cut at {longest} tokens." if cut else ""
    return {"training": training, "validation": examples[:held_out], "note": note}
