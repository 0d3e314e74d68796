"""Vulkan, ExecuTorch's backend for Android's GPUs."""

from workbench.base.errors import UserError
from workbench.formats import Int, spell_format
from workbench.model.architecture import EMBEDDING, Architecture
from workbench.recipes.plan import Plan
from workbench.targets.executorch import ExecuTorch
from workbench.targets.target import Lengths, is_symmetric

_GROUPS = (32, 64, 128)  # the int8 kernel gives wrong sums for larger groups


class Vulkan(ExecuTorch):
    name, title, delegate = "vulkan", "Vulkan", "VulkanBackend"
    systems = ("Android",)
    writer = "executorch.vulkan.write"
    runs_on = "Use a phone, or an ExecuTorch that is built with EXECUTORCH_BUILD_VULKAN."

    def format_refusal(self, plan: Plan) -> str | None:
        if plan.recipe.kv_cache or plan.static:
            return "Vulkan has a float KV cache, and no static activations. Use int4-weight-only or int4-gptq."
        for layer, (weights, activations) in plan.schemes.items():
            is_int4 = weights and is_symmetric(weights, 4) and (weights.group in _GROUPS or layer == EMBEDDING)
            if not (is_int4 or weights in (None, Int(8))) or activations not in (None, weights and Int(8)):
                return (
                    f"Vulkan cannot run {layer} with {spell_format(weights)} weights and {spell_format(activations)} "
                    "activations. Use symmetric int4 in groups of 32, 64 or 128, or int8 per channel, "
                    "with float or int8 activations."
                )
        return None

    def rounds_fewer_activations(self, plan: Plan) -> bool:
        return any(activations for _, activations in plan.schemes.values())

    def caveat(self, plan: Plan) -> str | None:
        if not self.rounds_fewer_activations(plan):
            return None
        return "Vulkan rounds activations only in prefill, and only for int4 layers, so it can beat convert."

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        lengths = super().lengths(architecture, context, prefill)
        if (
            window := min(kind.window or lengths.context for kind in architecture.llama.attention_kinds)
        ) < lengths.context:
            raise UserError(
                f"Vulkan's attention has no sliding window, and this model's is {window} tokens. "
                "Use a context no longer than that, or another target."
            )
        return lengths
