"""What the targets whose folders look like Hugging Face's have in common."""

import math
from pathlib import Path
from typing import Any, ClassVar

from workbench.base.errors import UserError
from workbench.base.keys import version_of
from workbench.base.store import Store
from workbench.base.values import read_json
from workbench.formats import Format
from workbench.model.architecture import Architecture
from workbench.model.checkpoint import GENERATION, Checkpoint
from workbench.model.sources import CONFIG
from workbench.recipes.plan import Plan
from workbench.targets.readme import TESTED, Call, Example
from workbench.targets.target import Lengths, Target

_BYTES_PER_LAYER, _BYTES_PER_FLOAT_TENSOR, _BYTES_OF_CONFIG = 800, 200, 10_000  # at most, for names and shapes


class CheckpointTarget(Target):
    """No compiler runs, so its writer needs no child process."""

    delegate, float_bytes, is_a_checkpoint = "", 2, True
    why_not_timed = "A checkpoint is timed in a server. Use `study.serve_bench`, or `workbench serve-bench`."
    library: ClassVar[str]  # that loads it, for the model card
    how_to_load: ClassVar[str]

    def missing(self) -> None:
        return None

    def toolchain(self) -> str:
        return version_of("transformers")

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        if context or prefill:
            raise UserError("A checkpoint has no context or prefill length: its server sets those. Leave them out.")
        return Lengths(architecture.max_context, min(512, architecture.max_context))

    def end_tokens(self, folder: Path) -> list[int]:
        file = folder / GENERATION if (folder / GENERATION).exists() else folder / CONFIG
        ends = read_json(file).get("eos_token_id")
        return ends if isinstance(ends, list) else [] if ends is None else [ends]

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        asked = [{"role": "user", "content": example.question}] if example.is_chat else example.question
        python = 'from transformers import pipeline\n\nwrite = pipeline("text-generation", ".")\n'
        python += (
            f'print(write({asked!r}, max_new_tokens=32, do_sample=False, return_full_text=False)[0]["generated_text"])'
        )
        return [
            Call("vLLM, from this folder", "vllm serve .", "This has never been run."),
            Call("Python, from this folder", python, TESTED),
        ]

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        if not self.is_packed(plan, layer):
            return self.float_bytes * math.prod(plan.shapes[layer]) / 1e6
        return super().layer_mb(plan, layer, weights)

    def planned_mb(self, plan: Plan, checkpoint: Checkpoint, store: Store) -> float:
        a = plan.architecture
        ours = {a.locate(f"{layer}.weight").name for layer in plan.shapes}
        others = [math.prod(shape) for name, shape in checkpoint.shapes.items() if name not in ours]
        names = _BYTES_PER_LAYER * len(plan.shapes) + _BYTES_PER_FLOAT_TENSOR * len(others) + _BYTES_OF_CONFIG
        widest = checkpoint.float_bits / 8
        return self.matrices_mb(plan, checkpoint) + (widest * sum(others) + 2 * a.float_values + names) / 1e6
