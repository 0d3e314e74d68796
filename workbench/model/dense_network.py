"""Runs a model in our own decoder, which is the graph that the ExecuTorch targets lower."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workbench.base.progress import track
from workbench.model.architecture import AttentionKind, Dense, part_of
from workbench.model.caches import Branching, EndToEnd
from workbench.model.decoder import Block, Decoder, Embed, Head, Parts, Rope
from workbench.model.network import Network, Tree, Walk, Whole, batches
from workbench.recipes.recipe import EMBEDDING, HEAD

_TREE_TOKENS_AT_ONCE = 1024


class _Forest:
    """Trees end to end, on their way through the model."""

    def __init__(self, trees: list[Tree], embed: nn.Module, device: str) -> None:
        self.sizes = [len(tree.tokens) for tree in trees]
        self.positions = torch.tensor([each for tree in trees for each in tree.positions], device=device)
        self.ends = torch.tensor([each for tree in trees for each in tree.ends], device=device)
        starts = np.cumsum([0, *self.sizes[:-1]]).tolist()
        self.scored = [start + node for start, tree in zip(starts, trees, strict=True) for node in tree.scored]
        self.hidden = embed(torch.tensor([[each for tree in trees for each in tree.tokens]], device=device))

    def run(self, block: nn.Module, kind: AttentionKind) -> None:
        trees = zip(self.positions.split(self.sizes), self.ends.split(self.sizes), strict=True)
        cache = EndToEnd([Branching(kind.window, *tree) for tree in trees], self.sizes)
        self.hidden.copy_(block(self.hidden, cache, Rope.at(self.positions, kind)))


class _DenseWalk(Walk):
    def __init__(self, architecture: Dense, layers: Parts, tokens: Tensor) -> None:
        self.architecture, self.layers, self.residuals = architecture, layers, []
        self.inputs = list(map(Embed(architecture, layers), batches(tokens)))

    def enter(self, block: str) -> None:
        self.name, self.block = block, Block(self.architecture, block, self.layers)
        self.passes = [self.block.steps(x) for x in self.inputs]

    def advance(self, leader: Walk | None = None) -> list[str]:
        # Only the paused passes now hold the old inputs, so each is freed as its pass moves on.
        self.inputs, self.residuals = [], []
        for each in self.passes:
            linears, x, residual = next(each)
            self.inputs.append(x)
            self.residuals += [] if residual is None else [residual]
        if not linears:
            self.passes = []
        return [f"{self.name}.{linear}" for linear in linears]

    def replace(self, layer: str, module: nn.Module) -> None:
        self.block.set_submodule(layer.removeprefix(f"{part_of(layer)}."), module)

    def enter_head(self) -> None:
        head = Head(self.architecture, self.layers)
        self.inputs = [head.input(head.norm(x)) for x in self.inputs]


class DenseNetwork(Network):
    largest_tree = math.inf

    def __init__(self, layers: Parts) -> None:
        self.layers, self.architecture = layers, layers.architecture.dense

    def hidden(self, tokens: Tensor, description: str) -> Tensor:
        hidden = self.layers.part(EMBEDDING)(tokens)
        for name in track(self.architecture.blocks, description, "block"):
            block = self.layers.part(name)
            for batch in batches(hidden):
                batch.copy_(block(batch))
        return hidden

    def hidden_of_trees(self, trees: list[Tree], description: str) -> Tensor:
        groups: list[list[Tree]] = [[]]
        for tree in trees:
            if groups[-1] and sum(len(each.tokens) for each in [*groups[-1], tree]) > _TREE_TOKENS_AT_ONCE:
                groups.append([])
            groups[-1].append(tree)
        embed = self.layers.part(EMBEDDING)
        forests = [_Forest(group, embed, self.layers.device) for group in groups]
        del embed
        for name in track(self.architecture.blocks, description, "block"):
            block = self.layers.part(name)
            for forest in forests:
                forest.run(block, self.architecture.attention_of(name))
        return torch.cat([forest.hidden[0, forest.scored] for forest in forests])

    def hidden_with_gradients(self, tokens: Tensor, checkpointing: bool) -> Tensor:
        def run(name: str, x: Tensor) -> Tensor:
            return Block(self.architecture, name, self.layers)(x)

        x = Embed(self.architecture, self.layers)(tokens)
        for name in self.architecture.blocks:
            x = checkpoint(partial(run, name), x, use_reentrant=False) if checkpointing else run(name, x)
        return x

    def head(self) -> nn.Module:
        return self.layers.part(HEAD)

    def walk(self, tokens: Tensor) -> Walk:
        return _DenseWalk(self.architecture, self.layers, tokens)

    def whole(self) -> Whole:
        return Decoder(self.layers)
