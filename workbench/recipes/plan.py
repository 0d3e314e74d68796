"""A recipe laid over an architecture: the formats of every layer, what is added to them, and what it all weighs."""

from collections.abc import Mapping

from workbench.base.errors import UserError
from workbench.base.files import user_path
from workbench.base.values import Value
from workbench.model.architecture import Architecture, Site
from workbench.model.peft import adapter_ranks
from workbench.recipes.formats import NF4, Codebook, Format, FormatOrFloat, Int, Static, spell_format, spell_in_full
from workbench.recipes.functions import Function
from workbench.recipes.options import PEFT, Nearest, OnlineHadamard, QLoRA, QuaRot, SpinQuant
from workbench.recipes.recipe import EMBEDDING, HEAD, Recipe, Scheme, matches

_ONLINE_BLOCK = 64  # larger blocks cost more at run time, and gain little at int8


class Released(Value):
    """What a checkpoint that is already quantized holds."""

    formats: dict[str, FormatOrFloat]
    hadamards: dict[Site, int]
    ranks: dict[str, int]
    note: str

    def scheme(self, layer: str) -> Scheme:
        weights = self.formats.get(layer)
        return Scheme(weights, Int(8) if weights and layer != EMBEDDING else None)


class Plan:
    """Creating one is the check that the recipe fits the model.

    `chosen` are the formats that a size budget gave, and `ranks` those of adapters that are already at hand.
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
        self.schemes = {layer: (released or recipe).scheme(layer) for layer in self.shapes}
        self.schemes |= {layer: self.schemes[layer]._replace(weights=each) for layer, each in (chosen or {}).items()}
        self.static = recipe.activations if isinstance(recipe.activations, Static) else None
        self.token_cache = None if isinstance(recipe.kv_cache, Static) else recipe.kv_cache
        self.tied = architecture.tied and not self.static  # a static graph stores its head apart in any case
        self._check_architecture()
        self._check_formats()
        self._check_methods()
        self.rotations, self.omitted_rotations = self._choose_rotations()
        self.scaling = None if architecture.why_not_dense else recipe.scaling
        self.hadamards = released.hadamards if released else self._hadamard_blocks()
        self.ranks = released.ranks if released else ranks or self._adapter_ranks()  # before any merging
        self._check_static()

    def _check_architecture(self) -> None:
        if (reason := self.architecture.why_not_dense) and (self.static or self.recipe.kv_cache):
            what = "Static activations need" if self.static else "A quantized KV cache needs"
            raise UserError(f"{what} a model of the Llama kind, and {reason}. Leave that out.")

    def _check_static(self) -> None:
        recipe, static = self.recipe, self.static
        if not static:
            if isinstance(recipe.kv_cache, Static):
                raise UserError("A static KV cache needs static activations. Use Static(16), or kv_cache=Int(8).")
            return
        if recipe.kv_cache not in (None, static, Static(8)):
            raise UserError(f"Beside {static} activations the KV cache is the same, or Static(8). Use one of those.")
        if recipe.max_mb:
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
        for layer, (weights, _) in self.schemes.items():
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
        in_blocks = any(self.schemes[layer].weights for layer in self.shapes.keys() - {EMBEDDING, HEAD})
        if recipe.checkpoint and recipe != Recipe(checkpoint=recipe.checkpoint):
            raise UserError("A released checkpoint is used as it is. Leave out the recipe's other options.")
        if recipe.rounding != Nearest() and not formats:
            raise UserError(
                f"There are no weights for {recipe.rounding.method} to round. Set `weights`, or a `preset`."
            )
        if isinstance(recipe.rounding, Function) and any(isinstance(each, NF4) for each in formats):
            raise UserError("NF4 quantizes its scales again, so a function cannot choose them. Use a wb.Codebook.")
        if isinstance(recipe.adapter, PEFT) and (recipe.rotation or recipe.scaling):
            raise UserError("PEFT adapters fit the weights as they were. Leave out `rotation` and `scaling`.")
        if isinstance(recipe.adapter, QLoRA) and not (recipe.adapter.steps or recipe.adapter.qat_steps):
            raise UserError("QLoRA has no steps to take. Set `steps` or `qat_steps`, or leave out `adapter`.")
        if recipe.adapter and recipe.adapter.merge and not formats:
            raise UserError("Adapters are merged into quantized weights. Set `weights`, or leave out `merge`.")
        if isinstance(recipe.adapter, QLoRA) and recipe.adapter.qat_steps and not in_blocks:
            raise UserError("There are no quantized blocks for QAT to train. Set `weights`, or a `preset`.")
        if not self.is_quantized and isinstance(recipe.adapter, QLoRA) and not self.data:
            raise UserError("Nothing is quantized, so training has no error to reduce. Set `weights`, or a `preset`.")

    def _choose_rotations(self) -> tuple[list[str], dict[str, str]]:
        """The fused and online rotations to apply, and the reason for each one that is asked for and left out."""
        rotation = self.recipe.rotation
        if not rotation or self.architecture.why_not_dense:
            return [], {}
        if not isinstance(rotation, SpinQuant | QuaRot):
            return ["R2"], {}
        architecture = self.architecture.dense
        obstacles = {
            "R1": architecture.sandwich_norms and "the norms after each branch would change the model",
            "R3": not self.recipe.kv_cache and "it serves only a quantized KV cache",
            "R4": architecture.mlp_width % 2 == 1 and "the MLP's width is odd",
        }
        omitted: dict[str, str] = {
            name: reason for name, reason in obstacles.items() if reason and name in rotation.use
        }
        return sorted(set(rotation.use) - omitted.keys()), omitted

    def _hadamard_blocks(self) -> dict[Site, int]:
        """The size of the blocks of each online transform: a power of two that divides the width there."""
        if self.architecture.why_not_dense:
            return {}
        a, is_online = self.architecture.dense, isinstance(self.recipe.rotation, OnlineHadamard)
        widths: dict[Site, int] = {}
        if "R3" in self.rotations or (is_online and self.recipe.kv_cache):
            widths |= {"queries": a.head_dim, "keys": a.head_dim}
        if "R4" in self.rotations or is_online:
            widths["down_input"] = a.mlp_width
        if is_online:
            widths |= {"embedding_output": a.width, "attention_input": a.width}
            widths |= {"mlp_input": a.width, "head_input": a.width}
        is_dense = is_online or self.static  # these run as matrix products
        blocks = {site: min(n & -n, _ONLINE_BLOCK) if is_dense else n & -n for site, n in widths.items()}
        return {site: block for site, block in blocks.items() if block > 1}

    def _adapter_ranks(self) -> dict[str, int]:
        adapter = self.recipe.adapter
        if isinstance(adapter, PEFT):
            return adapter_ranks(user_path(adapter.folder), self.architecture)
        if not (adapter and adapter.steps):
            return {}
        layers = (layer for layer in self.shapes if layer not in (EMBEDDING, HEAD))
        return {layer: adapter.rank for layer in layers if not self.architecture.is_expert(layer)}

    @property
    def adapters(self) -> dict[str, int]:
        """The ranks of the adapters that stay beside their layers. One beside float weights is never merged."""
        merge = self.recipe.adapter and self.recipe.adapter.merge
        return {layer: rank for layer, rank in self.ranks.items() if not (merge and self.schemes[layer].weights)}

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
    def learns_rotation(self) -> bool:
        """SpinQuant's rotations stay fixed if they turn nothing that is rounded by its range."""
        rotation = self.recipe.rotation
        if not (isinstance(rotation, SpinQuant) and rotation.steps):
            return False
        readers = {"R1": ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "R2": ("o_proj",)}
        turned = tuple(reader for name in self.rotations for reader in readers.get(name, ()))
        formats = [each for layer, scheme in self.schemes.items() if layer.endswith(turned) for each in scheme]
        formats += [self.token_cache] if "R2" in self.rotations else []
        return any(isinstance(each, Int | Codebook) for each in formats)

    @property
    def data(self) -> str | None:
        """The text that the recipe is fine-tuned on."""
        return self.recipe.adapter.data if isinstance(self.recipe.adapter, QLoRA) else None

    @property
    def is_tuned(self) -> bool:
        """Whether it has learned something that the float model does not know, so that KL is no measure of loss."""
        return bool(self.data) or isinstance(self.recipe.adapter, PEFT)

    @property
    def merges(self) -> bool:
        return self.adapters != self.ranks

    def describe(self) -> dict[str, object]:
        """The formats, as JSON."""
        schemes = {layer: [spell_in_full(each) for each in scheme] for layer, scheme in self.schemes.items()}
        return {"schemes": schemes, "kv_cache": spell_format(self.token_cache)}

    @property
    def added_floats(self) -> int:
        """The values in adapters and in the bridge."""
        in_adapters = sum(rank * sum(self.shapes[layer]) for layer, rank in self.adapters.items())
        return in_adapters + (self.architecture.width**2 if self.has_bridge else 0)

    def stored_bits(self, float_bits: int) -> int:
        """The size of all tensors, with the source's float ones at `float_bits` and those we add in fp32."""
        total = self.architecture.float_values * float_bits + 32 * self.added_floats
        for layer, (rows, columns) in self.shapes.items():
            if not (layer == HEAD and self.shares_head):
                weights = self.schemes[layer].weights
                total += weights.stored_bits(rows, columns) if weights else rows * columns * float_bits
        return total

    @property
    def parameters(self) -> int:
        """The source model's count, in which a tied head is not counted again."""
        return Plan(Recipe(), self.architecture).stored_bits(1)
