"""Users' files: how large they may be, whether they have changed, and writing them whole or not at all."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from workbench.base.errors import UserError

Stamp = tuple[int, int] | None
STAGING = ".workbench-partial-"
_STAGING_NAME = re.compile(rf"{re.escape(STAGING)}(\d{{1,9}})-[0-9a-f]{{32}}")  # with its process's id
MAX_DATA_MB, MAX_SETTINGS_MB = 2000, 200  # text and tasks; JSON, TOML and logs
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def user_path(name: str | Path) -> Path:
    """As in a shell, "~models" stays as it is if there is no such user. pathlib would raise an error."""
    return check_link(Path(os.path.expanduser(name)))  # noqa: PTH111


def check_link(path: Path) -> Path:
    """Refuse a path that is a broken link, or leads through one. It would pass for a name that is free or misspelt."""
    for link in filter(os.path.islink, (path, *path.parents)):
        try:
            link.stat()
        except OSError as error:
            causes = {errno.ENOENT: "does not exist", errno.ELOOP: "leads round in a loop"}
            cause = causes.get(error.errno or 0, f"cannot be reached ({error.strerror})")
            raise UserError(f"{link} is a link to {link.readlink()}, which {cause}. Mend or remove the link.") from None
    return path


def without_folder(name: str) -> str:
    """A name for files that travel. It may be a path, which would tell of the user's machine."""
    path = Path(name)
    return path.name if path.is_absolute() or name.startswith(("~", "..")) else name


def stamp(path: Path) -> Stamp:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def check_size(path: Path, limit_mb: int) -> Path:
    if (size := (stamp(check_link(path)) or (0, 0))[0] / 1e6) > limit_mb:
        raise UserError(f"{path} has {size:,.0f} MB, and the limit for such a file is {limit_mb:,}. Use a part of it.")
    return path


def check_room(folder: Path, size: float, what: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{what} needs about {size / 1e6:,.0f} MB in {folder}, which has {free / 1e6:,.0f} free. "
            "Make room, or choose another folder."
        )


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """safetensors and child processes pass on only the system's words."""
    try:
        yield
    except Exception as error:
        if not (cause := next((each for each in _NO_ROOM if each in str(error)), None)) or isinstance(error, UserError):
            raise
        raise UserError(
            f"Cannot write to {folder}: {cause}. Make room, as with `workbench prune`, and run it again to resume."
        ) from None


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder from which files can be renamed into `folder`. Those of killed processes are removed."""
    with naming_a_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for left in folder.iterdir():
            if (named := _STAGING_NAME.fullmatch(left.name)) and not psutil.pid_exists(int(named[1])):
                shutil.rmtree(left, ignore_errors=True)
        scratch = folder / f"{STAGING}{os.getpid()}-{uuid.uuid4().hex}"
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def replace_files(texts: Mapping[Path, str]) -> None:
    """All are written before any is replaced, so that a full disk leaves the earlier ones as they were."""
    texts = {check_link(path).resolve(): text for path, text in texts.items()}  # a user's link stays a link
    with ExitStack() as stack:
        staged = {path: stack.enter_context(staging(path.parent)) / path.name for path in texts}
        for path, text in texts.items():
            staged[path].write_text(text, encoding="utf-8", newline="")
        for path in texts:
            staged[path].replace(path)


def check_writable(folder: Path) -> None:
    """Before the work whose result is to go there. The folder need not exist yet."""
    existing = next(filter(os.path.exists, (check_link(folder), *folder.absolute().parents)))
    if not existing.is_dir():
        raise UserError(f"{existing} is a file. Name a folder there.")
    if not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not writable. Choose another folder.")


def check_new_folder(folder: Path) -> None:
    check_writable(check_link(folder).parent)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose a new or empty folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which then takes the name."""
    with staging(folder.resolve().parent) as scratch:
        (filled := scratch / "new").mkdir()
        yield filled
        filled.replace(folder.resolve())
