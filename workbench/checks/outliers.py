"""How far activations stand out, which is what per-token rounding pays for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.base.errors import UserError
from workbench.base.keys import version_of
from workbench.base.values import Row
from workbench.data.windows import Windows
from workbench.display.methods import Outliers
from workbench.quantize.model import Quantized

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.stages.layers import FloatLayers


def find_outliers(model: Quantized) -> Outliers:
    if model.draft.released:
        raise UserError(f"{model.name!r} has no float weights, so there is no 'before' to compare with.")
    work = model.work
    windows = Windows("", work.texts.evaluation.tokens[:2])

    def compute() -> list[Row]:
        sides, description = (work.source(), model.basis()), f"{model.name}: measuring outliers"
        before, after = (_peak_ratios(each, work.tokens(windows), description) for each in sides)
        return [
            {"layer": group[0], "input": _label(group), "before": before[group], "after": after[group]}
            for group in before
            if group in after
        ]

    key = work.key(model.basis_key, windows.key, version_of(".checks.outliers"))
    return Outliers(model.store.json("outliers", key, compute))


def _label(group: tuple[str, ...]) -> str:
    """Such as "q, k, v"."""
    kinds = [layer.rpartition(".")[2] for layer in group]
    return ", ".join(kind.removesuffix("_proj") if kinds[1:] else kind for kind in kinds)


def _peak_ratios(layers: FloatLayers, tokens: Tensor, description: str) -> dict[tuple[str, ...], float]:
    """A token's largest input over its root mean square, averaged over tokens, by the layers that read it."""
    import torch

    from workbench.toolkit.inputs import float_inputs

    ratios = {}
    with torch.no_grad():
        for names, inputs, _ in float_inputs(layers, tokens, description):
            if (x := torch.cat(inputs)).numel():  # no token may reach an expert
                ratios[tuple(names)] = float((x.abs().amax(-1) / x.square().mean(-1).sqrt()).nanmean())
    return ratios
