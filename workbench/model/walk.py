"""Stop transformers' forward pass before each layer. Each batch runs in a greenlet, so all stop at the same one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from workbench.model.architecture import EMBEDDING, HEAD, Bank
from workbench.model.passes import Pass, activate
from workbench.model.protocols import Layers, batches

if TYPE_CHECKING:  # it imports transformers
    from workbench.model.skeleton import Skeleton


class Routed(NamedTuple):
    """The tokens that reach one expert."""

    tokens: Tensor  # [n], as indices into all the windows' tokens
    shares: Tensor  # [n]: what the expert's output is multiplied by


def _pause(*where: Any) -> None:
    driver = getcurrent().parent
    assert driver is not None
    driver.switch(where)


class ByBlock(Pass):
    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.latest = output = forward(*arguments, **keywords)
        _pause([], output if isinstance(output, Tensor) else output[0])
        del self.latest
        return output


class _ByLayer(ByBlock):
    def __init__(
        self, layers: Layers, built: dict[str, nn.Module], groups: dict[str, list[str]], norms: set[str]
    ) -> None:
        super().__init__(layers, built)
        self.groups, self.norms = groups, norms
        self.stream: Tensor | None = None

    def small(self, name: str, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        self.stream = self.as_batch(arguments[0]) if name in self.norms else self.stream
        return super().small(name, module, *arguments, **keywords)

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name in self.groups:
            _pause(self.groups[name], self.as_batch(x))
        return super().linear(name, x)

    def experts(self, bank: Bank, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _pause(bank, x, top_k_index, top_k_weights)
        return super().experts(bank, module, x, top_k_index, top_k_weights)


class Walk:
    """Windows of text on their way through a model. Layers that they have stopped before can be replaced."""

    def __init__(self, skeleton: "Skeleton", layers: Layers, tokens: Tensor) -> None:
        self.skeleton, self._built, found = skeleton, dict[str, nn.Module](), skeleton.found
        groups = {group[0]: list(group) for group in found.groups}
        norms = {each.norm for each in found.roles.residuals.values()}
        self._own = Pass(layers, self._built)
        self._passes = [_ByLayer(layers, self._built, groups, norms) for _ in batches(tokens)]
        self._running = [
            greenlet(partial(each.hidden, skeleton.model, batch))
            for each, batch in zip(self._passes, batches(tokens), strict=True)
        ]
        self._in_experts: Iterator[list[str]] = iter(())
        self._at: list[str] = []
        self._reached: list[Tensor] = []
        self.routed: Routed | None = None

    def inputs(self) -> Iterator[Tensor]:
        """Batches [B, T, width] of what the next layers read. At an expert there is one, [1, n, width]."""
        return map(self._own.online(self._at[0]), self._reached) if self._at else iter(self._reached)

    def residuals(self) -> list[Tensor]:
        """What the next layer's output is added to, where its role says."""
        return [each.stream for each in self._passes if each.stream is not None]

    def advance(self, leader: "Walk | None" = None) -> list[str]:
        """Run up to the block's next linear layers, which share an input. At the end of a block there are none.

        A `leader` is one step ahead, and says which tokens to show at each expert, so that the two compare.
        """
        self._at = next(self._in_experts, []) or self._run_on(leader)
        if not self._at:
            self._built.clear()
        return self._at

    def _run_on(self, leader: "Walk | None") -> list[str]:
        self._reached, self.routed = [], None
        stops, inputs, *routing = zip(*(each.switch() for each in self._running), strict=True)
        self._built.pop(EMBEDDING, None)
        if not isinstance(stops[0], Bank):
            self._reached = list(inputs)
            return list(stops[0])
        self._routing: list[Tensor] = leader._routing if leader else [*map(torch.cat, routing)]
        self._in_experts = self._through(stops[0], torch.cat(inputs), *self._routing)
        return next(self._in_experts)

    def _through(self, bank: Bank, x: Tensor, chosen: Tensor, shares: Tensor) -> Iterator[list[str]]:
        module = self.skeleton.model.get_submodule(self.skeleton.found.path(bank.name))
        for expert in range(bank.count):
            (first, second), (tokens, place) = bank.layers(expert), (chosen == expert).nonzero(as_tuple=True)
            self._reached, self.routed = [x[tokens][None]], Routed(tokens, shares[tokens, place])
            yield [first]
            self._reached = [activate(module, self._own.apply(first, self._reached[0]))]
            yield [second]

    def replace(self, layer: str, module: nn.Module) -> None:
        self._built[layer] = module

    def enter_head(self) -> None:
        self._at, self._reached = [HEAD], [each.switch() for each in self._running]
