"""A compressed-tensors checkpoint, which vLLM serves and transformers loads."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.keys import version_of
from workbench.base.quiet import quiet_imports
from workbench.formats import FP8, Blocks, Format, Int, Scheme, span, spell_format
from workbench.model.architecture import EMBEDDING, HEAD, Architecture
from workbench.recipes.plan import Plan
from workbench.targets.checkpoints import CheckpointTarget
from workbench.targets.target import needs_an_online_step

if TYPE_CHECKING:
    from workbench.targets.job import Job

NVFP4, MXFP4 = Blocks("nvfp4"), Blocks("mxfp4")
_GROUPS = (128, 64, 32)
_FOR_EXPERTS: list[Format] = [*(Int(bits, group) for bits in (4, 8) for group in (*_GROUPS, None)), FP8(), MXFP4]
_WEIGHTS: list[Format] = [*_FOR_EXPERTS, *(Int(4, group, symmetric=False) for group in _GROUPS), NVFP4]


def served(plan: Plan, layer: str) -> Scheme:
    """Activations are rounded only by a kernel that takes them in the format of the weights."""
    weights, activations = plan.schemes[layer]
    is_stacked_int8 = weights == Int(8) and plan.architecture.is_expert(layer)  # which transformers reads only packed
    return Scheme(weights, activations if activations == weights and not is_stacked_int8 else None)


class CompressedTensors(CheckpointTarget):
    name = title = "compressed-tensors"
    library = "transformers"
    how_to_load = (
        "Serve the folder with `vllm serve`, or load it with `AutoModelForCausalLM.from_pretrained`, "
        "with compressed-tensors installed."
    )

    def toolchain(self) -> str:
        return version_of("transformers", "compressed-tensors")

    def formats_of_auto(self, architecture: Architecture) -> dict[str, Any]:
        return {"weights": Int(4, 32), "embedding": None, "head": None}

    def is_packed(self, plan: Plan, layer: str) -> bool:
        is_linear = plan.architecture.is_expert(layer) or plan.architecture.runs_as_linear(layer)
        return bool(plan.schemes[layer].weights) and is_linear and layer not in (EMBEDDING, HEAD)

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        offered: list[Format] = [Int(bits, group) for bits in (4, 8) for group in _GROUPS]
        return [each for each in offered if plan.shapes[layer][1] % span(each) == 0 and self.is_packed(plan, layer)]

    def stored_with(self, plan: Plan, layer: str) -> str:
        """vLLM fuses the layers that share an input, and transformers reads every expert in one format."""
        if plan.architecture.is_expert(layer):
            return "experts"
        return next((group[0] for group in plan.architecture.groups if layer in group), layer)

    def refusal(self, plan: Plan) -> str | None:
        if reason := needs_an_online_step(plan, self):
            return reason
        for layer in (layer for layer in plan.shapes if self.is_packed(plan, layer)):
            (weights, activations), is_expert = plan.schemes[layer], plan.architecture.is_expert(layer)
            if is_expert and weights not in _FOR_EXPERTS:
                return (
                    f"transformers would misread experts in {weights}. Give them symmetric int4 or int8, fp8 or mxfp4."
                )
            if weights not in _WEIGHTS or activations not in (None, weights, Int(8)):
                return (
                    f"Servers have no kernel for {layer} with {spell_format(weights)} weights and "
                    f"{spell_format(activations)} activations. Use int4 or int8 in groups of 32, 64 or 128, or one of "
                    "the presets int8, fp8, nvfp4 and mxfp4."
                )
        experts = (layer for layer in plan.shapes if plan.architecture.is_expert(layer))
        if any(self.is_packed(plan, layer) for layer in experts) and not _has_experts_apart(plan.architecture):
            return (
                f"The experts of a model of type {plan.architecture.family!r} are published as one tensor, which "
                "transformers cannot read quantized. Use the target gguf, or overrides={'experts': 'float'}."
            )
        return self.split_refusal(plan)

    def reads_input_peaks(self, plan: Plan) -> bool:
        return any(served(plan, layer).activations == NVFP4 for layer in plan.shapes if self.is_packed(plan, layer))

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        return any(
            scheme.activations and not (self.is_packed(plan, layer) and served(plan, layer).activations)
            for layer, scheme in plan.schemes.items()
        )

    def caveat(self, plan: Plan) -> str | None:
        widened = [
            layer for layer, scheme in plan.schemes.items() if scheme.weights and not self.is_packed(plan, layer)
        ]
        found = [
            f"Layers such as {layer} are stored rounded and widened again, so leaving them in float is better, and no "
            "larger. For the tables that is `embedding=None, head=None`."
            for layer in widened[-1:]
        ]
        found += ["Activations stay in float where no kernel rounds them."] * self.rounds_fewer_activations(plan)
        found += ["Each layer's NVFP4 inputs have one range, from calibration."] * self.reads_input_peaks(plan)
        return " ".join(found) or None

    def write(self, job: "Job", folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        with quiet_imports():
            from workbench.targets.checkpoints.compressed.write import write_checkpoint

        yield from write_checkpoint(job, self, folder, *extra)


def _has_experts_apart(architecture: Architecture) -> bool:
    with quiet_imports():
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    steps = get_checkpoint_conversion_mapping(architecture.family) or []
    return any("experts.*." in pattern for step in steps for pattern in step.source_patterns)
