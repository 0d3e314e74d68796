"""Codes and other tensors in the store."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench.base.store import Store
from workbench.formats.codes import Codes
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.model.resident import uploaded
from workbench.recipes.plan import Plan

_TENSORS, _MOVED = "tensors.safetensors", "moved.json"
_FIELDS = "values", "scales", "zeros", "units"


def save_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    save_file({name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}, folder / _TENSORS)


def load_tensors(folder: Path, device: str) -> dict[str, Tensor]:
    """By way of the CPU: to safetensors, "cuda" is always the first GPU, and not this process's own."""
    return {name: tensor.to(device) for name, tensor in load_file(folder / _TENSORS).items()}


@dataclass(frozen=True)
class StoredCodes:
    """Reads a layer's codes from the store."""

    plan: Plan
    store: Store
    key: str
    device: str

    def entry(self, part: str) -> tuple[str, str]:
        return "codes", f"{self.key}-{self.plan.architecture.parts.index(part)}"

    def folder(self, part: str) -> Path:
        return self.store.path(*self.entry(part))

    def has(self, part: str) -> bool:
        return self.store.has(*self.entry(part))

    @property
    def is_whole(self) -> bool:
        return all(map(self.has, self.plan.architecture.parts))

    def count_moved(self) -> int:
        """How many codes of a user's function were not ones that the format has."""
        files = (self.folder(block) / _MOVED for block in self.plan.architecture.blocks)
        return sum(sum(json.loads(file.read_text()).values()) for file in files if file.exists())

    def save(self, part: str, compute: Callable[[], dict[str, Codes]], moved: Mapping[str, int] | None = None) -> None:
        def write(folder: Path) -> None:
            tensors: dict[str, Tensor] = {}
            for layer, codes in compute().items():
                fields = {name: getattr(codes, name) for name in _FIELDS} | codes.nested
                tensors |= {f"{layer}.{field}": tensor for field, tensor in fields.items() if tensor is not None}
            save_tensors(tensors, folder)
            if moved:
                (folder / _MOVED).write_text(json.dumps(moved))

        self.store.folder(*self.entry(part), write)

    def fill(self, codes_of: Callable[[str], Codes]) -> None:
        """Save every part, from a function of the layer."""

        def of_part(part: str) -> dict[str, Codes]:
            return {layer: codes_of(layer) for layer in self.plan.own_codes(part)}

        for part in self.plan.architecture.parts:
            self.save(part, partial(of_part, part))

    def __call__(self, layer: str) -> Codes:
        layer = EMBEDDING if layer == HEAD and self.plan.shares_head else layer
        format = self.plan.schemes[layer].weights
        assert format is not None

        def read() -> dict[str, Tensor]:
            with safe_open(self.folder(part_of(layer)) / _TENSORS, "pt") as file:
                names = [name for name in file.keys() if name.startswith(f"{layer}.")]  # noqa: SIM118
                return {name.rpartition(".")[2]: file.get_tensor(name) for name in names}

        fields = uploaded((self.key, layer), read, self.device)
        nested = {name: each for name, each in fields.items() if name not in _FIELDS}
        return Codes(format, fields["values"], fields["scales"], fields.get("zeros"), nested, fields.get("units"))


@dataclass(frozen=True)
class SavedCodes(StoredCodes):
    """Reads them from a saved result's folder instead."""

    root: Path

    def has(self, part: str) -> bool:
        return True

    def folder(self, part: str) -> Path:
        return self.root / str(self.plan.architecture.parts.index(part))
