"""Whether a backward pass holds the whole model, or builds each block afresh."""

from typing import Any

from torch import nn

from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers, Relayed

_CHECKPOINTING_FROM = 500_000_000  # parameters


def wants_checkpointing(plan: Plan, asked: bool | None = None) -> bool:
    return plan.parameters >= _CHECKPOINTING_FROM if asked is None else asked


class Kept(Relayed):
    """Builds each layer once. Only for layers whose tensors stay the same objects from step to step."""

    def __init__(self, base: FloatLayers) -> None:
        super().__init__(base)
        self.built: dict[tuple[str, str], nn.Module] = {}

    def module(self, kind: str, name: str, *others: Any) -> nn.Module:
        if (kind, name) not in self.built:
            self.built[kind, name] = super().module(kind, name, *others)
        return self.built[kind, name]
