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
from workbench.recipe import EMBEDDING, GPTQ, HEAD, HQQ, Nearest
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
def quantize(checkpoint: Checkpoint, codes: StoredCodes, calibration: np.ndarray | None, description: str) -> None:
    """Fill the store with whatever `codes` still lacks."""
    plan, source = codes.plan, FloatLayers(checkpoint, codes.device)
    parts = [part for part in plan.architecture.parts if not (part == HEAD and plan.shares_head)]
    if all(map(codes.has, parts)):
        return
    rounding, walk = plan.recipe.rounding, None
    for part in track(parts, description, "block"):
        if part == EMBEDDING or walk is None or (part == HEAD and not plan.schemes[HEAD].weights):
            codes.save(part, partial(_round_without_data, source, plan, part))
        elif part == HEAD:
            codes.save(part, walk.head)
        else:
            codes.save(part, walk.block(part, codes if codes.has(part) else None).copy)
        if part == EMBEDDING and isinstance(rounding, GPTQ) and calibration is not None:
            prepared = PreparedLayers(checkpoint, codes.device, plan, codes)
            walk = Calibration(source, prepared, torch.from_numpy(calibration), rounding)


def _round_without_data(source: FloatLayers, plan: Plan, part: str) -> dict[str, Codes]:
    rounding, codes = plan.recipe.rounding, {}
    iterations = 0 if isinstance(rounding, Nearest) else (rounding if isinstance(rounding, HQQ) else HQQ()).iterations
    for layer in plan.architecture.matrices(part):
        if format := plan.schemes[layer].weights:
            # An 8-bit table is the largest matrix, and has the least to gain.
            is_fine_table = layer == EMBEDDING and format.limits[1] >= 127
            codes[layer] = round_weight(source.weight(layer), format, 0 if is_fine_table else iterations)
    return codes
