"""The commands that export a model and time it."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.base.errors import UserError
from workbench.cli.shared import (
    Calibration,
    Context,
    Device,
    Evaluation,
    Host,
    Json,
    MaxMB,
    MinDecode,
    Model,
    Prefill,
    RecipeName,
    Runners,
    Serial,
    Soc,
    StoreFolder,
    Target,
    find_phone,
    open_study,
    read_recipe,
    read_recipes,
    show,
)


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
    min_decode_tok_s: MinDecode = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a program, with its tokenizer and manifest."""
    recipes, target = read_recipe(recipe, max_mb, target, min_decode_tok_s)
    (result,) = open_study(model, recipes, calibration, evaluation, store, target=target, device=device).add(recipes)
    options = {"soc": soc, "shards": shards, "share_weights": share_weights or None}
    options |= {"single_file": single_file or None, "own_tokenizer": own_tokenizer or None}
    exported = result.export(target, out, context=context, prefill=prefill, **options)
    show(
        exported,
        [exported.row() | {"folder": str(out), "notes": " ".join(exported.manifest["notes"]) or None}],
        as_json,
    )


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
    min_decode_tok_s: MinDecode = None,
    calibration: Calibration = "default",
    evaluation: Evaluation = "default",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Time the exported program, on this machine or on a phone."""
    from workbench.runtimes.launch import cannot_time
    from workbench.targets import find_target

    recipes, target = read_recipe(recipe, max_mb, target, min_decode_tok_s)
    phone = find_phone(runners, serial, host, target)
    if not phone and (why := cannot_time(find_target(target))):
        raise UserError(why)
    (result,) = open_study(model, recipes, calibration, evaluation, store, target=target).add(recipes)
    measured = result.export(target, context=context, prefill=prefill, soc=soc).on(phone).profile(again=True)
    show(measured, measured.rows, as_json)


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


def logs(
    files: Annotated[list[Path], typer.Argument(help="Output of ExecuTorch's LLM runners, or - for standard input.")],
    as_json: Json = False,
) -> None:
    """Read speed and memory from runner logs, and set the last against the first."""
    from workbench.api.logs import read_logs

    found = read_logs(*(f"{sys.stdin.buffer.read().decode(errors='replace')}\n" if str(f) == "-" else f for f in files))
    show(found, found.rows, as_json)
