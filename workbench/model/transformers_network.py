"""Runs a model in transformers' own forward pass. Each batch has a greenlet, so that all can stop at one layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workbench.base.progress import track
from workbench.model.architecture import Bank
from workbench.model.caches import Branching
from workbench.model.network import Network, Routed, Tree, Walk, Whole, batches
from workbench.model.passes import Layers, Pass, activate
from workbench.model.skeleton import Skeleton
from workbench.recipes.recipe import EMBEDDING, HEAD

_TREE_TOKENS_AT_ONCE = 2048


def _pause(*where: Any) -> None:
    driver = getcurrent().parent
    assert driver is not None
    driver.switch(where)


class _ByBlock(Pass):
    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        output = forward(*arguments, **keywords)
        _pause([], output if isinstance(output, Tensor) else output[0])
        return output


class _ByLayer(_ByBlock):
    def __init__(self, layers: Layers, built: dict[str, nn.Module], groups: dict[str, list[str]]) -> None:
        super().__init__(layers, built)
        self.groups = groups

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name in self.groups:
            _pause(self.groups[name], x.reshape(self.batch, -1, x.shape[-1]))
        return super().linear(name, x)

    def experts(self, bank: Bank, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _pause(bank, x, top_k_index, top_k_weights)
        return super().experts(bank, module, x, top_k_index, top_k_weights)


class _Checkpointed(Pass):
    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return checkpoint(partial(self.inside, forward, **keywords), *arguments, use_reentrant=False)


class _PausedWalk(Walk):
    def __init__(self, skeleton: Skeleton, layers: Layers, tokens: Tensor) -> None:
        self.skeleton, self.built, self.inputs, self.residuals = skeleton, dict[str, nn.Module](), [], []
        groups = {group[0]: list(group) for group in skeleton.found.groups}
        self.layer = Pass(layers, self.built).layer
        self.passes = [
            greenlet(partial(_ByLayer(layers, self.built, groups).hidden, skeleton.model, batch))
            for batch in batches(tokens)
        ]
        self.in_experts: Iterator[list[str]] = iter(())

    def enter(self, block: str) -> None:
        self.built.clear()

    def advance(self, leader: Walk | None = None) -> list[str]:
        if layers := next(self.in_experts, None):
            return layers
        self.inputs, self.routed = [], None
        stops, inputs, *routing = zip(*(each.switch() for each in self.passes), strict=True)
        self.built.pop(EMBEDDING, None)
        if not isinstance(stops[0], Bank):
            self.inputs = list(inputs)
            return list(stops[0])
        self.routing: list[Tensor] = leader.routing if isinstance(leader, _PausedWalk) else [*map(torch.cat, routing)]
        self.in_experts = self._through(stops[0], torch.cat(inputs), *self.routing)
        return next(self.in_experts)

    def _through(self, bank: Bank, x: Tensor, chosen: Tensor, shares: Tensor) -> Iterator[list[str]]:
        module = self.skeleton.model.get_submodule(self.skeleton.found.path(bank.name))
        for expert in range(bank.count):
            (first, second), (tokens, place) = bank.layers(expert), (chosen == expert).nonzero(as_tuple=True)
            self.inputs, self.routed = [x[tokens][None]], Routed(tokens, shares[tokens, place])
            yield [first]
            self.inputs = [activate(module, self.layer(first)(self.inputs[0]))]
            yield [second]

    def replace(self, layer: str, module: nn.Module) -> None:
        self.built[layer] = module

    def enter_head(self) -> None:
        self.built.clear()
        self.inputs = [each.switch() for each in self.passes]


class _Head(nn.Module):
    def __init__(self, skeleton: Skeleton, layer: nn.Module) -> None:
        super().__init__()
        self.lm_head, self.finish, self.vocabulary = layer, skeleton.logits, skeleton.found.vocabulary

    def forward(self, x: Tensor) -> Tensor:
        products = self.lm_head(x.reshape(1, x.shape[:-1].numel(), x.shape[-1]))
        return self.finish(products).reshape(*x.shape[:-1], self.vocabulary)


@dataclass
class _Past:
    cache: Any = None  # of the kind that the model makes for itself


class _Whole(Whole):
    def __init__(self, skeleton: Skeleton, layers: Layers) -> None:
        super().__init__()
        self.skeleton, self.supplier, found = skeleton, layers, skeleton.found
        self.embed, self.head = layers.embedding(EMBEDDING), _Head(skeleton, layers.linear(HEAD))
        self.layers = nn.ModuleList(nn.Module() for _ in found.blocks)
        self.built = {EMBEDDING: self.embed, HEAD: self.head.lm_head}
        for holder, block in zip(self.layers, found.blocks, strict=True):
            for name in found.matrices(block):
                self.built[name] = _place(holder, name.removeprefix(f"{block}."), layers.linear(name))

    def forward(self, tokens: Tensor) -> Tensor:
        return Pass(self.supplier, self.built).run(self.skeleton.model, tokens).logits

    def new_cache(self, context: int) -> _Past:
        return _Past()

    def step(self, unread: list[list[int]], caches: list[Any]) -> Tensor:
        logits = []
        for tokens, past in zip(unread, caches, strict=True):
            inputs, options = torch.tensor([tokens], device=self.skeleton.device), {"logits_to_keep": 1}
            output = Pass(self.supplier, self.built).run(
                self.skeleton.model, inputs, cache=past.cache, use_cache=True, **options
            )
            past.cache = output.cache
            logits.append(output.logits[0, -1])
        return torch.stack(logits)


def _place(holder: nn.Module, path: str, layer: nn.Module) -> nn.Module:
    *owners, name = path.split(".")
    for owner in owners:
        if not hasattr(holder, owner):
            holder.add_module(owner, nn.Module())
        holder = holder.get_submodule(owner)
    holder.add_module(name, layer)
    return layer


def tree_inputs(trees: list[Tree], device: str) -> dict[str, Tensor]:
    """Padding comes last, where no real token sees it, whatever state the model keeps."""
    length = max(len(tree.tokens) for tree in trees)

    def padded(rows: list[list[int]]) -> Tensor:
        return torch.tensor([row + row[-1:] * (length - len(row)) for row in rows], device=device)

    inputs = {"tokens": padded([tree.tokens for tree in trees])}
    if any(tree.has_branches for tree in trees):
        positions = padded([tree.positions for tree in trees])
        ends = torch.tensor([[*tree.ends, *range(len(tree.ends) + 1, length + 1)] for tree in trees], device=device)
        seen = torch.stack([Branching(None, *tree).mask() for tree in zip(positions, ends, strict=True)])
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[:, None]
        inputs |= {"position_ids": positions, "attention_mask": mask}
    return inputs


class TransformersNetwork(Network):
    def __init__(self, skeleton: Skeleton, layers: Layers) -> None:
        self.skeleton, self.layers, self.largest_tree = skeleton, layers, skeleton.found.largest_tree

    def _by_block(self, inputs: list[dict[str, Tensor]], description: str) -> list[Tensor]:
        built, model = dict[str, nn.Module](), self.skeleton.model
        passes = [greenlet(partial(_ByBlock(self.layers, built).hidden, model, **each)) for each in inputs]
        for _ in track(self.skeleton.found.blocks, description, "block"):
            for each in passes:
                each.switch()
            built.clear()
        return [each.switch() for each in passes]

    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        return torch.cat(self._by_block([{"tokens": batch} for batch in batches(tokens)], description))

    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        groups: list[list[int]] = []
        for index in sorted(range(len(trees)), key=lambda at: (trees[at].has_branches, -len(trees[at].tokens))):
            longest = trees[groups[-1][0]] if groups else None
            is_alike = longest and longest.has_branches == trees[index].has_branches
            if not (longest and is_alike and (len(groups[-1]) + 1) * len(longest.tokens) <= _TREE_TOKENS_AT_ONCE):
                groups.append([])
            groups[-1].append(index)
        inputs = [tree_inputs([trees[index] for index in group], self.skeleton.device) for group in groups]
        outputs = zip(groups, self._by_block(inputs, description), strict=True)
        rows = {index: row for group, hidden in outputs for index, row in zip(group, hidden, strict=True)}
        return torch.cat([rows[index][tree.scored] for index, tree in enumerate(trees)])

    def hidden_with_gradients(self, tokens: Tensor, checkpointing: bool) -> Tensor:
        return (_Checkpointed if checkpointing else Pass)(self.layers).hidden(self.skeleton.model, tokens)

    def head(self) -> nn.Module:
        return _Head(self.skeleton, self.layers.linear(HEAD))

    def walk(self, tokens: Tensor) -> Walk:
        return _PausedWalk(self.skeleton, self.layers, tokens)

    def whole(self) -> Whole:
        return _Whole(self.skeleton, self.layers)
