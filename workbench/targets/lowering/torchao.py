"""Write a Hugging Face checkpoint, a file for each part."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torchao.core.config import config_to_dict
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from workbench.base.keys import digest
from workbench.base.values import read_json
from workbench.methods.gpu import gpu_config, gpu_tensor
from workbench.methods.stages import PreparedLayers
from workbench.model.checkpoint import GENERATION
from workbench.model.plan import Plan
from workbench.recipes.formats import FP8, Int
from workbench.recipes.recipe import EMBEDDING, HEAD, Scheme
from workbench.targets.lowering.job import Job
from workbench.targets.target import FUSED
from workbench.targets.torchao import block_scheme, stays_tied


def write_checkpoint(job: Job, folder: Path, card: str) -> Iterator[dict[str, Any]]:
    """Each file waits in the store until all are written, so that a stopped export resumes."""
    layers, plan, scheme = job.layers, job.layers.plan, block_scheme(job.layers.plan)
    config = AutoConfig.from_pretrained(layers.checkpoint.folder, trust_remote_code=False).get_text_config()
    dtype = _float_type(scheme, torch.float32 if layers.checkpoint.float_bits == 32 else config.dtype)

    def write_part(part: str, out: Path) -> None:
        tensors, metadata = _tensors(layers, part, dtype), {}
        if any(scheme):
            tensors, metadata = flatten_tensor_state_dict(tensors)
        save_file(tensors, out / "part", metadata | {"format": "pt"})

    parts, stored = plan.architecture.parts, []
    for part in parts:
        stored.append(job.store.folder("shards", digest(job.key, part), partial(write_part, part)))
        yield {}
    # transformers keeps one file's list of names, and vLLM reads each file's. So every list names every tensor.
    files = [folder / f"model-{index:05}-of-{len(parts):05}.safetensors" for index in range(1, len(parts) + 1)]
    metadata, index = _joint_metadata([each / "part" for each in stored]), dict[str, str]()
    for source, file in zip(stored, files, strict=True):
        with safe_open(source / "part", "pt") as part_file:
            tensors = {name: part_file.get_tensor(name) for name in part_file.keys()}  # noqa: SIM118
        save_file(tensors, file, metadata)
        index |= dict.fromkeys(tensors, file.name)
        job.store.discard("shards", source.name)
    size = {"total_size": sum(file.stat().st_size for file in files)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": size, "weight_map": index}, indent=1))

    config.dtype, config.tie_word_embeddings = dtype, stays_tied(plan)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.eos_token_id, config.bos_token_id = job.special_tokens["eos_ids"] or None, job.special_tokens["bos_id"]
    if any(scheme):
        config.quantization_config = {
            "quant_method": "torchao",
            "quant_type": {"default": config_to_dict(gpu_config(scheme))},
            "modules_to_not_convert": _in_float(plan),
        }
    config.save_pretrained(folder)
    source = layers.checkpoint.folder / GENERATION
    generation = read_json(source) if source.exists() else {"bos_token_id": config.bos_token_id}
    # transformers and vLLM stop on these, whatever config.json and the tokenizer say.
    (folder / GENERATION).write_text(json.dumps(generation | {"eos_token_id": config.eos_token_id}, indent=2))
    (folder / "README.md").write_text(card, encoding="utf-8")
    saved_type = str(dtype).removeprefix("torch.")
    yield {"cpu_operators": {}, "scheme": [each and str(each) for each in scheme], "dtype": saved_type}


def _float_type(scheme: Scheme, source: torch.dtype | None) -> torch.dtype:
    """Of the tensors that are not quantized, which is also the type that a loader computes in."""
    if scheme.activations == Int(8):
        return torch.float32  # the kernel subtracts the zero points' large term after rounding to this type
    if source is None or scheme.activations == FP8() or (scheme.weights and scheme.weights.group):
        return torch.bfloat16  # those kernels take nothing else
    if source == torch.float16 and scheme.weights == Int(8):
        return torch.bfloat16  # the kernel sums the codes' products before it scales them, which overflows fp16
    return source


def _tensors(layers: PreparedLayers, part: str, dtype: torch.dtype) -> dict[str, Tensor]:
    plan, architecture, tensors = layers.plan, layers.architecture, {}
    for layer in [] if part == HEAD and stays_tied(plan) else architecture.matrices(part):
        scheme = plan.schemes[layer]
        if scheme.weights and layer not in (EMBEDDING, HEAD):
            tensors[f"{layer}.weight"] = gpu_tensor(layers.codes(layer), scheme, dtype)
            continue
        weight = layers.rounded_weight(layer)
        if layer == HEAD and (bridge := layers.bridge()) is not None:
            weight = weight @ bridge
        tensors[f"{layer}.weight"] = weight.to(dtype).contiguous()
    for name in architecture.vectors(part):
        layer, _, role = name.rpartition(".")
        vector = layers.gain(layer) - architecture.norm_offset if role == "weight" else layers.bias(layer)
        assert vector is not None
        tensors[name] = vector.to(dtype)
    return tensors


def _joint_metadata(files: list[Path]) -> dict[str, str]:
    metadata, names = dict[str, str](), []
    for file in files:
        with safe_open(file, "pt") as opened:
            metadata |= opened.metadata()
        names += json.loads(metadata.pop("tensor_names", "[]"))
    return metadata | ({"tensor_names": json.dumps(names)} if names else {})


def _in_float(plan: Plan) -> list[str]:
    """By transformers' names, and by those that vLLM gives to fused layers."""
    layers = [layer for layer, scheme in plan.schemes.items() if layer not in (EMBEDDING, HEAD) and not any(scheme)]
    fused = [
        layer.removesuffix(first) + name
        for name, (first, *_) in FUSED.items()
        for layer in layers
        if layer.endswith(first)
    ]
    return [HEAD, *layers, *fused]
