"""Find a checkpoint, check that it is whole, and read its tensors one at a time."""

from __future__ import annotations

import json
import re
import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from workbench.base.errors import UserError, first_line
from workbench.base.files import Stamp, check_link, naming_a_full_disk, stamp, user_path
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.base.values import read_json
from workbench.model.architecture import Architecture
from workbench.model.families import check_supported, read_architecture
from workbench.model.plan import Released
from workbench.recipes.recipe import EMBEDDING, HEAD

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer.[0-9]*.json",
)
CONFIG, GENERATION = "config.json", "generation_config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", _INDEX)
_NO_HUB = "the Hugging Face hub cannot be reached. Check the connection, or give a local copy."
_HUB_ERRORS = {
    "GatedRepoError": "on the hub it is gated. Accept its licence there, and run `hf auth login`.",
    "RepositoryNotFoundError": "the hub has no such model. Check the name, or for a private one run `hf auth login`.",
    "RemoteEntryNotFoundError": "on the hub it has no config.json. If it is in Meta's layout, download it first.",
    "HfHubHTTPError": "the hub did not provide it. Check the name and your access, or give a local copy.",
}
_FLOAT_BITS = {"F32": 32, "F16": 16, "BF16": 16}
_NOT_TEXT_WEIGHTS = re.compile(r"vision_tower|multi_modal_projector|rotary_emb\.inv_freq")


class Checkpoint:
    def __init__(self, source: str | Path, store: Store) -> None:
        self.name = str(source)
        local = user_path(source)
        self.folder = local.resolve() if local.is_dir() else _download(self.name, CONFIG)
        for name in (CONFIG, GENERATION, _INDEX, "model.safetensors", *TOKENIZER_FILES):
            check_link(self.folder / name)  # or an optional file would count as absent
        self.label = self.folder.name if local.is_dir() else self.name  # reports travel, so they hold no paths
        store = store.serving(model=self.label)
        if local.is_dir() and any(local.glob("consolidated.*.pth")) and not any(local.glob("model*.safetensors")):
            self.folder = _translate_meta(self.folder, store)
        self.released = _read_release(self.folder / "released.json")
        self.revision = None if local.is_dir() else self.folder.name
        self._config = read_json(self.folder / CONFIG)
        check_supported(self._config)
        key = digest(self._config, version_of(".model", "transformers"))
        described = store.json("architectures", key, lambda: read_architecture(self._config).model_dump())
        self.architecture = Architecture(**described)
        if self.revision:  # the config is all that was needed to refuse a model, so the weights come only now
            _download(self.name, *_WEIGHT_FILES, GENERATION, *TOKENIZER_FILES, revision=self.revision)
        self._locations: dict[str, tuple[Path, str]] = {}
        self._stamps: dict[Path, Stamp] = {}
        self.float_bits = self._index_tensors()

        self.tokenizer_files = tokenizer_files(self.folder)
        if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & {file.name for file in self.tokenizer_files}:
            raise UserError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        self.tokenizer_key = digest(tokenizer_key(self.folder, store), self.architecture.family)
        self.weights_key = digest([store.file_hash(file) for file in self._stamps])
        self.key = digest(described, self.weights_key)
        settings = [self.folder / CONFIG, self.folder / GENERATION]
        self.settings_key = digest([store.file_hash(file) for file in settings if file.exists()])
        self.files = [
            *self._stamps,
            *settings,
            *self.tokenizer_files,
            *(self.folder / name for name in TOKENIZER_FILES),
        ]

    def _index_tensors(self) -> int:
        """Check every name, shape and type against the architecture. Returns the bits per stored weight."""
        architecture, index = self.architecture, self.folder / _INDEX
        single = (self.folder / "model.safetensors").exists()
        if not single and not index.exists():
            raise UserError(
                f"{self.name} has no model.safetensors. Pickled weights are not read: "
                "load them with transformers, and save them again with save_pretrained()."
            )
        found: dict[str, tuple[tuple[int, ...], str]] = {}
        for shard in ["model.safetensors"] if single else _shards_in(index):
            try:
                with safe_open(self.folder / shard, "numpy") as file:
                    self._stamps[self.folder / shard] = stamp(self.folder / shard)
                    for stored in file.keys():  # noqa: SIM118
                        if not _NOT_TEXT_WEIGHTS.search(stored):
                            name = re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", stored)
                            self._locations[name] = (self.folder / shard, stored)
                            header = file.get_slice(stored)
                            if not (self.released and name.endswith((".scales", ".A", ".B"))):
                                found[name] = (tuple(header.get_shape()), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"{self.folder / shard} is missing, cut short or a Git LFS pointer ({first_line(error)}). "
                    "Download it again."
                ) from None

        expected: dict[str, tuple[int, ...]] = {f"{name}.weight": s for name, s in architecture.matrices().items()}
        expected |= {name: (size,) for name, size in architecture.vectors().items()}
        embedding, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
        if architecture.tied and embedding in found and head in found:
            # As in transformers, a head that was trained apart wins over a config that still says "tied".
            self.architecture = architecture.replace(tied=self.tensor(head).equal(self.tensor(embedding)))
        elif architecture.tied and (stored_once := {embedding, head} & found.keys()):
            (name,) = stored_once
            for alias in (embedding, head):
                found[alias], self._locations[alias] = found[name], self._locations[name]
        for name in sorted(expected.keys() | found.keys()):
            shape, dtype = found.get(name, (None, ""))
            if shape != expected.get(name):
                raise UserError(
                    f"The weights of {self.name} do not match its config.json: {name} is {shape or 'missing'}, "
                    f"and should be {expected.get(name, 'absent')}. Use the files of one causal language model."
                )
            if dtype not in _FLOAT_BITS and not (
                self.released and name.removesuffix(".weight") in self.released.formats
            ):
                raise UserError(f"{name} is stored as {dtype}. Use an fp32, fp16 or bf16 checkpoint.")
        return _FLOAT_BITS[found["model.norm.weight" if self.released else embedding][1]]

    def tensor(self, name: str) -> Tensor:
        """One tensor in fp32, by its name in a text-only Hugging Face model."""
        path, stored = self._locations[name]
        if self._stamps[path] != stamp(path):
            raise UserError(f"{path} changed after this study opened it. Create the study again.")
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(stored).float()
        if not tensor.sum().isfinite():
            raise UserError(f"{name} in {self.name} holds NaN or infinite values. Use an earlier checkpoint.")
        return tensor

    def check_vocabulary(self, highest: int) -> None:
        if highest >= self.architecture.vocabulary:
            raise UserError(f"The tokenizer of {self.name} has more tokens than its embedding. Use the model's own.")

    def __getstate__(self) -> dict[str, Any]:
        """A child process needs the tensors only, and is spared the import of transformers."""
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder)

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The start token and every end token, wherever the checkpoint declares them."""
        generation = self.folder / GENERATION
        configs = [read_json(generation) if generation.exists() else {}, self._config]
        configs.append(self._config.get("text_config") or {})
        starts = [config["bos_token_id"] for config in configs if config.get("bos_token_id") is not None]
        ends = [config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None]
        flat = [end for entry in ends for end in (entry if isinstance(entry, list) else [entry])]
        if (of_tokenizer := self._tokenizer_eos()) is not None:  # chat fine-tunes often change only this one
            flat.append(of_tokenizer)
        for wrong in (each for each in (*starts[:1], *flat) if not isinstance(each, int)):
            raise UserError(f"The config of {self.name} has {wrong!r} as a start or end token. Give its number.")
        return {"bos_id": starts[0] if starts else None, "eos_ids": list(dict.fromkeys(flat))}

    def _tokenizer_eos(self) -> int | None:
        """From the files where they say it, which spares the import of transformers."""
        settings, vocabulary = self.folder / "tokenizer_config.json", self.folder / "tokenizer.json"
        token = read_json(settings).get("eos_token") if settings.exists() else None
        if (older := self.folder / "special_tokens_map.json").exists():
            named = read_json(older).get("eos_token", token)
            token = token if token == (named.get("content") if isinstance(named, dict) else named) else None
        added = read_json(vocabulary).get("added_tokens", []) if vocabulary.exists() else []
        found = next((entry["id"] for entry in added if entry["content"] == token), None)
        return self.tokenizer.eos_token_id if found is None else found

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer and its chat templates, with a tokenizer.json if transformers can make one."""
        if not (self.folder / "tokenizer.json").exists():
            self.tokenizer.save_pretrained(folder)
        else:
            for file in self.tokenizer_files:
                (copy := folder / file.relative_to(self.folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        edit_tokenizer_settings(folder)


def edit_tokenizer_settings(folder: Path, **added: Any) -> None:
    """Add to tokenizer_config.json, and take out the paths that older versions of transformers left there."""
    settings = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
    edited = {name: each for name, each in settings.items() if not name.endswith(("name_or_path", "_file", "_dir"))}
    if edited | added != settings:
        file.write_text(json.dumps(edited | added, indent=2))


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern))]


def tokenizer_key(folder: Path, store: Store) -> str:
    return digest({file.name: store.file_hash(file) for file in tokenizer_files(folder)})


def load_tokenizer(folder: Path | str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer backend has its own kinds
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. Download it again.") from None


def _shards_in(index: Path) -> list[str]:
    if not (isinstance(shards := read_json(index).get("weight_map"), dict) and shards):
        raise UserError(f"{index} has no weight_map. Download it again.")
    return sorted(set(map(str, shards.values())))


def _translate_meta(folder: Path, store: Store) -> Path:
    """The same model in Hugging Face's layout, in the store."""
    weights, *more = sorted(folder.glob("consolidated.*.pth"))
    if more:
        raise UserError(f"{folder} is split for several GPUs. Use the model's Hugging Face layout.")
    files = weights, folder / "params.json", folder / "tokenizer.model"
    for missing in (file for file in files if not file.is_file()):
        raise UserError(f"{folder} has no {missing.name}. Put Meta's file there.")
    is_chat = "instruct" in str(folder).lower().rpartition("llama")[2]  # nothing in the files says

    def write(out: Path) -> None:
        from workbench.model.meta import translate

        translate(*files, is_chat, out)

    key = digest([store.file_hash(file) for file in files], is_chat, version_of(".model.meta", "transformers"))
    return store.folder("translations", key, write)


def folder_without_weights(source: str | Path, store: Store) -> Path:
    """A folder with the model's config and tokenizer, for which no weights are downloaded or checked."""
    if not (local := user_path(source)).is_dir():
        return _download(str(source), CONFIG, *TOKENIZER_FILES, revision=_download(str(source), CONFIG).name)
    return local if (local / CONFIG).exists() else Checkpoint(source, store).folder


def _read_release(path: Path) -> Released | None:
    return Released(**read_json(path)) if path.exists() else None


def _download(repository: str, *files: str, revision: str | None = None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository) or Path(repository).exists():
        raise UserError(f"{repository!r} is not a folder. Give a model's folder, or a hub id such as 'owner/name'.")
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class IfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1, "leave": False})

    try:
        with naming_a_full_disk(Path(hub.constants.HF_HUB_CACHE)):
            if revision is None:
                if not hub.try_to_load_from_cache(repository, CONFIG):  # a download would retry for half a minute
                    hub.get_hf_file_metadata(hub.hf_hub_url(repository, CONFIG))
                return Path(hub.hf_hub_download(repository, *files)).parent
            folder = hub.snapshot_download(repository, revision=revision, allow_patterns=[*files], tqdm_class=IfSlow)
            return Path(folder)
    except UserError:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's own kinds
        kinds = {kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__}
        cause = next((words for kind, words in _HUB_ERRORS.items() if kind in kinds), _NO_HUB)
        raise UserError(f"{repository!r} is not a folder, and {cause} ({type(error).__name__})") from None
