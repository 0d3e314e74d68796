"""Measure, layer by layer, how one stage differs from another."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.base.progress import track
from workbench.measure.metrics import score_tokens
from workbench.methods.codes import round_activations
from workbench.methods.importance import Watched, backpropagate
from workbench.methods.layers import FloatLayers, Relayed
from workbench.methods.speed import linear
from workbench.methods.static import StaticLayers
from workbench.model.architecture import Dense, part_of
from workbench.model.network import Walk, batches
from workbench.recipes.formats import Format
from workbench.recipes.recipe import EMBEDDING, HEAD
from workbench.steps.scoring import LOGITS_AT_ONCE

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


class _Swapped(Relayed):
    def __init__(self, base: FloatLayers, other: FloatLayers, layer: str) -> None:
        super().__init__(base)
        self.other, self.layer = other, layer

    def module(self, kind: str, name: str) -> nn.Module:
        return getattr(self.other if name == self.layer else self.base, kind)(name)


def _hidden_with_swaps(
    before: FloatLayers, after: FloatLayers, layers: list[str], tokens: Tensor, description: str
) -> tuple[Tensor, dict[str, Tensor]]:
    """The head's input as it was, and with each of these layers swapped. Dense models share the work before each."""
    if not isinstance(before.architecture, Dense):
        models = {layer: _Swapped(before, after, layer) for layer in layers if layer != HEAD}
        changed = {layer: each.network.hidden(tokens, description) for layer, each in models.items()}
        return before.network.hidden(tokens, description), changed

    def run(part: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([part(batch) for batch in batches(x)])

    wanted, changed = tokens, {}
    for name in track([EMBEDDING, *before.architecture.blocks], description, "block"):
        part, here = before.part(name), (layer for layer in layers if part_of(layer) == name)
        changed = {layer: run(part, x) for layer, x in changed.items()}
        changed |= {layer: run(_Swapped(before, after, layer).part(name), wanted) for layer in here}
        wanted = run(part, wanted)
    return wanted, changed


@torch.no_grad()
def measure_costs(
    before: FloatLayers, after: FloatLayers, layers: list[str], tokens: np.ndarray, description: str
) -> dict[str, np.ndarray]:
    """The KL by window of really swapping each of these layers, alone."""
    wanted, changed = _hidden_with_swaps(before, after, layers, torch.from_numpy(tokens).to(before.device), description)
    head, kl = before.network.head(), {layer: list[Tensor]() for layer in layers}
    heads = {HEAD: _Swapped(before, after, HEAD).network.head()} if HEAD in layers else {}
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
        return torch.cat([x.flatten(0, -2) for x in walk.inputs])

    def error() -> float:
        return _relative_error(rows(second) - (wanted := rows(first)), wanted)

    def describe() -> dict[str, float]:
        sizes = rows(first).square().mean(0).sqrt() if len(rows(first)) else torch.ones(1)
        outlier = {"outlier_channel": int(sizes.argmax()), "outlier_ratio": float(sizes.max() / sizes.median())}
        return {"input_error": error(), **outlier}

    for block in track(before.architecture.blocks, description, "block"):
        for walk in walks:
            walk.enter(block)
        while layers := (first.advance(), second.advance(first))[0]:
            inputs |= dict.fromkeys(layers, describe())
        blocks[block] = error()
    for walk in walks:
        walk.enter_head()
    return inputs | {HEAD: describe()}, blocks
