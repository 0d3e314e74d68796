"""Rotations that leave the float model's logits unchanged: QuaRot (Ashkboos et al.) and SpinQuant (Liu et al.).

Activations are rows, so a rotated one is x R. A layer that reads it gets W R, and one that writes it gets R' W.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.model.architecture import EMBEDDING, FINAL_NORM, HEAD, part_of
from workbench.recipes.plan import Plan
from workbench.stages.hadamard import block_hadamard, flat_orthogonal, random_orthogonal
from workbench.stages.layers import Derived, FloatLayers


def fixed_rotations(plan: Plan, matrices: str, seed: int) -> dict[str, Tensor]:
    """ "R1", and "<block>.R2" for each block with values to turn, as far as the plan has them."""
    values = plan.architecture.roles.values if "R2" in plan.rotations else {}
    sizes = {"R1": plan.architecture.width} if "R1" in plan.rotations else {}
    sizes |= {f"{part_of(reader)}.R2": link.head for reader, link in values.items()}
    draw = flat_orthogonal if matrices == "hadamard" else random_orthogonal
    generator = torch.Generator().manual_seed(seed)
    return {name: draw(size, generator) for name, size in sizes.items()}


def _turn(x: Tensor, rotation: Tensor | None) -> Tensor:
    """Rotate the last axis, head by head if it holds several."""
    return x if rotation is None else (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)


class Rotated(Derived):
    """R1 and R2, fused into the weights. R1 commutes only with a norm that has no gain, so it folds the gains in."""

    def __init__(self, base: FloatLayers, rotations: Mapping[str, Tensor], tied: bool) -> None:
        super().__init__(base)
        self.rotations, self.residual, self.tied, self.has_new_basis = rotations, rotations.get("R1"), tied, True
        self.roles = roles = self.architecture.roles
        self.readers = self.architecture.stream_readers
        self.value_rows = {link.producer: link.channels for link in roles.values.values()}
        self.writers, self.folded = set(roles.writers), set(self.readers.values())

    def _with_turned_outputs(self, name: str, weight: Tensor) -> Tensor:
        """Of a weight [out, in]. The values are the last outputs of a layer that also makes queries and keys."""
        rotation = self.residual if name in self.writers else None
        if name in self.value_rows:
            rotation = self.rotations.get(f"{part_of(name)}.R2")
        if rotation is None:
            return weight
        kept, rows = weight.tensor_split([len(weight) - self.value_rows.get(name, len(weight))])
        turned = (rotation.T @ rows.reshape(-1, len(rotation), rows.shape[1])).view(rows.shape)
        return torch.cat([kept, turned]) if len(kept) else turned

    def weight(self, name: str) -> Tensor:
        weight = self.base.weight(name)
        if name in self.roles.values:
            weight = _turn(weight, self.rotations.get(f"{part_of(name)}.R2"))
        elif name == EMBEDDING or (name == HEAD and self.tied):
            weight = _turn(weight, self.residual)
        elif name in self.readers and self.residual is not None:
            weight = (weight * self.base.gain(self.readers[name])) @ self.residual
        return self._with_turned_outputs(name, weight)

    def bias(self, name: str) -> Tensor | None:
        bias = self.base.bias(name)
        return None if bias is None else self._with_turned_outputs(name, bias[:, None])[:, 0]

    def gain(self, name: str) -> Tensor:
        gain = self.base.gain(name)
        return torch.ones_like(gain) if self.residual is not None and name in self.folded else gain

    def bridge(self) -> Tensor | None:
        if self.residual is None or not self.tied:
            return None
        return (self.residual.T * self.base.gain(FINAL_NORM)) @ self.residual


class WithHadamards(Derived):
    """Transforms that run online, each undone in the weights next to it. Those of queries and keys undo each other."""

    def __init__(self, base: FloatLayers, hadamards: dict[str, int]) -> None:
        super().__init__(base)
        self.hadamards = hadamards

    def weight(self, name: str) -> Tensor:
        return online_weight(self.base.weight(name), name, self.hadamards)


def online_weight(weight: Tensor, layer: str, hadamards: dict[str, int]) -> Tensor:
    """The weight for a layer's transformed input. Applied twice, it gives the weight back."""
    return block_hadamard(weight, hadamards[layer]) if layer in hadamards else weight
