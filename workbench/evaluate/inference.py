"""Likelihoods and generation on the PyTorch stages."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from workbench.base.progress import progress_bar, track
from workbench.base.store import Arrays
from workbench.measure.metrics import score_targets
from workbench.measure.requests import Prompt, Request, Writing, shared_length
from workbench.methods.layers import FloatLayers
from workbench.model.network import Tree
from workbench.steps.scoring import LOGITS_AT_ONCE

_BATCH_TOKENS = 1024
_SMALL_TREE, _MOST_BRANCH_TOKENS = 96, 2048
_PROMPTS_AT_ONCE = 16


def _grow(requests: list[Request], largest: float) -> Iterator[Tree]:
    """Attention costs the square of a tree's size, so a new one starts where little would be shared."""
    tree = Tree()
    for request in requests:
        inputs = request.inputs
        shared = shared_length([tree.tokens[node] for node in tree.path], inputs)
        branches = tree.has_branches or shared not in (len(tree.path), len(inputs))
        is_inexact = branches and len(tree.tokens) + len(inputs) - shared > largest
        if is_inexact or len(tree.tokens) > min(max(_SMALL_TREE, 24 * shared), shared + _MOST_BRANCH_TOKENS):
            yield tree
            tree, shared = Tree(), 0
        tree.add(inputs, shared, len(request.context) - 1)
    yield tree


@torch.no_grad()
def likelihoods(layers: FloatLayers, requests: list[Request], description: str) -> Arrays:
    """Each continuation's "logprob", and whether it is the "greedy" one. Neighbouring requests share their work."""
    network = layers.network
    hidden = network.hidden_of_trees(list(_grow(requests, network.largest_tree)), description)
    head, size = network.head(), LOGITS_AT_ONCE // layers.architecture.vocabulary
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
    """The new tokens for each prompt. Several are written at once."""
    model, writings = layers.network.whole(), [Writing(prompt, decode) for prompt in prompts]
    waiting = writings[::-1]
    active: dict[Writing, Any] = {}  # with their caches

    with progress_bar(description, "token", sum(prompt.limit for prompt in prompts)) as bar:
        while waiting or active:
            room = _BATCH_TOKENS
            while waiting and len(active) < _PROMPTS_AT_ONCE and room > 0:
                prompt = waiting[-1].prompt
                active[waiting.pop()] = model.new_cache(len(prompt.tokens) + prompt.limit)
                room -= len(prompt.tokens)
            unread = [each.tokens[-1:] or each.prompt.tokens for each in active]
            for writing, logits in zip(list(active), model.step(unread, [*active.values()]), strict=True):
                written = len(writing.tokens)
                if not writing.step(logits):
                    del active[writing]
                bar.update(1 if writing in active else writing.prompt.limit - written)
    return [writing.tokens for writing in writings]
