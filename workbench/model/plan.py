"""A recipe laid over an architecture: the formats of every layer, and what they weigh."""

from workbench.errors import UserError
from workbench.formats import spell_format
from workbench.model.architecture import Architecture
from workbench.recipe import EMBEDDING, GPTQ, HEAD, Nearest, Recipe, matches


class Plan:
    """Creating one is the check that the recipe fits the model."""

    def __init__(self, recipe: Recipe, architecture: Architecture) -> None:
        self.recipe, self.architecture = recipe, architecture
        self.shapes = architecture.matrices()
        self.schemes = {layer: recipe.scheme(layer) for layer in self.shapes}
        for pattern, _ in recipe.overrides:
            if not any(matches(pattern, layer) for layer in self.shapes):
                raise UserError(
                    f"The override {pattern!r} matches no layer. Use parts of a name such as "
                    f"'{architecture.blocks[-1]}.mlp.down_proj', with * as a wildcard."
                )
        if recipe.rounding != Nearest() and not any(weights for weights, _ in self.schemes.values()):
            raise UserError(
                f"There are no weights for {recipe.rounding.method} to round. Set `weights`, or a `preset`."
            )
        for layer, (weights, _) in self.schemes.items():
            if weights and weights.group and self.shapes[layer][1] % weights.group:
                widths = {self.shapes[name][1] for name, scheme in self.schemes.items() if scheme.weights == weights}
                fitting = [str(size) for size in (16, 32, 64, 128, 256) if not any(width % size for width in widths)]
                raise UserError(
                    f"A group of {weights.group} does not divide the {self.shapes[layer][1]} inputs of {layer}. Use "
                    + (f"a group of {' or '.join(fitting)}, or " if fitting else "")
                    + "no group, for one scale per channel."
                )

    @property
    def shares_head(self) -> bool:
        """Whether the head is the embedding's own codes, stored once."""
        return self.architecture.tied and self.schemes[EMBEDDING].weights == self.schemes[HEAD].weights

    def own_codes(self, part: str) -> list[str]:
        """The layers of a part that have to be rounded."""
        layers = [] if part == HEAD and self.shares_head else self.architecture.matrices(part)
        return [layer for layer in layers if self.schemes[layer].weights]

    @property
    def is_quantized(self) -> bool:
        return any(any(scheme) for scheme in self.schemes.values())

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.recipe.rounding, GPTQ)

    def describe(self) -> dict[str, object]:
        """Everything that decides the codes, as JSON."""
        schemes = {layer: [spell_format(each) for each in scheme] for layer, scheme in self.schemes.items()}
        return {"schemes": schemes, "rounding": self.recipe.rounding.model_dump()}

    def stored_bits(self, float_bits: int) -> int:
        """The size of all tensors, with those left in float at `float_bits`."""
        total = sum(self.architecture.vectors().values()) * float_bits
        for layer, (rows, columns) in self.shapes.items():
            if not (layer == HEAD and self.shares_head):
                weights = self.schemes[layer].weights
                total += weights.stored_bits(rows, columns) if weights else rows * columns * float_bits
        return total

    @property
    def parameters(self) -> int:
        """The source model's count, in which a tied head is not counted again."""
        return Plan(Recipe(), self.architecture).stored_bits(1)
