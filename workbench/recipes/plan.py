"""A recipe laid over an architecture: the formats of every layer, what is added to them, and what it all weighs."""

import math
from collections.abc import Mapping
from functools import cached_property

from workbench.base.errors import UserError
from workbench.formats import Blocks, Format, Int, Scheme, Static, span, spell_format, spell_in_full
from workbench.model.architecture import EMBEDDING, HEAD, Architecture, matches
from workbench.model.checkpoint import Released
from workbench.recipes.recipe import Recipe


class Plan:
    """Creating one is the check that the recipe fits the model.

    `chosen` are the formats that a size budget gave, and `ranks` those of adapters that are already at hand.
    `tables` has the format of each other table as large as the vocabulary, whose rows are rounded to nearest.
    """

    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        chosen: Mapping[str, Format] | None = None,
        released: Released | None = None,
        ranks: dict[str, int] | None = None,
    ) -> None:
        self.recipe, self.architecture, self.chosen, self.released = recipe, architecture, chosen, released
        self.shapes = architecture.matrices()
        self.schemes = {
            layer: _as_released(released, layer) if released else recipe.scheme(layer) for layer in self.shapes
        }
        for layer, scheme in self.schemes.items():
            weights = (chosen or {}).get(layer, scheme.weights)
            self.schemes[layer] = Scheme(weights) if layer == EMBEDDING else scheme.with_weights(weights)
        of_tables = recipe.scheme(EMBEDDING).weights
        self.tables = {
            path: of_tables for path, (_, width) in architecture.tables.items() if of_tables and _fits(of_tables, width)
        }
        self.static = recipe.activations if isinstance(recipe.activations, Static) else None
        self.token_cache = None if isinstance(recipe.kv_cache, Static) else recipe.kv_cache
        self.tied = architecture.tied and not self.static  # a static graph stores its head apart in any case
        self._check_architecture()
        self._check_formats()
        self._check_methods()
        rotation, adapter = recipe.rotation, recipe.adapter
        self.rotations, self.omitted_rotations = rotation.choose(self) if rotation else ([], {})
        self.hadamards = released.hadamards if released else rotation.hadamards(self) if rotation else {}
        self.ranks = released.ranks if released else ranks or (adapter.ranks(self) if adapter else {})  # before merging
        self._check_static()

    def _check_architecture(self) -> None:
        if self.static and (reason := self.architecture.why_not_llama):
            raise UserError(f"Static activations need a model of the Llama kind, and {reason}. Leave them out.")
        if self.recipe.kv_cache and not self.architecture.roles.attention:
            raise UserError(
                f"A model of type {self.architecture.family!r} has no keys and values that can be rounded. "
                "Leave out `kv_cache`."
            )

    def _check_static(self) -> None:
        recipe, static = self.recipe, self.static
        if not static:
            if isinstance(recipe.kv_cache, Static):
                raise UserError("A static KV cache needs static activations. Use Static(16), or kv_cache=Int(8).")
            return
        if recipe.kv_cache not in (None, static, Static(8)):
            raise UserError(f"Beside {static} activations the KV cache is the same, or Static(8). Use one of those.")
        if recipe.mixes:
            raise UserError("`max_mb` mixes formats for XNNPACK. Beside static activations, use `overrides`.")
        if self.adapters:
            raise UserError("Static activations have no float path for adapters. Set `merge=True`.")
        if self.schemes[EMBEDDING].weights not in (None, Int(8)):
            raise UserError("Beside static activations, the embedding is int8 or float. Use one of those.")
        for layer, (weights, _) in self.schemes.items():
            if not isinstance(weights, Int) and layer != EMBEDDING:
                raise UserError(f"Static activations need integer weights, and {layer} has none. Give it int8.")

    def _check_formats(self) -> None:
        for pattern, _ in self.recipe.overrides:
            if not any(matches(pattern, layer) for layer in self.shapes):
                raise UserError(
                    f"The override {pattern!r} matches no layer. Use parts of a name such as "
                    f"'{list(self.shapes)[-2]}', with * as a wildcard."
                )
        for layer, (weights, activations) in self.schemes.items():
            if isinstance(weights, Blocks) and self.shapes[layer][1] % span(weights):
                others = "iq4_nl, q5_0 or q8_0, which take multiples of 32, or auto, which mixes those that fit"
                raise UserError(
                    f"{weights} needs a multiple of {span(weights)} inputs, and {layer} has {self.shapes[layer][1]}. "
                    f"Use {others if span(weights) > 128 else 'another format for that layer'}."
                )
            if activations and self.shapes[layer][1] % span(activations):
                raise UserError(
                    f"{activations} activations come in groups of {span(activations)}, and {layer} has "
                    f"{self.shapes[layer][1]} inputs. Leave that layer in float."
                )
            if weights and weights.group and self.shapes[layer][1] % weights.group:
                widths = {self.shapes[name][1] for name, scheme in self.schemes.items() if scheme.weights == weights}
                fitting = [str(size) for size in (16, 32, 64, 128, 256) if not any(width % size for width in widths)]
                remedies = [f"a group of {' or '.join(fitting)}"] if fitting else []
                remedies += ["no group, for one scale per channel"] if isinstance(weights, Int) else ["another format"]
                raise UserError(
                    f"A group of {weights.group} does not divide the {self.shapes[layer][1]} inputs of {layer}. "
                    f"Use {', or '.join(remedies)}."
                )

    def _check_methods(self) -> None:
        recipe, formats = self.recipe, {weights for weights, _ in self.schemes.values() if weights}
        if recipe.checkpoint and recipe != Recipe(checkpoint=recipe.checkpoint):
            raise UserError("A released checkpoint is used as it is. Leave out the recipe's other options.")
        if recipe.rounding != Recipe().rounding and not formats:
            raise UserError(
                f"There are no weights for {recipe.rounding.method} to round. Set `weights`, or a `preset`."
            )
        if recipe.adapter and recipe.adapter.merge and not formats:
            raise UserError("Adapters are merged into quantized weights. Set `weights`, or leave out `merge`.")
        for method in recipe.methods:
            method.check(self)

    @property
    def adapters(self) -> dict[str, int]:
        """The ranks of the adapters that stay beside their layers. One beside float weights is never merged."""
        merge = self.recipe.adapter and self.recipe.adapter.merge
        return {layer: rank for layer, rank in self.ranks.items() if not (merge and self.schemes[layer].weights)}

    @cached_property
    def fitted_ranks(self) -> dict[str, int]:
        """Those of the adapters that the rounding method fits to its own errors, before they are trained."""
        adapter = self.recipe.adapter
        is_fitted = adapter and adapter.starts_fitted and self.recipe.rounding.compensates
        return {layer: rank for layer, rank in self.ranks.items() if is_fitted and self.schemes[layer].weights}

    @property
    def int8_adapters(self) -> list[str]:
        """The layers whose adapters are int8. The kernel for that takes int8 activations, so the others stay fp32."""
        is_asked = self.recipe.adapter and self.recipe.adapter.is_int8
        return [layer for layer in self.adapters if is_asked and self.schemes[layer].activations == Int(8)]

    @property
    def has_bridge(self) -> bool:
        """R1 cannot fold the final norm into a tied head, so a [D, D] matrix before the head applies it."""
        return "R1" in self.rotations and self.tied

    @property
    def shares_head(self) -> bool:
        """Whether the head is the embedding's own codes, stored once."""
        return self.tied and self.schemes[EMBEDDING].weights == self.schemes[HEAD].weights

    def own_codes(self, part: str) -> list[str]:
        """The layers of a part that have to be rounded."""
        layers = [] if part == HEAD and self.shares_head else self.architecture.matrices(part)
        return [layer for layer in layers if self.schemes[layer].weights]

    @property
    def is_quantized(self) -> bool:
        return any(any(scheme) for scheme in self.schemes.values()) or bool(self.recipe.kv_cache)

    @property
    def is_source(self) -> bool:
        """Whether every stage is the source model itself."""
        recipe = self.recipe
        return not (self.is_quantized or recipe.rotation or recipe.scaling or recipe.transform or self.ranks)

    @property
    def rounded_weights(self) -> int:
        return sum(math.prod(self.shapes[layer]) for part in self.architecture.parts for layer in self.own_codes(part))

    @property
    def is_tuned(self) -> bool:
        """Whether it has learned something that the float model does not know, so that KL is no measure of loss."""
        return bool(self.recipe.adapter and self.recipe.adapter.fine_tunes)

    @property
    def merges(self) -> bool:
        return self.adapters != self.ranks

    @property
    def merges_exactly(self) -> bool:
        """Whether adapters are trained inside the rounding. That would undo GPTQ's work, so GPTQ merges its own."""
        adapter = self.recipe.adapter
        return self.merges and bool(adapter and adapter.trains_here) and not self.recipe.rounding.compensates

    def describe(self) -> dict[str, object]:
        """The formats, as JSON."""
        schemes = {layer: [spell_in_full(each) for each in scheme] for layer, scheme in self.schemes.items()}
        tables = {"tables": [*map(spell_in_full, self.tables.values())]} if self.tables else {}
        return {"schemes": schemes, "kv_cache": spell_format(self.token_cache), **tables}

    @property
    def added_bits(self) -> int:
        """The size of the adapters and the bridge."""
        total, in_int8 = 32 * self.architecture.width**2 if self.has_bridge else 0, set(self.int8_adapters)
        for layer, rank in self.adapters.items():
            rows, columns = self.shapes[layer]
            rounded = Int(8).stored_bits(rank, columns) + Int(8).stored_bits(rows, rank)
            total += rounded if layer in in_int8 else 32 * rank * (rows + columns)
        return total

    @property
    def table_bits(self) -> int:
        return sum(format.stored_bits(*self.architecture.tables[path]) for path, format in self.tables.items())

    @property
    def float_values(self) -> int:
        """Outside the layers that a recipe gives formats to."""
        return self.architecture.float_values - sum(math.prod(self.architecture.tables[path]) for path in self.tables)

    def stored_bits(self, float_bits: int) -> int:
        """The size of all tensors, with the source's float ones at `float_bits`."""
        total = self.float_values * float_bits + self.table_bits + self.added_bits
        for layer, (rows, columns) in self.shapes.items():
            if not (layer == HEAD and self.shares_head):
                weights = self.schemes[layer].weights
                total += weights.stored_bits(rows, columns) if weights else rows * columns * float_bits
        return total

    @property
    def parameters(self) -> int:
        """The source model's count, in which a tied head is not counted again."""
        return Plan(Recipe(), self.architecture).stored_bits(1)


def _fits(format: Format, width: int) -> bool:
    """Whether it rounds each row of a table by itself."""
    is_by_row = isinstance(format, Int) or (isinstance(format, Blocks) and format.layout.family == "ggml")
    return is_by_row and width % span(format) == 0


def _as_released(released: Released, layer: str) -> Scheme:
    weights = released.formats.get(layer)
    return Scheme(weights, Int(8) if weights and layer != EMBEDDING else None)
