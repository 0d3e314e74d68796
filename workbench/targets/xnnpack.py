"""XNNPACK, ExecuTorch's CPU backend: what it can run, and what that will weigh."""

from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from workbench.errors import UserError
from workbench.formats import Format, Int, spell_format
from workbench.model.plan import Plan
from workbench.recipe import EMBEDDING

EXECUTORCH_VERSION = "1.5.1"
_PROGRAM_BYTES_PER_PART = 24_000  # an upper bound on instructions, delegate graphs and padding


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
        for layer, (weights, activations) in plan.schemes.items():
            if layer == EMBEDDING:
                if weights and not _is_symmetric(weights, 4, 8):
                    return f"XNNPACK cannot run an embedding in {weights}. Use symmetric int8 or int4, or float."
            elif (weights or activations) and not (
                _has_kernel(weights, plan.shapes[layer][1]) and activations == Int(8)
            ):
                return (
                    f"XNNPACK cannot run {layer} with {spell_format(weights)} weights and {spell_format(activations)} "
                    "activations. Use int8 activations, with symmetric weights: int4 in groups of a multiple of 32, "
                    "or int8 per channel."
                )
        return None

    def megabytes(self, plan: Plan) -> float:
        """An upper bound on the exported files, in which float tensors are fp32."""
        architecture, table = plan.architecture, plan.schemes[EMBEDDING].weights
        rows, width = plan.shapes[EMBEDDING]
        has_fp32_copy = table and table.scale_bits == 16  # of its scales, for the lookup kernel
        table_scales = 4 * rows * width // (table.group or width) if table and has_fp32_copy else 0
        constants = 4 * architecture.head_dim**2 + 4 * architecture.width
        program = _PROGRAM_BYTES_PER_PART * len(architecture.parts)
        return (plan.stored_bits(32) / 8 + table_scales + constants + program) / 1e6


def _is_symmetric(weights: Format | None, *bits: int) -> bool:
    return isinstance(weights, Int) and weights.bits in bits and not weights.has_zero_point


def _has_kernel(weights: Format | None, inputs: int) -> bool:
    if weights and _is_symmetric(weights, 4):
        return (weights.group or inputs) % 32 == 0
    return weights == Int(8)
