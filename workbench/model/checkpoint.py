"""A model as a study sees it: its architecture, its tensors one at a time, and its tokenizer."""

from __future__ import annotations

import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.errors import UserError
from workbench.base.files import check_link
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.base.values import Value, read_json
from workbench.formats import FormatOrFloat
from workbench.model import peft
from workbench.model.architecture import EMBEDDING, HEAD, Architecture
from workbench.model.configs import check_supported, read_architecture
from workbench.model.sources import ADAPTER_CONFIG, CONFIG, Source
from workbench.model.tokenizer_files import (
    TOKENIZER_FILES,
    edit_tokenizer_settings,
    has_tokenizer,
    load_tokenizer,
    tokenizer_files,
    tokenizer_key,
)
from workbench.model.weight_files import FLOAT_BITS, PICKLED_FILES, SAFE_FILES, WeightFiles, weights_in

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.model.pretrained import Pretrained
    from workbench.model.skeleton import Skeleton

GENERATION = "generation_config.json"
_TABLES = f"{EMBEDDING}.weight", f"{HEAD}.weight"


class Released(Value):
    """What a checkpoint that is already quantized holds."""

    formats: dict[str, FormatOrFloat]
    hadamards: dict[str, int]
    ranks: dict[str, int]
    note: str


class Checkpoint:
    """Adapters in its folder are part of the model, as in transformers. Each tensor gets them as it is read."""

    float_bits: int  # of each stored weight

    def __init__(self, name: str | Path, store: Store) -> None:
        source = Source(name)
        self.name, self.label, self.revision = source.name, source.label, source.revision
        store = store.serving(model=self.label)
        if any(source.folder.glob("consolidated.*.pth")) and not weights_in(source.folder):
            source.folder = _translate_meta(source.folder, store)
        self.folder, base = source.folder, _with_weights(source, store)
        self.released = _read_release(base.folder / "released.json")
        self._base_settings = self.settings = read_json(base.folder / CONFIG)
        self.architecture = _describe(self.settings, store)
        self._weights = WeightFiles(base.name, weights_in(base.folder), store)
        self.weights_key = digest([store.file_hash(file) for file in self._weights.sources])
        self._skeletons: dict[str, Skeleton] = {}
        self._finite: set[str] = set()
        self.fine_tune = peft.FineTune(self.folder, store) if (self.folder / ADAPTER_CONFIG).exists() else None
        self._check_weights(store)
        if self.fine_tune:
            self._add_fine_tune(self.fine_tune, store)
        described = self.architecture.model_dump(mode="json"), version_of("transformers")
        self.key = digest(described, self.weights_key)

        self.tokenizer_folder = self.folder if has_tokenizer(self.folder) else base.folder
        if not has_tokenizer(self.tokenizer_folder):
            raise UserError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        self.tokenizer_files = tokenizer_files(self.tokenizer_folder)
        self.tokenizer_key = digest(tokenizer_key(self.tokenizer_folder, store), self.architecture.family)
        self._generation = (self.folder if (self.folder / GENERATION).exists() else base.folder) / GENERATION
        settings = [base.folder / CONFIG, self._generation]
        self.settings_key = digest([store.file_hash(file) for file in settings if file.exists()])
        self.files = [
            *self._weights.sources,
            *(self.fine_tune.files if self.fine_tune else [self.folder / ADAPTER_CONFIG]),
            *settings,
            *self.tokenizer_files,
            *(self.folder / name for name in TOKENIZER_FILES),
        ]

    # Checking the weights

    def _check_weights(self, store: Store) -> None:
        """transformers loads them once. After that, most tensors are read straight from their files."""
        for name, header in self._weights.headers.items():
            if header.dtype not in FLOAT_BITS and name.endswith(".weight") and not self.released:
                raise UserError(f"{name} is stored as {header.dtype}. Use an fp32, fp16 or bf16 checkpoint.")
        key = digest(self.weights_key, self.settings, version_of(".model", "transformers"))
        found = store.json("weights", key, lambda: self._pretrained.describe())
        self.architecture, self.float_bits = self.architecture.replace(tied=found["tied"]), found["bits"]
        self.shapes: dict[str, list[int]] = found["shapes"]  # of every tensor, those of other towers too
        self.linear_modules: list[str] = found["linear_modules"]
        self._stored_as: dict[str, str] = found["stored_as"]

    def _add_fine_tune(self, fine_tune: peft.FineTune, store: Store) -> None:
        tables, was_tied = [self.architecture.locate(name).name for name in _TABLES], self.architecture.tied
        if (shape := fine_tune.shape_of(tables[0])) and shape[0] != self.architecture.vocabulary:  # tokens were added
            inner = self.settings.get("text_config")
            resized = {"text_config": inner | {"vocab_size": shape[0]}} if inner else {"vocab_size": shape[0]}
            self.settings = self.settings | resized
            self.architecture = _describe(self.settings, store)
            if not fine_tune.shape_of(tables[1]):
                raise UserError(
                    f"The adapters in {self.folder} have a larger embedding, and no head for it. Save both."
                )
            self.shapes = self.shapes | {name: [shape[0], self.shapes[name][1]] for name in tables}
        fine_tune.check(self.shapes, self.architecture)
        self.weights_key = digest(self.weights_key, [store.file_hash(file) for file in fine_tune.files])
        if was_tied and any(map(fine_tune.changes, tables)):
            was_tied = self.tensor(_TABLES[0]).equal(self.tensor(_TABLES[1]))
        self.architecture = self.architecture.replace(tied=was_tied)

    # Reading them

    @cached_property
    def _pretrained(self) -> Pretrained:
        from workbench.model.pretrained import Pretrained

        return Pretrained(self._weights, self._base_settings, self.architecture)

    def _read(self, name: str) -> Tensor:
        if name in self._stored_as:
            return self._weights.read(self._stored_as[name])
        self._weights.check_unchanged()
        return self._pretrained.tensors[name]

    def released_tensor(self, name: str) -> Tensor:
        """Codes, scales or adapters, of a checkpoint that is already quantized."""
        return self._weights.read(name)

    def stored(self, name: str, is_transposed: bool = False) -> Tensor:
        """One tensor under transformers' name for it, in its own layout and type. Do not write to it."""
        return self.fine_tune.apply(name, self._read(name), is_transposed) if self.fine_tune else self._read(name)

    def tensor(self, name: str, device: str = "cpu") -> Tensor:
        """One layer's ".weight" [out, in] or ".bias", or a norm's ".weight", in fp32. It is widened on the device."""
        import torch

        from workbench.model.resident import uploaded

        place = self.architecture.locate(name)

        def read() -> dict[str, Tensor]:
            tensor = self.stored(place.name, place.transposed)
            return {name: tensor if place.expert is None else tensor[place.expert]}

        tensor = uploaded((self.weights_key, name), read, device)[name]
        is_shared = place.name not in self._stored_as or device != "cpu"
        tensor = (tensor.T if place.transposed else tensor).to(torch.float32, copy=is_shared).contiguous()
        if name not in self._finite and not tensor.sum().isfinite():  # once, since a GPU has to stop for the answer
            raise UserError(f"{name} in {self.name} holds NaN or infinite values. Use an earlier checkpoint.")
        self._finite.add(name)
        return tensor

    def skeleton(self, device: str) -> Skeleton:
        from workbench.model.skeleton import build_skeleton

        if device not in self._skeletons:
            self._skeletons[device] = build_skeleton(self.settings, self.architecture, self.stored, device)
        return self._skeletons[device]

    def __getstate__(self) -> dict[str, Any]:
        """A child process needs the tensors only, and is spared the import of transformers."""
        kept = {name: value for name, value in vars(self).items() if name not in ("tokenizer", "_pretrained")}
        return kept | {"_skeletons": {}}

    # Its tokenizer

    def check_vocabulary(self, highest: int) -> None:
        if highest >= self.architecture.vocabulary:
            raise UserError(f"The tokenizer of {self.name} has more tokens than its embedding. Use the model's own.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_folder)

    @property
    def generation_settings(self) -> dict[str, Any]:
        return read_json(self._generation) if self._generation.exists() else {}

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The start token and every end token, wherever the checkpoint declares them."""
        configs = [self.generation_settings, self.settings, self.settings.get("text_config") or {}]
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
        settings, vocabulary = self.tokenizer_folder / "tokenizer_config.json", self.tokenizer_folder / "tokenizer.json"
        token = read_json(settings).get("eos_token") if settings.exists() else None
        if (older := self.tokenizer_folder / "special_tokens_map.json").exists():
            named = read_json(older).get("eos_token", token)
            token = token if token == (named.get("content") if isinstance(named, dict) else named) else None
        added = read_json(vocabulary).get("added_tokens", []) if vocabulary.exists() else []
        found = next((entry["id"] for entry in added if entry["content"] == token), None)
        return self.tokenizer.eos_token_id if found is None else found

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer and its chat templates, with a tokenizer.json if transformers can make one."""
        if not (self.tokenizer_folder / "tokenizer.json").exists():
            self.tokenizer.save_pretrained(folder)
        else:
            for file in self.tokenizer_files:
                (copy := folder / file.relative_to(self.tokenizer_folder)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        edit_tokenizer_settings(folder)


def _describe(settings: dict[str, Any], store: Store) -> Architecture:
    check_supported(settings)
    key = digest(settings, version_of(".model", "transformers"))
    return Architecture(**store.json("architectures", key, lambda: read_architecture(settings).model_dump(mode="json")))


def _with_weights(source: Source, store: Store) -> Source:
    """The source with all its files, or if it has only adapters, the model that they are for."""
    if check_link(source.folder / CONFIG).exists():  # it is all that is needed to refuse a model
        _describe(read_json(source.folder / CONFIG), store)
    source.fetch(*SAFE_FILES, *peft.ALL_FILES, GENERATION, *TOKENIZER_FILES)
    for name in (GENERATION, *peft.ALL_FILES, *TOKENIZER_FILES):
        check_link(source.folder / name)  # or an optional file would count as absent
    if not weights_in(source.folder):
        source.fetch(*PICKLED_FILES)
    if weights_in(source.folder):
        return source
    if not (source.folder / ADAPTER_CONFIG).exists():
        read_json(source.folder / CONFIG)
        raise UserError(
            f"{source.name} has no model.safetensors or pytorch_model.bin. Use a folder from save_pretrained()."
        )
    base = peft.base_model(source)
    if (base.folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"The adapters in {source.name} are for {base.name}, which has adapters too. Merge those first."
        )
    return _with_weights(base, store)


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


def without_weights(name: str | Path, store: Store) -> tuple[dict[str, Any], Path]:
    """The model's config, and the folder of its tokenizer. No weights are downloaded or checked."""
    sources = [source := Source(name)]
    if not (source.folder / CONFIG).exists():
        if not (source.folder / ADAPTER_CONFIG).exists():
            return (checkpoint := Checkpoint(name, store)).settings, checkpoint.tokenizer_folder
        sources.append(peft.base_model(source))
    for each in sources:
        each.fetch(*TOKENIZER_FILES)
    folder = source.folder if has_tokenizer(source.folder) else sources[-1].folder
    return read_json(sources[-1].folder / CONFIG), folder


def _read_release(path: Path) -> Released | None:
    return Released(**read_json(path)) if path.exists() else None
