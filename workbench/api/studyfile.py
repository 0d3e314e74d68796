"""Study files: a whole study in TOML."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, InstanceOf

from workbench.api.selection import Selection, interview
from workbench.api.study import Study, check_names
from workbench.base.errors import UserError
from workbench.base.files import check_link, user_path, without_folder
from workbench.base.values import Value, read_toml
from workbench.data.prompts import Prompts
from workbench.data.tasks import Task, as_task, as_tasks
from workbench.data.text import BUILTIN, DEFAULT, NAMED_SETS, Text
from workbench.recipes.recipe import PRESETS, Recipe, RecipeLike, as_recipe, within
from workbench.runtimes.launch import cannot_time
from workbench.targets import find_target, own_formats
from workbench.targets.exporting import shipped_tokenizer
from workbench.targets.folder import check_destination
from workbench.targets.their_files import is_their_file


class ExportSettings(Value):
    """Which recipe to ship, and how."""

    target: str = "xnnpack"
    max_mb: float | None = Field(default=None, gt=0)
    max_kl: float | None = Field(default=None, ge=0)
    max_perplexity: float | None = Field(default=None, gt=0)
    min_prefill_tok_s: float | None = Field(default=None, gt=0)
    min_decode_tok_s: float | None = Field(default=None, gt=0)
    max_answer_kl: float | None = Field(default=None, ge=0)
    min_stopped: float | None = Field(default=None, ge=0, le=1)
    max_repetition: float | None = Field(default=None, ge=0, le=1)
    prefer: Literal["quality", "size", "speed"] = "quality"
    context: int | None = None
    prefill: int | None = None
    soc: str | None = None
    single_file: bool | None = None
    own_tokenizer: bool | None = None
    out: str | None = Field(default=None, min_length=1)
    prompt: str = "Tell me a short story."

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `Result.export`."""
        return self.model_dump(include={"context", "prefill", "soc", "single_file", "own_tokenizer"})


class StudyFile(Value):
    model: str
    recipes: dict[str, InstanceOf[Recipe] | str | dict[str, Any]] = Field(min_length=1)
    calibration: Text = Text()
    evaluation: Text = Text()
    tasks: tuple[Task, ...] = ()
    prompts: Prompts | None = None
    diagnose: bool = False
    export: ExportSettings | None = None
    device: str = "cpu"

    @classmethod
    def read(cls, path: str | Path) -> "StudyFile":
        """Paths in the file start from the file's own folder."""
        path = user_path(path)
        fields = read_toml(path)

        def located(name: Any) -> Any:
            is_name = not isinstance(name, str) or name in ("", BUILTIN, DEFAULT, *NAMED_SETS, *PRESETS)
            return name if is_name or not check_link(found := path.parent / name).exists() else str(found.resolve())

        if isinstance(recipes := fields.get("recipes"), list):
            names = [without_folder(str(name)) for name in recipes]  # reports travel
            fields["recipes"] = dict(
                zip(names if len(set(names)) == len(names) else map(str, recipes), recipes, strict=True)
            )
        for role in {"calibration", "evaluation", "prompts"} & fields.keys():
            fields[role] = fields[role] if isinstance(fields[role], dict) else {"source": fields[role]}
        if "tasks" in fields:
            listed = fields["tasks"] if isinstance(fields["tasks"], list) else [fields["tasks"]]
            fields["tasks"] = [as_task(each).beside(path) for each in listed]
        study = cls(**fields)
        if study.export and study.export.out:
            out = path.parent.resolve() / user_path(study.export.out)
            study = study.replace(export=study.export.replace(out=str(out)))

        def resolved(name: str, recipe: RecipeLike) -> RecipeLike:
            export = study.export or ExportSettings()
            recipe = within(located(recipe), export.max_mb, own_formats(export.target))
            try:
                return recipe if is_their_file(recipe) else as_recipe(recipe).beside(path)
            except UserError as error:
                raise UserError(str(error) if name in str(error) else f"Recipe {name!r}: {error}") from None

        return study.replace(
            model=located(study.model),
            recipes={name: resolved(name, recipe) for name, recipe in study.recipes.items()},
            calibration=study.calibration.replace(source=located(study.calibration.source)),
            evaluation=study.evaluation.replace(source=located(study.evaluation.source)),
            prompts=study.prompts and study.prompts.replace(source=located(study.prompts.source)),
        )

    def open(self, store: str | Path | None = None) -> Study:
        """The study with its recipes added and its export settings checked. Nothing is computed yet."""
        export = self.export
        check_names(self.recipes.values(), export.target if export else None)
        tasks = as_tasks(self.tasks) if self.tasks else []
        study = Study(
            self.model, calibration=self.calibration, evaluation=self.evaluation, store=store, device=self.device
        )
        results = study.add(self.recipes)
        study._evaluator.read_tasks(tasks, [result._model for result in results])
        if self.prompts:
            interview(results, self.prompts)
        selection = Selection(results, export.target, export.max_mb, **export.options) if export else Selection(results)
        selection.check_some_could_fit()
        if export:
            first = selection.candidates[0]
            backend, _ = first.check(export.target, **export.options)
            if missing := backend.missing():
                raise UserError(f"{missing}. Or remove the study's [export] table.")
            if export.out:
                check_destination(Path(export.out), first._model.store)
            shipped_tokenizer(first._model, backend)
        return study

    @property
    def runs_quickly(self) -> bool:
        """Whether the export can be timed here. On an emulator, its text and tasks would take hours."""
        return self.export is not None and not cannot_time(find_target(self.export.target))

    @property
    def limits(self) -> dict[str, Any]:
        """What the recommended recipe must satisfy."""
        limits = self.export.model_dump(exclude={"out", "prompt"}) if self.export else {}
        return limits | ({"prompts": self.prompts} if self.prompts else {})
