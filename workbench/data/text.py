"""Which text to use, and how much of it."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from workbench.base.bundled import bundled
from workbench.base.errors import UserError, unknown
from workbench.base.files import MAX_DATA_MB, check_size, user_path
from workbench.base.values import Value

Role = Literal["calibration", "evaluation"]
BUILTIN, DEFAULT = "builtin", "default"  # the second adds chats for a chat model
TEXT_TYPES = (".txt", ".raw", ".md", ".markdown")
FILE_TYPES = (*TEXT_TYPES, ".jsonl", ".json", ".csv", ".tsv", ".parquet")
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def file_type(path: Path) -> str:
    """The suffix that names the format, which in "chats.jsonl.gz" is not the last."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


class NamedSet(NamedTuple):
    repository: str
    subset: str
    splits: dict[Role, str]


NAMED_SETS = {
    "wikitext2": NamedSet(
        "Salesforce/wikitext",
        "wikitext-2-raw-v1",
        {"calibration": "train", "evaluation": "test"},
    ),
    "c4": NamedSet("allenai/c4", "en", {"calibration": "train", "evaluation": "validation"}),
}


class Text(Value):
    """Text from "default", "builtin", "wikitext2", "c4", a hub data set, a file or a folder.

    It is cut into `windows` runs of `length` tokens.
    By default there are 32 windows for calibration and 16 for evaluation, of 512 tokens. They are evenly spaced, or
    with a `seed`, drawn at random.
    """

    source: str = Field(default=DEFAULT, min_length=1)  # or it would name the current folder
    windows: int | None = Field(default=None, ge=2)
    length: int | None = Field(default=None, ge=16)
    column: str | None = None
    subset: str | None = None
    split: str | None = None
    seed: int | None = Field(default=None, ge=0)

    def __init__(self, source: str | Path = DEFAULT, **options: Any) -> None:
        super().__init__(source=str(source), **options)

    def file(self, role: Role) -> Path | None:
        """The local file, or None for a folder or a hub data set."""
        if self.source in (BUILTIN, DEFAULT):
            path = bundled(f"data/corpus/{self.split or role}.jsonl")
            if not path.exists():
                raise unknown("split", str(self.split), ["calibration", "validation", "evaluation"])
            return path
        path = user_path(self.source)
        if self.source in NAMED_SETS or (path.is_dir() and any(path.iterdir())):
            return None
        if path.is_file():
            if file_type(path) not in FILE_TYPES:
                raise UserError(f"Cannot tell the format of {path}. Give it one of: {', '.join(FILE_TYPES)}.")
            return check_size(path, MAX_DATA_MB)
        if path.is_dir():
            raise UserError(f"The folder {self.source} is empty. Put the text's files there.")
        if file_type(path) in FILE_TYPES or self.source.count("/") > 1 or self.source.startswith((".", "/", "~")):
            raise UserError(f"There is no file {self.source}. Check the path.")
        if "/" not in self.source:
            error = unknown("text", self.source, [DEFAULT, BUILTIN, *NAMED_SETS])
            raise UserError(f"{error} Or give a file, or a hub data set as 'owner/name'.")
        return None

    def files(self, role: Role) -> list[Path]:
        """The local file, or those of a folder."""
        file, folder = self.file(role), user_path(self.source)
        return [file] if file else sorted(filter(Path.is_file, folder.rglob("*"))) if folder.is_dir() else []

    def name(self, role: Role) -> str:
        if self.source in (BUILTIN, DEFAULT):
            return f"built-in corpus (model-written), {self.split or role} split"
        split = self.split or (NAMED_SETS[self.source].splits[role] if self.source in NAMED_SETS else None)
        is_local = user_path(self.source).exists()
        return ", ".join(filter(None, [Path(self.source).name if is_local else self.source, self.subset, split]))


TextLike = Text | str | Path


def as_text(text: TextLike) -> Text:
    return text if isinstance(text, Text) else Text(text)
