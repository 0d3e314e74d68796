"""A quantized model, whether it is being built or was saved: its tensors, its stages, and what it was made from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.data.overlap import Traces
from workbench.formats import Int
from workbench.recipes.plan import Plan
from workbench.toolkit.workspace import History, Workspace

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.stages.layers import FloatLayers
    from workbench.stages.quantized import PreparedLayers
    from workbench.stages.storage import StoredCodes


class Quantized(ABC):
    """Nothing is computed before it is asked for. `draft` is the plan before a size budget has chosen any format."""

    def __init__(self, work: Workspace, own_files: list[Path]) -> None:
        self.work = replace(work, store=work.store.serving([*work.checkpoint.files, *own_files], recipe=work.name))
        self.name, self.draft, self.recipe = work.name, work.draft, work.draft.recipe
        self.checkpoint, self.store, self.device = work.checkpoint, self.work.store, work.device

    @property
    @abstractmethod
    def key(self) -> str:
        """For all that decides its tensors."""

    @property
    @abstractmethod
    def basis_key(self) -> str:
        """The same for `basis`."""

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    def has_plan(self) -> bool:
        """Whether `plan` would come without computing anything."""
        return True

    def plan_so_far(self) -> Plan:
        return self.plan

    @property
    def weights_mb(self) -> float:
        """Codes, scales and zero points, and the float tensors at the checkpoint's precision."""
        return self.plan.stored_bits(self.checkpoint.float_bits) / 8e6

    # Its tensors

    @abstractmethod
    def rotations(self) -> Path: ...

    @abstractmethod
    def scales(self) -> Path: ...

    @abstractmethod
    def codes(self) -> StoredCodes: ...

    @abstractmethod
    def adapters(self) -> dict[str, Tensor]:
        """In float, as they are before any rounding or merging."""

    def unmerged(self) -> Quantized | None:
        """The same with its adapters left beside the codes, if it merges them and they can run there."""
        return None

    # Its layers

    def rotated(self, device: str | None = None) -> FloatLayers:
        from workbench.methods.rotation.matrices import Rotated
        from workbench.stages.storage import load_tensors

        source = self.work.source(device)
        if not self.draft.rotations:
            return source
        return Rotated(source, load_tensors(self.rotations(), source.device), self.draft.tied)

    def equivalent(self, device: str | None = None) -> FloatLayers:
        """The source model in the recipe's basis, whose layers compare one for one with the quantized ones."""
        from workbench.methods.rotation.matrices import WithHadamards
        from workbench.methods.scaling.scales import Scaled
        from workbench.stages.storage import load_tensors

        layers = self.rotated(device)
        if self.recipe.scaling:
            layers = Scaled(layers, load_tensors(self.scales(), layers.device))
        return WithHadamards(layers, self.draft.hadamards) if self.recipe.rotation else layers

    def basis(self, device: str | None = None) -> FloatLayers:
        """The float model that is rounded."""
        from workbench.methods.function.calling import Transformed

        layers = self.equivalent(device)
        return Transformed(layers, self.recipe.transform) if self.recipe.transform else layers

    def layers(self, stage: str, device: str | None = None) -> PreparedLayers:
        """At the prepare or the convert stage."""
        from workbench.formats.rounding import round_weight
        from workbench.stages.quantized import ConvertedLayers, PreparedLayers

        device, kind = device or self.device, PreparedLayers if stage == "prepare" else ConvertedLayers
        if stage != "prepare" and self.draft.static:
            return self._with_static_ranges(device)
        codes = replace(self.codes(), device=device)
        kept = {name: each.to(device) for name, each in self.adapters().items() if name[:-2] in self.plan.adapters}
        in_int8 = set(self.plan.int8_adapters)
        adapters = {name: round_weight(each, Int(8)) if name[:-2] in in_int8 else each for name, each in kept.items()}
        return kind(self.basis(device), self.plan, codes, adapters)

    def _with_static_ranges(self, device: str) -> PreparedLayers:
        from workbench.targets.executorch.qnn.static import StaticLayers

        return StaticLayers(self.layers("prepare", device), self.ranges())

    def ranges(self) -> dict[str, dict[str, list[float]]]:
        """Of static activations, by part and tensor."""

        def calibrate() -> dict[str, dict[str, list[float]]]:
            from workbench.targets.executorch.qnn.static import calibrate_ranges

            tokens = self.work.tokens(self.work.texts.for_ranges())
            return calibrate_ranges(self.layers("prepare"), tokens, f"{self.name}: calibrating ranges")

        return dict(self.store.json("ranges", self.key, calibrate))

    def input_peaks(self) -> dict[str, float]:
        """The largest input of each layer, on calibration text."""

        def compute() -> dict[str, float]:
            import torch

            from workbench.toolkit.inputs import float_inputs

            found = float_inputs(self.basis(), self.work.tokens(text), f"{self.name}: calibrating ranges")
            with torch.no_grad():
                return {
                    layer: max((float(x.abs().max()) for x in inputs if x.numel()), default=0)
                    for layers, inputs, _ in found
                    for layer in layers
                }

        text = self.work.texts.for_ranges()
        return dict(self.store.json("input peaks", self.work.key(self.basis_key, text.key), compute))

    # How it was made

    @abstractmethod
    def notes(self) -> list[str]: ...

    @abstractmethod
    def histories(self) -> dict[str, History]:
        """What happened in each training run, by what it trained."""

    @abstractmethod
    def sensitivity(self) -> dict[str, dict[str, float]]: ...

    @abstractmethod
    def calibrated_on(self) -> tuple[str | None, str | None]:
        """The calibration text's name and key."""

    @abstractmethod
    def adapter_inputs_key(self) -> str | None:
        """For the content of the files that the adapters come from."""

    @abstractmethod
    def traces(self) -> Traces:
        """Of every text that it learns from."""

    def check_text(self) -> None:
        """Read all the text that scoring it needs, so that bad text is refused before any compute."""
        self.store.check_inputs()
        self.work.texts.check(self.draft, self.traces)

    def origin(self) -> dict[str, Any]:
        """What it was made from, as exports, saved results and reports record it. They travel, so it holds no paths."""
        return {
            "recipe": self.recipe.with_paths(lambda path: Path(path).name).model_dump(mode="json"),
            "weights_hash": self.checkpoint.weights_key,
            "calibration_hash": self.calibrated_on()[1],
            "adapters_hash": self.adapter_inputs_key(),
        }
