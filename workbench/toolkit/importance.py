"""How much the model's output depends on each token and on each output channel of each layer.

With next tokens sampled from the model itself, the loss's gradients g give the Fisher information. A small change d
in a layer's output then costs (g . d)^2 / 2 in KL.
"""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.passes import routed_tokens
from workbench.model.resident import resident
from workbench.stages.layers import FloatLayers, Relayed
from workbench.stages.speed import gpu_products
from workbench.toolkit.backprop import Kept

# Of the outputs whose covariances are kept together. Every layer's are held until the last window.
_USUALLY_TOGETHER, _TOKENS_PER_OUTPUT = 256, 128


class Watched(Relayed):
    """Layers that record the squares of their outputs' gradients, on windows of `tokens`."""

    def __init__(self, base: FloatLayers, tokens: Tensor, with_covariances: bool = False) -> None:
        super().__init__(base)
        # Allocated up front: small tensors kept between the large ones would stop the heap from being reused.
        shapes = self.architecture.matrices()
        shapes[EMBEDDING] = shapes[EMBEDDING][::-1]
        self.by_token = {name: torch.zeros(tokens.shape, device=self.device) for name in shapes}
        self.by_channel = {name: torch.zeros(outputs, device=self.device) for name, (outputs, _) in shapes.items()}
        self.covariances = {  # experts see too few tokens for them
            name: torch.zeros(covariance_shape(outputs, tokens.numel()), device=self.device)
            for name, (outputs, _) in shapes.items()
            if with_covariances and name not in (EMBEDDING, HEAD) and not self.architecture.is_expert(name)
        }
        width = shapes[HEAD][1]
        self.head_inputs = torch.zeros(width, width, device=self.device) if self.architecture.tied else None
        self.tokens, self.window = tokens.to(self.device), 0

    def linear(self, name: str) -> nn.Module:
        return self._watch(super().linear(name), name)

    def embedding(self, name: str) -> nn.Module:
        return self._watch(super().embedding(name), name)

    def _watch(self, layer: nn.Module, name: str) -> nn.Module:
        def hook(_layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            output.requires_grad_().register_hook(partial(self._record, name, routed_tokens()))
            if name == HEAD and self.head_inputs is not None:
                output.register_hook(partial(self._record_head, inputs[0].detach()))
            self.observe(name, inputs[0], output)

        layer.register_forward_hook(hook)
        return layer

    def observe(self, name: str, x: Tensor, output: Tensor) -> None:
        """Called after each layer has run, for a subclass to record more."""

    def _record(self, name: str, routed: Tensor | None, gradient: Tensor) -> None:
        sums = []
        for rows in _in_cache(gradient[0]):
            squares = rows.square()
            sums.append(squares.sum(1))
            self.by_channel[name] += squares.sum(0)
        self.by_token[name][self.window, slice(None) if routed is None else routed] = squared_norms = torch.cat(sums)
        if (total := self.covariances.get(name)) is not None:
            # Each token weighs as its gradient's norm: as its square, a handful would be the whole sample.
            tempered = gradient[0] * squared_norms.clamp(min=1e-30).pow(-0.25)[:, None]
            runs = tempered.unflatten(1, total.shape[:2]).transpose(0, 1)
            total.baddbmm_(runs.mT, runs)

    def _record_head(self, x: Tensor, _gradient: Tensor) -> None:
        """Runs just after `_record`."""
        assert self.head_inputs is not None
        self.head_inputs.addmm_(x[0].T * self.by_token[HEAD][self.window], x[0])


def covariance_shape(outputs: int, tokens: int) -> tuple[int, int, int]:
    """More text can show the correlations of longer runs."""
    most = max(_USUALLY_TOGETHER, tokens // _TOKENS_PER_OUTPUT)
    size = max(each for each in range(1, most + 1) if outputs % each == 0)
    return outputs // size, size, size


def _in_cache(rows: Tensor) -> tuple[Tensor, ...]:
    """Runs of rows that stay in the CPU's cache. Whole, each temporary of the head's is 100 MB of fresh pages."""
    return rows.split(max(1, 2**18 // rows.shape[1])) if rows.is_cpu else (rows,)


def _sample_gradient(logits: Tensor, draws: Tensor, out: Tensor) -> None:
    """That of the loss on next tokens drawn from the logits [T, V] themselves, by uniform `draws` [T, 1]."""
    runs = _in_cache(logits)
    for rows, drawn, gradient in zip(runs, draws.split(len(runs[0])), _in_cache(out), strict=True):
        chances = rows.softmax(-1)
        cumulative = chances.cumsum(-1)
        sampled = torch.searchsorted(cumulative, drawn * cumulative[:, -1:]).clamp_(max=rows.shape[1] - 1)
        gradient.copy_(chances.scatter_add_(-1, sampled, -torch.ones_like(drawn)))


@torch.enable_grad()
@gpu_products("tf32")
def backpropagate(watched: Watched, checkpointing: bool, description: str) -> dict[str, Tensor]:
    """ "<layer>.tokens" [N, T] is each token's |g|^2, and "<layer>.channels" [out] is each output's share of it.

    "<layer>.covariances" [runs, size, size], if they are watched, are those of g within each run of outputs.
    A tied table has a "<embedding>.hessian" [D, D], of what an error in a row costs in both of its uses.
    """
    network = (watched if checkpointing else Kept(watched)).network
    head, generator, gradient = network.head(), torch.Generator().manual_seed(0), None
    with resident(watched.device) if checkpointing else nullcontext():
        for index, window in enumerate(track(watched.tokens.split(1), description, "window")):
            watched.window = index
            logits = head(network.hidden_with_gradients(window, checkpointing))
            gradient = torch.empty_like(logits) if gradient is None else gradient
            draws = torch.rand(window.shape[1], 1, generator=generator).to(watched.device)
            _sample_gradient(logits.detach()[0], draws, gradient[0])
            logits.backward(gradient)
    found = {f"{name}.tokens": rows for name, rows in watched.by_token.items()}
    found |= {f"{name}.covariances": each for name, each in watched.covariances.items()}
    if watched.head_inputs is not None:
        found[f"{EMBEDDING}.hessian"] = watched.head_inputs + watched.by_channel[EMBEDDING].diag()
    return found | {f"{name}.channels": (sums / sums.sum()).nan_to_num() for name, sums in watched.by_channel.items()}
