"""A result in a folder of its own. Unlike the store, it outlives upgrades, and opens without being computed again."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.errors import UserError
from workbench.base.files import check_new_folder, new_folder, without_folder
from workbench.base.store import Store
from workbench.base.values import check_record, read_json
from workbench.data.overlap import Traces, parse_traces, spell_traces
from workbench.formats import parse_formats, spell_in_full
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.checkpoint import Checkpoint
from workbench.quantize.model import Quantized
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import as_recipe
from workbench.toolkit.texts import Texts
from workbench.toolkit.workspace import History, Workspace

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.stages.storage import StoredCodes

RECORD, FORMAT = "result.json", "quant-workbench result 2"
_FIRST_FORMAT = "quant-workbench result 1"  # which differs only in its traces
_TENSORS = "tensors.safetensors"
_FIELDS: dict[str, Any] = {"name": str, "model": str, "weights_hash": str, "notes": list, "traces": list}
_FIELDS |= dict.fromkeys(["recipe", "chosen", "ranks", "histories", "files"], dict)
_FIELDS |= dict.fromkeys(["revision", "calibration", "calibration_hash", "adapters_hash"], str | None)


def check_savable(model: Quantized, folder: Path) -> None:
    plan = model.draft
    if plan.released:
        raise UserError(f"{model.name!r} is a released checkpoint, so its own folder already is the result.")
    blocks = plan.shapes.keys() - {EMBEDDING, HEAD}
    if plan.recipe.transform and not all(plan.schemes[layer].weights for layer in blocks):
        raise UserError("Layers that were transformed and left in float cannot be saved. Quantize them, or export.")
    check_new_folder(folder)


def save_result(model: Quantized, notes: list[str], folder: Path) -> None:
    """Everything but the source model's own tensors. It appears whole or not at all."""
    from workbench.stages.storage import save_tensors

    plan, codes = model.plan, model.codes()
    sources = {f"codes/{index}": codes.folder(part) for index, part in enumerate(plan.architecture.parts)}
    sources |= {"rotations": model.rotations()} if plan.rotations else {}
    sources |= {"scales": model.scales()} if plan.recipe.scaling else {}
    with new_folder(folder) as staging:
        for name in [*sources, "adapters"]:
            (staging / name).mkdir(parents=True)
        for name, source in sources.items():
            shutil.copyfile(source / _TENSORS, staging / name / _TENSORS)
        save_tensors(model.adapters(), staging / "adapters")
        record = {
            "format": FORMAT,
            "name": without_folder(model.name),
            "model": model.checkpoint.label,
            "revision": model.checkpoint.revision,
            **model.origin(),
            "calibration": model.calibrated_on()[0],
            "chosen": {layer: spell_in_full(each) for layer, each in (plan.chosen or {}).items()},
            "ranks": plan.ranks,
            "tables": list(plan.tables),
            "ranges": model.ranges() if plan.static else None,
            "notes": notes,
            "histories": model.histories(),
            "sensitivity": model.sensitivity() if plan.recipe.mixes else None,
            "traces": spell_traces(model.traces()),
            "files": {name: model.store.file_hash(staging / name / _TENSORS) for name in [*sources, "adapters"]},
        }
        (staging / RECORD).write_text(json.dumps(record))


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD, "Use a folder that `save` wrote")
    format = _FIRST_FORMAT if record.get("format") == _FIRST_FORMAT else FORMAT
    return check_record(record, folder / RECORD, format, "save", **_FIELDS)


class Saved(Quantized):
    """Takes each step's outcome from the folder."""

    def __init__(
        self, name: str, folder: Path, checkpoint: Checkpoint, texts: Texts, store: Store, device: str
    ) -> None:
        self.folder, self.record = folder, (record := read_record(folder))
        if record["weights_hash"] != checkpoint.weights_key:
            revision = f" at revision {record['revision']}" if record["revision"] else ""
            raise UserError(
                f"{folder} was made from {record['model']}{revision}, and this study has other weights. "
                "Study that model."
            )
        for entry, wanted in record["files"].items():
            if not (file := folder / entry / _TENSORS).is_file() or store.file_hash(file) != wanted:
                raise UserError(f"{file} is missing or damaged. Copy the folder again.")
        recipe, chosen = as_recipe(record["recipe"]), parse_formats(record["chosen"])
        plan = Plan(recipe, checkpoint.architecture, chosen, ranks=record["ranks"])
        plan.tables = {path: each for path, each in plan.tables.items() if path in record.get("tables", ())}
        files = [folder / RECORD, *(folder / entry / _TENSORS for entry in record["files"])]
        super().__init__(Workspace(name, plan, checkpoint, texts, store, device), files)

    @property
    def key(self) -> str:
        return self.work.key(
            "saved", self.record["files"], self.record["recipe"], self.plan.describe(), self.record.get("ranges")
        )

    @property
    def basis_key(self) -> str:
        return self.key

    @property
    def plan(self) -> Plan:
        return self.draft

    def rotations(self) -> Path:
        return self.folder / "rotations"

    def scales(self) -> Path:
        return self.folder / "scales"

    def codes(self) -> StoredCodes:
        from workbench.stages.storage import SavedCodes

        return SavedCodes(self.plan, self.store, self.key, self.device, self.folder / "codes")

    def adapters(self) -> dict[str, Tensor]:
        from workbench.stages.storage import load_tensors

        return load_tensors(self.folder / "adapters", "cpu")

    def ranges(self) -> dict[str, dict[str, list[float]]]:
        return dict(self.record["ranges"])

    def adapter_inputs_key(self) -> str | None:
        return self.record["adapters_hash"]

    def histories(self) -> dict[str, History]:
        return dict(self.record["histories"])

    def sensitivity(self) -> dict[str, dict[str, float]]:
        return dict(self.record["sensitivity"])

    def traces(self) -> Traces:
        return parse_traces(self.record["traces"])

    def notes(self) -> list[str]:
        return list(self.record["notes"])

    def calibrated_on(self) -> tuple[str | None, str | None]:
        return self.record["calibration"], self.record["calibration_hash"]
