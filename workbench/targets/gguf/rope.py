"""A scaled RoPE, in the settings and tensors that make llama.cpp's equal transformers'."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from workbench.targets.gguf.families import Family, Keys

_STANDS_STILL = 1e30  # as the divisor of a frequency


def scaled_rope(family: Family, config: Any) -> tuple[Keys, dict[str, Tensor]]:
    """`config` is transformers' for the text model."""
    rope, kind, size = family.rope, family.rope["rope_type"], family.rotated_dims
    if kind == "default":
        return {}, {"rope_freqs.weight": torch.ones(size // 2)} if family.name == "gemma4" else {}
    if kind == "linear":
        return {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}, {}
    if kind == "proportional":
        turning = torch.arange(size // 2) < int(rope.get("partial_rotary_factor", 1) * size // 2)
        return {}, {"rope_freqs.weight": torch.where(turning, float(rope.get("factor", 1)), _STANDS_STILL)}
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind == "llama3":
        return {}, {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(0, size, 2) / size) / frequencies}
    keys: Keys = {"rope.scaling.original_context_length": rope["original_max_position_embeddings"]}
    if kind == "longrope":
        factors = {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
        return keys | {"rope.scaling.attn_factor": float(gain)}, {name: each.float() for name, each in factors.items()}
    factor = float(rope["factor"] or family.architecture.max_context / rope["original_max_position_embeddings"])
    keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    return keys | {"rope.scaling.attn_factor": gain / (1 + 0.1 * math.log(factor))}, {}  # it applies the divisor itself
