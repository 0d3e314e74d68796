"""The whole model in one differentiable pass, built afresh from its layers for each call."""

from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workbench.methods.layers import FloatLayers, Relayed
from workbench.model.decoder import Block, Embed
from workbench.model.plan import Plan

_CHECKPOINTING_FROM = 500_000_000  # parameters


def wants_checkpointing(plan: Plan, asked: bool | None = None) -> bool:
    return plan.parameters >= _CHECKPOINTING_FROM if asked is None else asked


class Kept(Relayed):
    """Builds each layer once. Only for layers whose tensors stay the same objects from step to step."""

    def __init__(self, base: FloatLayers) -> None:
        super().__init__(base)
        self.built: dict[tuple[str, str], nn.Module] = {}

    def module(self, kind: str, name: str) -> nn.Module:
        if (kind, name) not in self.built:
            self.built[kind, name] = super().module(kind, name)
        return self.built[kind, name]


def run_blocks(layers: FloatLayers, tokens: Tensor, checkpointing: bool) -> Tensor:
    """The input of the head. With checkpointing, one block's weights and activations are held at a time."""

    def run(name: str, x: Tensor) -> Tensor:
        return Block(layers.architecture, name, layers)(x)

    x = Embed(layers.architecture, layers)(tokens)
    for name in layers.architecture.blocks:
        x = checkpoint(partial(run, name), x, use_reentrant=False) if checkpointing else run(name, x)
    return x
