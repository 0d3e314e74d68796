"""Apple's backends: Core ML, and MLX for the GPU. Both lower anywhere, and run on macOS."""

from importlib.util import find_spec

from workbench.base.errors import UserError
from workbench.base.keys import version_of
from workbench.formats import Format, Int, spell_format
from workbench.model.architecture import Architecture
from workbench.recipes.plan import Plan
from workbench.targets.executorch import ExecuTorch
from workbench.targets.target import Lengths, is_symmetric


class _WeightOnly(ExecuTorch):
    runs_on = "Run it on a Mac."

    def stores(self, weights: Format, inputs: int) -> bool:
        return is_symmetric(weights, 4, 8)

    def format_refusal(self, plan: Plan) -> str | None:
        if plan.recipe.activations or plan.recipe.kv_cache or any(each for _, each in plan.schemes.values()):
            return f"{self.title} keeps activations and the KV cache in float. Use int4-weight-only, or float."
        for layer, (weights, _) in plan.schemes.items():
            if weights and not self.stores(weights, plan.shapes[layer][1]):
                return (
                    f"{self.title} cannot store {layer} in {spell_format(weights)}. "
                    "Use symmetric int4 or int8, in groups of a multiple of 32 or per channel."
                )
        return None


class CoreML(_WeightOnly):
    name, title, delegate = "coreml", "Core ML", "CoreMLBackend"
    systems = ("iOS",)
    writer, float_bytes = "executorch.apple.coreml", 2

    def missing(self) -> str | None:
        return super().missing() or (None if find_spec("coremltools") else "For Core ML, run: pip install coremltools")

    def toolchain(self) -> str:
        return version_of("coremltools")

    def caveat(self, plan: Plan) -> str:
        return "Core ML computes in fp16."

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        if prefill not in (None, 1):
            raise UserError("A Core ML program has one shape, and reads a prompt token by token. Leave out `prefill`.")
        return Lengths(super().lengths(architecture, context, None).context, 1)


class MLX(_WeightOnly):
    name, title, delegate = "mlx", "MLX", "MLXBackend"
    systems = ("iOS",)
    writer = "executorch.apple.mlx"

    def stores(self, weights: Format, inputs: int) -> bool:
        return is_symmetric(weights, 4, 8) and isinstance(weights, Int) and (weights.group or inputs) % 32 == 0
