"""Measure, layer by layer, how one stage differs from another."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.evaluate.inference import LOGITS_AT_ONCE
from workbench.formats import Format
from workbench.formats.codes import round_activations
from workbench.measure.metrics import score_tokens
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.walk import Walk
from workbench.stages.layers import FloatLayers, Relayed
from workbench.stages.speed import linear
from workbench.targets.executorch.qnn.static import StaticLayers
from workbench.toolkit.importance import Watched, backpropagate

_RUN = 8  # tokens whose effects are summed before squaring, since an error that repeats adds up through attention


def _relative_error(error: Tensor, wanted: Tensor) -> float:
    """The root mean square over tokens of |error| / |wanted|, so that a few huge tokens do not hide the rest."""
    ratios = error.square().sum(-1) / wanted.square().sum(-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float(ratios.mean().sqrt()) if ratios.numel() else 0.0  # no token may reach an expert


class _Costed(Watched):
    """Predicts the KL of swapping each layer, alone, for that of another stage. See `importance` for how."""

    def __init__(
        self,
        carrier: FloatLayers,
        before: FloatLayers,
        after: FloatLayers,
        roundings: dict[str, Format | None],
        tokens: Tensor,
    ) -> None:
        super().__init__(carrier, tokens)
        self.before, self.after, self.roundings = before, after, roundings
        self.found = {name: np.zeros((4, len(tokens))) for name in self.by_token}

    def observe(self, name: str, x: Tensor, output: Tensor) -> None:
        output.register_hook(partial(self._cost, name, x.detach(), output.detach()))

    @torch.no_grad()
    def _cost(self, name: str, x: Tensor, output: Tensor, gradient: Tensor) -> None:
        def run(layers: FloatLayers) -> Tensor:
            return (layers.embedding(name) if name == EMBEDDING else layers.linear(name))(x)

        def kl(error: Tensor) -> float:
            effects = torch.linalg.vecdot(gradient, error).flatten()
            return (
                float(F.pad(effects, (0, -len(effects) % _RUN)).view(-1, _RUN).sum(1).square().sum())
                / 2
                / self.tokens.shape[1]
            )

        wanted = output if self.before is self.base else run(self.before)
        error, of_inputs = run(self.after) - wanted, torch.zeros_like(wanted)
        if format := self.roundings.get(name):
            of_inputs = linear(round_activations(x, format) - x, self.base.weight(name), None)
        elif isinstance(self.after, StaticLayers):
            of_inputs = wanted + error - run(self.after.prepared)
        self.found[name][:, self.window] = (
            kl(error),
            kl(error - of_inputs),
            kl(of_inputs),
            _relative_error(error, wanted),
        )


def predict_costs(
    carrier: FloatLayers,
    before: FloatLayers,
    after: FloatLayers,
    roundings: dict[str, Format | None],
    tokens: np.ndarray,
    checkpointing: bool,
    description: str,
) -> dict[str, np.ndarray]:
    """Each layer's KL in all, of its weights and of its activations, and its output's relative error: [4, windows].

    Gradients pass through `carrier`, which computes what `before` does. Only `after` rounds inputs as `roundings` say.
    """
    costed = _Costed(carrier, before, after, roundings, torch.from_numpy(tokens))
    backpropagate(costed, checkpointing, description)
    return costed.found


class _OtherHead(Relayed):
    def __init__(self, base: FloatLayers, other: FloatLayers) -> None:
        super().__init__(base)
        self.other = other

    def linear(self, name: str) -> nn.Module:
        return self.other.linear(name)


@torch.no_grad()
def measure_costs(
    before: FloatLayers, after: FloatLayers, layers: list[str], tokens: np.ndarray, description: str
) -> dict[str, np.ndarray]:
    """The KL by window of really swapping each of these layers, alone."""
    swapped, windows = [layer for layer in layers if layer != HEAD], torch.from_numpy(tokens).to(before.device)
    wanted, changed = before.network.hidden_with_swaps(after, swapped, windows, description)
    head, kl = before.network.head(), {layer: list[Tensor]() for layer in layers}
    heads = {HEAD: _OtherHead(before, after).network.head()} if HEAD in layers else {}
    size = LOGITS_AT_ONCE // before.architecture.vocabulary
    for rows in track(torch.arange(tokens.size, device=before.device).split(size), description, "batch"):
        reference = head(wanted.flatten(0, 1)[rows])
        for layer in layers:
            logits = heads.get(layer, head)(changed.get(layer, wanted).flatten(0, 1)[rows])
            kl[layer].append(score_tokens(logits, reference, torch.zeros_like(rows))[0].clamp(min=0))
    return {layer: torch.cat(each).view(tokens.shape).cpu().double().mean(1).numpy() for layer, each in kl.items()}


@torch.no_grad()
def follow_error(
    before: FloatLayers, after: FloatLayers, tokens: np.ndarray, description: str
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    """With every layer swapped: the error and the outliers at each layer's input, and the error after each block."""
    first, second = walks = [each.network.walk(torch.from_numpy(tokens).to(each.device)) for each in (before, after)]
    inputs: dict[str, dict[str, float]] = {}
    blocks = {}

    def rows(walk: Walk) -> Tensor:
        return torch.cat([x.flatten(0, -2) for x in walk.inputs()])

    def error() -> float:
        return _relative_error(rows(second) - (wanted := rows(first)), wanted)

    def describe() -> dict[str, float]:
        sizes = rows(first).square().mean(0).sqrt() if len(rows(first)) else torch.ones(1)
        outlier = {"outlier_channel": int(sizes.argmax()), "outlier_ratio": float(sizes.max() / sizes.median())}
        return {"input_error": error(), **outlier}

    for block in track(before.architecture.blocks, description, "block"):
        while layers := (first.advance(), second.advance(first))[0]:
            inputs |= dict.fromkeys(layers, describe())
        blocks[block] = error()
    for walk in walks:
        walk.enter_head()
    return inputs | {HEAD: describe()}, blocks
