"""From a plan to a model: rotate, scale, choose formats, round, train and merge, each step stored under its own key.

A step's key covers only what decides it, so recipes that start alike share their first steps.
torch is imported only to compute something new, so that stored results come back at once.
"""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis.mixing import choices, choose_formats, mixed_for
from workbench.base.files import user_path
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.data.overlap import Traces
from workbench.data.text import Text
from workbench.model import peft
from workbench.model.checkpoint import Checkpoint
from workbench.model.plan import Plan
from workbench.recipes.formats import parse_format, spell_in_full
from workbench.recipes.functions import Function
from workbench.recipes.options import GPTQ, PEFT, QLoRA
from workbench.recipes.recipe import EMBEDDING, Recipe
from workbench.steps.basis import HISTORY, Basis, History, under_torchrun
from workbench.steps.texts import Texts

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.methods.stages import PreparedLayers
    from workbench.methods.static import Ranges
    from workbench.methods.storage import StoredCodes


class Builder(Basis):
    """One recipe on its way to a model."""

    def __init__(self, name: str, draft: Plan, checkpoint: Checkpoint, texts: Texts, store: Store, device: str) -> None:
        super().__init__(name, draft, checkpoint, texts, store, device)
        self.store = store.serving([*checkpoint.files, *self._own_inputs()], recipe=name)
        self._plan = None if self.recipe.max_mb else draft

    def _own_inputs(self) -> list[Path]:
        """The files that the recipe names."""
        if isinstance(adapter := self.recipe.adapter, PEFT):
            return [user_path(adapter.folder) / name for name in peft.FILES]
        return Text(self.draft.data).files("calibration") if self.draft.data else []

    def with_recipe(self, recipe: Recipe) -> Builder:
        """The same formats, under a recipe that differs only in its later steps."""
        plan = Plan(recipe, self.draft.architecture)
        other = Builder(self.name, plan, self.checkpoint, self.texts, self.store, self.device)
        other._plan = Plan(recipe, plan.architecture, self.plan.chosen)
        return other

    def check_text(self) -> None:
        self.store.check_inputs()
        self.texts.check(self.draft)

    def traces(self) -> Traces:
        return self.texts.traces(self.draft)

    def origin(self) -> dict[str, Any]:
        """What it was made from, as exports, saved results and reports record it. They travel, so it holds no paths."""
        return {
            "recipe": self.recipe.with_paths(lambda path: Path(path).name).model_dump(mode="json"),
            "weights_hash": self.checkpoint.weights_key,
            "calibration_hash": self.calibrated_on()[1],
            "adapters_hash": self.adapter_inputs_key(),
        }

    def calibrated_on(self) -> tuple[str | None, str | None]:
        """The calibration text's name and key."""
        return next(((str(windows), windows.key) for windows in self.texts.seen_by(self.draft)), (None, None))

    def histories(self) -> dict[str, History]:
        """What happened in each training run, by what it trained."""
        adapter = self.recipe.adapter
        folders = {"Rotations": self.rotations()} if self.draft.learns_rotation else {}
        if isinstance(adapter, QLoRA):
            folders |= {"QAT": self._qat(adapter)} if adapter.qat_steps else {}
            folders |= {"Adapters": self._adapters(adapter)} if adapter.steps else {}
        return {what: json.loads((folder / HISTORY).read_text()) for what, folder in folders.items()}

    # Mixed precision

    def importance(self) -> dict[str, Tensor]:
        from workbench.methods.backprop import wants_checkpointing
        from workbench.methods.importance import Watched, backpropagate
        from workbench.methods.storage import load_tensors

        def compute() -> tuple[dict[str, Tensor], None]:
            description, checkpointing = f"{self.name}: weighing tokens", wants_checkpointing(self.draft)
            return backpropagate(Watched(self.basis(), self._tokens()), checkpointing, description), None

        return load_tensors(self._folder(self._key("importance", self.pass_key()), compute), self.device)

    def _sensitivity_key(self) -> str:
        formats = {layer: list(map(spell_in_full, each)) for layer, each in choices(self.draft).items()}
        rounding = self.recipe.rounding.model_dump(exclude={"refit"})
        return self._key("sensitivity", self.pass_key(), formats, rounding, self.draft.shares_head)

    def sensitivity(self) -> dict[str, dict[str, float]]:
        """The KL that each layer is predicted to add, in each format that it could have."""

        def compute() -> dict[str, dict[str, float]]:
            from workbench.methods.sensitivity import measure_sensitivity

            inputs = choices(self.draft), self._tokens(), self.importance()
            return measure_sensitivity(self.basis(), self.draft, *inputs, f"{self.name}: measuring sensitivity")

        return dict(self.store.json("sensitivities", self._sensitivity_key(), compute))

    def _mix_key(self) -> str:
        code = version_of(".analysis.mixing", ".targets.xnnpack", ".targets.target", "scipy")
        room = self.recipe.max_mb, mixed_for(self.draft).planned_mb(self.draft)
        return digest(self._sensitivity_key(), room, self.draft.describe(), self.draft.adapters, code)

    def has_plan(self) -> bool:
        return self._plan is not None or self.store.has("mixes", self._mix_key())

    def plan_so_far(self) -> Plan:
        """Computes nothing. A layer has the last of its choices. XNNPACK's is int8, which the most targets take."""
        if self.has_plan():
            return self.plan
        return Plan(
            self.recipe, self.draft.architecture, {layer: each[-1] for layer, each in choices(self.draft).items()}
        )

    def has_begun(self) -> bool:
        """Whether some of its codes are already in the store."""
        return self.has_plan() and self._stored_codes(self._rounded_key()).has(EMBEDDING)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            spelled = self.store.json("mixes", self._mix_key(), lambda: choose_formats(self.draft, self.sensitivity()))
            chosen = {layer: format for layer, each in spelled.items() if (format := parse_format(each))}
            self._plan = Plan(self.recipe, self.draft.architecture, chosen)
        return self._plan

    # Codes

    def pass_key(self) -> str:
        """Recipes with the same one can share the float model's pass over the calibration text."""
        return self._key(self.basis_key(), self._calibration.key)

    def _rounded_key(self) -> str:
        rounding = self.recipe.rounding
        start = self.pass_key() if self.recipe.rounds_on_text else self.basis_key()
        return self._key(start, self.plan.describe(), rounding.model_dump(exclude={"windows"}))

    def _stored_codes(self, key: str) -> StoredCodes:
        from workbench.methods.storage import StoredCodes

        return StoredCodes(self.plan, self.store, key, self.device)

    def rounded(self, *companions: Builder) -> StoredCodes:
        """The codes before any training. Companions with the same `pass_key` are rounded in the same pass."""
        by_key = {each._rounded_key(): each for each in reversed((self, *companions))}
        with ExitStack() as locks:  # each block is fitted to those before it, so all must come from one process
            for key in sorted(key for key, each in by_key.items() if not each._stored_codes(key).is_whole):
                locks.enter_context(self.store.locked("codes", key))
            self._round(by_key)
        return self._stored_codes(self._rounded_key())

    def _round(self, by_key: dict[str, Builder]) -> None:
        from workbench.methods.custom import round_with
        from workbench.methods.quantize import calibrate, released_codes, round_without_data

        jobs = {each: job for key, each in by_key.items() if not (job := each._stored_codes(key)).is_whole}
        description = f"{', '.join(each.name for each in jobs)}: quantizing"
        for each in jobs:
            each._check_adapters()
        if jobs and isinstance(self.recipe.rounding, GPTQ):
            is_weighted = any(getattr(each.recipe.rounding, "loss_aware", False) for each in jobs)
            importance = self.importance() if is_weighted else None
            calibrate(self.basis(), list(jobs.values()), self._tokens(), importance, description)
        elif jobs and isinstance(self.recipe.rounding, Function):
            tokens = self._tokens() if self.recipe.rounds_on_text else None
            round_with(self.recipe.rounding, self.basis(), jobs[self], tokens, description)
        elif jobs and self.draft.released:
            jobs[self].fill(partial(released_codes, self.checkpoint, self.plan))
        elif jobs:
            round_without_data(self.basis(), jobs[self], description)

    def moved_codes(self) -> int:
        """How many codes of the user's rounding function were not ones that the format has."""
        if not isinstance(self.recipe.rounding, Function):
            return 0
        return int(self.store.json("moved codes", self._rounded_key(), lambda: self.rounded().count_moved()))

    def _backbone_key(self) -> str:
        adapter = self.recipe.adapter
        if isinstance(adapter, QLoRA) and adapter.qat_steps:
            return self._key(self._rounded_key(), self._training_key(adapter, "rank", "steps", "learning_rate"))
        return self._rounded_key()

    def _qat(self, options: QLoRA) -> Path:
        def compute() -> tuple[dict[str, Tensor], History]:
            from workbench.methods.qlora import train_backbone

            start = self.rounded()
            with self._run(options, options.qat_steps, self._backbone_key(), "QAT") as run:
                codes, history = train_backbone(self.basis(), self.plan, start, options, run)
            self._stored_codes(self._backbone_key()).fill(codes)
            return {}, history

        return self._trained(self._backbone_key(), compute)

    def _backbone(self) -> StoredCodes:
        adapter = self.recipe.adapter
        if not (isinstance(adapter, QLoRA) and adapter.qat_steps):
            return self.rounded()
        is_trained = self.store.has("tensors", key := self._backbone_key())
        if is_trained and not self._stored_codes(key).is_whole:  # some were damaged or pruned
            self.store.discard("tensors", key)
        self._qat(adapter)
        return self._stored_codes(key)

    # Adapters

    def _check_adapters(self) -> None:
        """Damaged ones are refused before any rounding."""
        if isinstance(self.recipe.adapter, PEFT):
            self.adapters()

    def adapter_inputs_key(self) -> str | None:
        """For the content of the files that the adapters come from."""
        adapter = self.recipe.adapter
        if isinstance(adapter, PEFT):
            return digest([self.store.file_hash(file) for file in self._own_inputs()])
        return digest(self.texts.examples(adapter)["training"]) if adapter and adapter.data else None

    def _adapted_key(self) -> str:
        adapter = self.recipe.adapter
        if not (adapter and self.draft.ranks):
            return self._backbone_key()
        origin = self._training_key(adapter) if isinstance(adapter, QLoRA) else self.adapter_inputs_key()
        return self._key("adapters", self._backbone_key(), origin)

    def _adapters(self, options: QLoRA) -> Path:
        def compute() -> tuple[dict[str, Tensor], History]:
            from workbench.methods.qlora import train_adapters

            backbone = self._backbone()
            with self._run(options, options.steps, self._adapted_key(), "training adapters") as run:
                return train_adapters(self.basis(), self.plan, backbone, options, run)

        return self._trained(self._adapted_key(), compute)

    def adapters(self, device: str = "cpu") -> dict[str, Tensor]:
        """As they are before any merging."""
        from workbench.methods.storage import load_tensors

        adapter = self.recipe.adapter
        if self.draft.released:
            names = [f"{layer}.{factor}" for layer in self.draft.ranks for factor in "AB"]
            return {name: self.checkpoint.tensor(name).to(device) for name in names}
        if isinstance(adapter, PEFT):
            tensors = peft.read_adapters(user_path(adapter.folder), self.draft.ranks, self.draft.architecture)
            return {name: tensor.to(device) for name, tensor in tensors.items()}
        return load_tensors(self._adapters(adapter), device) if adapter and adapter.steps else {}

    # The finished model

    def _codes_key(self) -> str:
        return self._key("merged", self._adapted_key(), self.pass_key()) if self.draft.merges else self._adapted_key()

    @property
    def key(self) -> str:
        if under_torchrun():  # later steps ask for this key before they take a lock, and training can be under none
            self.histories()
        if not (static := self.draft.static):
            return self._codes_key()
        return digest(
            self._codes_key(),
            str(static),
            str(self.recipe.kv_cache),
            self.texts.for_ranges().key,
            version_of("torchao"),
        )

    def _ranges(self) -> Ranges:
        from workbench.methods.static import calibrate_ranges

        tokens, description = self._tokens(self.texts.for_ranges()), f"{self.name}: calibrating ranges"
        layers = self.layers("prepare")
        return dict(self.store.json("ranges", self.key, partial(calibrate_ranges, layers, tokens, description)))

    def codes(self) -> StoredCodes:
        from workbench.methods.quantize import merge
        from workbench.methods.stages import PreparedLayers

        if not self.draft.merges:
            return self._backbone()
        if not (job := self._stored_codes(self._codes_key())).is_whole:
            adapted = PreparedLayers(self.basis(), self.plan, self._backbone(), self.adapters(self.device))
            merge(adapted, job, self._tokens(), f"{self.name}: merging")
        return job

    def layers(self, stage: str, device: str | None = None) -> PreparedLayers:
        from workbench.methods.stages import ConvertedLayers, PreparedLayers

        device, kind = device or self.device, PreparedLayers if stage == "prepare" else ConvertedLayers
        if stage != "prepare" and self.draft.static:
            from workbench.methods.static import StaticLayers

            return StaticLayers(self.layers("prepare", device), self._ranges())
        codes = replace(self.codes(), device=device)
        kept = {name: each for name, each in self.adapters(device).items() if name[:-2] in self.plan.adapters}
        return kind(self.basis(device), self.plan, codes, kept)
