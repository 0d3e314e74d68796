"""Move adapters into the codes, by GPTQ on the scales that they have.

Most of an adapter is smaller than half a step, so rounding to nearest would erase it, and new scales would round every
weight a second time.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.base.progress import track
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.calibration import Calibration, QuantizedStream
from workbench.stages.layers import Derived
from workbench.stages.quantized import PreparedLayers
from workbench.stages.storage import StoredCodes


class _Merged(Derived):
    """The float weights that would compute what the codes and their adapters do."""

    def __init__(self, backbone: PreparedLayers, adapters: Mapping[str, Tensor]) -> None:
        super().__init__(backbone)
        self.backbone, self.adapters = backbone, adapters

    def weight(self, name: str) -> Tensor:
        weight = self.backbone.rounded_weight(name)
        if f"{name}.A" in self.adapters:
            return torch.addmm(weight, self.adapters[f"{name}.B"], self.adapters[f"{name}.A"])
        return weight


@torch.no_grad()
def merge(
    backbone: PreparedLayers, adapters: Mapping[str, Tensor], job: StoredCodes, tokens: Tensor, description: str
) -> None:
    source, grids = _Merged(backbone, adapters), backbone.codes
    walk = Calibration(source, [QuantizedStream(source, backbone, tokens, GPTQ(refit=0), grids=grids)], tokens)
    for block in track(source.architecture.blocks, description, "block"):
        job.save(block, walk.block([job if job.has(block) else None])[0].copy)
    job.fill(grids)
