"""The options that commands share, and what they become."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.base.errors import UserError

if TYPE_CHECKING:
    from workbench.api.study import Study
    from workbench.data.prompts import Prompts
    from workbench.data.tasks import Task
    from workbench.display.accuracy import Accuracy
    from workbench.display.answers import Answers
    from workbench.display.views import Rows
    from workbench.recipes.recipe import RecipeLike
    from workbench.runtimes.adb import Phone

_TEXT = "default, builtin, wikitext2, c4, a hub data set, a txt, md, jsonl, csv or parquet file, or a folder of them."
Model = Annotated[str, typer.Argument(help="A hub id or a folder.")]
RecipeName = Annotated[str, typer.Option(help="A preset such as int4-gptq, or a recipe file.")]
_TARGETS = "xnnpack, vulkan, qnn, coreml, mlx, gguf, compressed-tensors, mlx-lm, torchao, or one that a package adds."
Target = Annotated[str | None, typer.Option(help=f"{_TARGETS}  [default: the recipe's, or xnnpack]")]
Calibration = Annotated[str, typer.Option(help=f"Text to calibrate on: {_TEXT}")]
Evaluation = Annotated[str, typer.Option(help=f"Text to score on: {_TEXT}")]
Windows = Annotated[int | None, typer.Option(help="How many windows of the evaluation text to score.  [default: 16]")]
Context = Annotated[int | None, typer.Option(help="The KV cache's length.  [default: 2048, or the model's limit]")]
Prefill = Annotated[int | None, typer.Option(help="The most tokens in one call.  [default: the context]")]
StoreFolder = Annotated[Path | None, typer.Option(help="Where results are kept.  [default: the user's cache]")]
MaxMB = Annotated[float | None, typer.Option(help="The size that auto, thorough or fast must fit, in MB of files.")]
MinDecode = Annotated[float | None, typer.Option(help="The tokens a second that those must decode, on this machine.")]
PromptSource = Annotated[
    str | None, typer.Option(help="Also compare the answers to these prompts: builtin, a file, or a hub data set.")
]
TaskNames = Annotated[
    list[str] | None,
    typer.Option(
        help="hellaswag, arc_easy, arc_challenge, piqa, lambada or wikitext; a file; NAME=FILE; or lm-eval:NAME. "
        "Repeat it for each task."
    ),
]
Limit = Annotated[int | None, typer.Option(help="How many items of each task, and prompts.  [default: all, and 50]")]
Seed = Annotated[int, typer.Option(help="The seed of that draw.")]
Soc = Annotated[str | None, typer.Option(help="The Qualcomm chip.  [default: SM8650]")]
Runners = Annotated[Path | None, typer.Option(help="Run on a phone, with the ExecuTorch runners in this folder.")]
Serial = Annotated[str | None, typer.Option(help="Which phone, as `adb devices` lists it.")]
Host = Annotated[str | None, typer.Option(help="The machine whose adb server has the phone: NAME or NAME:PORT.")]
Device = Annotated[str, typer.Option(help="Where to quantize and score: cpu, cuda or auto.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON array of rows.")]


def read_recipes(
    names: list[str], max_mb: float | None, target: str | None = None, min_decode_tok_s: float | None = None
) -> dict[str, "RecipeLike"]:
    from workbench.recipes.recipe import SIZED, within
    from workbench.targets import own_formats

    for field, limit in {"max_mb": max_mb, "min_decode_tok_s": min_decode_tok_s}.items():
        if limit is not None and not set(names) & set(SIZED):
            raise UserError(
                f"--{field.replace('_', '-')} is for --recipe auto, thorough or fast. "
                f"Add one, or write `{field}` in a recipe file."
            )
    return {name: within(name, max_mb, own_formats(target), min_decode_tok_s) for name in names}


def read_recipe(
    name: str, max_mb: float | None, target: str | None, min_decode_tok_s: float | None = None
) -> tuple[dict[str, "RecipeLike"], str]:
    """With the target to use."""
    from workbench.recipes.recipe import as_recipe
    from workbench.targets.their_files import is_their_file

    recipes = read_recipes([name], max_mb, target, min_decode_tok_s)
    return recipes, target or (not is_their_file(name) and as_recipe(recipes[name]).target) or "xnnpack"


def read_prompts(source: str | None, limit: int | None) -> "Prompts | None":
    from workbench.data.prompts import Prompts

    return None if source is None else Prompts(source, **{} if limit is None else {"limit": limit})


def find_phone(runners: Path | None, serial: str | None, host: str | None, *targets: str) -> "Phone | None":
    from workbench.runtimes.phone import connect

    if not runners and (serial or host):
        raise UserError("A phone needs ExecuTorch's runners, built for Android. Name their folder with --runners.")
    return connect(runners, serial, host, targets) if runners else None


def read_tasks(names: list[str] | None, limit: int | None, seed: int, prompts: str | None = None) -> list["Task"]:
    from workbench.data.tasks import as_tasks

    if limit is not None and not (names or prompts):
        raise UserError("--limit is for --task or --prompts. Add one, or use --windows for the evaluation text.")
    return as_tasks(names, limit, seed) if names else []


def open_study(
    model: str,
    recipes: dict[str, "RecipeLike"],
    calibration: str,
    evaluation: str,
    store: Path | None,
    windows: int | None = None,
    target: str | None = None,
    device: str = "cpu",
) -> "Study":
    from workbench.api.study import Study, check_names
    from workbench.data.text import Text

    check_names(recipes.values(), target)
    return Study(
        model, calibration=calibration, evaluation=Text(evaluation, windows=windows), store=store, device=device
    )


def show(view: object, rows: list[dict[str, Any]], as_json: bool) -> None:
    from workbench.base.values import to_json

    print(to_json(rows) if as_json else view)


def show_together(view: "Rows", others: list["Accuracy | Answers | None"], as_json: bool) -> None:
    """In JSON, the others' figures join the view's rows."""
    rows, given = view.rows, [each for each in others if each]
    for each in given:
        rows = each.merged_into(rows)
    show("" if as_json else "\n\n".join(map(str, [view, *given])), rows, as_json)
