"""What it takes to get a study's figures again: the model's revision, data hashes, seeds, versions and hardware."""

import os
import platform
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from workbench.base import __version__
from workbench.evaluate.evaluator import Evaluator
from workbench.runtimes.launch import describe_host

_LIBRARIES = ("torch", "torchao", "executorch", "transformers", "tokenizers", "datasets", "numpy", "scipy", "lm_eval")


def versions(*libraries: str) -> dict[str, str | None]:
    found = {name: metadata.version(name) if find_spec(name) else None for name in libraries}
    return {"workbench": __version__, **found}


def provenance(evaluator: Evaluator, origins: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """It holds no paths, since reports travel."""
    checkpoint, texts = evaluator.checkpoint, evaluator.texts
    evaluator.store.check_inputs()
    data = {}
    for role, text in texts.sources.items():
        file = text.file(role)
        data[role] = {"name": text.name(role), "sha256": file and evaluator.store.file_hash(file), "seed": text.seed}
    data["evaluation"]["tokens_hash"] = texts.evaluation.key
    hardware = {"host": describe_host(), "cores": os.cpu_count(), "device": evaluator.device}
    hardware["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS")  # the order of float sums follows it
    if evaluator.device != "cpu":
        hardware["accelerator"] = describe_host(evaluator.device) if "cuda" in evaluator.device else None
    return {
        "model": {"name": checkpoint.label, "revision": checkpoint.revision, "weights_hash": checkpoint.weights_key}
        | {"tokenizer_hash": checkpoint.tokenizer_key},
        "data": data,
        "recipes": dict(origins),
        "versions": {"python": platform.python_version(), **versions(*_LIBRARIES)},
        "hardware": hardware,
    }
