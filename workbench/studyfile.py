"""Study files: a whole study in TOML, and the report made from one."""

from pathlib import Path
from typing import Any

from pydantic import Field, InstanceOf

from workbench.data.text import BUILTIN, NAMED_SETS, Text
from workbench.errors import UserError
from workbench.recipe import PRESETS, Recipe, RecipeLike, as_recipe, within
from workbench.study import Study, check_names
from workbench.targets.folder import check_destination
from workbench.values import Value, read_toml


class ExportSettings(Value):
    """Which recipe to ship, and how."""

    target: str = "xnnpack"
    max_mb: float | None = Field(default=None, gt=0)
    context: int | None = None
    prefill: int | None = None
    out: str | None = Field(default=None, min_length=1)
    prompt: str = "Tell me a short story."


class StudyFile(Value):
    model: str
    recipes: dict[str, InstanceOf[Recipe] | str | dict[str, Any]] = Field(min_length=1)
    calibration: Text = Text()
    evaluation: Text = Text()
    export: ExportSettings | None = None
    device: str = "cpu"

    @classmethod
    def read(cls, path: str | Path) -> "StudyFile":
        """Paths in the file start from the file's own folder."""
        path = Path(path).expanduser()
        fields = read_toml(path)

        def located(name: Any) -> Any:
            is_name = not isinstance(name, str) or name in (BUILTIN, *NAMED_SETS, *PRESETS)
            return name if is_name or not (path.parent / name).exists() else str((path.parent / name).resolve())

        if isinstance(recipes := fields.get("recipes"), list):
            fields["recipes"] = {str(name): name for name in recipes}
        for role in {"calibration", "evaluation"} & fields.keys():
            fields[role] = fields[role] if isinstance(fields[role], dict) else {"source": fields[role]}
        study = cls(**fields)
        if study.export and study.export.out:
            out = path.parent.resolve() / Path(study.export.out).expanduser()
            study = study.replace(export=study.export.replace(out=str(out)))

        def resolved(name: str, recipe: RecipeLike) -> RecipeLike:
            recipe = within(located(recipe), study.export.max_mb if study.export else None)
            try:
                return as_recipe(recipe).beside(path)
            except UserError as error:
                raise UserError(str(error) if name in str(error) else f"Recipe {name!r}: {error}") from None

        return study.replace(
            model=located(study.model),
            recipes={name: resolved(name, recipe) for name, recipe in study.recipes.items()},
            calibration=study.calibration.replace(source=located(study.calibration.source)),
            evaluation=study.evaluation.replace(source=located(study.evaluation.source)),
        )

    def open(self, store: str | Path | None = None) -> Study:
        """The study with its recipes added and its export settings checked. Nothing is computed yet."""
        export = self.export
        check_names(self.recipes.values(), export.target if export else None)
        study = Study(
            self.model, calibration=self.calibration, evaluation=self.evaluation, store=store, device=self.device
        )
        study.add(self.recipes)
        first = study.candidates(**self.limits)[0]
        if export:
            backend, _ = first.check(export.target, context=export.context, prefill=export.prefill)
            if missing := backend.missing():
                raise UserError(f"{missing}. Or remove the study's [export] table.")
            if export.out:
                check_destination(Path(export.out))
        return study

    @property
    def limits(self) -> dict[str, Any]:
        """What the recommended recipe must satisfy."""
        return {"target": self.export.target, "max_mb": self.export.max_mb} if self.export else {}


def write_report(path: Path, out: Path, store: Path | None = None) -> Study:
    """Execute the report notebook on a study file, and write it as one self-contained page."""
    from workbench.display.notebook import execute, to_page

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"A report is an HTML file, and {out} is not. Give a name such as report.html.")
    settings = StudyFile.read(path)
    study = settings.open(store)
    out.parent.mkdir(parents=True, exist_ok=True)
    parameters = {"study_file": str(path), "store": store and str(store)}
    notebook = execute(
        Path(__file__).parent / "display" / "report.ipynb", parameters, skip=None if settings.export else "export"
    )
    partial = out.with_name(f".{out.name}.partial")
    partial.write_text(to_page(notebook, f"Quantizing {study.name}"), encoding="utf-8")
    partial.replace(out)
    return study
