"""Whether a backward pass holds the whole model, or builds each block afresh."""

from typing import Any

import torch
from torch import nn

from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, Linear, Relayed

_CHECKPOINTING_FROM = 500_000_000  # parameters


def wants_checkpointing(plan: Plan, asked: bool | None = None) -> bool:
    return plan.parameters >= _CHECKPOINTING_FROM if asked is None else asked


class Kept(Relayed):
    """Builds each layer once. Only for layers whose tensors stay the same objects from step to step."""

    def __init__(self, base: FloatLayers, dtype: torch.dtype) -> None:
        super().__init__(base)
        self.dtype = dtype  # of the frozen matrices
        self.built: dict[tuple[str, str], nn.Module] = {}

    def module(self, kind: str, name: str, *others: Any) -> nn.Module:
        if (kind, name) not in self.built:
            self.built[kind, name] = module = super().module(kind, name, *others)
            for each in module.modules():
                if type(each) is Linear and not each.weight.requires_grad:
                    each.weight.data = each.weight.data.to(self.dtype)
        return self.built[kind, name]
