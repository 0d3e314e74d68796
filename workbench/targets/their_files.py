"""Another tool's file, behind a folder like an export's, so that the same runtimes can run it."""

import json
import mmap
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from workbench.base.errors import NativeError, UserError
from workbench.base.files import user_path
from workbench.base.isolation import stream
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.base.values import read_json
from workbench.model.architecture import FINAL_NORM
from workbench.model.checkpoint import Checkpoint
from workbench.model.sources import CONFIG, Source
from workbench.model.weight_files import SAFE_FILES
from workbench.recipes.recipe import PRESETS
from workbench.targets import find_target
from workbench.targets.folder import MANIFEST, MANIFEST_FORMAT, PROGRAM, THEIR_FILES, list_files

_MAGIC = {".gguf": (0, b"GGUF"), ".pte": (4, b"ET")}
_LONGEST_RUN = 2048  # tokens


def is_their_file(recipe: object) -> bool:
    """A .gguf or a .pte, or a folder or hub id of a checkpoint."""
    if not isinstance(recipe, str | Path) or str(recipe) in PRESETS:
        return False
    if (path := user_path(recipe)).suffix.lower() in _MAGIC or path.is_dir():
        return not path.is_dir() or ((path / CONFIG).exists() and not any(path.glob("consolidated.*.pth")))
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.@/-]*", str(recipe)) and not Path(path.parts[0]).exists()
    return bool(is_hub_id) and path.suffix.lower() != ".toml"


def _files(name: str) -> tuple[str, list[Path]]:
    """The target whose runtime takes them, and the files, the one that is opened first."""
    if (suffix := (path := user_path(name).absolute()).suffix.lower()) not in _MAGIC or path.is_dir():
        (source := Source(name)).fetch(*SAFE_FILES)
        if not (weights := sorted(source.folder.glob("*.safetensors"))):
            raise UserError(f"{name} has no safetensors files. Use a folder from save_pretrained().")
        is_mlx = "quantization" in read_json(source.folder / CONFIG)
        return "mlx-lm" if is_mlx else "compressed-tensors", [source.folder / CONFIG, *weights]
    if not path.is_file():
        raise UserError(f"There is no file {name}. Check the path.")
    with path.open("rb") as file:
        if not file.read(8).startswith(_MAGIC[suffix][1], _MAGIC[suffix][0]):
            raise UserError(f"{name} is not a {suffix} file. If it is a pointer of Git LFS, download the file itself.")
    if suffix == ".pte":
        return "xnnpack", [path, *filter(Path.exists, [path.with_suffix(".ptd")])]
    stem = re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", path.name)
    parts = [
        each for each in path.parent.iterdir() if stem and each.name[:-19] == stem[1] and each.name.endswith(stem[2])
    ]
    return "gguf", sorted(parts) or [path]


def open_their_file(name: str, checkpoint: Checkpoint, store: Store) -> Path:
    """A folder in the store, with the source's tokenizer and a manifest that names the files."""
    kind, files = _files(name)
    if why := find_target(kind).missing() or find_target(kind).why_not_run():
        raise UserError(why)
    architecture = checkpoint.architecture

    def write(folder: Path) -> None:
        _check_same_model(name, files, checkpoint)
        context = min(architecture.max_context, _LONGEST_RUN)
        lengths = (
            _program_lengths(name, files) if kind == "xnnpack" else {"context": context, "prefill": min(512, context)}
        )
        checkpoint.tokenizer.save_pretrained(folder)
        manifest: dict[str, Any] = {"format": MANIFEST_FORMAT, "model": checkpoint.label, "recipe": {}}
        manifest["name"] = Path(name).name
        manifest |= {"calibration": None, "target": kind, "vocabulary": architecture.vocabulary, "cpu_operators": {}}
        manifest |= {THEIR_FILES: [*map(str, files)], "files": list_files(folder), "rewinds": False}
        manifest |= {"long_from": architecture.long_from} | lengths | checkpoint.special_tokens
        (folder / MANIFEST).write_text(json.dumps(manifest))

    content = [(str(file), store.file_hash(file)) for file in files]
    code = version_of(".targets.their_files", "transformers")
    return store.folder("their files", digest(content, checkpoint.key, checkpoint.tokenizer_key, code), write)


def _check_same_model(name: str, files: list[Path], checkpoint: Checkpoint) -> None:
    """Quantizers leave the final norm as it is, or fold it into the head. So its bytes tell a model from its twin."""
    import torch

    if (offset := checkpoint.architecture.roles.norms.get(FINAL_NORM)) is None:
        return
    stored = checkpoint.tensor(f"{FINAL_NORM}.weight")
    folded = torch.ones_like(stored)
    forms = (
        each.to(kind) for each in (stored, stored + offset) for kind in (torch.float32, torch.bfloat16, torch.half)
    )
    forms_folded = (each.to(kind) for each in (folded, folded - offset) for kind in (torch.float32, torch.bfloat16))
    widened = stored.bfloat16().float() + offset
    patterns = dict.fromkeys(each.view(torch.uint8).numpy().tobytes() for each in (*forms, widened, *forms_folded))
    for file in (file for file in files if file.stat().st_size):
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if any(content.find(pattern) >= 0 for pattern in patterns):
                return
    raise UserError(
        f"{name} is a file of another model than {checkpoint.name}, or is cut short: it lacks that model's final norm. "
        "Study the model that it was made from."
    )


def _program_lengths(name: str, files: list[Path]) -> dict[str, int]:
    try:
        with closing(stream(f"{__name__}:read_constants", *files)) as found:
            constants = next(found)
    except NativeError as error:
        raise UserError(f"ExecuTorch cannot load {name}. {error}") from None
    if not (constants.get("use_kv_cache") and (longest := constants.get("get_max_seq_len"))):
        raise UserError(f"{name} is not a language model with a KV cache. Export it with one, as {PROGRAM}.")
    prefill = min(longest - 1, 512) if constants.get("enable_dynamic_shape") else 1
    # Nothing says whether it has a ring or a recurrent state, so it is never taken back to an earlier position.
    return {"context": constants.get("get_max_context_len", longest), "prefill": prefill, "rewinds_within": 0}


def read_constants(*files: Path) -> Iterator[dict[str, Any]]:
    from workbench.targets.executorch.kernels import start_runtime

    program = start_runtime()._load_for_executorch(*map(str, files))
    wanted = {"use_kv_cache", "get_max_seq_len", "get_max_context_len", "enable_dynamic_shape"}
    yield {name: program.run_method(name, [])[0] for name in wanted & set(program.method_names())}
