"""One entry of the store on the disk: its record, whether it is whole, and which of its files the store wrote.

A store can share a folder with a user's files, so a name that looks like a key is never a reason to remove anything.
"""

import hashlib
import json
import os
import re
import shutil
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

RECORD, UNFINISHED = ".entry.json", ".workbench-partial"
# For an entry whose record is damaged, or which is older than records.
_USUAL_FILES = {RECORD, "value.json", "history.json", "arrays.safetensors", "tensors.safetensors"}
_USUAL_FILES |= {"model.pte", "model.ptd", "manifest.json", "tokenizer.json"}


def files_in(folder: Path) -> dict[str, Path]:
    """Files and links, by their names within the folder. Links are not followed, since they lead out of the store."""
    paths = [Path(root, name) for root, folders, files in os.walk(folder) for name in (*folders, *files)]
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_symlink() or path.is_file()}


def lock_of(entry: Path) -> Path:
    return entry.with_suffix(".lock")


def write_record(entry: Path, labels: dict[str, str]) -> None:
    found = files_in(entry)
    files = {name: _checksum(file) for name, file in found.items() if file.is_file()}
    (entry / RECORD).write_text(json.dumps(labels | {"files": files, "links": sorted(found.keys() - files.keys())}))
    for name in (name for name in files if not found[name].is_symlink()):
        mode = found[name].stat().st_mode  # safetensors ignores the umask, which would keep a shared store private
        found[name].chmod(mode | (entry / RECORD).stat().st_mode)


def read_record(entry: Path) -> dict[str, Any]:
    """Empty unless it is one of ours."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads((entry / RECORD).read_bytes())
        if all(re.fullmatch("[0-9a-f]{16}", checksum) for checksum in record["files"].values()):
            return dict(record)
    return {}


def is_whole(entry: Path) -> bool:
    try:
        return all(_checksum(entry / name) == wanted for name, wanted in read_record(entry)["files"].items())
    except (OSError, ValueError, KeyError):
        return False


def own_files(entry: Path) -> list[Path] | None:
    """What the store wrote there, with the record last. None if the folder is not the store's."""
    if entry.is_symlink() or not entry.is_dir():
        return None
    found = files_in(entry)
    if entry.suffix == UNFINISHED:
        return list(found.values())
    if record := read_record(entry):
        names = {*record["files"], *record.get("links", ()), RECORD}
    else:  # the store takes a lock before it writes, and the lock's file stays
        names = _USUAL_FILES if lock_of(entry).is_file() else set()
    return [found[name] for name in sorted(names & found.keys(), key=RECORD.__eq__)] or None


def remove(entry: Path) -> None:
    """Anything else in the folder stays, and so does the folder then."""
    files = own_files(entry) or []
    if entry.suffix == UNFINISHED:
        shutil.rmtree(entry, ignore_errors=True)
    for file in files:
        file.unlink(missing_ok=True)
        for folder in file.relative_to(entry).parents:
            with suppress(OSError):
                (entry / folder).rmdir()


def move_into_place(finished: Path, entry: Path) -> None:
    """Into a folder that exists it goes file by file, so that other files stay and a reader never finds it missing."""
    if not entry.exists():
        finished.rename(entry)
        return
    for name, file in sorted(files_in(finished).items(), key=lambda named: named[0] == RECORD):
        (entry / name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(entry / name)


def file_identity(path: Path) -> tuple[int, ...] | None:
    """None where it is no guide: timestamps are coarse, so a file written just now could change under the same one."""
    stat = path.stat()
    is_settled = stat.st_size >= 2**20 and time.time() - stat.st_ctime > 2
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if is_settled else None


def _checksum(path: Path) -> str:
    """Each process reads a large file once."""
    return _read_checksum(path, file_identity(path) or object())


@lru_cache(2**14)
def _read_checksum(path: Path, identity: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
