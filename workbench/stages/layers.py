"""Float layers: the source model's, and the base of every view that changes them."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.base.quiet import quiet_imports
from workbench.formats import Format
from workbench.formats.codes import round_activations
from workbench.model.architecture import HEAD
from workbench.model.checkpoint import Checkpoint
from workbench.model.protocols import Runnable
from workbench.stages.hadamard import Hadamard
from workbench.stages.speed import linear

if TYPE_CHECKING:
    from workbench.model.network import Network


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()) if x.requires_grad and torch.is_grad_enabled() else rounded


class RoundTokens(nn.Module):
    """Rounds activations along their last axis. Gradients pass straight through."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format

    def forward(self, x: Tensor) -> Tensor:
        return straight_through(x, round_activations(x.detach(), self.format))


def _held(tensor: Tensor) -> Tensor:
    """A parameter, unless the tensor is being learned elsewhere: a parameter would cut it from its graph."""
    return tensor if tensor.requires_grad else nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    """A linear layer that may round its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activations: Format | None = None) -> None:
        super().__init__()
        self.weight, self.bias = _held(weight), None if bias is None else _held(bias)
        self.rounding = RoundTokens(activations) if activations else nn.Identity()

    def effective_weight(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.rounding(x), self.effective_weight(), self.bias)


class Table(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = _held(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class Adapted(nn.Module):
    """A layer with a low-rank adapter beside it, which is two more layers."""

    def __init__(self, base: nn.Module, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.base, self.lora_A, self.lora_B = base, first, second

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x))


class FloatLayers:
    """The source model's layers, read from the checkpoint when they are asked for."""

    def __init__(self, checkpoint: Checkpoint, device: str, hadamards: dict[str, int] | None = None) -> None:
        self.checkpoint, self.architecture, self.device = checkpoint, checkpoint.architecture, device
        self.hadamards = hadamards or {}
        self.has_new_basis = False  # whether norms, routers and biases can differ from the source's

    def weight(self, name: str) -> Tensor:
        return self.checkpoint.tensor(f"{name}.weight", self.device)

    def bias(self, name: str) -> Tensor | None:
        has_bias = self.architecture.has_bias(name)
        return self.checkpoint.tensor(f"{name}.bias", self.device) if has_bias else None

    def gain(self, name: str) -> Tensor:
        return self.weight(name) + self.architecture.roles.norms[name]

    def bridge(self) -> Tensor | None:
        """A matrix [D, D] between the final norm and the head."""
        return None

    def linear(self, name: str) -> nn.Module:
        return Linear(self.weight(name), self.bias(name))

    def embedding(self, name: str) -> nn.Module:
        return Table(self.weight(name))

    def small_tensors(self, name: str) -> dict[str, Tensor | None]:
        """Those of a norm or a router, as transformers holds them."""
        offset = self.architecture.roles.norms.get(name)
        return {"weight": self.weight(name) if offset is None else self.gain(name) - offset, "bias": self.bias(name)}

    def small(self, name: str, module: nn.Module) -> nn.Module:
        from workbench.model.skeleton import with_tensors

        return with_tensors(module, **self.small_tensors(name)) if self.has_new_basis else module

    def online(self, site: str) -> nn.Module:
        if site == HEAD and (bridge := self.bridge()) is not None:
            return Linear(bridge, None)
        return Hadamard(self.hadamards[site]) if site in self.hadamards else nn.Identity()

    def for_many_calls(self) -> "FloatLayers":
        """The same arithmetic, with whatever each call would do to the weights done once."""
        return self

    @property
    def network(self) -> "Network":
        """transformers' forward pass over these layers."""
        with quiet_imports():
            from workbench.model.network import Network

        return Network(self.checkpoint.skeleton(self.device), self)

    @property
    def runnable(self) -> Runnable:
        """What is scored."""
        return self.network


class Derived(FloatLayers):
    """The layers of `base`, for a subclass to change."""

    def __init__(self, base: FloatLayers) -> None:
        super().__init__(base.checkpoint, base.device, base.hadamards)
        self.base, self.has_new_basis = base, base.has_new_basis

    def weight(self, name: str) -> Tensor:
        return self.base.weight(name)

    def bias(self, name: str) -> Tensor | None:
        return self.base.bias(name)

    def gain(self, name: str) -> Tensor:
        return self.base.gain(name)

    def bridge(self) -> Tensor | None:
        return self.base.bridge()


class Relayed(Derived):
    """The modules that `base` builds, all through one method for a subclass to change."""

    def module(self, kind: str, name: str, *others: Any) -> nn.Module:
        return getattr(self.base, kind)(name, *others)

    def linear(self, name: str) -> nn.Module:
        return self.module("linear", name)

    def embedding(self, name: str) -> nn.Module:
        return self.module("embedding", name)

    def small(self, name: str, module: nn.Module) -> nn.Module:
        return self.module("small", name, module)

    def online(self, site: str) -> nn.Module:
        return self.module("online", site)
