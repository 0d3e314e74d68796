"""The command line. Commands import what they need, so that --help is instant."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.errors import UserError, WorkbenchError

if TYPE_CHECKING:
    from workbench.recipe import RecipeLike
    from workbench.study import Study

app = typer.Typer(
    help="Quantize a language model, compare the recipes, and export and check the winner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TEXT = "builtin, wikitext2, c4, a hub data set, or a txt, jsonl, csv or parquet file."
Model = Annotated[str, typer.Argument(help="A hub id or a folder.")]
RecipeName = Annotated[str, typer.Option(help="A preset such as int4-gptq, or a recipe file.")]
Target = Annotated[str, typer.Option(help="The backend.")]
Calibration = Annotated[str, typer.Option(help=f"Text to calibrate on: {_TEXT}")]
Evaluation = Annotated[str, typer.Option(help=f"Text to score on: {_TEXT}")]
Windows = Annotated[int | None, typer.Option(help="How many windows of the evaluation text to score.  [default: 16]")]
Context = Annotated[int | None, typer.Option(help="The KV cache's length.  [default: 2048, or the model's limit]")]
Prefill = Annotated[int | None, typer.Option(help="The most tokens in one call.  [default: 128]")]
StoreFolder = Annotated[Path | None, typer.Option(help="Where results are kept.  [default: the user's cache]")]
MaxMB = Annotated[float | None, typer.Option(help="The size that the recipe auto must fit, in MB of exported files.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON array of rows.")]


@app.command()
def compare(
    model: Model,
    recipe: Annotated[list[str], typer.Option(help="A preset or a recipe file. Repeat it for each recipe.")],
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    windows: Windows = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank recipes by quality and size."""
    recipes = _recipes(recipe, max_mb)
    comparison = _study(model, recipes, calibration, evaluation, store, windows).run(recipes).compare()
    _show(comparison, comparison.rows, as_json)


@app.command()
def parity(
    model: Model,
    recipe: RecipeName,
    target: Target = "xnnpack",
    export: Annotated[Path | None, typer.Option(help="Check this export folder, in place of a new export.")] = None,
    context: Context = None,
    prefill: Prefill = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    windows: Windows = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Score float, prepare, convert and device, and say where quality went."""
    from workbench.export import Export

    recipes = _recipes([recipe], max_mb)
    (result,) = _study(model, recipes, calibration, evaluation, store, windows, target).add(recipes)
    checked = result.parity(Export(export, store=store) if export else target, context=context, prefill=prefill)
    _show(checked, checked.rows, as_json)


@app.command()
def export(
    model: Model,
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="A new or empty folder, or an earlier export to replace.")],
    target: Target = "xnnpack",
    context: Context = None,
    prefill: Prefill = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a program, with its tokenizer and manifest."""
    recipes = _recipes([recipe], max_mb)
    (result,) = _study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    exported = result.export(target, out, context=context, prefill=prefill)
    _show(exported, [exported.row() | {"folder": str(out)}], as_json)


@app.command()
def profile(
    model: Model,
    recipe: RecipeName,
    target: Target = "xnnpack",
    context: Context = None,
    prefill: Prefill = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Time the exported program on this machine."""
    recipes = _recipes([recipe], max_mb)
    (result,) = _study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    measured = result.export(target, context=context, prefill=prefill).profile(again=True)
    _show(measured, measured.rows, as_json)


@app.command()
def report(
    study: Annotated[Path, typer.Argument(help="A study file, in TOML.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Run a study file, and write one self-contained HTML page."""
    from workbench.studyfile import write_report

    comparison = write_report(study, out, store).compare()
    _show(f"{comparison}\n\nWrote {out}", comparison.rows, as_json)


@app.command()
def check(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Say what can run here, and whether our decoder matches transformers on a model."""
    from workbench.check import run_checks
    from workbench.display.blocks import Table

    rows = run_checks(model, store)
    table = Table(
        [{"Check": row["check"], "OK": "yes" if row["ok"] else "no", "Detail": row["detail"]} for row in rows]
    )
    _show(table.text(), rows, as_json)
    if model and not rows[-1]["ok"]:
        raise typer.Exit(1)


def _recipes(names: list[str], max_mb: float | None) -> dict[str, "RecipeLike"]:
    from workbench.recipe import within

    if max_mb is not None and "auto" not in names:
        raise UserError("--max-mb is for --recipe auto. Add that, or write `max_mb` in a recipe file.")
    return {name: within(name, max_mb) for name in names}


def _study(
    model: str,
    recipes: dict[str, "RecipeLike"],
    calibration: str,
    evaluation: str,
    store: Path | None,
    windows: int | None = None,
    target: str | None = None,
) -> "Study":
    from workbench.data.text import Text
    from workbench.study import Study, check_names

    check_names(recipes.values(), target)
    return Study(model, calibration=calibration, evaluation=Text(evaluation, windows=windows), store=store)


def _show(view: object, rows: list[dict[str, Any]], as_json: bool) -> None:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN

    print(
        json.dumps([{name: plain(value) for name, value in row.items()} for row in rows], indent=1) if as_json else view
    )


def main() -> None:
    try:
        app()
    except (WorkbenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
