"""XNNPACK, ExecuTorch's CPU backend: what it can run, and what that will weigh."""

from dataclasses import dataclass

from workbench.formats import Format, Int, spell_format
from workbench.model.architecture import EMBEDDING, Architecture
from workbench.recipes.plan import Plan
from workbench.targets.executorch import ExecuTorch
from workbench.targets.target import Lengths, Size, is_symmetric

DENSE_HADAMARD = 64  # up to this size, a transform is a product inside the delegate
_MIXED = (Int(4), Int(4, 128), Int(4, 64), Int(4, 32), Int(8))
# Upper bounds on instructions, delegate graphs and padding.
_PROGRAM_BYTES_PER_PART, _BYTES_PER_ADAPTER, _BYTES_PER_BLOCK_FOR_CACHE = 32_000, 2_000, 8_000


@dataclass(frozen=True)
class XNNPACK(ExecuTorch):
    name, title, delegate = "xnnpack", "XNNPACK", "XnnpackBackend"
    systems = "Android", "iOS"
    writer, lowers_warm = "executorch.xnnpack.write", True
    single_file: bool = False  # the weights are in the program, as the runner for iOS needs

    def model_refusal(self, architecture: Architecture) -> str | None:
        if isinstance(reason := architecture.traced, str):
            return (
                f"XNNPACK cannot run this model of type {architecture.family!r}, which {reason}. Use the target gguf."
            )
        return None

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        return Lengths.choose(architecture.longest_steady, context, prefill)

    def format_refusal(self, plan: Plan) -> str | None:
        if plan.recipe.kv_cache and getattr(plan.architecture.traced, "has_plain_attention", False):
            return "XNNPACK cannot run this model's attention on a quantized KV cache. Leave out `kv_cache`."
        for path in (path for path, format in plan.tables.items() if not is_symmetric(format, 4, 8)):
            return f"XNNPACK cannot run {path} in {plan.tables[path]}. Use a symmetric int8 or int4 embedding."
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

    def choices(self, plan: Plan, layer: str) -> list[Format]:
        inputs = plan.shapes[layer][1]
        return [each for each in _MIXED if inputs % (each.group or 1) == 0 and self.has_kernel(each, inputs)]

    def layer_mb(self, plan: Plan, layer: str, weights: Format | None = None) -> float:
        weights, (rows, columns) = weights or plan.schemes[layer].weights, plan.shapes[layer]
        copy = 0  # the lookup kernel reads its scales in fp32
        if layer == EMBEDDING and weights and weights.scale_bits == 16:
            copy = 4 * rows * columns // (weights.group or columns)
        return super().layer_mb(plan, layer, weights) + copy / 1e6

    def size(self, plan: Plan) -> Size:
        a, most = plan.architecture, super().size(plan).least
        least = most - self.layer_mb(plan, EMBEDDING) + super().layer_mb(plan, EMBEDDING)  # it may have only the copy
        floats = plan.float_values + a.width + (2 * a.width if a.traced else a.llama.head_dim**2)
        for path, format in plan.tables.items():
            rows, columns = a.tables[path]
            in_file = (format.bits / 8 + 4 / (format.group or columns)) * rows * columns / 1e6
            least, most = least + in_file, most + in_file
        floats += sum(min(block, DENSE_HADAMARD) ** 2 for block in set(plan.hadamards.values()))
        per_part = _PROGRAM_BYTES_PER_PART * (2 if a.traced else 1) + (
            _BYTES_PER_BLOCK_FOR_CACHE if plan.recipe.kv_cache else 0
        )
        most += (
            4 * floats + plan.added_bits / 8 + per_part * len(a.parts) + _BYTES_PER_ADAPTER * len(plan.adapters)
        ) / 1e6
        return Size(least, most)
