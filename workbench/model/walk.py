"""Run a model one block at a time, so that memory follows the largest block."""

from torch import Tensor

from workbench.model.architecture import Architecture
from workbench.model.decoder import Block, Embed, Layers
from workbench.progress import track

_BATCH_TOKENS = 2048


def batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))


def final_hidden(architecture: Architecture, layers: Layers, tokens: Tensor, description: str) -> Tensor:
    """The input of the head, [N, T, D], for windows of tokens [N, T]."""
    hidden = Embed(architecture, layers)(tokens)
    for name in track(architecture.blocks, description, "block"):
        block = Block(architecture, name, layers)
        for batch in batches(hidden):
            batch.copy_(block(batch))
    return hidden
