"""Logits, likelihoods and generation on the PyTorch stages."""

from collections.abc import Callable, Generator, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from workbench.base.progress import progress_bar, track
from workbench.base.store import Arrays
from workbench.measure.metrics import score_targets
from workbench.measure.requests import Prompt, Request, shared_length, write
from workbench.model.protocols import Tree
from workbench.stages.layers import FloatLayers

LOGITS_AT_ONCE = 2**25
_SMALL_TREE, _MOST_BRANCH_TOKENS = 96, 2048
_BATCH_TOKENS = 16384  # of texts that are continued together, with their padding
_PADDING_PER_STEP = 10  # tokens. Reading so many takes about as long as the step that another batch would add.


@torch.no_grad()
def hidden_states(layers: FloatLayers, tokens: np.ndarray, description: str) -> np.ndarray:
    return layers.runnable.hidden(torch.from_numpy(tokens).to(layers.device), description).cpu().numpy()


def logits_of(layers: Callable[[], FloatLayers], hidden: np.ndarray) -> Callable[[int, int], Tensor]:
    """For a run of the tokens of `hidden` [N, T, D]. The head is large, so it is built when first needed."""
    rows, built = torch.from_numpy(hidden).flatten(0, 1), cache(layers)
    head = cache(lambda: built().runnable.head())
    return torch.no_grad()(lambda start, stop: head()(rows[start:stop].to(built().device)))


def _grow(requests: list[Request], largest: float, long_from: int | None) -> Iterator[Tree]:
    """Attention costs the square of a tree's size, so a new one starts where little would be shared."""
    tree = Tree()
    for request in requests:
        inputs = request.inputs
        shared = shared_length([tree.tokens[node] for node in tree.path], inputs)
        branches = tree.has_branches or shared not in (len(tree.path), len(inputs))
        is_inexact = branches and len(tree.tokens) + len(inputs) - shared > largest
        if long_from and tree.tokens and (len(tree.path) > long_from) != (len(inputs) > long_from):
            is_inexact = True  # a longer text changes the rotary frequencies of its first tokens too
        if is_inexact or len(tree.tokens) > min(max(_SMALL_TREE, 24 * shared), shared + _MOST_BRANCH_TOKENS):
            yield tree
            tree, shared = Tree(), 0
        tree.add(inputs, shared, len(request.context) - 1)
    yield tree


@torch.no_grad()
def hidden_along(layers: FloatLayers, requests: list[Request], description: str) -> Tensor:
    """What the head reads before each token of the continuations. Neighbouring requests share their work."""
    trees = _grow(requests, layers.runnable.largest_tree, layers.architecture.long_from)
    return layers.runnable.hidden_of_trees(list(trees), description)


@torch.no_grad()
def likelihoods(layers: FloatLayers, requests: list[Request], description: str) -> Arrays:
    """Each continuation's "logprob", and whether it is the "greedy" one."""
    hidden = hidden_along(layers, requests, description)
    head, size = layers.runnable.head(), LOGITS_AT_ONCE // layers.architecture.vocabulary
    targets = torch.tensor([token for request in requests for token in request.continuation], device=layers.device)
    slices = list(zip(hidden.split(size), targets.split(size), strict=True))
    scores = [score_targets(head(x), wanted) for x, wanted in track(slices, description, "batch")]
    logprob, greedy = torch.cat(scores, 1).cpu().double().numpy()
    starts = np.cumsum([0, *(len(request.continuation) for request in requests[:-1])])
    return {"logprob": np.add.reduceat(logprob, starts), "greedy": np.minimum.reduceat(greedy, starts)}


def writer(layers: FloatLayers) -> Callable[[Prompt], Generator[int, None, None]]:
    model = layers.for_many_calls().runnable.whole()

    @torch.no_grad()
    def tokens(prompt: Prompt) -> Generator[int, None, None]:
        yield from (token for _, token in write(model.reader(), {0: prompt}, str))

    return tokens


def _batch_size(prompts: list[Prompt]) -> int:
    """How many of these to continue together. The first is the longest."""
    longest, steps = len(prompts[0].tokens), max(prompt.limit for prompt in prompts)
    padding = np.cumsum([longest - len(prompt.tokens) for prompt in prompts])
    return max(1, min(int((padding <= _PADDING_PER_STEP * steps).sum()), _BATCH_TOKENS // (longest + steps)))


@torch.no_grad()
def generate(
    layers: FloatLayers, prompts: list[Prompt], decode: Callable[[list[int]], str], description: str
) -> list[list[int]]:
    """The new tokens for each prompt. Those of like length are continued together."""
    model, written = layers.for_many_calls().runnable.whole(), [list[int]() for _ in prompts]
    waiting = sorted(enumerate(prompts), key=lambda each: -len(each[1].tokens))
    with progress_bar(description, "token", sum(prompt.limit for prompt in prompts)) as bar:
        while waiting:
            size = _batch_size([prompt for _, prompt in waiting[: model.texts_at_once]])
            batch, waiting = dict(waiting[:size]), waiting[size:]
            for number, token in write(model.reader(), batch, decode):
                written[number].append(token)
                bar.update()
            bar.update(sum(prompt.limit - len(written[number]) for number, prompt in batch.items()))
    return written
