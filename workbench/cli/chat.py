"""The command that holds a conversation."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workbench.base.errors import UserError
from workbench.cli.shared import Calibration, Device, Json, MaxMB, StoreFolder, open_study, read_recipes, show

if TYPE_CHECKING:
    from workbench.api.chat import Chat

_CUT_OFF = {"max_tokens": "It was cut off at --max-tokens.", "context": "The context is full. Type /reset."}


def chat(
    model: Annotated[str, typer.Argument(help="An export's folder. With --recipe, a hub id or a model's folder.")],
    recipe: Annotated[str | None, typer.Option(help="A preset, a recipe file, or another tool's file.")] = None,
    target: Annotated[str | None, typer.Option(help="Export the recipe to this target, and talk to that.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in one answer.")] = 512,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the tokens that make up this share.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The seed of the sampling.")] = 0,
    max_mb: MaxMB = None,
    calibration: Calibration = "default",
    device: Device = "cpu",
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Talk to a model. Each line is a turn. /reset starts again, and /quit or Ctrl-D ends."""
    from workbench.api.chat import Sampling
    from workbench.api.export import Export
    from workbench.targets.folder import MANIFEST

    sampling: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = Sampling(**sampling, seed=seed).model_dump()
    if recipe:
        recipes = read_recipes([recipe], max_mb, target)
        (result,) = open_study(model, recipes, calibration, "default", store, target=target, device=device).add(recipes)
        talk = result.chat(system, result.export(target) if target else "convert", **sampling)
    elif target or max_mb or not Path(model, MANIFEST).expanduser().exists():
        raise UserError(
            f"To talk to a model, add --recipe, such as float or int8. Without it, {model} must be an export."
        )
    else:
        talk = Export(model, store=store).chat(system, **sampling)
    with talk:
        rows = list(_converse(talk, streams=not as_json))
    if as_json:
        show("", rows, as_json)


def _converse(talk: "Chat", streams: bool) -> Iterator[dict[str, Any]]:
    for line in _lines():
        if line == "/reset":
            talk.reset()
            continue
        try:
            reply = talk.send(line, stream=streams)
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            print(f"Error: {error} Or type /reset.", file=sys.stderr)
            continue
        if streams and reply.reason in _CUT_OFF:
            print(f"[{_CUT_OFF[reply.reason]}]", file=sys.stderr)
        yield {"prompt": line, "text": str(reply), "reason": reply.reason}


def _lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
            if (line := input().strip()) == "/quit":
                return
            yield from filter(None, [line])
