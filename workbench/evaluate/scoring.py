"""Run a stage over the evaluation text, and score it against the float model."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.base.progress import progress_bar, track
from workbench.base.store import Arrays
from workbench.measure.metrics import score_windows
from workbench.methods.layers import FloatLayers
from workbench.runtimes.launch import DECODED_AT_THE_END, Runtime

LOGITS_AT_ONCE = 2**25


class Reference(NamedTuple):
    """The float model, and what its head reads."""

    source: FloatLayers
    hidden: np.ndarray


@torch.no_grad()
def hidden_states(layers: FloatLayers, tokens: np.ndarray, description: str) -> np.ndarray:
    """What the head reads, [N, T, D]. Keeping this in place of logits is what keeps scoring small."""
    return layers.network.hidden(torch.from_numpy(tokens).to(layers.device), description).cpu().numpy()


@torch.no_grad()
def score_stage(
    layers: FloatLayers,
    hidden: np.ndarray,
    reference: Reference | None,
    tokens: np.ndarray,
    description: str,
) -> Arrays:
    head = layers.network.head()
    slices = torch.from_numpy(hidden).flatten(0, 1).split(LOGITS_AT_ONCE // layers.architecture.vocabulary)
    logits = (head(each.to(layers.device)) for each in track(slices, description, "batch"))
    return _score(logits, reference, tokens)


@torch.no_grad()
def score_program(runtime: Runtime, reference: Reference | None, tokens: np.ndarray, description: str) -> Arrays:
    description += runtime.expected_time([*map(len, tokens)], DECODED_AT_THE_END * len(tokens))
    # Closing ends the child at once, even while a notebook holds on to an interrupt's traceback.
    with (
        closing(runtime.run("stream_logits", tokens)) as chunks,
        progress_bar(description, "token", tokens.size) as bar,
    ):

        def logits() -> Iterator[Tensor]:
            for chunk in chunks:
                yield torch.from_numpy(chunk)
                bar.update(len(chunk))

        return _score(logits(), reference, tokens)


def _score(logits: Iterable[Tensor], reference: Reference | None, tokens: np.ndarray) -> Arrays:
    def pairs() -> Iterator[tuple[Tensor, Tensor | None]]:
        if reference is None:
            yield from ((each, None) for each in logits)
            return
        source, done = reference.source, 0
        head, hidden = (
            source.network.head(),
            torch.from_numpy(reference.hidden[: len(tokens), : tokens.shape[1]]).flatten(0, 1),
        )
        for each in logits:
            yield each.to(source.device), head(hidden[done : (done := done + len(each))].to(source.device))

    return score_windows(pairs(), torch.from_numpy(tokens))
