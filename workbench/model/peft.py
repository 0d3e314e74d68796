"""LoRA adapters in PEFT's format. Ours are "<layer>.A" [rank, in] and "<layer>.B" [out, rank], and add B A."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from workbench.base.errors import UserError, first_line
from workbench.base.files import new_folder
from workbench.base.values import read_json
from workbench.model.architecture import Architecture
from workbench.recipes.recipe import EMBEDDING, HEAD

if TYPE_CHECKING:
    from torch import Tensor

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Options that change the arithmetic, and need not add a tensor that would give them away.
_UNIMPLEMENTED = ("use_dora", "use_qalora", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def _stored_name(layer: str, factor: str) -> str:
    return f"base_model.model.{layer}.lora_{factor}.weight"


def _text_names(file: Any) -> dict[str, str]:
    """A file's tensors, by the names that they would have in a text-only model."""
    return {name.replace(".language_model.", "."): name for name in file.keys()}  # noqa: SIM118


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
        raise UserError(f"{option} = {config.get(option)!r} in {folder / CONFIG} is not implemented. Use plain LoRA.")
    return config


def adapter_ranks(folder: Path, architecture: Architecture) -> dict[str, int]:
    """Check the adapters against the model, and return each adapted layer's rank."""
    _read_config(folder)
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            found = {name: tuple(file.get_slice(stored).get_shape()) for name, stored in _text_names(file).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS} ({first_line(error)}). Save the adapters again.") from None
    shapes, ranks = architecture.matrices(), {}
    for name in found:
        layer = match[1] if (match := _NAME.fullmatch(name)) else None
        if layer not in shapes or layer in (EMBEDDING, HEAD):
            raise UserError(f"{name} in {folder} is not a LoRA of one of this model's blocks. Use adapters for those.")
        first, second = (found.get(_stored_name(layer, factor), (0,)) for factor in "AB")
        ranks[layer], (rows, columns) = first[0], shapes[layer]
        if (first, second) != ((ranks[layer], columns), (rows, ranks[layer])):
            raise UserError(f"The adapter of {layer} in {folder} has the wrong shape. Use the model that it is for.")
    if not ranks:
        raise UserError(f"{folder / WEIGHTS} holds no adapters. Save them again.")
    return ranks


def read_adapters(folder: Path, ranks: dict[str, int]) -> dict[str, Tensor]:
    config, tensors = _read_config(folder), {}
    with safe_open(folder / WEIGHTS, "pt") as file:
        names = _text_names(file)
        for layer, rank in ranks.items():
            scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
            tensors[f"{layer}.A"] = file.get_tensor(names[_stored_name(layer, "A")]).float()
            tensors[f"{layer}.B"] = file.get_tensor(names[_stored_name(layer, "B")]).float() * scale
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"The adapters in {folder} hold NaN or infinite values. Use an earlier checkpoint.")
    return tensors


def write_adapters(folder: Path, tensors: dict[str, Tensor], ranks: dict[str, int], model: str) -> None:
    from safetensors.torch import save_file

    rank = max(ranks.values())
    others = {layer: each for layer, each in ranks.items() if each != rank}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": model}
    config_of_lora = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "target_modules": sorted(ranks)}
    stored = {_stored_name(layer, "A"): tensors[f"{layer}.A"] for layer in ranks}
    stored |= {_stored_name(layer, "B"): tensors[f"{layer}.B"] * (each / rank) for layer, each in ranks.items()}
    with new_folder(folder) as out:
        save_file(stored, out / WEIGHTS, {"format": "pt"})
        (out / CONFIG).write_text(json.dumps(config | config_of_lora, indent=2) + "\n")
