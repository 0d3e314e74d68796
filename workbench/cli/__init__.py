"""The command line. Commands import what they need, so that --help is instant."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.base import __version__
from workbench.base.errors import UserError, WorkbenchError
from workbench.base.interrupts import stopping_on_interrupt
from workbench.cli.shared import (
    Calibration,
    Context,
    Device,
    Evaluation,
    Host,
    Json,
    Limit,
    MaxMB,
    Model,
    Prefill,
    RecipeName,
    Runners,
    Seed,
    Serial,
    Soc,
    StoreFolder,
    Target,
    TaskNames,
    Windows,
    find_phone,
    open_study,
    read_recipe,
    read_recipes,
    read_tasks,
    show,
    show_with_tasks,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def compare(
    model: Model,
    recipe: Annotated[
        list[str],
        typer.Option(help="A preset, a recipe file, or another tool's .gguf, .pte or checkpoint. Repeat it for each."),
    ],
    task: TaskNames = None,
    limit: Limit = None,
    seed: Seed = 0,
    max_mb: MaxMB = None,
    target: Annotated[str | None, typer.Option(help="Whose formats auto and thorough choose among.")] = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    windows: Windows = None,
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank recipes by quality and size."""
    recipes, tasks = read_recipes(recipe, max_mb, target), read_tasks(task, limit, seed)
    study = open_study(model, recipes, calibration, evaluation, store, windows, device=device)
    study._evaluator.read_tasks(tasks, [result._model for result in study.add(recipes)])
    show_with_tasks(study.run(recipes).compare(), study.tasks(tasks) if tasks else None, as_json)


@app.command()
def parity(
    model: Model,
    recipe: RecipeName,
    target: Target = None,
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
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    windows: Windows = None,
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Score float, prepare, convert and device, and say where quality went."""
    from workbench.api.export import Export

    files = Export(export, store=store) if export else None
    (recipes, target), tasks = (
        read_recipe(recipe, max_mb, files.manifest["target"] if files else target),
        read_tasks(task, limit, seed),
    )
    phone = find_phone(runners, serial, host, target)
    options: dict[str, Any] = {"context": context, "prefill": prefill, "soc": soc}
    study = open_study(model, recipes, calibration, evaluation, store, windows, target, device=device)
    (result,) = study.add(recipes)
    study._evaluator.read_tasks(tasks, [result._model])
    if phone and not files:
        files, options = result.export(target, **options), {}
    files = files and files.on(phone)
    checked = result.parity(files or target, tokens=tokens, **options)
    if tasks and not (files or checked.rows[-1].get("unavailable")):
        files = result.export(target, **options)
    show_with_tasks(checked, result.tasks(tasks, files) if tasks else None, as_json)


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
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank the layers by what quantizing each one costs, and suggest a recipe."""
    from workbench.api.export import Export

    recipes = read_recipes([recipe], max_mb)
    (result,) = open_study(model, recipes, calibration, evaluation, store, device=device).add(recipes)
    found = result.diagnose(Export(export, store=store) if export else stage, against, context=context)
    show(found, found.rows, as_json)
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
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    windows: Annotated[int | None, typer.Option(help="How many windows of text to score.  [default: 8]")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Export, score and time every combination. Exits with 1 if one fails, or is worse than the baseline."""
    from workbench.api import benchmark
    from workbench.data.text import Text

    found = benchmark.bench(
        [name.strip() for name in models.split(",") if name.strip()],
        read_recipes(recipe, max_mb, target[0] if target and len(target) == 1 else None),
        target or "xnnpack",
        context=context,
        prefill=prefill,
        phone=find_phone(runners, serial, host, *target or []),
        baseline=baseline,
        speed_tolerance=speed_tolerance,
        out=out,
        calibration=calibration,
        evaluation=Text(evaluation, windows=windows),
        store=store,
    )
    show(found, found.rows, as_json)
    if not found.passed:
        if as_json:
            print(found, file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def export(
    model: Model,
    recipe: RecipeName,
    out: Annotated[Path, typer.Option(help="A new or empty folder, or an earlier export to replace.")],
    target: Target = None,
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    shards: Annotated[int | None, typer.Option(help="Qualcomm's shards.  [default: one for each 256 MB]")] = None,
    share_weights: Annotated[bool, typer.Option(help="Halve a Qualcomm file. Only a phone can run it then.")] = False,
    single_file: Annotated[bool, typer.Option(help="Put XNNPACK's weights in the program, as iOS needs.")] = False,
    own_tokenizer: Annotated[bool, typer.Option(help="The app does not use ExecuTorch's tokenizer.")] = False,
    max_mb: MaxMB = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a program, with its tokenizer and manifest."""
    recipes, target = read_recipe(recipe, max_mb, target)
    (result,) = open_study(model, recipes, calibration, evaluation, store, target=target, device=device).add(recipes)
    options = {"soc": soc, "shards": shards, "share_weights": share_weights or None}
    options |= {"single_file": single_file or None, "own_tokenizer": own_tokenizer or None}
    exported = result.export(target, out, context=context, prefill=prefill, **options)
    show(
        exported,
        [exported.row() | {"folder": str(out), "notes": " ".join(exported.manifest["notes"]) or None}],
        as_json,
    )


@app.command()
def profile(
    model: Model,
    recipe: RecipeName,
    target: Target = None,
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    runners: Runners = None,
    serial: Serial = None,
    host: Host = None,
    max_mb: MaxMB = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Time the exported program, on this machine or on a phone."""
    from workbench.runtimes.launch import cannot_time
    from workbench.targets import find_target

    recipes, target = read_recipe(recipe, max_mb, target)
    phone = find_phone(runners, serial, host, target)
    if not phone and (why := cannot_time(find_target(target))):
        raise UserError(why)
    (result,) = open_study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    measured = result.export(target, context=context, prefill=prefill, soc=soc).on(phone).profile(again=True)
    show(measured, measured.rows, as_json)


@app.command()
def report(
    study: Annotated[Path, typer.Argument(help="A study file, in TOML.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Run a study file, and write a self-contained HTML page, with its notebook, CSV and JSON beside it."""
    from workbench.api.report import write_report

    comparison = write_report(study, out, store).compare()
    show(f"{comparison}\n\nWrote {out}, and its notebook, CSV and JSON.", comparison.rows, as_json)


@app.command()
def serve_bench(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.  [default: those of --tests]")] = None,
    recipe: Annotated[list[str] | None, typer.Option(help="Timed beside float. Repeat it for each recipe.")] = None,
    tests: Annotated[list[Path] | None, typer.Option(help="A file of test definitions. Repeat it for each.")] = None,
    only: Annotated[str, typer.Option(help="Run the tests whose names match this pattern.")] = "*",
    batch_size: Annotated[list[int] | None, typer.Option(help="Repeat it for each.  [default: 1, 8]")] = None,
    rate: Annotated[list[float] | None, typer.Option(help="Requests per second.  [default: 1, inf]")] = None,
    input_tokens: int = 128,
    output_tokens: int = 32,
    prompts: int = 16,
    engine: Annotated[str, typer.Option(help="vllm or transformers.  [default: vllm, if installed]")] = "auto",
    calibration: Calibration = "default",
    device: Annotated[str, typer.Option(help="Where to quantize. Timing is on a GPU if there is one.")] = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Time latency, throughput and serving. Exits with 1 if a test fails."""
    from workbench.api import servers

    settings: dict[str, Any] = {"tests": tests or [], "only": only, "engine": engine, "prompts": prompts}
    settings |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    settings |= {name: value for name, value in (("batch_sizes", batch_size), ("rates", rate)) if value}
    if recipe and not model:
        raise UserError("--recipe needs a model to quantize. Name one.")
    if model and recipe:
        study = open_study(model, recipes := read_recipes(recipe, None), calibration, "default", store, device=device)
        study.add(recipes)
        found = study.serve_bench(**settings)
    else:
        found = servers.serve_bench({model: model} if model else None, **settings)
    show(found, found.rows, as_json)
    if not found.passed:
        raise typer.Exit(1)


@app.command()
def logs(
    files: Annotated[list[Path], typer.Argument(help="Output of ExecuTorch's LLM runners, or - for standard input.")],
    as_json: Json = False,
) -> None:
    """Read speed and memory from runner logs, and set the last against the first."""
    from workbench.api.logs import read_logs

    found = read_logs(*(f"{sys.stdin.buffer.read().decode(errors='replace')}\n" if str(f) == "-" else f for f in files))
    show(found, found.rows, as_json)


@app.command()
def preview(
    model: Model,
    source: Annotated[str, typer.Argument(help="A file, a folder, or the name of a text or a task.")],
    task: Annotated[bool, typer.Option("--task", help="Read it as a task's questions.")] = False,
    column: Annotated[str | None, typer.Option(help="The column that holds the text.  [default: by its name]")] = None,
    split: Annotated[
        str | None, typer.Option(help="Of a hub data set, or a folder like one.  [default: train]")
    ] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Show what the model will see of a text or a task, and what fine-tuning would learn."""
    from workbench.api.preview import preview

    found = preview(model, source, task, column=column, split=split, store=store)
    show(found, found.rows, as_json)
    if as_json and found.notes:
        print("\n".join(found.notes), file=sys.stderr)


@app.command()
def check(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Say what can run here, and whether our decoder matches transformers on a model."""
    from workbench.api.check import run_checks
    from workbench.display.blocks import Table

    rows = run_checks(model, store)
    table = Table(
        [{"Check": row["check"], "OK": "yes" if row["ok"] else "no", "Detail": row["detail"]} for row in rows]
    )
    show(table.text(), rows, as_json)
    if model and not rows[-1]["ok"]:
        raise typer.Exit(1)


@app.command("store")
def list_store(store: StoreFolder = None, as_json: Json = False) -> None:
    """List what the store holds, by model and recipe."""
    from workbench.api import housekeeping

    show(found := housekeeping.list_store(store), found.rows, as_json)


@app.command()
def prune(
    model: Annotated[str | None, typer.Option(help="Only this model's, as `workbench store` names it.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Only this recipe's.")] = None,
    unused_days: Annotated[float | None, typer.Option(help="Only what has not been used for so long.")] = None,
    max_mb: Annotated[float | None, typer.Option(help="The longest unused first, until the store is so small.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Remove results from the store. With no option, only what killed runs left half-written."""
    from workbench.api.housekeeping import prune_store

    removed = prune_store(store, model=model, recipe=recipe, unused_days=unused_days, max_mb=max_mb)
    show(removed, removed.rows, as_json)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"workbench {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Quantize a language model, compare the recipes, and export and check the winner."""


def main() -> None:
    try:
        with stopping_on_interrupt():
            app()
    except (WorkbenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
