"""LoRA adapters in PEFT's format. Ours are "<layer>.A" [rank, in] and "<layer>.B" [out, rank], and add B A."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.base.errors import UserError
from workbench.base.files import new_folder
from workbench.base.store import Store
from workbench.base.values import read_json
from workbench.model.architecture import EMBEDDING, HEAD, Architecture, text_name
from workbench.model.sources import ADAPTER_CONFIG, Source
from workbench.model.weight_files import WeightFiles

if TYPE_CHECKING:
    from torch import Tensor

FILES = CONFIG, WEIGHTS = ADAPTER_CONFIG, "adapter_model.safetensors"
ALL_FILES = *FILES, "adapter_model.bin"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
# Options that change the arithmetic, and need not add a tensor that would give them away.
_UNIMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "trainable_token_indices",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def _stored_name(layer: str, factor: str) -> str:
    return f"{_PREFIX}{layer}.lora_{factor}.weight"


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} has no {CONFIG}. Give a folder that PEFT's save_pretrained() wrote.")
    config = read_json(folder / CONFIG, "Save the adapters again")
    unsupported = [option for option in _UNIMPLEMENTED if config.get(option)]
    unsupported += ["peft_type"] if config.get("peft_type") != "LORA" else []
    unsupported += ["init_lora_weights"] if str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE) else []
    unsupported += ["lora_alpha"] if not isinstance(config.get("lora_alpha"), int | float) else []
    if unsupported:
        option = unsupported[0]
        raise UserError(
            f"{option} = {config.get(option)!r} in {folder / CONFIG} is not implemented. "
            "Use plain LoRA, or merge the adapters with PEFT and save the model."
        )
    return config


def base_model(adapters: Source) -> Source:
    config = _read_config(adapters.folder)
    if not (isinstance(name := config.get("base_model_name_or_path"), str) and name):
        raise UserError(
            f"The adapters in {adapters.name} name no model. Set base_model_name_or_path in their {CONFIG}."
        )
    beside = adapters.folder.parent / Path(name).name  # where it is when both were moved together
    is_beside = not Path(name).is_dir() and beside.is_dir() and beside != adapters.folder and name.count("/") != 1
    revision = f"@{config['revision']}" if config.get("revision") and not Path(name).is_dir() else ""
    try:
        return Source(beside if is_beside else name + revision)
    except UserError as error:
        raise UserError(
            f"The adapters in {adapters.name} are for the model that their {CONFIG} names. {error}"
        ) from None


class FineTune:
    """A folder of adapters, and of the whole tensors that were trained beside them. Names are those of `text_name`."""

    def __init__(self, folder: Path, store: Store | None = None) -> None:
        self.folder, self.config = folder, _read_config(folder)
        is_pickled = store and not (folder / WEIGHTS).exists() and (folder / ALL_FILES[2]).exists()
        self.files = [folder / CONFIG, folder / (ALL_FILES[2] if is_pickled else WEIGHTS)]
        self._weights = WeightFiles(str(folder), self.files[1:], store)
        self.factors: dict[str, dict[str, str]] = defaultdict(dict)  # by weight, the stored names of its "A" and "B"
        self.whole: dict[str, str] = {}
        for stored in self._weights.headers:
            name = text_name(stored.removeprefix(_PREFIX))
            if factor := _FACTOR.fullmatch(name):
                self.factors[f"{factor[1]}.weight"][factor[3]] = stored
            elif ".original_module." not in name:  # which PEFT keeps beside a trained copy
                self.whole[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = stored
        if not self._weights.headers:
            raise UserError(f"{self.files[1]} holds no adapters. Save them again.")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Of a tensor that it holds whole."""
        return self._weights.headers[stored].shape if (stored := self.whole.get(text_name(name))) else None

    def changes(self, name: str) -> bool:
        return text_name(name) in self.whole.keys() | self.factors.keys()

    def rank(self, name: str) -> int:
        return self._weights.headers[self.factors[text_name(name)]["A"]].shape[0]

    def check(self, shapes: Mapping[str, Sequence[int]], architecture: Architecture) -> None:
        """`shapes` are those of all the model's tensors."""
        shapes = {text_name(name): tuple(shape) for name, shape in shapes.items()}
        places = (architecture.locate(f"{layer}.weight") for layer in architecture.matrices())
        transposed = {text_name(place.name) for place in places if place.transposed}
        for name in (each for each in (*self.whole, *self.factors) if each not in shapes):
            raise UserError(
                f"The adapters in {self.folder} hold {name}, which this model lacks. Use the model that they are for."
            )
        wrong = [name for name in self.whole if self.shape_of(name) != shapes[name]]
        for name, stored in self.factors.items():
            first, second = (self._weights.headers[stored[each]].shape if each in stored else (0, 0) for each in "AB")
            product = second[0], *first[1:]
            is_turned = name in transposed or self._is_table(name)
            wrong += [name] * (second[1:] != first[:1] or (product[::-1] if is_turned else product) != shapes[name])
        for name in wrong:
            raise UserError(
                f"The adapter of {name} in {self.folder} has the wrong shape. Use the model that it is for."
            )

    def _is_table(self, name: str) -> bool:
        return any("lora_embedding" in each for each in self.factors[name].values())

    def _read(self, stored: str) -> Tensor:
        if not (tensor := self._weights.read(stored)).isfinite().all():
            raise UserError(f"The adapters in {self.folder} hold NaN or infinite values. Use an earlier checkpoint.")
        return tensor

    def read_factors(self, name: str) -> tuple[Tensor, Tensor]:
        """A [rank, in], and B [out, rank] with its scale."""
        rank, stored = self.rank(name), self.factors[text_name(name)]
        scale = self.config["lora_alpha"] / (rank**0.5 if self.config.get("use_rslora") else rank)
        return self._read(stored["A"]).float(), self._read(stored["B"]).float() * scale

    def apply(self, name: str, tensor: Tensor, is_transposed: bool) -> Tensor:
        name = text_name(name)
        tensor = self._read(self.whole[name]) if name in self.whole else tensor
        if name not in self.factors:
            return tensor
        first, second = self.read_factors(name)
        return (
            tensor.float().addmm(first.T, second.T)
            if is_transposed or self._is_table(name)
            else tensor.float().addmm(second, first)
        )


def read_ranks(folder: Path, architecture: Architecture) -> dict[str, int]:
    """Check adapters that are to stay beside the model's layers, and return each adapted layer's rank."""
    adapters, shapes, layers = FineTune(folder), {}, {}
    for layer, shape in architecture.matrices().items():
        place = architecture.locate(f"{layer}.weight")
        if layer not in (EMBEDDING, HEAD) and place.expert is None:
            layers[text_name(place.name)], shapes[place.name] = layer, shape[::-1] if place.transposed else shape
    for name in (*adapters.whole, *(each for each in adapters.factors if each not in layers)):
        raise UserError(
            f"{name} in {folder} is not a LoRA of one of this model's blocks. "
            "If the adapters are for this model, give their folder as the study's model, which merges them."
        )
    adapters.check(shapes, architecture)
    return {layers[name]: adapters.rank(name) for name in adapters.factors}


def read_adapters(folder: Path, ranks: dict[str, int], architecture: Architecture) -> dict[str, Tensor]:
    adapters, tensors = FineTune(folder), {}
    for layer in ranks:
        tensors[f"{layer}.A"], tensors[f"{layer}.B"] = adapters.read_factors(f"{architecture.path(layer)}.weight")
    return tensors


def write_adapters(
    folder: Path, tensors: dict[str, Tensor], ranks: dict[str, int], model: str, path: Callable[[str], str]
) -> None:
    """`path` gives a layer's name in transformers."""
    from safetensors.torch import save_file

    rank = max(ranks.values())
    others = {path(layer): each for layer, each in ranks.items() if each != rank}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": model}
    config_of_lora = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "target_modules": sorted(map(path, ranks))}
    stored = {_stored_name(path(layer), "A"): tensors[f"{layer}.A"] for layer in ranks}
    stored |= {_stored_name(path(layer), "B"): tensors[f"{layer}.B"] * (each / rank) for layer, each in ranks.items()}
    with new_folder(folder) as out:
        save_file(stored, out / WEIGHTS, {"format": "pt"})
        (out / CONFIG).write_text(json.dumps(config | config_of_lora, indent=2) + "\n")
