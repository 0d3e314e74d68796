"""A recipe's first steps, which leave the float model's logits as they are: rotations and channel scales."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.keys import MODEL_CODE, digest, version_of
from workbench.base.store import Store
from workbench.data.windows import DEFAULT_LENGTH, Windows
from workbench.display.live import live_curve
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.recipes.options import QLoRA, SpinQuant
from workbench.steps.texts import Texts

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.methods.layers import FloatLayers
    from workbench.methods.training import Run

History = dict[str, Any]
HISTORY = "history.json"
_AGREED: set[str] = set()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class Basis:
    """Each step is stored under its own key. `draft` is the plan before a size budget has chosen any format."""

    def __init__(self, name: str, draft: Plan, checkpoint: Checkpoint, texts: Texts, store: Store, device: str) -> None:
        self.name, self.draft, self.recipe = name, draft, draft.recipe
        self.checkpoint, self.texts, self.store, self.device = checkpoint, texts, store, device

    def _key(self, *parts: Any) -> str:
        return digest(self.checkpoint.key, self.device, version_of(*MODEL_CODE), *parts)

    def _folder(self, key: str, compute: Callable[[], tuple[dict[str, Tensor], History | None]]) -> Path:
        def write(folder: Path) -> None:
            from workbench.methods.storage import save_tensors

            tensors, history = compute()
            save_tensors(tensors, folder)
            (folder / HISTORY).write_text(json.dumps(history))

        folder = self.store.folder("tensors", key, write)
        self.store.discard("training", key)  # what a run would have resumed from
        return folder

    def _trained(self, key: str, compute: Callable[[], tuple[dict[str, Tensor], History]]) -> Path:
        """Under torchrun all the processes train together, so none may hold the entry's lock meanwhile."""
        if not under_torchrun():
            return self._folder(key, compute)
        from workbench.methods.ranks import in_any

        if key not in _AGREED and in_any(not self.store.has("tensors", key)):
            trained = compute()
            self._folder(key, lambda: trained)
        _AGREED.add(key)
        return self._folder(key, compute)

    @property
    def _calibration(self) -> Windows:
        return self.texts.for_rounding(self.draft)

    def _tokens(self, windows: Windows | None = None) -> Tensor:
        import torch

        return torch.from_numpy((windows or self._calibration).tokens)

    def source(self, device: str | None = None) -> FloatLayers:
        from workbench.methods.layers import FloatLayers

        released = self.checkpoint.released
        return FloatLayers(self.checkpoint, device or self.device, released.hadamards if released else None)

    # Training

    def _training_key(self, options: SpinQuant | QLoRA, *ignored: str) -> Any:
        settings = options.model_dump(exclude={"checkpointing", "data", "merge", *ignored})
        if isinstance(options, QLoRA) and options.data:
            return settings, self.texts.examples(options)["key"]
        return settings, [windows.key for windows in self.texts.for_distillation(self.draft, options)]

    @contextmanager
    def _run(self, options: SpinQuant | QLoRA, steps: int, key: str, what: str) -> Iterator[Run]:
        from workbench.methods.backprop import wants_checkpointing
        from workbench.methods.training import Objective, Run

        if isinstance(options, QLoRA) and options.data:
            examples, tokens = self.texts.examples(options), options.batch * DEFAULT_LENGTH
            objective = Objective.examples(self.source(), examples["training"], examples["validation"], tokens)
        else:
            training, validation = map(self._tokens, self.texts.for_distillation(self.draft, options))
            batches = training.split(options.batch) if isinstance(options, QLoRA) else ()
            objective = Objective.distillation(self.source(), validation, batches, self.name)
        checkpointing = wants_checkpointing(self.draft, options.checkpointing)
        with live_curve(objective.unit) as watch:
            yield Run(objective, steps, options.seed, checkpointing, self.store, key, f"{self.name}: {what}", watch)

    # Rotations and scales

    def _rotations_key(self) -> str:
        draft, rotation = self.draft, self.recipe.rotation
        if not (draft.learns_rotation and isinstance(rotation, SpinQuant)):
            fixed = rotation.model_dump(include={"matrices", "seed"}) if rotation else None
            return self._key("fixed", fixed, draft.rotations)
        formats = draft.describe(), self.recipe.rounding.method
        return self._key("learned", self._training_key(rotation), draft.rotations, formats, draft.tied, draft.hadamards)

    def rotations(self) -> Path:
        key, rotation = self._rotations_key(), self.recipe.rotation

        def compute() -> tuple[dict[str, Tensor], History | None]:
            from workbench.methods.rotation import fixed_rotations
            from workbench.methods.spinquant import learn_rotations

            if not (self.draft.learns_rotation and isinstance(rotation, SpinQuant)):
                return fixed_rotations(self.draft), None
            with self._run(rotation, rotation.steps, key, "learning rotations") as run:
                tokens = self._tokens(self.texts.for_distillation(self.draft, rotation)[0])
                return learn_rotations(self.source(), self.draft, tokens, rotation.learning_rate, run)

        return self._folder(key, compute)

    def basis_key(self) -> str:
        scaling = self.draft.scaling
        scales = scaling and (scaling.model_dump(), self.draft.describe(), self._calibration.key)
        transform = self.recipe.transform and self.recipe.transform.model_dump()
        return self._key(self._rotations_key(), scales, self.draft.hadamards, transform, self.draft.tied)

    def _rotated(self, device: str) -> FloatLayers:
        from workbench.methods.rotation import Rotated
        from workbench.methods.storage import load_tensors

        source = self.source(device)
        return (
            Rotated(source, load_tensors(self.rotations(), device), self.draft.tied) if self.draft.rotations else source
        )

    def scales(self) -> Path:
        def compute() -> tuple[dict[str, Tensor], None]:
            from workbench.methods.scaling import find_scales

            return find_scales(self._rotated(self.device), self.draft, self._tokens(), f"{self.name}: scaling"), None

        return self._folder(self.basis_key(), compute)

    def equivalent(self, device: str | None = None) -> FloatLayers:
        """The source model in the recipe's basis, whose layers compare one for one with the quantized ones."""
        from workbench.methods.rotation import WithHadamards
        from workbench.methods.scaling import Scaled
        from workbench.methods.storage import load_tensors

        layers = self._rotated(device or self.device)
        if self.draft.scaling:
            layers = Scaled(layers, load_tensors(self.scales(), layers.device))
        return WithHadamards(layers, self.draft.hadamards) if self.recipe.rotation else layers

    def basis(self, device: str | None = None) -> FloatLayers:
        """The float model that is rounded."""
        from workbench.methods.custom import Transformed

        layers = self.equivalent(device)
        return Transformed(layers, self.recipe.transform) if self.recipe.transform else layers

    def outliers(self) -> dict[str, dict[str, float]]:
        windows = Windows("", self.texts.evaluation.tokens[:2])

        def compute() -> dict[str, dict[str, float]]:
            from workbench.methods.outliers import peak_ratios

            sides = {"before": self.source(), "after": self.basis()}
            description = f"{self.name}: measuring outliers"
            return {side: peak_ratios(each, self._tokens(windows), description) for side, each in sides.items()}

        return dict(self.store.json("outliers", self._key(self.basis_key(), windows.key), compute))
