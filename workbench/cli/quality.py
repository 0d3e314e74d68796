"""The commands that score a model."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.cli.shared import (
    Calibration,
    Context,
    Device,
    Evaluation,
    Host,
    Json,
    Limit,
    MaxMB,
    MinDecode,
    Model,
    Prefill,
    PromptSource,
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
    read_prompts,
    read_recipe,
    read_recipes,
    read_tasks,
    show,
    show_together,
)


def compare(
    model: Model,
    recipe: Annotated[
        list[str],
        typer.Option(help="A preset, a recipe file, or another tool's .gguf, .pte or checkpoint. Repeat it for each."),
    ],
    task: TaskNames = None,
    limit: Limit = None,
    seed: Seed = 0,
    prompts: PromptSource = None,
    max_mb: MaxMB = None,
    min_decode_tok_s: MinDecode = None,
    target: Annotated[str | None, typer.Option(help="Whose formats auto, thorough and fast choose among.")] = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    windows: Windows = None,
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank recipes by quality and size."""
    from workbench.api.selection import interview

    recipes, tasks = read_recipes(recipe, max_mb, target, min_decode_tok_s), read_tasks(task, limit, seed, prompts)
    study = open_study(model, recipes, calibration, evaluation, store, windows, device=device)
    results, asked = study.add(recipes), read_prompts(prompts, limit)
    study._evaluator.read_tasks(tasks, [result._model for result in results])
    if asked:
        interview(results, asked)
    compared = study.run(recipes).compare()
    show_together(compared, [study.tasks(tasks) if tasks else None, study.answers(asked) if asked else None], as_json)


def parity(
    model: Model,
    recipe: RecipeName,
    target: Target = None,
    export: Annotated[Path | None, typer.Option(help="Check this export folder, in place of a new export.")] = None,
    task: TaskNames = None,
    limit: Limit = None,
    seed: Seed = 0,
    prompts: PromptSource = None,
    tokens: Annotated[int | None, typer.Option(help="Score so many.  [default: all, or 256 on the emulator]")] = None,
    context: Context = None,
    prefill: Prefill = None,
    soc: Soc = None,
    runners: Runners = None,
    serial: Serial = None,
    host: Host = None,
    max_mb: MaxMB = None,
    min_decode_tok_s: MinDecode = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    windows: Windows = None,
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Score float, prepare, convert and device, and say where quality went."""
    from workbench.api.export import Export
    from workbench.api.selection import interview

    files = Export(export, store=store) if export else None
    (recipes, target), tasks = (
        read_recipe(recipe, max_mb, files.manifest["target"] if files else target, min_decode_tok_s),
        read_tasks(task, limit, seed, prompts),
    )
    if files and min_decode_tok_s:  # new timings would make it another recipe than the export's
        timings = {"timings": files.manifest["recipe"].get("timings", ())}
        recipes = {name: dict(each) | timings for name, each in recipes.items()}  # type: ignore[arg-type]
    phone = find_phone(runners, serial, host, target)
    options: dict[str, Any] = {"context": context, "prefill": prefill, "soc": soc}
    study = open_study(model, recipes, calibration, evaluation, store, windows, target, device=device)
    (result,) = study.add(recipes)
    study._evaluator.read_tasks(tasks, [result._model])
    if asked := read_prompts(prompts, limit):
        interview([result], asked)
    if phone and not files:
        files, options = result.export(target, **options), {}
    files = files and files.on(phone)
    checked = result.parity(files or target, tokens=tokens, **options)
    if (tasks or asked) and not (files or checked.rows[-1].get("unavailable")):
        files = result.export(target, **options)
    answers = result.answers(asked, None if checked.rows[-1].get("unavailable") else files) if asked else None
    show_together(checked, [result.tasks(tasks, files) if tasks else None, answers], as_json)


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
