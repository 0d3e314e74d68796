"""An export's README: the files that an app needs, the format of a prompt, and the call for each runtime."""

from __future__ import annotations

from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.base.errors import UserError
from workbench.measure.requests import Query

if TYPE_CHECKING:
    from workbench.targets.target import Target

README = "README.md"
TESTED = "The workbench's tests run this code."
_EXAMPLE = "Tell me a short story."


class Call(NamedTuple):
    runtime: str
    code: str
    checked: str  # how far it has been tried


class Example(NamedTuple):
    """A prompt as a runtime that has no chat template takes it."""

    question: str
    prompt: str
    is_chat: bool


def _as_text(text: str) -> str:
    """Indented lines are code in Markdown, so a model's template and its users' names stay text."""
    return indent("\n".join(text.strip("\n").splitlines()), "    ", lambda line: True)


def prompt_format(tokenizer: Any) -> tuple[str, Example]:
    """In words, and as an example."""
    turns = [{"role": role, "content": text} for role, text in (("user", "QUESTION"), ("assistant", "ANSWER"))]
    try:
        query = Query.of(tokenizer, _EXAMPLE)
        shown = query.is_chat and Query.of(tokenizer, [*turns, {"role": "user", "content": "NEXT QUESTION"}]).text
    except UserError:
        words = "The model's chat template rejects a simple chat. Render prompts with transformers' tokenizer."
        return words, Example(_EXAMPLE, _EXAMPLE, False)
    if not shown:
        return "The model has no chat template. It continues plain text.", Example(_EXAMPLE, _EXAMPLE, False)
    words = "The model expects chats in its template. A second question looks like this, with every line break kept:"
    return f"{words}\n\n    {shown!r}", Example(_EXAMPLE, query.text, True)


def write_readme(folder: Path, target: Target, manifest: dict[str, Any], prompts: tuple[str, Any]) -> None:
    """After a checkpoint's model card, if the folder has one. `prompts` is from `prompt_format`."""
    names = target.app_files(manifest)
    sizes = {name: (folder / name).stat().st_size / 1e6 for name in names}
    listing = "\n".join(f"{mb:9.2f} MB  {name}" for name, mb in (sizes | {"in all": sum(sizes.values())}).items())
    words, example = prompts[0], Example(*prompts[1])
    opening = f"# An export for {target.title}\n\n" + _as_text(
        f"{manifest['model']}, with the recipe {manifest['name']}"
    )
    parts = [
        (folder / README).read_text(encoding="utf-8").strip() if (folder / README).exists() else opening,
        f"## The files that an app needs\n\n{_as_text(listing)}",
        *manifest["notes"],
        f"## Prompts\n\n{words}",
        *(f"## {call.runtime}\n\n{_as_text(call.code)}\n\n{call.checked}" for call in target.calls(manifest, example)),
    ]
    (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
