"""A folder that mlx-lm loads, on Apple silicon."""

from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.quiet import quiet_imports
from workbench.formats import Blocks, Format, Int, spell_format
from workbench.model.architecture import Architecture
from workbench.recipes.plan import Plan
from workbench.targets.checkpoints import CheckpointTarget
from workbench.targets.checkpoints.mlx_lm import families
from workbench.targets.checkpoints.mlx_lm.families import FAMILIES
from workbench.targets.readme import TESTED, Call, Example
from workbench.targets.target import Lengths, is_symmetric, needs_an_online_step

if TYPE_CHECKING:
    from workbench.targets.job import Job

_BITS = (2, 3, 4, 5, 6, 8)


def stored_as(weights: Format, inputs: int) -> Blocks | None:
    """Symmetric integers fit too: the offset is then a power of two times the scale."""
    if isinstance(weights, Blocks):
        return weights if weights.layout.family == "mlx" else None
    fitting = (size for size in (128, 64, 32) if (weights.group or inputs) % size == 0)
    group = next(fitting, None) if is_symmetric(weights, *_BITS) else None
    return Blocks(f"affine{weights.bits}-g{group}") if group else None


class MLXLM(CheckpointTarget):
    name = title = "mlx-lm"
    library, how_to_load = "mlx", "Run the folder with `mlx_lm.generate --model`, or load it with `mlx_lm.load`."
    why_not_timed = "An mlx-lm folder cannot be timed here. On a Mac, run `mlx_lm.benchmark --model` on it."

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        python = 'from mlx_lm import generate, load\n\nmodel, tokenizer = load(".")\n'
        python += f"prompt = tokenizer.encode({example.prompt!r}, add_special_tokens={not example.is_chat})\n"
        return [
            Call(
                "Python, from this folder", f"{python}print(generate(model, tokenizer, prompt, max_tokens=32))", TESTED
            )
        ]

    def why_not_run(self) -> str | None:
        has_both = find_spec("mlx_lm") and find_spec("mlx")
        return None if has_both else "To run an mlx-lm folder here, run: pip install mlx-lm 'mlx[cpu]'"

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        most = families.context(architecture)
        return Lengths(most, min(most, super().lengths(architecture, context, prefill).prefill))

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        window = f"mlx-lm ignores this model's sliding window, so keep to {manifest['context']} tokens."
        long = "mlx-lm uses the long RoPE factors for short texts too, which transformers does not."
        return [window] * manifest["is_context_cut"] + [long] * bool(manifest["long_from"])

    def formats_of_auto(self, architecture: Architecture) -> dict[str, Any]:
        is_wide = all(inputs % 64 == 0 for _, inputs in architecture.matrices().values())
        return {"weights": Blocks(f"affine4-g{64 if is_wide else 32}")}

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        group = 32 if plan.shapes[layer][1] % 64 else 64
        return [Blocks(f"affine{bits}-g{group}") for bits in _BITS if plan.shapes[layer][1] % group == 0]

    def stored_with(self, plan: Plan, layer: str) -> str:
        return plan.architecture.locate(f"{layer}.weight").name

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        weights = weights or plan.schemes[layer].weights
        return super().layer_mb(plan, layer, weights and stored_as(weights, plan.shapes[layer][1]))

    def refusal(self, plan: Plan) -> str | None:
        if (family := plan.architecture.family) not in FAMILIES:
            return (
                f"An mlx-lm folder cannot be written for a model of type {family!r}. "
                f"Use the target gguf, or a model of one of these types: {', '.join(FAMILIES)}."
            )
        for obstacle in families.obstacles(plan.architecture):
            return f"mlx-lm would misread this model, which has {obstacle}. Use the target gguf."
        if reason := needs_an_online_step(plan, self):
            return reason
        for layer, (weights, activations) in plan.schemes.items():
            if (weights and not stored_as(weights, plan.shapes[layer][1])) or activations not in (None, Int(8)):
                return (
                    f"mlx-lm cannot run {layer} with {spell_format(weights)} weights and {spell_format(activations)} "
                    "activations. Use one of its formats, such as affine4-g64, or symmetric integers in groups of 32."
                )
        return self.split_refusal(plan)

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        return any(activations for _, activations in plan.schemes.values())

    def caveat(self, plan: Plan) -> str | None:
        found = ["Activations stay in float."] * self.rounds_fewer_activations(plan)
        has_int8 = any(weights == Int(8) for weights, _ in plan.schemes.values())
        return " ".join(found + ["The scales of int8 layers are stored in bf16."] * has_int8) or None

    def write(self, job: "Job", folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        with quiet_imports():
            from workbench.targets.checkpoints.mlx_lm.write import write_checkpoint

        yield from write_checkpoint(job, self, folder, *extra)
