"""How much the model's output depends on each token and on each output channel of each layer.

With next tokens sampled from the model itself, the loss's gradients g give the Fisher information. A small change d
in a layer's output then costs (g . d)^2 / 2 in KL.
"""

from functools import partial

import torch
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.model.architecture import EMBEDDING
from workbench.model.passes import routed_tokens
from workbench.stages.layers import FloatLayers, Relayed
from workbench.toolkit.backprop import Kept


class Watched(Relayed):
    """Layers that record the squares of their outputs' gradients, on windows of `tokens`."""

    def __init__(self, base: FloatLayers, tokens: Tensor) -> None:
        super().__init__(base)
        # Allocated up front: small tensors kept between the large ones would stop the heap from being reused.
        shapes = self.architecture.matrices()
        shapes[EMBEDDING] = shapes[EMBEDDING][::-1]
        self.by_token = {name: torch.zeros(tokens.shape, device=self.device) for name in shapes}
        self.by_channel = {name: torch.zeros(outputs, device=self.device) for name, (outputs, _) in shapes.items()}
        self.tokens, self.window = tokens.to(self.device), 0

    def linear(self, name: str) -> nn.Module:
        return self._watch(super().linear(name), name)

    def embedding(self, name: str) -> nn.Module:
        return self._watch(super().embedding(name), name)

    def _watch(self, layer: nn.Module, name: str) -> nn.Module:
        def hook(_layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            output.requires_grad_().register_hook(partial(self._record, name, routed_tokens()))
            self.observe(name, inputs[0], output)

        layer.register_forward_hook(hook)
        return layer

    def observe(self, name: str, x: Tensor, output: Tensor) -> None:
        """Called after each layer has run, for a subclass to record more."""

    def _record(self, name: str, routed: Tensor | None, gradient: Tensor) -> None:
        squares = gradient.square()
        self.by_token[name][self.window, slice(None) if routed is None else routed] = squares.sum(-1)[0]
        self.by_channel[name] += squares.sum((0, 1))


@torch.enable_grad()
def backpropagate(watched: Watched, checkpointing: bool, description: str) -> dict[str, Tensor]:
    """ "<layer>.tokens" [N, T] is each token's |g|^2, and "<layer>.channels" [out] is each output's share of it."""
    network = (watched if checkpointing else Kept(watched)).network
    head, generator = network.head(), torch.Generator().manual_seed(0)
    for index, window in enumerate(track(watched.tokens.split(1), description, "window")):
        watched.window = index
        logits = head(network.hidden_with_gradients(window, checkpointing))
        gradient = logits.detach().softmax(-1)
        cumulative = gradient.cumsum(-1)
        draws = torch.rand(*window.shape, 1, generator=generator).to(watched.device) * cumulative[..., -1:]
        sampled = torch.searchsorted(cumulative, draws).clamp_(max=gradient.shape[-1] - 1)
        logits.backward(gradient.scatter_add_(-1, sampled, -torch.ones_like(draws)))
    found = {f"{name}.tokens": rows for name, rows in watched.by_token.items()}
    return found | {f"{name}.channels": (sums / sums.sum()).nan_to_num() for name, sums in watched.by_channel.items()}
