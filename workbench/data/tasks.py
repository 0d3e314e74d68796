"""Which task to score, and on how many of its items."""

import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from workbench.base.errors import UserError, unknown
from workbench.base.files import MAX_DATA_MB, check_size, user_path
from workbench.base.values import Location, Seed, Value
from workbench.data.text import Text

HARNESS = "lm-eval:"


class NamedTask(NamedTuple):
    layout: str
    hub: Text


NAMED_TASKS = {
    "hellaswag": NamedTask("hellaswag", Text("Rowan/hellaswag", split="validation")),
    "arc_easy": NamedTask("arc", Text("allenai/ai2_arc", subset="ARC-Easy", split="test")),
    "arc_challenge": NamedTask("arc", Text("allenai/ai2_arc", subset="ARC-Challenge", split="test")),
    "piqa": NamedTask("piqa", Text("baber/piqa", split="validation")),
    "lambada": NamedTask("lambada", Text("EleutherAI/lambada_openai", subset="default", split="test")),
    "wikitext": NamedTask(
        "wikitext", Text("EleutherAI/wikitext_document_level", subset="wikitext-2-raw-v1", split="test")
    ),
}
_ALIASES = {"lambada_openai": "lambada", "wikitext2": "wikitext"}


class Task(Value):
    """A name, a file, "name=file" for a named task from a file, or "lm-eval:" and one of its names or YAML files.

    `limit` items are drawn at random with `seed`. `shots` is the number of worked examples, for lm-eval's tasks.
    """

    source: Location
    limit: int | None = Field(default=None, ge=2)
    seed: Seed = 0
    shots: int | None = Field(default=None, ge=0)

    def __init__(self, source: str | Path | None = None, **options: Any) -> None:
        super().__init__(**({} if source is None else {"source": source}), **options)
        if self.shots and not self.in_harness:
            raise UserError(f"Only lm-eval's tasks take `shots`. Write '{HARNESS}' before the task's name.")

    @property
    def in_harness(self) -> bool:
        return self.source.startswith(HARNESS)

    def parts(self) -> tuple[str | None, Path | None]:
        """The task's name and its file, either of which may be missing."""
        if self.in_harness:
            name = self.source.removeprefix(HARNESS)
            return (None, _existing(name)) if name.lower().endswith((".yaml", ".yml")) else (name, None)
        name, _, file = self.source.partition("=")
        name = name.strip().lower().replace("-", "_")
        if (name := _ALIASES.get(name, name)) in NAMED_TASKS:
            return name, _existing(file) if file else None
        path = user_path(self.source)
        if path.suffix.lower() in (".yaml", ".yml"):
            raise UserError(f"For a task of lm-eval's, write '{HARNESS}{self.source}'.")
        if path.exists() or (not file and (path.suffix or len(path.parts) > 1)):
            return None, _existing(self.source)
        raise UserError(f"{unknown('task', name, NAMED_TASKS)} Or give a file, or '{HARNESS}' and one of its tasks.")

    def beside(self, file: Path) -> "Task":
        """A relative path starts from the folder of the file that names the task."""
        name, separator, rest = self.source.partition(":" if self.in_harness else "=")
        prefix, rest = (name + separator, rest) if rest else ("", self.source)
        path = file.parent / rest
        return self.replace(source=f"{prefix}{path.resolve()}") if path.is_file() else self

    def sample(self, available: int) -> list[int]:
        """The items to score, in order. With one seed, a larger limit keeps those of a smaller one."""
        order = list(range(available))
        random.Random(self.seed).shuffle(order)
        return sorted(order[: self.limit])


def _existing(name: str) -> Path:
    if not (path := user_path(name)).is_file():
        raise UserError(f"There is no file {name}. Check the path.")
    return check_size(path, MAX_DATA_MB)


TaskLike = Task | str | Path | Mapping[str, Any]
Tasks = TaskLike | Iterable[TaskLike]


def as_task(task: TaskLike) -> Task:
    return task if isinstance(task, Task) else Task(**task) if isinstance(task, Mapping) else Task(task)


def as_tasks(tasks: Tasks, limit: int | None = None, seed: int | None = None) -> list[Task]:
    """`limit` and `seed` apply to those that do not set their own."""
    given = {name: value for name, value in {"limit": limit, "seed": seed}.items() if value is not None}
    found = []
    for each in [tasks] if isinstance(tasks, Task | str | Path | Mapping) else tasks or ():
        task = as_task(each)
        task.parts()
        own = task.model_fields_set - ({"limit"} if task.limit is None else set())
        found.append(task.replace(**{name: value for name, value in given.items() if name not in own}))
    if not found:
        raise UserError("No task was named. Give one, such as 'hellaswag'.")
    return found
