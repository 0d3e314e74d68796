"""Turn a plan into codes, part by part. Each finished part is stored, so an interrupted run resumes."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from workbench.base.progress import track
from workbench.methods.calibration import Calibration, QuantizedStream
from workbench.methods.codes import Codes
from workbench.methods.layers import Derived, FloatLayers
from workbench.methods.rounding import round_weight
from workbench.methods.stages import PreparedLayers
from workbench.methods.storage import StoredCodes
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.recipes.options import GPTQ, HQQ, Nearest
from workbench.recipes.recipe import EMBEDDING, HEAD


@torch.no_grad()
def round_without_data(source: FloatLayers, job: StoredCodes, description: str) -> None:
    for part in track(source.architecture.parts, description, "block"):
        job.save(part, partial(round_part, source, job.plan, part))


@torch.no_grad()
def calibrate(
    source: FloatLayers,
    jobs: list[StoredCodes],
    tokens: Tensor,
    importance: Mapping[str, Tensor] | None,
    description: str,
) -> None:
    """Fill the store with whatever the GPTQ jobs still lack."""
    streams = []
    for job in jobs:
        options = job.plan.recipe.rounding
        assert isinstance(options, GPTQ)
        job.save(EMBEDDING, partial(round_part, source, job.plan, EMBEDDING))
        prepared = PreparedLayers(source, job.plan, job)
        streams.append(QuantizedStream(source, prepared, tokens, options, importance if options.loss_aware else None))
    walk = Calibration(source, streams, tokens)
    for part in track(source.architecture.parts[1:], description, "block"):
        results = walk.head() if part == HEAD else walk.block(part, [job if job.has(part) else None for job in jobs])
        for job, codes in zip(jobs, results, strict=True):
            job.save(part, codes.copy)


class _Merged(Derived):
    """The float weights that would compute what the codes and their adapters do."""

    def __init__(self, adapted: PreparedLayers) -> None:
        super().__init__(adapted)
        self.adapted = adapted

    def weight(self, name: str) -> Tensor:
        adapted = self.adapted
        weight = adapted.rounded_weight(name)
        if f"{name}.A" in adapted.adapters:
            return torch.addmm(weight, adapted.adapters[f"{name}.B"], adapted.adapters[f"{name}.A"])
        return weight


@torch.no_grad()
def merge(adapted: PreparedLayers, job: StoredCodes, tokens: Tensor, description: str) -> None:
    """Move the adapters into the codes, by GPTQ on the scales that they have.

    Most of an adapter is smaller than half a step, so rounding to nearest would erase it, and new scales would
    round every weight a second time.
    """
    source, grids = _Merged(adapted), adapted.codes
    walk = Calibration(source, [QuantizedStream(source, adapted, tokens, GPTQ(refit=0), grids=grids)], tokens)
    for block in track(source.architecture.blocks, description, "block"):
        job.save(block, walk.block(block, [job if job.has(block) else None])[0].copy)
    job.fill(grids)


def released_codes(checkpoint: Checkpoint, plan: Plan, layer: str) -> Codes:
    format = plan.schemes[layer].weights
    assert format is not None
    return Codes(
        format, checkpoint.tensor(f"{layer}.weight").to(torch.int8), checkpoint.tensor(f"{layer}.scales"), None
    )


def round_part(source: FloatLayers, plan: Plan, part: str) -> dict[str, Codes]:
    rounding, codes = plan.recipe.rounding, {}
    iterations = 0 if isinstance(rounding, Nearest) else (rounding if isinstance(rounding, HQQ) else HQQ()).iterations
    for layer in plan.own_codes(part):
        format = plan.schemes[layer].weights
        assert format is not None
        # An 8-bit table is the largest matrix, and has the least to gain.
        is_fine_table = layer == EMBEDDING and format.bits >= 8
        codes[layer] = round_weight(source.weight(layer), format, 0 if is_fine_table else iterations)
    return codes
