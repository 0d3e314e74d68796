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

from workbench.base.keys import digest
from workbench.base.values import read_json
from workbench.formats import FP8, Int, Scheme
from workbench.formats.codes import Codes
from workbench.model.checkpoint import Checkpoint
from workbench.model.configs import parse_config
from workbench.model.sources import CONFIG
from workbench.recipes.plan import Plan
from workbench.stages.gpu import gpu_config, gpu_tensor
from workbench.stages.quantized import PreparedLayers
from workbench.targets.checkpoints.shards import finish, write_index
from workbench.targets.job import Job
from workbench.targets.target import FUSED
from workbench.targets.tensors import float_matrix, joined, layers_by_tensor, other_tensors, served_config
from workbench.targets.torchao import block_scheme, is_packed


def write_checkpoint(job: Job, folder: Path, card: str) -> Iterator[dict[str, Any]]:
    """Each file waits in the store until all are written, so that a stopped export resumes."""
    layers, plan, scheme = job.layers, job.layers.plan, block_scheme(job.layers.plan)
    checkpoint, source = layers.checkpoint, parse_config(layers.checkpoint.settings)
    stated = source.get_text_config().dtype or source.dtype
    config = served_config(
        layers, dtype := _float_type(scheme, torch.float32 if checkpoint.float_bits == 32 else stated)
    )
    is_quantized = any(is_packed(plan, layer) for layer in plan.shapes)

    def write_part(part: str, out: Path) -> None:
        tensors = {name: _matrix(layers, members, dtype) for name, members in layers_by_tensor(plan, part).items()}
        tensors, metadata = tensors | other_tensors(layers, part, dtype), {}
        if is_quantized:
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
    write_index(folder, index)

    if is_quantized:
        config.quantization_config = {
            "quant_method": "torchao",
            "quant_type": {"default": config_to_dict(gpu_config(scheme))},
            "modules_to_not_convert": _in_float(plan, checkpoint),
        }
    config.save_pretrained(folder)
    if any(is_packed(plan, layer) for layer in plan.shapes if plan.architecture.is_expert(layer)):
        settings = read_json(folder / CONFIG) | {"experts_implementation": "eager"}  # the others take no such tensor
        (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    yield finish(job, folder, card, dtype) | {"scheme": [each and str(each) for each in scheme]}


def _float_type(scheme: Scheme, source: torch.dtype | None) -> torch.dtype:
    """Of the tensors that are not quantized, which is also the type that a loader computes in."""
    if scheme.activations == Int(8):
        return torch.float32  # the kernel subtracts the zero points' large term after rounding to this type
    if source is None or scheme.activations == FP8() or (scheme.weights and scheme.weights.group):
        return torch.bfloat16  # those kernels take nothing else
    if source == torch.float16 and scheme.weights == Int(8):
        return torch.bfloat16  # the kernel sums the codes' products before it scales them, which overflows fp16
    return source


def _matrix(layers: PreparedLayers, members: list[str], dtype: torch.dtype) -> Tensor:
    if not is_packed(plan := layers.plan, members[0]):
        return float_matrix(layers, members, dtype)
    codes = [layers.codes(layer) for layer in members]
    values, scales = (joined(plan, members, [getattr(each, field) for each in codes]) for field in ("values", "scales"))
    return gpu_tensor(Codes(codes[0].format, values, scales, None), plan.schemes[members[0]], dtype)


def _joint_metadata(files: list[Path]) -> dict[str, str]:
    metadata, names = dict[str, str](), []
    for file in files:
        with safe_open(file, "pt") as opened:
            metadata |= opened.metadata()
        names += json.loads(metadata.pop("tensor_names", "[]"))
    return metadata | ({"tensor_names": json.dumps(names)} if names else {})


def _in_float(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    """By transformers' names, and by those that vLLM gives to fused layers."""
    architecture = plan.architecture
    packed = {architecture.path(layer) for layer in plan.shapes if is_packed(plan, layer)}
    layers = [layer for layer in checkpoint.linear_modules if layer not in packed]
    fused = [
        layer.removesuffix(first) + name
        for name, (first, *_) in FUSED.items()
        for layer in layers
        if layer.endswith(first)
    ]
    return [*layers, *fused]
