"""QLoRA, and adapters that are already trained. `training.py` trains, and `merging.py` moves them into the codes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from workbench.base.errors import UserError
from workbench.base.files import user_path
from workbench.base.keys import digest
from workbench.base.values import Location
from workbench.data.text import Text
from workbench.data.windows import DEFAULT_LENGTH, Windows
from workbench.model import peft
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.method import Adapter, Training
from workbench.toolkit.workspace import History, Step

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.recipes.plan import Plan
    from workbench.stages.layers import FloatLayers
    from workbench.stages.storage import StoredCodes
    from workbench.toolkit.texts import Texts
    from workbench.toolkit.training import Run
    from workbench.toolkit.workspace import Workspace


class QLoRA(Adapter, Training):
    """Train low-rank adapters beside the frozen quantized weights, after `qat_steps` of training those weights.

    They learn to imitate the float model, or with `data`, to predict that text (in chats, only the answers).
    Each step takes `batch` windows. With `bits=8`, those beside layers with int8 activations are rounded to int8.
    """

    method: Literal["qlora"] = "qlora"
    rank: int = Field(default=16, ge=1, le=1024)
    steps: int = Field(default=48, ge=0)
    batch: int = Field(default=1, ge=1)
    qat_steps: int = Field(default=0, ge=0)
    qat_learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    qat_scales: bool = False
    data: Location | None = None
    column: str | None = None
    bits: Literal[8, 32] = 8

    @property
    def is_int8(self) -> bool:
        return self.bits == 8

    @property
    def trains_here(self) -> bool:
        return True

    @property
    def starts_fitted(self) -> bool:
        return not (self.data or self.merge or self.qat_steps)

    @property
    def fine_tunes(self) -> bool:
        return bool(self.data)

    @property
    def own_text(self) -> Text | None:
        return Text(self.data, column=self.column) if self.data else None

    @property
    def trains_codes(self) -> bool:
        return bool(self.qat_steps)

    def files(self) -> list[Path]:
        return self.own_text.files("calibration") if self.own_text else []

    def with_paths(self, change: Callable[[str], str]) -> Self:
        return self.replace(data=self.data and change(self.data))

    def check(self, plan: Plan) -> None:
        if not (self.steps or self.qat_steps):
            raise UserError("QLoRA has no steps to take. Set `steps` or `qat_steps`, or leave out `adapter`.")
        if self.qat_steps and not any(map(plan.own_codes, plan.architecture.blocks)):
            raise UserError("There are no quantized blocks for QAT to train. Set `weights`, or a `preset`.")
        if self.qat_scales and not self.qat_steps:
            raise UserError("`qat_scales` trains the scales during QAT. Set `qat_steps` too.")
        if not (plan.is_quantized or self.data):
            raise UserError("Nothing is quantized, so training has no error to reduce. Set `weights`, or a `preset`.")

    def notes(self, plan: Plan) -> list[str]:
        notes = {
            "The experts have no adapters.": self.steps and plan.architecture.banks,
            "The adapters were fitted to the rounding errors, and training started from there.": plan.fitted_ranks,
            "The adapters were trained inside the rounding, so merging them lost nothing.": plan.merges_exactly,
        }
        return [note for note, applies in notes.items() if applies]

    def ranks(self, plan: Plan) -> dict[str, int]:
        layers = (layer for layer in plan.shapes if layer not in (EMBEDDING, HEAD) and self.steps)
        return {layer: self.rank for layer in layers if not plan.architecture.is_expert(layer)}

    # Its text

    @property
    def _windows(self) -> int:
        return max(self.steps, self.qat_steps) * self.batch

    def trains_on(self, plan: Plan, texts: Texts) -> tuple[Windows, ...]:
        return () if self.data else texts.for_distillation(plan, self._windows)

    def examples(self, texts: Texts) -> dict[str, Any] | None:
        return texts.examples(self.own_text, self._windows * DEFAULT_LENGTH) if self.own_text else None

    def inputs_key(self, work: Workspace) -> str | None:
        return digest(examples["training"]) if (examples := self.examples(work.texts)) else None

    # Training

    def _key(self, work: Workspace, start: str, *ignored: str) -> str:
        examples, windows = self.examples(work.texts), self.trains_on(work.draft, work.texts)
        settings = self.model_dump(exclude={"bits", "checkpointing", "data", "merge", *ignored})
        return work.key(start, settings, examples["key"] if examples else [each.key for each in windows])

    def _run(self, work: Workspace, steps: int, key: str, what: str) -> AbstractContextManager[Run]:
        from workbench.toolkit.training import Objective

        if examples := self.examples(work.texts):
            tokens = self.batch * DEFAULT_LENGTH
            objective = Objective.examples(work.source(), examples["training"], examples["validation"], tokens)
        else:
            training, validation = map(work.tokens, self.trains_on(work.draft, work.texts))
            objective = Objective.distillation(work.source(), validation, training.split(self.batch), work.name)
        return work.training(objective, self, steps, key, what)

    def backbone(
        self, work: Workspace, plan: Plan, basis: Step[FloatLayers], rounded: Step[StoredCodes]
    ) -> Step[StoredCodes]:
        if not self.qat_steps:
            return rounded
        key = self._key(work, rounded.key, "rank", "steps", "learning_rate")

        def train() -> tuple[dict[str, Tensor], History]:
            from workbench.methods.adapters.training import train_backbone

            start = rounded.get()
            with self._run(work, self.qat_steps, key, "QAT") as run:
                codes, history = train_backbone(basis.get(), plan, start, self, run)
            replace(start, key=key).fill(codes)
            return {}, history

        def get() -> StoredCodes:
            from workbench.stages.storage import StoredCodes

            codes = StoredCodes(plan, work.store, key, work.device)
            if work.store.has("tensors", key) and not codes.is_whole:  # some were damaged or pruned
                work.store.discard("tensors", key)
            trained.get()
            return codes

        trained = work.step(key, train, is_training=True, is_parallel=True)
        return Step(key, get, trained.history)

    def adapters(
        self, work: Workspace, basis: Step[FloatLayers], backbone: Step[StoredCodes]
    ) -> Step[dict[str, Tensor]]:
        def train() -> tuple[dict[str, Tensor], History]:
            from workbench.methods.adapters.training import train_adapters

            codes = backbone.get()
            with self._run(work, self.steps, key, "training adapters") as run:
                return train_adapters(basis.get(), codes.plan, codes, self, run)

        def get() -> dict[str, Tensor]:
            from workbench.stages.storage import load_tensors

            return load_tensors(trained.get(), "cpu")

        trained = work.step(
            key := self._key(work, digest(backbone.key, work.draft.merges_exactly)),
            train,
            is_training=True,
            is_parallel=True,
        )
        return Step(key, get, trained.history)


class PEFT(Adapter):
    """Finished LoRA adapters, from a folder in PEFT's format."""

    method: Literal["peft"] = "peft"
    folder: Location

    def __init__(self, folder: str | Path | None = None, **options: Any) -> None:
        options |= {} if folder is None else {"folder": folder}
        super().__init__(**options)

    @property
    def fine_tunes(self) -> bool:
        return True

    def files(self) -> list[Path]:
        return [user_path(self.folder) / name for name in peft.FILES]

    def with_paths(self, change: Callable[[str], str]) -> Self:
        return self.replace(folder=change(self.folder))

    def check(self, plan: Plan) -> None:
        if plan.recipe.rotation or plan.recipe.scaling:
            raise UserError("PEFT adapters fit the weights as they were. Leave out `rotation` and `scaling`.")

    def ranks(self, plan: Plan) -> dict[str, int]:
        return peft.read_ranks(user_path(self.folder), plan.architecture)

    def inputs_key(self, work: Workspace) -> str:
        return digest([work.store.file_hash(file) for file in self.files()])

    def _read(self, plan: Plan) -> dict[str, Tensor]:
        return peft.read_adapters(user_path(self.folder), plan.ranks, plan.architecture)

    def check_files(self, plan: Plan) -> None:
        self._read(plan)

    def adapters(
        self, work: Workspace, basis: Step[FloatLayers], backbone: Step[StoredCodes]
    ) -> Step[dict[str, Tensor]]:
        return Step(work.key("adapters", backbone.key, self.inputs_key(work)), partial(self._read, work.draft))
