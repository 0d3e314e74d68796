"""A quantized model's tensors and config, under the names and in the layout that transformers loads."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from workbench.model.architecture import HEAD
from workbench.model.checkpoint import Checkpoint
from workbench.model.configs import parse_config
from workbench.model.skeleton import model_class
from workbench.recipes.plan import Plan
from workbench.stages.quantized import PreparedLayers


def source_type(checkpoint: Checkpoint) -> torch.dtype:
    """That of the source's weights."""
    config = parse_config(checkpoint.settings)
    is_half = (config.get_text_config().dtype or config.dtype) == torch.float16
    return torch.float32 if checkpoint.float_bits == 32 else torch.float16 if is_half else torch.bfloat16


def stays_tied(plan: Plan) -> bool:
    return plan.shares_head and not plan.has_bridge


def served_config(layers: PreparedLayers, dtype: torch.dtype) -> Any:
    config, tokens = parse_config(layers.checkpoint.settings), layers.checkpoint.special_tokens
    for each in (config, config.get_text_config()):
        each.dtype, each.tie_word_embeddings = dtype, stays_tied(layers.plan)
    config.get_text_config().update({"eos_token_id": tokens["eos_ids"] or None, "bos_token_id": tokens["bos_id"]})
    config.architectures = [model_class(config).__name__]
    return config


def layers_by_tensor(plan: Plan, part: str) -> dict[str, list[str]]:
    """A tensor holds one layer, or one projection of every expert in a block."""
    return {} if part == HEAD and stays_tied(plan) else _by_tensor(plan, part)


def _by_tensor(plan: Plan, part: str) -> dict[str, list[str]]:
    members = defaultdict(list)
    for layer in plan.architecture.matrices(part):
        members[plan.architecture.locate(f"{layer}.weight").name].append(layer)
    return members


def joined(plan: Plan, members: list[str], tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if plan.architecture.is_expert(members[0]) else tensors[0]


def float_matrix(layers: PreparedLayers, members: list[str], dtype: torch.dtype) -> Tensor:
    """What these layers' codes stand for, where they have any."""
    weight = joined(layers.plan, members, [layers.rounded_weight(layer) for layer in members])
    if members == [HEAD] and (bridge := layers.bridge()) is not None:
        weight = weight @ bridge
    is_transposed = layers.architecture.locate(f"{members[0]}.weight").transposed
    return (weight.mT if is_transposed else weight).to(dtype).contiguous()


def other_tensors(layers: PreparedLayers, part: str, dtype: torch.dtype, for_gguf: bool = False) -> dict[str, Tensor]:
    """A block's other tensors. The head's file takes all that are in no block, a model's other towers too.

    A GGUF file has no towers, and packs the plan's tables itself.
    """
    checkpoint, architecture = layers.checkpoint, layers.architecture
    ours = {architecture.locate(f"{layer}.weight").name for layer in architecture.matrices()}
    ours |= {f"{path}.weight" for path in layers.plan.tables if for_gguf}
    prefixes = {block: f"{architecture.path(block)}." for block in architecture.blocks}
    of_text = architecture.floats.keys() | {
        architecture.locate(f"{each}.bias").name for each in architecture.matrices()
    }
    names = (name for name in checkpoint.shapes if name not in ours and (name in of_text or not for_gguf))
    here = (name for name in names if next((b for b, each in prefixes.items() if name.startswith(each)), HEAD) == part)
    tensors = {name: _as_scored(layers, name) for name in here}
    changed = _in_new_basis(layers, part) if layers.has_new_basis else {}
    return tensors | {name: each.to(dtype).contiguous() for name, each in changed.items()}


def _as_scored(layers: PreparedLayers, name: str) -> Tensor:
    stored = layers.checkpoint.stored(name)
    if (path := name.removesuffix(".weight")) in layers.plan.tables:
        return torch.cat([codes.dequantize().to(stored.dtype) for codes in layers.table_codes(path)])
    return stored.clone(memory_format=torch.contiguous_format)


def _in_new_basis(layers: PreparedLayers, part: str) -> dict[str, Tensor]:
    """Rotations and channel scales change norms, routers and biases."""
    architecture, tensors = layers.architecture, dict[str, Tensor]()
    for name in architecture.small_layers(part):
        own = layers.small_tensors(name).items()
        tensors |= {f"{architecture.path(name)}.{role}": each for role, each in own if each is not None}
    for members in _by_tensor(layers.plan, part).values():
        if biases := [bias for layer in members if (bias := layers.bias(layer)) is not None]:
            tensors[architecture.locate(f"{members[0]}.bias").name] = joined(layers.plan, members, biases)
    return tensors
