"""The content-addressed store: each result is computed once, and is read only if it is whole.

An entry is the folder `v1/KIND/KEY`. Its record has a checksum for each file, and the model and recipe that it is for.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors.numpy import load_file, save_file

from workbench.base.errors import UserError
from workbench.base.files import Stamp, naming_a_full_disk, stamp, user_path
from workbench.base.keys import check_code_is_unchanged, digest

FORMAT, RECORD = "v1", ".entry.json"
Arrays = dict[str, np.ndarray]


class Store:
    def __init__(self, root: str | Path | None = None) -> None:
        root = root or os.environ.get("WORKBENCH_STORE") or user_cache_path("quant-workbench")
        self.root = user_path(root).resolve()
        self._labels: dict[str, str] = {}
        self._inputs: dict[Path, Stamp] = {}
        try:
            (self.root / FORMAT).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot keep a store at {self.root}: {error.strerror}. Choose another folder.") from None

    def serving(self, inputs: Iterable[Path] = (), **labels: str) -> Self:
        """The same store, for keys that were made from these files as they are now. Listings show the labels."""
        narrowed = copy(self)
        narrowed._inputs = {file.absolute(): stamp(file) for file in inputs} | self._inputs
        narrowed._labels = self._labels | labels
        return narrowed

    def reads(self, file: Path) -> bool:
        """Whether that is one of the inputs, by any name."""
        return file.exists() and any(each.exists() and each.samefile(file) for each in self._inputs)

    def check_inputs(self) -> None:
        for file in (file for file, before in self._inputs.items() if stamp(file) != before):
            raise UserError(f"{file} changed after this study opened it. Create the study again.")

    def path(self, kind: str, key: str) -> Path:
        return self.root / FORMAT / kind / key

    def has(self, kind: str, key: str) -> bool:
        """A damaged entry counts as missing. Asking counts as a use."""
        self.check_inputs()
        if not is_whole(entry := self.path(kind, key)):
            return False
        with suppress(OSError):  # another user's, or a read-only store
            os.utime(entry)
        return True

    @contextmanager
    def locked(self, kind: str, key: str, timeout: float = -1) -> Iterator[None]:
        with naming_a_full_disk(self.root), FileLock(self.path(kind, f"{key}.lock"), timeout):
            yield

    def folder(self, kind: str, key: str, write: Callable[[Path], object], *, again: bool = False) -> Path:
        """The entry's folder. If it is missing, `write` fills an empty folder, which then takes its place."""
        entry, partial = self.path(kind, key), self.path(kind, f"{key}.partial")
        if not again and self.has(kind, key):
            return entry
        with self.locked(kind, key):
            if not (is_there := self.has(kind, key)):
                self.discard(kind, key)
            elif not again:
                return entry
            check_code_is_unchanged()
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            try:
                write(partial)
                self.check_inputs()
                files = {file.relative_to(partial).as_posix(): _checksum(file) for file in files_in(partial)}
                (partial / RECORD).write_text(json.dumps(self._labels | {"files": files}))
                if is_there:  # file by file, so that a reader never finds it missing
                    for name in (*files, RECORD):
                        (partial / name).replace(entry / name)
                else:
                    partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return entry

    def discard(self, kind: str, key: str) -> None:
        """It needs no lock, since an entry stops being whole with its first file."""
        shutil.rmtree(self.path(kind, key), ignore_errors=True)

    def json(self, kind: str, key: str, compute: Callable[[], Any], *, again: bool = False) -> Any:
        def write(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.folder(kind, key, write, again=again) / "value.json").read_text())

    def arrays(self, kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
        def write(folder: Path) -> None:
            arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
            save_file(arrays, folder / "arrays.safetensors")

        return load_file(self.folder(kind, key, write) / "arrays.safetensors")

    def file_hash(self, path: Path) -> str:
        """The file's SHA-256. A large file is read again only when the file system says that it changed."""

        def read() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        identity = _identity(path)
        return str(self.json("hashes", digest(str(path.resolve()), identity), read)) if identity else read()


def files_in(folder: Path) -> list[Path]:
    """Without following links, which lead out of the store."""
    return [file for root, _, names in os.walk(folder) for name in names if (file := Path(root, name)).is_file()]


def read_record(entry: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((entry / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_whole(entry: Path) -> bool:
    try:
        return all(_checksum(entry / name) == wanted for name, wanted in read_record(entry)["files"].items())
    except (OSError, ValueError, KeyError):
        return False


def _identity(path: Path) -> tuple[int, ...] | None:
    """None where it is no guide: timestamps are coarse, so a file written just now could change under the same one."""
    stat = path.stat()
    is_settled = stat.st_size >= 2**20 and time.time() - stat.st_ctime > 2
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if is_settled else None


def _checksum(path: Path) -> str:
    """Each process reads a large file once."""
    return _read_checksum(path, _identity(path) or object())


@lru_cache(2**14)
def _read_checksum(path: Path, identity: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
