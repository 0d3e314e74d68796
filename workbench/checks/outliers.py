"""How far activations stand out, which is what per-token rounding pays for."""

import torch
from torch import Tensor

from workbench.methods.calibration import float_inputs
from workbench.methods.layers import FloatLayers


@torch.no_grad()
def peak_ratios(layers: FloatLayers, tokens: Tensor, description: str) -> dict[str, float]:
    """A token's largest input over its root mean square, averaged over tokens, by the first layer that reads it."""
    ratios = {}
    for names, inputs, _ in float_inputs(layers, tokens, description):
        x = torch.cat(inputs)
        ratios[names[0]] = float((x.abs().amax(-1) / x.square().mean(-1).sqrt()).nanmean())
    return ratios
