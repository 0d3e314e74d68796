"""The weights in an exported file, as layers that PyTorch can run. The reading runs in a child process."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from workbench.base.errors import UserError, first_line
from workbench.formats.codes import Codes
from workbench.model.architecture import part_of
from workbench.stages.layers import Derived, FloatLayers
from workbench.stages.quantized import ConvertedLayers, PreparedLayers
from workbench.stages.storage import load_tensors, save_tensors
from workbench.targets.executorch.layers import BRIDGE, fusions, packed_values, part_weights, unpacked_values
from workbench.targets.folder import PROGRAM, weights_file


def find_differences(layers: PreparedLayers, folder: Path, out: Path) -> Iterator[str]:
    """Save to `out` each tensor that the export holds differently from `layers`. Yields after each part."""
    from workbench.targets.executorch.xnnpack.linking import WeightsFile
    from workbench.targets.executorch.xnnpack.write import part_constants, stored_scales

    path = weights_file(folder) or folder / PROGRAM
    try:
        file = WeightsFile(path)
    except Exception as error:  # the parser has no error type of its own
        raise UserError(f"Cannot read {path}: {first_line(error)}. Export it again.") from None
    different: dict[str, Tensor] = {}
    for part in layers.architecture.parts:
        weights = part_weights(layers, part)
        constants = part_constants(part, weights)
        for name, weight in weights.items():
            slot = name.removeprefix(part)
            expected = {"": weight}
            if isinstance(weight, Codes):
                expected = {"": packed_values(weight), ".scales": stored_scales(part, weight)}
            for suffix, like in expected.items():
                assert isinstance(like, Tensor)
                data = file.find(constants[slot + suffix])
                if data is None or len(data) != like.nbytes:
                    raise UserError(f"{folder} has no entry for this result's {name}. Export it again.")
                if data != constants[slot + suffix].data:
                    found = torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape)
                    if isinstance(weight, Codes):
                        found = found.float() if suffix else unpacked_values(found)
                    different |= _apart(layers, name + suffix, found)
        yield part
    save_tensors(different, out)


def _apart(layers: PreparedLayers, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The projections that were fused into this tensor, if any were."""
    for fused, members in fusions(layers.plan, part_of(name)).items():
        if name.startswith(f"{fused}."):
            rows, role = [layers.plan.shapes[member][0] for member in members], name.removeprefix(fused)
            return {member + role: each.clone() for member, each in zip(members, tensor.split(rows), strict=True)}
    return {name: tensor}


class _Floats(Derived):
    def __init__(self, base: FloatLayers, different: dict[str, Tensor]) -> None:
        super().__init__(base)
        self.different, self.has_new_basis = different, True

    def weight(self, name: str) -> Tensor:
        return self.different[f"{name}.weight"] if f"{name}.weight" in self.different else super().weight(name)

    def bias(self, name: str) -> Tensor | None:
        return self.different.get(f"{name}.bias", super().bias(name))

    def gain(self, name: str) -> Tensor:
        return self.different.get(f"{name}.weight", super().gain(name))

    def bridge(self) -> Tensor | None:
        return self.different.get(BRIDGE, super().bridge())


def shipped_layers(layers: PreparedLayers, differences: Path) -> tuple[ConvertedLayers, list[str]]:
    """The convert stage with what `find_differences` saved in place of its own, and the names of those tensors."""
    different = load_tensors(differences, layers.device)

    def shipped(name: str, own: Codes) -> Codes:
        return replace(own, values=different.get(name, own.values), scales=different.get(f"{name}.scales", own.scales))

    def codes(layer: str) -> Codes:
        return shipped(f"{layer}.weight", layers.codes(layer))

    adapters = {
        name: shipped(name, each) if isinstance(each, Codes) else different.get(name, each)
        for name, each in layers.adapters.items()
    }
    return ConvertedLayers(_Floats(layers.base, different), layers.plan, codes, adapters), list(different)
