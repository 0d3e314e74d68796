"""XNNPACK, ExecuTorch's CPU backend: what it can run, and what that will weigh."""

from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from workbench.errors import UserError
from workbench.formats import Format, Int, spell_format
from workbench.model.plan import Plan
from workbench.recipe import EMBEDDING, HEAD

EXECUTORCH_VERSION = "1.5.1"
DENSE_HADAMARD = 64  # up to this size, a transform is a product inside the delegate
# Upper bounds on instructions, delegate graphs and padding.
_PROGRAM_BYTES_PER_PART, _BYTES_PER_ADAPTER, _BYTES_PER_BLOCK_FOR_CACHE = 32_000, 2_000, 8_000


class Lengths(NamedTuple):
    context: int  # the size of the KV cache
    prefill: int  # the most tokens in one call

    @classmethod
    def choose(cls, limit: int, context: int | None, prefill: int | None) -> "Lengths":
        context = min(2048, limit) if context is None else context
        prefill = min(128, context) if prefill is None else prefill
        if not 16 <= context <= limit:
            raise UserError(f"A context of {context} is outside this model's range. Choose from 16 to {limit}.")
        if not 4 <= prefill <= context:
            raise UserError(f"A prefill length of {prefill} does not fit. Choose from 4 to the context, {context}.")
        return cls(context, prefill)


class XNNPACK:
    name = "xnnpack"

    def missing(self) -> str | None:
        """Why nothing can be exported on this machine, if that is so."""
        found = metadata.version("executorch").partition("+")[0] if find_spec("executorch") else "none"
        if found == EXECUTORCH_VERSION:
            return None
        return f"Found executorch: {found}. For XNNPACK, run: pip install executorch=={EXECUTORCH_VERSION}"

    def refusal(self, plan: Plan) -> str | None:
        """Why this plan cannot be exported exactly, if that is so."""
        if plan.recipe.kv_cache not in (None, Int(8)):
            return f"XNNPACK cannot run a KV cache in {plan.recipe.kv_cache}. Use int8 or float."
        for layer, (weights, activations) in plan.schemes.items():
            if layer == EMBEDDING:
                if weights and not _is_symmetric(weights, 4, 8):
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
        if weights and _is_symmetric(weights, 4):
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


def _is_symmetric(weights: Format | None, *bits: int) -> bool:
    return isinstance(weights, Int) and weights.bits in bits and not weights.has_zero_point
