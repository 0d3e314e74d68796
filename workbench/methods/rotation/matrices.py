"""Rotations that leave the float model's logits unchanged: QuaRot (Ashkboos et al.) and SpinQuant (Liu et al.).

Activations are rows, so a rotated one is x R. A layer that reads it gets W R, and one that writes it gets R' W.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.methods.hadamard import block_hadamard, flat_orthogonal, random_orthogonal
from workbench.methods.layers import Derived, FloatLayers
from workbench.model.architecture import Site, part_of
from workbench.model.plan import Plan
from workbench.recipes.options import QuaRot, SpinQuant
from workbench.recipes.recipe import EMBEDDING, HEAD

INPUT_SITES: dict[str, Site] = {
    "q_proj": "attention_input",
    "k_proj": "attention_input",
    "v_proj": "attention_input",
    "gate_proj": "mlp_input",
    "up_proj": "mlp_input",
    "down_proj": "down_input",
    "embed_tokens": "embedding_output",
    HEAD: "head_input",
}


def fixed_rotations(plan: Plan) -> dict[str, Tensor]:
    """ "R1", and "<block>.R2" for each block, as far as the plan has them."""
    architecture, options = plan.architecture.dense, plan.recipe.rotation
    options = options if isinstance(options, QuaRot | SpinQuant) else QuaRot()
    sizes = {"R1": architecture.width} if "R1" in plan.rotations else {}
    sizes |= {f"{block}.R2": architecture.head_dim for block in architecture.blocks if "R2" in plan.rotations}
    draw = flat_orthogonal if options.matrices == "hadamard" else random_orthogonal
    generator = torch.Generator().manual_seed(options.seed)
    return {name: draw(size, generator) for name, size in sizes.items()}


def _turn(x: Tensor, rotation: Tensor | None) -> Tensor:
    """Rotate the last axis, head by head if it holds several."""
    return x if rotation is None else (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)


class Rotated(Derived):
    """R1 and R2, fused into the weights. R1 commutes only with a norm that has no gain, so it folds the gains in."""

    def __init__(self, base: FloatLayers, rotations: Mapping[str, Tensor], tied: bool) -> None:
        super().__init__(base)
        self.rotations, self.residual, self.tied = rotations, rotations.get("R1"), tied

    def _of_output(self, name: str) -> Tensor | None:
        if name.endswith("v_proj"):
            return self.rotations.get(f"{part_of(name)}.R2")
        return self.residual if name.endswith(("o_proj", "down_proj")) else None

    def weight(self, name: str) -> Tensor:
        weight, norm = self.base.weight(name), self.architecture.dense.input_norm(name)
        if name.endswith("o_proj"):
            weight = _turn(weight, self.rotations.get(f"{part_of(name)}.R2"))
        elif name == EMBEDDING or (name == HEAD and self.tied):
            weight = _turn(weight, self.residual)
        elif norm and self.residual is not None:
            weight = (weight * self.base.gain(norm)) @ self.residual
        if (rotation := self._of_output(name)) is not None:
            weight = (rotation.T @ weight.view(-1, len(rotation), weight.shape[1])).view(weight.shape)
        return weight

    def bias(self, name: str) -> Tensor | None:
        bias = self.base.bias(name)
        return None if bias is None else _turn(bias, self._of_output(name))

    def gain(self, name: str) -> Tensor:
        gain = self.base.gain(name)
        return gain if self.residual is None or name.endswith(("q_norm", "k_norm")) else torch.ones_like(gain)

    def bridge(self) -> Tensor | None:
        if self.residual is None or not self.tied:
            return None
        return (self.residual.T * self.base.gain("model.norm")) @ self.residual


class WithHadamards(Derived):
    """Transforms that run online, each undone in the weights next to it. Those of queries and keys undo each other."""

    def __init__(self, base: FloatLayers, hadamards: dict[Site, int]) -> None:
        super().__init__(base)
        self.hadamards = hadamards

    def weight(self, name: str) -> Tensor:
        return online_weight(self.base.weight(name), name, self.hadamards)


def online_weight(weight: Tensor, layer: str, hadamards: dict[Site, int]) -> Tensor:
    """The weight for a layer's transformed input. Applied twice, it gives the weight back."""
    site = INPUT_SITES.get(layer.rpartition(".")[2])
    return block_hadamard(weight, hadamards[site]) if site in hadamards else weight
