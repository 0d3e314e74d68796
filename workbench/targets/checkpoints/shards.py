"""Write a checkpoint under the names that the model was published with, which servers expect: a file for each part."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from workbench.base.quiet import quiet_imports
from workbench.formats.codes import Codes
from workbench.model.checkpoint import GENERATION
from workbench.model.configs import parse_config
from workbench.model.skeleton import empty_model
from workbench.targets.checkpoints import CheckpointTarget
from workbench.targets.job import Job
from workbench.targets.tensors import float_matrix, layers_by_tensor, other_tensors

Packer = Callable[[str, str, Codes], dict[str, Tensor]]  # from a layer, its published name and its codes


def write_shards(
    job: Job, target: CheckpointTarget, pack: Packer, dtype: torch.dtype, folder: Path
) -> Iterator[dict[str, Any]]:
    layers, plan, index = job.layers, job.layers.plan, dict[str, str]()
    with quiet_imports():
        model = empty_model(parse_config(layers.checkpoint.settings), "cpu")
    for number, part in enumerate(parts := plan.architecture.parts, 1):
        floats, packed = other_tensors(layers, part, dtype), dict[str, Tensor]()
        for name, members in layers_by_tensor(plan, part).items():
            if not target.is_packed(plan, members[0]):
                floats[name] = float_matrix(layers, members, dtype)
                continue
            # The rows' numbers go through transformers' renaming and splitting, and so tell where each row belongs.
            codes = Codes.concatenate([layers.codes(layer) for layer in members])
            shape = (len(members), -1, 1) if plan.architecture.is_expert(members[0]) else (-1, 1)
            numbers = torch.arange(len(codes.values)).view(shape)
            for published, rows in revert_weight_conversion(model, {name: numbers}).items():
                packed |= pack(members[0], published.removesuffix(".weight"), codes.select(rows.flatten()))
        tensors = revert_weight_conversion(model, floats) | packed
        file = f"model-{number:05}-of-{len(parts):05}.safetensors"
        own = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        save_file(own, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
        yield {}
    write_index(folder, index)


def write_index(folder: Path, files: dict[str, str]) -> None:
    size = {"total_size": sum((folder / file).stat().st_size for file in set(files.values()))}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": size, "weight_map": files}, indent=1))


def finish(job: Job, folder: Path, card: str, dtype: torch.dtype) -> dict[str, Any]:
    """Write the generation settings and the model card. Returns what the manifest says about the checkpoint."""
    architecture, tokens = job.layers.architecture, job.special_tokens
    generation = job.layers.checkpoint.generation_settings or {"bos_token_id": tokens["bos_id"]}
    # transformers and vLLM stop on these, whatever config.json and the tokenizer say.
    (folder / GENERATION).write_text(json.dumps(generation | {"eos_token_id": tokens["eos_ids"] or None}, indent=2))
    (folder / "README.md").write_text(card, encoding="utf-8")
    return {
        "cpu_operators": {},
        "dtype": str(dtype).removeprefix("torch."),
        "rewinds": not architecture.why_not_llama,
        "long_from": architecture.long_from,
    }
