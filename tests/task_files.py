"""Small made-up tasks in the public ones' layouts, and lm-eval's own definitions pointed at them."""

import json
import random
from pathlib import Path

import lm_eval

from tests import tiny

DEFINITIONS = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "lambada": "lambada/lambada_openai.yaml",
    "wikitext": "wikitext/wikitext.yaml",
}
_MARKUP = "the cats ' toys ( a @-@ b , [ c ] { d } ) \" e \" ; 1 @,@ 2 @.@ 3 ° C : N is it 's ? so ! = = f = = \n g . "


def items(name, count=12, seed=0):
    rng, words = random.Random(seed), " ".join(tiny.sentences(30)).split()

    def text(least, most):
        return " ".join(rng.choices(words, k=rng.randint(least, most)))

    def arc(labels):
        choices = {"text": [text(1, 2) for _ in labels], "label": list(labels)}
        return {"question": text(1, 4), "choices": choices, "answerKey": rng.choice(labels)}

    make = {
        "hellaswag": lambda: {
            "activity_label": rng.choice(["ab", "cd"]),
            "ctx_a": f"[header] {text(1, 14)} [title] {text(1, 2)}",
            "ctx_b": rng.choice(["", "the Man"]),
            "endings": [f"a {text(1, 3)}", f"a {text(1, 3)}", f"[step] {text(1, 3)}", "a"],
            "label": rng.randrange(4),
        },
        "arc_easy": lambda: arc(rng.choice(["ABCD", "123", "ABCDE"])),
        "piqa": lambda: {"goal": text(1, 4), "sol1": text(1, 3), "sol2": text(1, 3), "label": rng.randrange(2)},
        "lambada": lambda: {"text": text(3, 20)},
        "wikitext": lambda: {"page": f" = {text(1, 2)} = \n \n {text(1, 30)} {_MARKUP * rng.randrange(2)}\n \n"},
    }
    return [make[name]() for _ in range(count)]


def write(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def definition(file, name=None, **settings):
    """A YAML file of lm-eval's that reads `file`. JSON is YAML."""
    base = {"include": str(Path(lm_eval.__file__).parent / "tasks" / DEFINITIONS[name])} if name else {}
    data = {"data_files": {"test": str(file)}, "cache_dir": str(file.parent / "cache")}
    source = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": data}
    splits = {"training_split": None, "validation_split": None, "test_split": "test"}
    path = file.with_suffix(".yaml")
    path.write_text(json.dumps(base | {"task": "local"} | source | splits | settings))
    return path
