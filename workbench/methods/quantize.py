"""Turn a plan into codes, part by part. Each finished part is stored, so an interrupted run resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from workbench.methods.calibration import Calibration
from workbench.methods.codes import Codes
from workbench.methods.rounding import round_weight
from workbench.methods.stages import FloatLayers, PreparedLayers
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.progress import track
from workbench.recipe import EMBEDDING, HEAD, HQQ, Nearest
from workbench.store import Store


@dataclass(frozen=True)
class StoredCodes:
    """Reads a layer's codes from the store."""

    plan: Plan
    store: Store
    key: str
    device: str

    def entry(self, part: str) -> tuple[str, str]:
        return "codes", f"{self.key}-{self.plan.architecture.parts.index(part)}"

    def has(self, part: str) -> bool:
        return self.store.path(*self.entry(part)).exists()

    def save(self, part: str, compute: Callable[[], dict[str, Codes]]) -> None:
        def write(folder: Path) -> None:
            tensors = {
                f"{layer}.{field}": getattr(codes, field).contiguous()
                for layer, codes in compute().items()
                for field in ("values", "scales", "zeros")
                if getattr(codes, field) is not None
            }
            save_file(tensors, folder / "codes.safetensors")

        self.store.folder(*self.entry(part), write)

    def __call__(self, layer: str) -> Codes:
        layer = EMBEDDING if layer == HEAD and self.plan.shares_head else layer
        format = self.plan.schemes[layer].weights
        assert format is not None
        path = self.store.path(*self.entry(".".join(layer.split(".")[:3]))) / "codes.safetensors"
        with safe_open(path, "pt", self.device) as file:
            zeros = file.get_tensor(f"{layer}.zeros") if f"{layer}.zeros" in file.keys() else None  # noqa: SIM118
            return Codes(format, file.get_tensor(f"{layer}.values"), file.get_tensor(f"{layer}.scales"), zeros)


@torch.no_grad()
def quantize(checkpoint: Checkpoint, jobs: list[StoredCodes], calibration: np.ndarray | None, description: str) -> None:
    """Fill the store with whatever the jobs still lack. They all use the calibration windows, or there are none."""
    parts = checkpoint.architecture.parts
    jobs = [job for job in jobs if not all(map(job.has, parts))]
    if not jobs:
        return
    source, walk = FloatLayers(checkpoint, jobs[0].device), None
    for part in track(parts, description, "block"):
        if calibration is None or part == EMBEDDING:
            for job in jobs:
                job.save(part, partial(_round_without_data, source, job.plan, part))
            continue
        if walk is None:
            prepared = [PreparedLayers(checkpoint, job.device, job.plan, job) for job in jobs]
            walk = Calibration(source, prepared, torch.from_numpy(calibration))
        results = walk.head() if part == HEAD else walk.block(part, [job if job.has(part) else None for job in jobs])
        for job, codes in zip(jobs, results, strict=True):
            job.save(part, codes.copy)


def _round_without_data(source: FloatLayers, plan: Plan, part: str) -> dict[str, Codes]:
    rounding, codes = plan.recipe.rounding, {}
    iterations = 0 if isinstance(rounding, Nearest) else (rounding if isinstance(rounding, HQQ) else HQQ()).iterations
    for layer in plan.own_codes(part):
        format = plan.schemes[layer].weights
        assert format is not None
        # An 8-bit table is the largest matrix, and has the least to gain.
        is_fine_table = layer == EMBEDDING and format.limits[1] >= 127
        codes[layer] = round_weight(source.weight(layer), format, 0 if is_fine_table else iterations)
    return codes
