"""Our codes in MLX's affine layout: a stream of bits for each row, with a scale and a bias for each group."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.formats import Blocks, Int
from workbench.formats.codes import Codes
from workbench.model.sources import CONFIG
from workbench.targets.checkpoints.mlx_lm import MLXLM, stored_as
from workbench.targets.checkpoints.mlx_lm.families import in_its_terms
from workbench.targets.checkpoints.shards import finish, write_shards
from workbench.targets.job import Job
from workbench.targets.tensors import served_config, source_type

_ROWS_AT_ONCE = 4096


def _bit_stream(indices: Tensor, bits: int) -> Tensor:
    """Lowest bit first, in uint32."""
    spread = np.unpackbits(indices.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(spread.reshape(len(indices), -1), axis=-1, bitorder="little").view(np.int32))


def _packed(codes: Codes, type: Blocks) -> dict[str, Tensor]:
    indices, scales = codes.values, codes.scales
    if isinstance(codes.format, Int):
        lowest = codes.format.limits[0]
        indices = (indices.short() - lowest).byte()
        scales = scales.repeat_interleave(indices.shape[1] // type.group // scales.shape[1], 1).bfloat16()
        biases = lowest * scales
    else:
        assert codes.zeros is not None
        biases = -codes.zeros * scales
    words = torch.cat([_bit_stream(rows, type.bits) for rows in indices.view(torch.uint8).split(_ROWS_AT_ONCE)])
    return {"weight": words.view(torch.uint32), "scales": scales.bfloat16(), "biases": biases.bfloat16()}


def write_checkpoint(job: Job, target: MLXLM, folder: Path, card: str) -> Iterator[dict[str, Any]]:
    layers, types = job.layers, Counter[Blocks]()
    waiting: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(dict)

    def pack(layer: str, name: str, codes: Codes) -> dict[str, Tensor]:
        type = stored_as(codes.format, codes.values.shape[1])
        assert type is not None
        types[type] += 1
        tensors = _packed(codes, type)
        if layers.architecture.family == "qwen3_moe" and layers.architecture.is_expert(layer):
            # Its loader stacks only experts that are in float.
            experts = waiting[name := re.sub(r"experts\.\d+", "switch_mlp", stem := name)]
            experts[int(stem.split(".")[-2])] = tensors
            if len(experts) < layers.architecture.banks[0].count:
                return {}
            tensors = {role: torch.stack([experts[at][role] for at in range(len(experts))]) for role in tensors}
            del waiting[name]
        return {f"{name}.{role}": each for role, each in tensors.items()}

    dtype = torch.float32 if source_type(layers.checkpoint) == torch.float32 else torch.bfloat16  # as the scales are
    yield from write_shards(job, target, pack, dtype, folder)
    config = json.loads(served_config(layers, dtype).to_json_string(use_diff=False))
    text = config.get("text_config") or config
    text |= in_its_terms(text, layers.architecture)
    for usual, _ in types.most_common(1):  # it tells the others by their tensors' shapes
        config["quantization"] = {"group_size": usual.group, "bits": usual.bits, "mode": "affine"}
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    yield finish(job, folder, card, dtype) | {"is_context_cut": job.lengths.context < layers.architecture.max_context}
