"""A Hugging Face checkpoint of torchao tensors, which transformers and vLLM load as it is."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.quiet import quiet_imports
from workbench.formats import FP8, GPU_SCHEMES, Int, Scheme, spell_format
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.plan import Plan
from workbench.targets.checkpoints import CheckpointTarget
from workbench.targets.target import FUSED

if TYPE_CHECKING:
    from workbench.targets.job import Job


def is_packed(plan: Plan, layer: str) -> bool:
    """Whether a loader has a kernel for it. Other quantized layers are stored rounded, and widened again."""
    architecture, weights = plan.architecture, plan.schemes[layer].weights
    if not weights or layer in (EMBEDDING, HEAD) or not architecture.runs_as_linear(layer):
        return False
    return not (weights.group and architecture.is_expert(layer))  # one expert cannot be taken out of an int4 tensor


def _widened(plan: Plan) -> list[str]:
    layers = (layer for layer, scheme in plan.schemes.items() if scheme.weights and layer not in (EMBEDDING, HEAD))
    return [layer for layer in layers if not is_packed(plan, layer)]


def block_scheme(plan: Plan) -> Scheme:
    """That of the quantized layers in the blocks, or of the first of them."""
    return next(
        (each for layer, each in plan.schemes.items() if layer not in (EMBEDDING, HEAD) and any(each)), Scheme()
    )


class TorchAO(CheckpointTarget):
    name = title = "torchao"
    library = "transformers"
    how_to_load = (
        "Load the folder with `AutoModelForCausalLM.from_pretrained`, with torchao installed, or with `vllm serve` up "
        "to vLLM 0.36, with `--dtype` as in config.json."
    )

    def is_packed(self, plan: Plan, layer: str) -> bool:
        return is_packed(plan, layer)

    def write(self, job: "Job", folder: Path, *extra: Any) -> Generator[dict[str, Any], None, None]:
        with quiet_imports():
            from workbench.targets.torchao.write import write_checkpoint

        yield from write_checkpoint(job, folder, *extra)

    def refusal(self, plan: Plan) -> str | None:
        scheme, recipe = block_scheme(plan), plan.recipe
        if plan.static or recipe.kv_cache:
            return "A stock loader has no static activations, and chooses its own KV cache. Leave those out."
        if recipe.mixes:
            return "`max_mb` mixes formats, and a torchao checkpoint has one. Use the target compressed-tensors."
        if plan.hadamards:
            return "A stock loader runs no Hadamard transforms. Use only fused rotations: use=('R1', 'R2')."
        if plan.adapters:
            return "A stock loader has no place for adapters beside the weights. Set `merge=True`."
        if any(scheme) and scheme not in GPU_SCHEMES:
            return (
                f"Servers have no kernel for {spell_format(scheme.weights)} weights with "
                f"{spell_format(scheme.activations)} activations. Use fp8, fp8-weight-only, int8, or int4-server, "
                "whose groups are 128 or 256. The target compressed-tensors takes more."
            )
        for layer, shape in plan.shapes.items():
            if layer in (EMBEDDING, HEAD):
                continue
            if plan.schemes[layer] not in (scheme, Scheme()):
                return f"A checkpoint has one format, and {layer} has a second. Override layers to float only."
            owner, _, projection = layer.rpartition(".")
            fused = next((members for members in FUSED.values() if projection in members), [projection])
            if plan.schemes[layer] != plan.schemes.get(f"{owner}.{fused[0]}", plan.schemes[layer]):
                return f"vLLM runs {', '.join(fused)} as one layer. Give all of them in {owner} the same format."
            if plan.architecture.is_expert(layer):
                bank = owner.rpartition(".")[0]
                if plan.schemes[layer] != plan.schemes[f"{bank}.0.{projection}"]:
                    return f"The experts of {bank} are stored as one tensor. Give all of them the same format."
            if plan.schemes[layer].activations == FP8() and any(size % 16 for size in shape):
                return f"The fp8 kernel needs sizes that 16 divides, and {layer} is {shape}. Use fp8-weight-only."
        return None

    def caveat(self, plan: Plan) -> str | None:
        tables = (
            "Servers keep the embedding and the head in float, so theirs are stored rounded and widened again, and "
            "the head's input is not rounded. With `embedding=None, head=None` the file is better, and no larger."
        )
        activations = (
            "Float tensors are saved in fp32, because torchao's kernel for int8 activations loses quality in 16 bits. "
            "With `activations=None` the file is better, and smaller unless the source is fp32."
        )
        found = [tables] * any(any(plan.schemes[table]) for table in (EMBEDDING, HEAD))
        if widened := _widened(plan):
            share = sum(math.prod(plan.shapes[layer]) for layer in widened) / plan.parameters
            found.append(
                f"transformers has no torchao kernel for layers such as {widened[0]}, which hold {share:.0%} of the "
                "weights. They are stored rounded and widened again, so leaving them in float is better, and no larger."
            )
        return " ".join(found + [activations] * (block_scheme(plan).activations == Int(8))) or None

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        return any(plan.schemes[layer].activations for layer in (HEAD, *_widened(plan)))

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        if not any(manifest["scheme"]):
            return []
        return [f"Load it in {manifest['dtype']}, as config.json says. For vLLM that is --dtype {manifest['dtype']}."]
