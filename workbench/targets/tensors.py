"""A quantized model's tensors and config, under the names and in the layout that transformers loads."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from workbench.methods.stages import PreparedLayers
from workbench.model.architecture import Dense
from workbench.model.checkpoint import Checkpoint
from workbench.model.families import parse_config
from workbench.model.plan import Plan
from workbench.model.skeleton import model_class
from workbench.recipes.recipe import HEAD


def stays_tied(plan: Plan) -> bool:
    return plan.shares_head and not plan.has_bridge


def served_config(layers: PreparedLayers, dtype: torch.dtype) -> Any:
    """Of a dense model, only the text model is read, and so only that is described."""
    whole, tokens = parse_config(layers.checkpoint.settings), layers.checkpoint.special_tokens
    config = whole.get_text_config() if isinstance(layers.architecture, Dense) else whole
    for each in (config, config.get_text_config()):
        each.dtype, each.tie_word_embeddings = dtype, stays_tied(layers.plan)
    config.get_text_config().update({"eos_token_id": tokens["eos_ids"] or None, "bos_token_id": tokens["bos_id"]})
    config.architectures = [model_class(config).__name__]
    return config


def layers_by_tensor(plan: Plan, part: str) -> dict[str, list[str]]:
    """A tensor holds one layer, or one projection of every expert in a block."""
    members = defaultdict(list)
    for layer in [] if part == HEAD and stays_tied(plan) else plan.architecture.matrices(part):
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


def other_tensors(layers: PreparedLayers, part: str, dtype: torch.dtype) -> dict[str, Tensor]:
    is_dense = isinstance(layers.architecture, Dense)
    return _vectors(layers, part, dtype) if is_dense else _unchanged(layers.checkpoint, part)


def _unchanged(checkpoint: Checkpoint, part: str) -> dict[str, Tensor]:
    """A block's other tensors. The head's file takes all that are in no block, a model's other towers too."""
    architecture = checkpoint.architecture
    ours = {architecture.locate(f"{layer}.weight").name for layer in architecture.matrices()}
    prefixes = {block: f"{architecture.path(block)}." for block in architecture.blocks}
    names = (name for name in checkpoint.pretrained.tensors if name not in ours)
    here = (name for name in names if next((b for b, each in prefixes.items() if name.startswith(each)), HEAD) == part)
    return {name: checkpoint.stored(name).clone(memory_format=torch.contiguous_format) for name in here}


def _vectors(layers: PreparedLayers, part: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Rotations and channel scales change a dense model's gains and biases."""
    architecture, tensors = layers.architecture.dense, {}
    for name in architecture.vectors(part):
        layer, _, role = name.rpartition(".")
        vector = layers.gain(layer) - architecture.norm_offset if role == "weight" else layers.bias(layer)
        assert vector is not None
        tensors[name] = vector.to(dtype)
    return tensors
