"""The content-addressed store: each result is computed once, and is read only if it is whole.

An entry is the folder `v1/KIND/KEY`. Its record has a checksum for each file, and the model and recipe that it is for.
"""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors.numpy import load_file, save_file

from workbench.base import entries
from workbench.base.errors import UserError
from workbench.base.files import Stamp, check_link, naming_a_full_disk, stamp, user_path
from workbench.base.keys import check_code_is_unchanged, digest

FORMAT = "v1"
Arrays = dict[str, np.ndarray]


class ReadOnlyStore(UserError):
    """What it holds can still be read."""


class Store:
    def __init__(self, root: str | Path | None = None, *, create: bool = True) -> None:
        root = root or os.environ.get("WORKBENCH_STORE") or user_cache_path("quant-workbench")
        self.root = user_path(root).resolve()
        self._labels: dict[str, str] = {}
        self._inputs: dict[Path, Stamp] = {}
        check_link(self.root / FORMAT)
        try:
            if create:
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
        if not entries.is_whole(entry := self.path(kind, key)):
            return False
        with suppress(OSError):  # another user's, or a read-only store
            os.utime(entry)
        return True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns the system's refusal to write here into a message with the remedy."""
        try:
            with naming_a_full_disk(self.root):
                yield
        except OSError as error:
            is_here = Path(str(error.filename)).is_relative_to(self.root)
            if not (is_here and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)):
                raise
            raise ReadOnlyStore(
                f"The store at {self.root} is read-only ({error.strerror}), and this needs to write to it. "
                "Make it writable, or name another with --store, store= or WORKBENCH_STORE."
            ) from None

    @contextmanager
    def locked(self, kind: str, key: str, timeout: float = -1) -> Iterator[None]:
        check_link(lock := entries.lock_of(self.path(kind, key)))
        with self.writing(), FileLock(lock, timeout):
            yield

    def folder(self, kind: str, key: str, write: Callable[[Path], object], *, again: bool = False) -> Path:
        """The entry's folder. If it is missing, `write` fills an empty folder, which then takes its place."""
        entry, unfinished = self.path(kind, key), self.path(kind, key + entries.UNFINISHED)
        if not again and self.has(kind, key):
            return entry
        with self.locked(kind, key):
            if not self.has(kind, key):
                self.discard(kind, key)
            elif not again:
                return entry
            if entry.is_symlink() or entry.is_file():
                raise UserError(f"The store did not write {entry}, and needs that name for a result. Move it away.")
            check_code_is_unchanged()
            entries.remove(unfinished)  # left by a process that was killed
            try:
                unfinished.mkdir()
                write(unfinished)
                self.check_inputs()
                entries.write_record(unfinished, self._labels)
                entries.move_into_place(unfinished, entry)
            finally:
                entries.remove(unfinished)
        return entry

    def discard(self, kind: str, key: str) -> None:
        """It needs no lock, since an entry stops being whole with its first file."""
        with suppress(OSError):  # a read-only store keeps it
            entries.remove(self.path(kind, key))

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

        if identity := entries.file_identity(path):
            with suppress(ReadOnlyStore):
                return str(self.json("hashes", digest(str(path.resolve()), identity), read))
        return read()
