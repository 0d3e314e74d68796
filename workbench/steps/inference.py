"""Likelihoods and generation on the PyTorch stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from workbench.base.progress import progress_bar, track
from workbench.base.store import Arrays
from workbench.measure.metrics import score_targets
from workbench.measure.requests import Prompt, Request, Writing, shared_length
from workbench.methods.layers import FloatLayers
from workbench.model.architecture import AttentionKind
from workbench.model.caches import Branching, EndToEnd, KVCache
from workbench.model.decoder import Decoder, Rope
from workbench.recipes.recipe import EMBEDDING, HEAD
from workbench.steps.scoring import LOGITS_AT_ONCE

_BATCH_TOKENS = 1024
_SMALL_TREE, _MOST_BRANCH_TOKENS = 96, 2048
_PROMPTS_AT_ONCE = 16


@dataclass
class _Tree:
    """Sequences with their common beginnings stored once, depth first."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # where each token's descendants end
    scored: list[int] = field(default_factory=list)  # the tokens whose predictions are wanted
    path: list[int] = field(default_factory=list)  # of the latest sequence

    def add(self, request: Request, shared: int) -> None:
        new = request.inputs[shared:]
        if new or not self.path:
            self.path = self.path[:shared] + list(range(len(self.tokens), len(self.tokens) + len(new)))
        self.tokens += new
        self.positions += range(shared, shared + len(new))
        self.ends += [0] * len(new)
        for node in self.path:
            self.ends[node] = len(self.tokens)
        self.scored += self.path[len(request.context) - 1 : len(request.inputs)]


def _grow(requests: list[Request]) -> Iterator[_Tree]:
    """Attention costs the square of a tree's size, so a new one starts where little would be shared."""
    tree = _Tree()
    for request in requests:
        shared = shared_length([tree.tokens[node] for node in tree.path], request.inputs)
        if len(tree.tokens) > min(max(_SMALL_TREE, 24 * shared), shared + _MOST_BRANCH_TOKENS):
            yield tree
            tree, shared = _Tree(), 0
        tree.add(request, shared)
    yield tree


class _Batch:
    """Trees end to end, on their way through the model."""

    def __init__(self, trees: list[_Tree], embed: nn.Module, device: str) -> None:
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


@torch.no_grad()
def likelihoods(layers: FloatLayers, requests: list[Request], description: str) -> Arrays:
    """Each continuation's "logprob", and whether it is the "greedy" one. Neighbouring requests share their work."""
    architecture = layers.architecture
    groups: list[list[_Tree]] = [[]]
    for tree in _grow(requests):
        if groups[-1] and sum(len(each.tokens) for each in [*groups[-1], tree]) > _BATCH_TOKENS:
            groups.append([])
        groups[-1].append(tree)
    embed = layers.part(EMBEDDING)
    batches = [_Batch(trees, embed, layers.device) for trees in groups]
    del embed
    for name in track(architecture.blocks, description, "block"):
        block = layers.part(name)
        for batch in batches:
            batch.run(block, architecture.attention_of(name))

    head, size = layers.part(HEAD), LOGITS_AT_ONCE // architecture.vocabulary
    hidden = torch.cat([batch.hidden[0, batch.scored] for batch in batches])
    targets = torch.tensor([token for request in requests for token in request.continuation], device=layers.device)
    slices = list(zip(hidden.split(size), targets.split(size), strict=True))
    scores = [score_targets(head(x), wanted) for x, wanted in track(slices, description, "batch")]
    logprob, greedy = torch.cat(scores, 1).cpu().double().numpy()
    starts = np.cumsum([0, *(len(request.continuation) for request in requests[:-1])])
    return {"logprob": np.add.reduceat(logprob, starts), "greedy": np.minimum.reduceat(greedy, starts)}


@torch.no_grad()
def generate(
    layers: FloatLayers, prompts: list[Prompt], decode: Callable[[list[int]], str], description: str
) -> list[list[int]]:
    """The new tokens for each prompt. Several are written at once, since a step costs about the same."""
    decoder, writings = Decoder(layers), [Writing(prompt, decode) for prompt in prompts]
    kinds = [layers.architecture.attention_of(name) for name in layers.architecture.blocks]
    waiting = writings[::-1]
    active: dict[Writing, list[KVCache]] = {}

    def step() -> Tensor:
        unread = [each.tokens[-1:] or each.prompt.tokens for each in active]
        sizes = [len(tokens) for tokens in unread]
        spans = [caches[0].start + torch.arange(size) for caches, size in zip(active.values(), sizes, strict=True)]
        positions = torch.cat(spans).to(layers.device)
        x = decoder.embed(torch.tensor([[token for tokens in unread for token in tokens]], device=layers.device))
        for block, kind, caches in zip(decoder.layers, kinds, zip(*active.values(), strict=True), strict=True):
            x = block(x, EndToEnd(caches, sizes), Rope.at(positions, kind))
        return decoder.head(x[0, np.cumsum(sizes) - 1])

    with progress_bar(description, "token", sum(prompt.limit for prompt in prompts)) as bar:
        while waiting or active:
            room = _BATCH_TOKENS
            while waiting and len(active) < _PROMPTS_AT_ONCE and room > 0:
                prompt = waiting[-1].prompt
                active[waiting.pop()] = [KVCache(kind.window, len(prompt.tokens) + prompt.limit) for kind in kinds]
                room -= len(prompt.tokens)
            for writing, logits in zip(list(active), step(), strict=True):
                written = len(writing.tokens)
                if not writing.step(logits):
                    del active[writing]
                bar.update(1 if writing in active else writing.prompt.limit - written)
    return [writing.tokens for writing in writings]
