"""What can run on this machine, and whether our float stage agrees with transformers on a given model."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import UserError
from workbench.base.quiet import quiet_imports
from workbench.base.store import Store
from workbench.data.text import Text
from workbench.evaluate.evaluator import Evaluator
from workbench.model.configs import parse_config
from workbench.runtimes.launch import cannot_run, describe_host
from workbench.stages.layers import FloatLayers
from workbench.targets import TARGETS
from workbench.targets.target import Target

_TOLERANCE = 1e-3  # of the largest logit


def run_checks(model: str | None, store: Path | None) -> list[dict[str, Any]]:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "torchao", "transformers"))
    has_cuda = torch.cuda.is_available()
    checks = [
        ("cpu", True, f"{describe_host()}; {versions}"),
        ("cuda", has_cuda, torch.cuda.get_device_name() if has_cuda else "no GPU that torch can use"),
        *((name, not target.missing(), target.missing() or _what_works(target)) for name, target in TARGETS.items()),
    ]
    if model:
        error = _logit_error(Evaluator(model, Text(), Text(windows=2), Store(store), "cpu"))
        checks.append(("logits", error <= _TOLERANCE, f"differ from transformers' by {error:.1e} of the largest"))
    return [{"check": name, "ok": ok, "detail": detail} for name, ok, detail in checks]


def _what_works(target: Target) -> str:
    where = "on its emulator" if target.name == "qnn" else "here"
    return f"exports here. {why}" if (why := cannot_run(target)) else f"exports and runs {where}"


@torch.no_grad()
def _logit_error(evaluator: Evaluator) -> float:
    if evaluator.checkpoint.released:
        raise UserError(f"{evaluator.checkpoint.name} has no float weights for transformers to run. Check its source.")
    checkpoint, tokens = evaluator.checkpoint, evaluator.texts.evaluation.tokens[:1, :128]
    layers = FloatLayers(checkpoint, "cpu")
    ours = layers.network.head()(layers.network.hidden(torch.from_numpy(tokens), "Running"))
    with quiet_imports():
        from workbench.model.skeleton import model_class

        if checkpoint.fine_tune and not find_spec("peft"):
            raise UserError("transformers needs PEFT to load this model's adapters. Run: pip install peft")
        loader = model_class(parse_config(checkpoint.settings))
        oracle = loader.from_pretrained(checkpoint.folder, dtype=torch.float32, weights_only=True, use_kernels=False)
    theirs = oracle(torch.from_numpy(tokens)).logits
    return float((ours - theirs).abs().max() / theirs.abs().max())
