"""An export folder: the program, its weights, the tokenizer and a manifest."""

import json
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, first_line
from workbench.base.files import STAGING, check_room, check_writable, staging
from workbench.base.keys import MODEL_CODE, digest, version_of
from workbench.base.store import FORMAT, Store
from workbench.base.values import check_record

PROGRAM, WEIGHTS, TOKENIZER, MANIFEST = "model.pte", "model.ptd", "tokenizer.json", "manifest.json"
GGUF_FILE = "model.gguf"
THEIR_FILES = "their_files"  # in the manifest that stands for another tool's files: their paths
MANIFEST_FORMAT = "quant-workbench export 1"
_FIELDS: dict[str, Any] = {"model": str, "name": str, "recipe": dict, "calibration": str | None, "target": str}
_FIELDS |= {"vocabulary": int, "context": int, "prefill": int, "eos_ids": list, "files": list, "cpu_operators": dict}
_OPENED_FIRST = PROGRAM, GGUF_FILE, "config.json"
_TRIES = 20


def lowering_version() -> str:
    return version_of(*MODEL_CODE, ".targets", *libraries())


def libraries() -> list[str]:
    return ["torch", "torchao", *(["executorch"] if find_spec("executorch") else [])]


def model_files(folder: Path) -> list[Path]:
    """The program and the weights, without the tokenizer."""
    if listed := (manifest := read_manifest(folder)).get("model_files") or manifest.get(THEIR_FILES):
        return [folder / name for name in listed]
    patterns = PROGRAM, WEIGHTS, GGUF_FILE, "model-*.safetensors", "config.json"
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def program_files(folder: Path) -> tuple[Path, Path | None]:
    """An ExecuTorch program, and its weights unless it holds them."""
    if theirs := (manifest := read_manifest(folder)).get(THEIR_FILES):
        return Path(theirs[0]), Path(theirs[1]) if theirs[1:] else None
    return folder / PROGRAM, folder / WEIGHTS if WEIGHTS in manifest["files"] else None


def weights_file(folder: Path) -> Path | None:
    return program_files(folder)[1]


def files_key(folder: Path, store: Store) -> str:
    """A key for what the folder holds now, whatever its manifest says."""
    return digest({str(file).removeprefix(str(folder)): store.file_hash(file) for file in model_files(folder)})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is not an export ({first_line(error)}). Use a folder that `export` wrote.") from None
    return check_record(manifest, folder / MANIFEST, MANIFEST_FORMAT, "export", **_FIELDS)


def check_whole(folder: Path) -> None:
    for name in (name for name in read_manifest(folder)["files"] if not (folder / name).exists()):
        raise UserError(f"The export in {folder} has no {name}. It was stopped, or copied in part. Export it again.")


def list_files(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def check_destination(folder: Path, store: Store) -> list[str]:
    """Refuse a folder in which an export could destroy something. Returns the files of an earlier export there."""
    check_writable(folder)
    if folder.resolve().is_relative_to(store.root / FORMAT):
        raise UserError(f"{folder} is inside the store, where it could be pruned. Choose a folder of your own.")
    if not folder.exists() or all(each.name.startswith(STAGING) for each in folder.iterdir()):
        return []
    try:
        names = [str(name) for name in read_manifest(folder)["files"]]
    except UserError:
        raise UserError(f"{folder} holds files that are not an export. Choose a new or empty folder.") from None
    earlier = [name for name in names if (folder / name).parent.resolve().is_relative_to(folder.resolve())]
    for name in (name for name in earlier if store.reads(folder / name)):
        raise UserError(f"The export would replace {folder / name}, which it is made from. Choose another folder.")
    return earlier


@contextmanager
def sole_writer(folder: Path) -> Iterator[Path]:
    """A scratch folder in `folder`, and the only one there. Two writers that meet both step back, and try again."""
    for _ in range(_TRIES):
        with staging(folder) as scratch:
            if not (others := [each for each in folder.glob(f"{STAGING}*") if each != scratch]):
                yield scratch
                return
        time.sleep(random.SystemRandom().uniform(0, 0.2))
    raise UserError(
        f"Another export is being written to {folder}. Wait for it, or choose another folder. "
        f"If none is running, remove {others[0].name} there."
    )


def copy_export(source: Path, folder: Path, scratch: Path, store: Store) -> None:
    """Copy to `scratch` first, so that a full disk leaves an earlier export whole."""
    earlier, names = check_destination(folder, store), read_manifest(source)["files"]
    for name in set(names) - set(earlier):
        if (folder / name).exists():
            raise UserError(f"{folder / name} is not part of the earlier export. Move it, or choose another folder.")
    check_room(folder, sum((source / name).stat().st_size for name in names), "The export")
    for name in [*names, MANIFEST]:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, scratch / name)
    # The manifest comes first, to claim the folder. What a loader opens goes first and comes last.
    for name in sorted(earlier, key=lambda name: name not in _OPENED_FIRST):
        (folder / name).unlink(missing_ok=True)
    for name in [MANIFEST, *sorted(names, key=_OPENED_FIRST.__contains__)]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(folder / name)
