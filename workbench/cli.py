"""The command line. Commands import what they need, so that --help is instant."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.errors import UserError, WorkbenchError

if TYPE_CHECKING:
    from workbench.data.tasks import Task
    from workbench.display.accuracy import Accuracy
    from workbench.display.views import Rows
    from workbench.recipe import RecipeLike
    from workbench.runtimes.adb import Phone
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
Target = Annotated[str, typer.Option(help="xnnpack, vulkan, qnn, coreml or mlx.")]
Calibration = Annotated[str, typer.Option(help=f"Text to calibrate on: {_TEXT}")]
Evaluation = Annotated[str, typer.Option(help=f"Text to score on: {_TEXT}")]
Windows = Annotated[int | None, typer.Option(help="How many windows of the evaluation text to score.  [default: 16]")]
Context = Annotated[int | None, typer.Option(help="The KV cache's length.  [default: 2048, or the model's limit]")]
Prefill = Annotated[int | None, typer.Option(help="The most tokens in one call.  [default: 128]")]
StoreFolder = Annotated[Path | None, typer.Option(help="Where results are kept.  [default: the user's cache]")]
MaxMB = Annotated[float | None, typer.Option(help="The size that the recipe auto must fit, in MB of exported files.")]
TaskNames = Annotated[
    list[str] | None,
    typer.Option(
        help="hellaswag, arc_easy, arc_challenge, piqa, lambada or wikitext; a file; NAME=FILE; or lm-eval:NAME. "
        "Repeat it for each task."
    ),
]
Limit = Annotated[int | None, typer.Option(help="How many of each task's items to draw at random.  [default: all]")]
Seed = Annotated[int, typer.Option(help="The seed of that draw.")]
Soc = Annotated[str | None, typer.Option(help="The Qualcomm chip.  [default: SM8650]")]
Runners = Annotated[Path | None, typer.Option(help="Run on a phone, with the ExecuTorch runners in this folder.")]
Serial = Annotated[str | None, typer.Option(help="Which phone, as `adb devices` lists it.")]
Host = Annotated[str | None, typer.Option(help="The machine whose adb server has the phone: NAME or NAME:PORT.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON array of rows.")]


@app.command()
def compare(
    model: Model,
    recipe: Annotated[list[str], typer.Option(help="A preset or a recipe file. Repeat it for each recipe.")],
    task: TaskNames = None,
    limit: Limit = None,
    seed: Seed = 0,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    windows: Windows = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank recipes by quality and size."""
    recipes, tasks = _recipes(recipe, max_mb), _tasks(task, limit, seed)
    study = _study(model, recipes, calibration, evaluation, store, windows)
    study._pipeline.exams(tasks, [result._model for result in study.add(recipes)])
    _show_with_tasks(study.run(recipes).compare(), study.tasks(tasks) if tasks else None, as_json)


@app.command()
def parity(
    model: Model,
    recipe: RecipeName,
    target: Target = "xnnpack",
    export: Annotated[Path | None, typer.Option(help="Check this export folder, in place of a new export.")] = None,
    task: TaskNames = None,
    limit: Limit = None,
    seed: Seed = 0,
    tokens: Annotated[int | None, typer.Option(help="Score so many.  [default: all, or 256 on the emulator]")] = None,
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    runners: Runners = None,
    serial: Serial = None,
    host: Host = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    windows: Windows = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Score float, prepare, convert and device, and say where quality went."""
    from workbench.export import Export

    recipes, tasks = _recipes([recipe], max_mb), _tasks(task, limit, seed)
    phone = _phone(runners, serial, host, target)
    options: dict[str, Any] = {"context": context, "prefill": prefill, "soc": soc}
    study = _study(model, recipes, calibration, evaluation, store, windows, target)
    (result,) = study.add(recipes)
    study._pipeline.exams(tasks, [result._model])
    files = Export(export, store=store) if export else None
    if phone and not files:
        files, options = result.export(target, **options), {}
    files = files and files.on(phone)
    checked = result.parity(files or target, tokens=tokens, **options)
    if tasks and not (files or checked.rows[-1].get("unavailable")):
        files = result.export(target, **options)
    _show_with_tasks(checked, result.tasks(tasks, files) if tasks else None, as_json)


@app.command()
def diagnose(
    model: Model,
    recipe: RecipeName,
    stage: Annotated[str, typer.Option(help="prepare, convert, or a target for its device stage.")] = "convert",
    against: Annotated[str | None, typer.Option(help="An earlier stage.  [default: float]")] = None,
    export: Annotated[Path | None, typer.Option(help="Diagnose this export folder, in place of --stage.")] = None,
    suggest: Annotated[Path | None, typer.Option(help="Write the suggested recipe to this TOML file.")] = None,
    context: Annotated[int | None, typer.Option(help="How far to follow KL by position.  [default: 2048]")] = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank the layers by what quantizing each one costs, and suggest a recipe."""
    from workbench.export import Export

    recipes = _recipes([recipe], max_mb)
    (result,) = _study(model, recipes, calibration, evaluation, store).add(recipes)
    found = result.diagnose(Export(export, store=store) if export else stage, against, context=context)
    _show(found, found.rows, as_json)
    if suggest and found.suggestion:
        found.suggestion.save(suggest)
        print(f"Wrote {suggest}. Run it with --recipe.", file=sys.stderr)
    elif suggest:
        print(f"There is no recipe to suggest, so {suggest} was not written.", file=sys.stderr)


@app.command()
def bench(
    models: Annotated[str, typer.Argument(help="Hub ids or folders, with commas between them.")],
    recipe: Annotated[list[str], typer.Option(help="A preset or a recipe file. Repeat it for each recipe.")],
    target: Annotated[list[str] | None, typer.Option(help="Repeat it for each backend.  [default: xnnpack]")] = None,
    baseline: Annotated[Path | None, typer.Option(help="An earlier run's rows, from --out or --json.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the rows here, and ExecuTorch's records beside them.")] = None,
    speed_tolerance: Annotated[float, typer.Option(help="The share of its speed that a program may lose.")] = 0.15,
    context: Context = None,
    prefill: Prefill = None,
    runners: Runners = None,
    serial: Serial = None,
    host: Host = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    windows: Annotated[int | None, typer.Option(help="How many windows of text to score.  [default: 8]")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Export, score and time every combination. Exits with 1 if one fails, or is worse than the baseline."""
    from workbench import benchmark
    from workbench.data.text import Text

    found = benchmark.bench(
        [name.strip() for name in models.split(",") if name.strip()],
        _recipes(recipe, max_mb),
        target or "xnnpack",
        context=context,
        prefill=prefill,
        phone=_phone(runners, serial, host, *target or []),
        baseline=baseline,
        speed_tolerance=speed_tolerance,
        out=out,
        calibration=calibration,
        evaluation=Text(evaluation, windows=windows),
        store=store,
    )
    _show(found, found.rows, as_json)
    if not found.passed:
        if as_json:
            print(found, file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def export(
    model: Model,
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="A new or empty folder, or an earlier export to replace.")],
    target: Target = "xnnpack",
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    shards: Annotated[int | None, typer.Option(help="Qualcomm's shards.  [default: one for each 256 MB]")] = None,
    share_weights: Annotated[bool, typer.Option(help="Halve a Qualcomm file. Only a phone can run it then.")] = False,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a program, with its tokenizer and manifest."""
    recipes = _recipes([recipe], max_mb)
    (result,) = _study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    options = {"soc": soc, "shards": shards, "share_weights": share_weights or None}
    exported = result.export(target, out, context=context, prefill=prefill, **options)
    _show(exported, [exported.row() | {"folder": str(out)}], as_json)


@app.command()
def profile(
    model: Model,
    recipe: RecipeName,
    target: Target = "xnnpack",
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    runners: Runners = None,
    serial: Serial = None,
    host: Host = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "builtin",
    evaluation: Evaluation = "builtin",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Time the exported program, on this machine or on a phone."""
    from workbench.runtimes.launch import cannot_time
    from workbench.targets import find_target

    recipes, phone = _recipes([recipe], max_mb), _phone(runners, serial, host, target)
    if not phone and (why := cannot_time(find_target(target))):
        raise UserError(why)
    (result,) = _study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    measured = result.export(target, context=context, prefill=prefill, soc=soc).on(phone).profile(again=True)
    _show(measured, measured.rows, as_json)


@app.command()
def report(
    study: Annotated[Path, typer.Argument(help="A study file, in TOML.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Run a study file, and write a self-contained HTML page, with its notebook, CSV and JSON beside it."""
    from workbench.report import write_report

    comparison = write_report(study, out, store).compare()
    _show(f"{comparison}\n\nWrote {out}, and its notebook, CSV and JSON.", comparison.rows, as_json)


@app.command()
def logs(
    files: Annotated[list[Path], typer.Argument(help="Output of ExecuTorch's LLM runners, or - for standard input.")],
    as_json: Json = False,
) -> None:
    """Read speed and memory from runner logs, and set the last against the first."""
    from workbench.logs import read_logs

    found = read_logs(*(f"{sys.stdin.buffer.read().decode(errors='replace')}\n" if str(f) == "-" else f for f in files))
    _show(found, found.rows, as_json)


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


def _phone(runners: Path | None, serial: str | None, host: str | None, *targets: str) -> "Phone | None":
    from workbench.runtimes.phone import connect

    if not runners and (serial or host):
        raise UserError("A phone needs ExecuTorch's runners, built for Android. Name their folder with --runners.")
    return connect(runners, serial, host, targets) if runners else None


def _tasks(names: list[str] | None, limit: int | None, seed: int) -> list["Task"]:
    from workbench.data.tasks import as_tasks

    if limit is not None and not names:
        raise UserError("--limit is for --task. Add one, or use --windows for the evaluation text.")
    return as_tasks(names, limit, seed) if names else []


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
    from workbench.values import to_json

    print(to_json(rows) if as_json else view)


def _show_with_tasks(view: "Rows", accuracy: "Accuracy | None", as_json: bool) -> None:
    _show(
        f"{view}\n\n{accuracy}" if accuracy else view,
        accuracy.merged_into(view.rows) if accuracy else view.rows,
        as_json,
    )


def main() -> None:
    try:
        app()
    except (WorkbenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
