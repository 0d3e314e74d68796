"""The steps of every export: the tokenizer, the target's own files, and the manifest. The store keeps the folder."""

from __future__ import annotations

import json
import shutil
from contextlib import closing
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base import __version__
from workbench.base.errors import UserError
from workbench.base.files import check_room, without_folder
from workbench.base.keys import digest, version_of
from workbench.base.progress import track
from workbench.model.tokenizer_files import tokenizer_key
from workbench.recipes.recipe import as_recipe
from workbench.targets.executorch import ExecuTorch
from workbench.targets.folder import MANIFEST, MANIFEST_FORMAT, libraries, list_files, lowering_version, read_manifest
from workbench.targets.readme import README, prompt_format, write_readme
from workbench.targets.target import Lengths, Target

if TYPE_CHECKING:
    from workbench.quantize.model import Quantized

_PROMPTS = "prompts.json"  # kept with the tokenizer, so that a later export need not load that


def shipped_tokenizer(model: Quantized, target: Target) -> Path:
    """A folder with the tokenizer as the target ships it, in "files", and what the manifest says about it."""
    checkpoint = model.checkpoint

    def write(folder: Path) -> None:
        target.start_writer()  # checking the tokenizer takes seconds, on one core
        (folder / "files").mkdir()
        (folder / MANIFEST).write_text(json.dumps(target.write_tokenizer(checkpoint, folder / "files")))
        (folder / _PROMPTS).write_text(json.dumps(prompt_format(checkpoint.tokenizer)))
        if isinstance(target, ExecuTorch) and not target.own_tokenizer:  # which would have refused a fault
            model.store.json("tokenizer checks", tokenizer_check_key(model, target, folder / "files"), lambda: None)

    kind = type(target).write_tokenizer.__qualname__, getattr(target, "own_tokenizer", None)
    code = version_of(".targets", ".model", "transformers", "tokenizers", *libraries())
    key = digest(checkpoint.tokenizer_key, checkpoint.architecture.vocabulary, kind, code)
    return model.store.folder("tokenizers", key, write)


def tokenizer_check_key(model: Quantized, target: Target, folder: Path) -> str:
    code = version_of(".targets", "transformers", "tokenizers")
    return digest(model.checkpoint.tokenizer_key, tokenizer_key(folder, model.store), repr(target), code)


def write_export(model: Quantized, target: Target, lengths: Lengths, *extra: Any) -> Path:
    """The export folder, in the store. `extra` goes to the target's `write`."""
    checkpoint, name, tokenizer = model.checkpoint, model.name, shipped_tokenizer(model, target)
    architecture = checkpoint.architecture
    manifest = {
        "format": MANIFEST_FORMAT,
        "model": checkpoint.label,
        "revision": checkpoint.revision,
        "name": without_folder(name),
        **model.origin(),
        "calibration": model.calibrated_on()[0],
        "target": target.name,
        "options": asdict(target),
        "vocabulary": architecture.vocabulary,
        **lengths._asdict(),
        **checkpoint.special_tokens,
        **json.loads((tokenizer / MANIFEST).read_text()),
        "versions": {"quant-workbench": __version__} | {library: metadata.version(library) for library in libraries()},
        "architecture": architecture.settings,
    }

    def write(folder: Path) -> None:
        from workbench.targets.job import Job

        check_room(model.store.root, 1e6 * target.size(model.plan).least, "The export")
        job = Job(model.layers("convert", "cpu"), lengths, checkpoint.special_tokens, model.store, program_key)
        with closing(target.write(job, folder, *extra)) as steps:
            *_, layout = track(steps, f"{name}: exporting", "block", total=len(architecture.parts))
        shutil.copytree(tokenizer / "files", folder, dirs_exist_ok=True)
        written = manifest | {"files": sorted({*list_files(folder), README})} | layout
        written = {"notes": target.app_notes(written)} | written
        write_readme(folder, target, written, json.loads((tokenizer / _PROMPTS).read_text()))
        (folder / MANIFEST).write_text(json.dumps(written, indent=2) + "\n")

    program_key = digest(model.key, target.name, asdict(target), target.toolchain(), lengths, lowering_version())
    if target.is_a_checkpoint:  # torchao's removes its shards when it has used them, so no two may share them
        program_key = digest(program_key, checkpoint.settings_key, manifest, checkpoint.tokenizer_key, extra)
    return model.store.folder("exports", digest(program_key, manifest, tokenizer.name, extra), write)


def check_origin(folder: Path, model: Quantized) -> None:
    """Another model's or recipe's export would look like a fault of the device stage."""
    manifest = read_manifest(folder)
    recorded = manifest | {"recipe": as_recipe(manifest["recipe"]).model_dump(mode="json")}
    for name, value in model.origin().items():
        if recorded.get(name) != value:
            raise UserError(
                f"{folder} differs from this result in its {name.removesuffix('_hash')}. It was made from "
                f"{manifest['model']} with {manifest['name']}, calibrated on {manifest['calibration'] or 'nothing'}. "
                "Use the same, or export again."
                + ' The built-in corpus without chats is the text "builtin".'
                * (name == "calibration_hash")
            )
    if setting := model.draft.architecture.first_difference(manifest.get("architecture", {})):
        raise UserError(
            f"{folder} was made when the model's config.json was different, in its {setting}. "
            "Use the config that it had then, or export again."
        )
