"""The content-addressed store: each result is computed once, and appears whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors.numpy import load_file, save_file

from workbench.errors import UserError

FORMAT = "v1"
Arrays = dict[str, np.ndarray]


def digest(*parts: Any) -> str:
    """A key for any mix of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@cache
def version_of(*names: str) -> str:
    """A key for the code behind a result: our own modules (".model") by their source, libraries by their version."""
    versions = []
    for name in names:
        if name.startswith("."):
            path = Path(__file__).parent / name[1:].replace(".", "/")
            files = sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
            versions += [file.read_text(encoding="utf-8") for file in files]
        else:
            versions.append(metadata.version(name))
    return digest(versions)


def check_room(folder: Path, size: float, what: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{what} needs about {size / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} free. "
            "Make room, or choose another folder."
        )


class Store:
    def __init__(self, root: str | Path | None = None) -> None:
        root = root or os.environ.get("WORKBENCH_STORE") or user_cache_path("quant-workbench")
        self.root = Path(root).expanduser().resolve()
        try:
            (self.root / FORMAT).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot keep a store at {self.root}: {error.strerror}. Choose another folder.") from None

    def path(self, kind: str, key: str) -> Path:
        return self.root / FORMAT / kind / key

    def folder(self, kind: str, key: str, write: Callable[[Path], object], *, again: bool = False) -> Path:
        """The entry's folder. If it is missing, `write` fills an empty folder, which then takes its place."""
        entry = self.path(kind, key)
        if entry.exists() and not again:
            return entry
        entry.parent.mkdir(exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if again or not entry.exists():
                partial = entry.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                partial.mkdir()
                try:
                    write(partial)
                    if entry.exists():
                        for file in partial.iterdir():
                            file.replace(entry / file.name)
                    else:
                        partial.rename(entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return entry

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

        stat = path.stat()
        # Timestamps are coarse, so a file written just now could change again under the same one.
        if stat.st_size < 2**24 or time.time() - stat.st_ctime < 2:
            return read()
        identity = digest(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return str(self.json("hashes", identity, read))
