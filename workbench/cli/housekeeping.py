"""The commands that look at inputs, this machine and the store."""

import sys
from typing import Annotated

import typer

from workbench.cli.shared import (
    Json,
    Model,
    StoreFolder,
    show,
)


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


def list_store(store: StoreFolder = None, as_json: Json = False) -> None:
    """List what the store holds, by model and recipe."""
    from workbench.api import housekeeping

    show(found := housekeeping.list_store(store), found.rows, as_json)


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
