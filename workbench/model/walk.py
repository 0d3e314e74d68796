"""Run a model one block at a time, so that memory follows the largest block."""

from torch import Tensor

from workbench.base.progress import track
from workbench.model.decoder import Parts
from workbench.recipes.recipe import EMBEDDING

_BATCH_TOKENS = 2048


def batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))


def final_hidden(parts: Parts, tokens: Tensor, description: str) -> Tensor:
    """The input of the head, [N, T, D], for windows of tokens [N, T]."""
    hidden = parts.part(EMBEDDING)(tokens)
    for name in track(parts.architecture.blocks, description, "block"):
        block = parts.part(name)
        for batch in batches(hidden):
            batch.copy_(block(batch))
    return hidden
