"""What a method works with: the model, the text, the store and the training loop."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.keys import MODEL_CODE, digest, version_of
from workbench.base.store import Store

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.data.windows import Windows
    from workbench.model.checkpoint import Checkpoint
    from workbench.recipes.method import Training
    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.toolkit.texts import Texts
    from workbench.toolkit.training import Objective, Run

History = dict[str, Any]
Compute = Callable[[], tuple[dict[str, "Tensor"], History | None]]
_HISTORY = "history.json"
_AGREED: set[str] = set()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@dataclass(frozen=True)
class Step[T]:
    """Something that is computed only when `get` is called. `key` covers all that decides it."""

    key: str
    get: Callable[[], T]
    history: Callable[[], History] | None = None  # what happened, if it is trained


@dataclass(frozen=True)
class Workspace:
    """For one recipe. `draft` is its plan before a size budget has chosen any format."""

    name: str
    draft: Plan
    checkpoint: Checkpoint
    texts: Texts
    store: Store
    device: str

    def key(self, *parts: Any) -> str:
        return digest(self.checkpoint.key, self.device, version_of(*MODEL_CODE), *parts)

    def source(self, device: str | None = None) -> FloatLayers:
        from workbench.stages.layers import FloatLayers

        released = self.checkpoint.released
        return FloatLayers(self.checkpoint, device or self.device, released.hadamards if released else None)

    @property
    def calibration(self) -> Windows:
        return self.texts.for_rounding(self.draft)

    def tokens(self, windows: Windows | None = None) -> Tensor:
        import torch

        return torch.from_numpy((windows or self.calibration).tokens)

    def step(self, key: str, compute: Compute, is_training: bool = False, is_parallel: bool = False) -> Step[Path]:
        """A folder in the store with the tensors that `compute` gives. torchrun's processes share a parallel step."""

        def get() -> Path:
            return (self._together if is_parallel and under_torchrun() else self._folder)(key, compute)

        return Step(key, get, (lambda: json.loads((get() / _HISTORY).read_text())) if is_training else None)

    def _folder(self, key: str, compute: Compute) -> Path:
        def write(folder: Path) -> None:
            from workbench.stages.storage import save_tensors

            tensors, history = compute()
            save_tensors(tensors, folder)
            (folder / _HISTORY).write_text(json.dumps(history))

        folder = self.store.folder("tensors", key, write)
        self.store.discard("training", key)  # what a run would have resumed from
        return folder

    def _together(self, key: str, compute: Compute) -> Path:
        """All the processes compute, so none may hold the entry's lock meanwhile."""
        from workbench.toolkit.ranks import in_any

        if key not in _AGREED and in_any(not self.store.has("tensors", key)):
            trained = compute()
            self._folder(key, lambda: trained)
        _AGREED.add(key)
        return self._folder(key, compute)

    @contextmanager
    def training(self, objective: Objective, options: Training, steps: int, key: str, what: str) -> Iterator[Run]:
        from workbench.display.live import live_curve
        from workbench.toolkit.backprop import wants_checkpointing
        from workbench.toolkit.training import Run

        checkpointing = wants_checkpointing(self.draft, options.checkpointing)
        with live_curve(objective.unit) as watch:
            yield Run(objective, steps, options.seed, checkpointing, self.store, key, f"{self.name}: {what}", watch)

    def importance(self, basis: Step[FloatLayers], with_covariances: bool) -> dict[str, Tensor]:
        """Of each token of the calibration text and each output channel, as `importance.py` describes."""
        from workbench.stages.storage import load_tensors
        from workbench.toolkit.backprop import wants_checkpointing
        from workbench.toolkit.importance import Watched, backpropagate

        def compute() -> tuple[dict[str, Tensor], None]:
            description, checkpointing = f"{self.name}: weighing tokens", wants_checkpointing(self.draft)
            watched = Watched(basis.get(), self.tokens(), with_covariances)
            return backpropagate(watched, checkpointing, description), None

        key = self.key("importance", basis.key, self.calibration.key, with_covariances)
        return load_tensors(self._folder(key, compute), self.device)
