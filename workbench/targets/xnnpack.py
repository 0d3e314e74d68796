"""XNNPACK, ExecuTorch's CPU backend: what it can run, and what that will weigh."""

from workbench.model.plan import Plan
from workbench.recipes.formats import Format, Int, spell_format
from workbench.recipes.recipe import EMBEDDING, HEAD
from workbench.targets.target import Target, is_symmetric

DENSE_HADAMARD = 64  # up to this size, a transform is a product inside the delegate
# Upper bounds on instructions, delegate graphs and padding.
_PROGRAM_BYTES_PER_PART, _BYTES_PER_ADAPTER, _BYTES_PER_BLOCK_FOR_CACHE = 32_000, 2_000, 8_000


class XNNPACK(Target):
    name, title, delegate = "xnnpack", "XNNPACK", "XnnpackBackend"
    lowers_warm = True

    def refusal(self, plan: Plan) -> str | None:
        if plan.static:
            return "XNNPACK has no static activations. Use the target qnn, or Int(8) activations."
        if plan.recipe.kv_cache not in (None, Int(8)):
            return f"XNNPACK cannot run a KV cache in {plan.recipe.kv_cache}. Use int8 or float."
        for layer, (weights, activations) in plan.schemes.items():
            if layer == EMBEDDING:
                if weights and not is_symmetric(weights, 4, 8):
                    return f"XNNPACK cannot run an embedding in {weights}. Use symmetric int8 or int4, or float."
            elif (weights or activations) and not (
                self.has_kernel(weights, plan.shapes[layer][1]) and activations == Int(8)
            ):
                return (
                    f"XNNPACK cannot run {layer} with {spell_format(weights)} weights and {spell_format(activations)} "
                    "activations. Use int8 activations, with symmetric weights: int4 in groups of a multiple of 32, "
                    "or int8 per channel."
                )
        return None

    def has_kernel(self, weights: Format | None, inputs: int) -> bool:
        if weights and is_symmetric(weights, 4):
            return (weights.group or inputs) % 32 == 0
        return weights == Int(8)

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        """One layer's weights, in the plan's format or in another."""
        weights, (rows, columns) = weights or plan.schemes[layer].weights, plan.shapes[layer]
        if weights is None:
            return 4 * rows * columns / 1e6
        has_fp32_copy = layer == EMBEDDING and weights.scale_bits == 16  # of its scales, for the lookup kernel
        copy = 4 * rows * columns // (weights.group or columns) if has_fp32_copy else 0
        return (weights.stored_bits(rows, columns) / 8 + copy) / 1e6

    def megabytes(self, plan: Plan) -> float:
        """An upper bound on the exported files, in which float tensors are fp32."""
        a = plan.architecture
        layers = sum(self.layer_mb(plan, layer) for layer in plan.shapes if not (layer == HEAD and plan.shares_head))
        floats = sum(a.vectors().values()) + plan.added_floats + a.head_dim**2 + a.width
        floats += sum(min(block, DENSE_HADAMARD) ** 2 for block in set(plan.hadamards.values()))
        per_part = _PROGRAM_BYTES_PER_PART + (_BYTES_PER_BLOCK_FOR_CACHE if plan.recipe.kv_cache else 0)
        return layers + (4 * floats + per_part * len(a.parts) + _BYTES_PER_ADAPTER * len(plan.adapters)) / 1e6
