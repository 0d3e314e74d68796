"""Run one stage of a model in transformers' own forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from greenlet import greenlet
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicLayer

from workbench.base.progress import track
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.model.passes import Pass
from workbench.model.protocols import Layers, Runnable, Tree, Whole, batches
from workbench.model.skeleton import Skeleton
from workbench.model.walk import ByBlock, Walk

_TREE_TOKENS_AT_ONCE, _TEXTS_AT_ONCE = 1024, 64
_SPARE = 32  # tokens, in a cache
_LEAST_FILLED = 0.9  # of a batch's length, by each tree in it


class _Checkpointed(Pass):
    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return checkpoint(partial(self.inside, forward, **keywords), *arguments, use_reentrant=False)


class _Swapping(ByBlock):
    """Runs just after `leader`, with one layer from elsewhere. Before that layer's block it can take its outputs."""

    def __init__(self, leader: ByBlock, other: Layers, layer: str, can_skip: bool) -> None:
        super().__init__(leader.layers, leader.built)
        self.leader, self.other, self.swapped, self.skips = leader, Pass(other), layer, can_skip and layer != EMBEDDING

    def layer(self, name: str) -> nn.Module:
        return self.other.layer(name) if name == self.swapped else super().layer(name)

    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.skips &= name != part_of(self.swapped)
        if self.skips:
            return super().block(name, lambda: self.leader.latest)
        return super().block(name, forward, *arguments, **keywords)


class _Head(nn.Module):
    def __init__(self, skeleton: Skeleton, layers: Layers) -> None:
        super().__init__()
        self.input, self.lm_head = layers.online(HEAD), layers.linear(HEAD)
        self.finish, self.vocabulary = skeleton.logits, skeleton.found.vocabulary

    def forward(self, x: Tensor) -> Tensor:
        products = self.lm_head(self.input(x.reshape(1, x.shape[:-1].numel(), x.shape[-1])))
        return self.finish(products).reshape(*x.shape[:-1], self.vocabulary)


class _Whole(Whole):
    def __init__(self, skeleton: Skeleton, layers: Layers) -> None:
        super().__init__()
        self.skeleton, self.supplier, found = skeleton, layers, skeleton.found
        self.embed, self.head = layers.embedding(EMBEDDING), _Head(skeleton, layers)
        self.layers = nn.ModuleList(nn.Module() for _ in found.blocks)
        self.built = {EMBEDDING: self.embed, HEAD: self.head.lm_head}
        for holder, block in zip(self.layers, found.blocks, strict=True):
            for name in found.matrices(block):
                self.built[name] = _place(holder, name.removeprefix(f"{block}."), layers.linear(name))
        if found.largest_tree and not found.long_from:  # it takes masks and positions, so padding changes nothing
            self.texts_at_once = _TEXTS_AT_ONCE

    def run(self, tokens: Tensor, **inputs: Any) -> Any:
        return Pass(self.supplier, self.built).run(self.skeleton.model, tokens, **inputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.run(tokens).logits

    def reader(self) -> "_Reader":
        return _Reader(self)


class _Reader:
    """Shorter texts are padded at their start, so that all end in the same column."""

    def __init__(self, model: _Whole) -> None:
        self.model, self.device, self.long_from = model, model.skeleton.device, model.skeleton.found.long_from
        self.cache: Any = None  # of the kind that the model makes for itself, if it makes one
        self.padding: dict[int, int] = {}
        self.length = 0

    def __call__(self, texts: dict[int, list[int]]) -> Tensor:
        before, longest = list(self.padding), max(map(len, texts.values()))
        self.padding = {number: self.padding.get(number, longest - len(text)) for number, text in texts.items()}
        rows = [text[:1] * self.padding[number] + text for number, text in texts.items()]
        if self.cache is None or (self.long_from and self.length <= self.long_from < len(rows[0])):
            self.cache, self.length = None, 0
        elif len(texts) < len(before):
            self.cache.reorder_cache(torch.tensor(list(map(before.index, texts)), device=self.device))
        inputs = {"cache": self.cache, "use_cache": True, "logits_to_keep": 1}
        if any(self.padding.values()):
            positions = (torch.arange(len(rows[0])) - torch.tensor([*self.padding.values()])[:, None]).to(self.device)
            inputs |= {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, self.length :].relu()}
        output = self.model.run(torch.tensor([row[self.length :] for row in rows], device=self.device), **inputs)
        self.cache, self.length = getattr(output, "cache", None), len(rows[0])
        for layer in getattr(self.cache, "layers", ()):
            if type(layer) is DynamicLayer:
                layer.__class__ = _Roomy
        return output.logits[:, -1]


class _Roomy(DynamicLayer):  # type: ignore[misc]
    """transformers copies the whole cache to add each token. This keeps room for the next ones."""

    keys: Tensor
    values: Tensor
    handed_out: Tensor | None = None

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        end = (start := self.keys.shape[2]) + keys.shape[2]
        if self.keys is not self.handed_out or end > self.rooms[0].shape[2]:  # some texts have ended, or it is full
            self.rooms: list[Tensor] = [F.pad(x, (0, 0, 0, end - start + _SPARE)) for x in (self.keys, self.values)]
        for room, new in zip(self.rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self.rooms)
        self.handed_out = self.keys
        return self.keys, self.values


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
        seen = torch.eye(length, dtype=torch.bool, device=device).repeat(len(trees), 1, 1)
        for own, tree in zip(seen, trees, strict=True):
            own[: len(tree.tokens), : len(tree.tokens)] = tree.mask(device)
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[:, None]
        inputs |= {"position_ids": padded([tree.positions for tree in trees]), "attention_mask": mask}
    return inputs


class Network(Runnable):
    def __init__(self, skeleton: Skeleton, layers: Layers) -> None:
        self.skeleton, self.layers, self.largest_tree = skeleton, layers, skeleton.found.largest_tree

    def _by_block(self, inputs: list[dict[str, Tensor]], description: str) -> list[Tensor]:
        built = dict[str, nn.Module]()
        return self._in_step([(ByBlock(self.layers, built), each) for each in inputs], built, description)

    def _in_step(
        self, passes: list[tuple[ByBlock, dict[str, Tensor]]], built: dict[str, nn.Module], description: str
    ) -> list[Tensor]:
        """All the passes finish a block before any starts the next, so only that block's layers are held."""
        running = [greenlet(partial(each.hidden, self.skeleton.model, **inputs)) for each, inputs in passes]
        for _ in track(self.skeleton.found.blocks, description, "block"):
            for each in running:
                each.switch()
            built.clear()
        return [each.switch() for each in running]

    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        return torch.cat(self._by_block([{"tokens": batch} for batch in batches(tokens)], description))

    def hidden_with_swaps(
        self, other: Layers, swapped: list[str], tokens: Tensor, description: str
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Its own hidden states, and those with each of these layers, alone, taken from `other`."""
        built, passes, step = dict[str, nn.Module](), [], 1 + len(swapped)
        can_skip = not self.skeleton.found.why_not_llama  # other blocks may leave something behind for later ones
        for batch in batches(tokens):
            leader = ByBlock(self.layers, built)
            followers = [_Swapping(leader, other, layer, can_skip) for layer in swapped]
            passes += [(each, {"tokens": batch}) for each in (leader, *followers)]
        hidden = self._in_step(passes, built, description)
        return torch.cat(hidden[::step]), {name: torch.cat(hidden[at::step]) for at, name in enumerate(swapped, 1)}

    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        sizes, long_from = [len(tree.tokens) for tree in trees], self.skeleton.found.long_from
        kinds = [(tree.has_branches, bool(long_from and len(tree.tokens) > long_from)) for tree in trees]
        groups: list[list[int]] = []
        for index in sorted(range(len(trees)), key=lambda at: (kinds[at], -sizes[at])):
            first = groups[-1][0] if groups else index
            is_alike = groups and kinds[first] == kinds[index] and sizes[index] >= _LEAST_FILLED * sizes[first]
            if not is_alike or (len(groups[-1]) + 1) * sizes[first] > _TREE_TOKENS_AT_ONCE:
                groups.append([])
            groups[-1].append(index)
        inputs = [tree_inputs([trees[index] for index in group], self.skeleton.device) for group in groups]
        outputs = zip(groups, self._by_block(inputs, description), strict=True)
        rows = {index: row for group, hidden in outputs for index, row in zip(group, hidden, strict=True)}
        return torch.cat([rows[index][tree.scored] for index, tree in enumerate(trees)])

    def hidden_with_gradients(self, tokens: Tensor, checkpointing: bool) -> Tensor:
        """With checkpointing, one block's weights and activations are held at a time."""
        return (_Checkpointed if checkpointing else Pass)(self.layers).hidden(self.skeleton.model, tokens)

    def head(self) -> nn.Module:
        return _Head(self.skeleton, self.layers)

    def walk(self, tokens: Tensor) -> Walk:
        return Walk(self.skeleton, self.layers, tokens)

    def whole(self) -> Whole:
        return _Whole(self.skeleton, self.layers)
