"""mlx-lm has a model of its own for each type. What those read of a config, and what they would get wrong."""

from collections.abc import Iterator
from typing import Any

from workbench.model.architecture import Architecture

_USUAL: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
# The types that give transformers' logits in the tests, each with the kinds of RoPE that it has.
FAMILIES = dict.fromkeys(["llama", "mistral", "ministral3", "smollm3", "granite", "qwen2", "qwen3"], _USUAL)
FAMILIES |= dict.fromkeys(["mixtral", "qwen3_moe", "lfm2"], ("default",))
FAMILIES |= {"gemma3_text": ("default", "linear"), "phi3": ("default", "longrope")}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_WITH_WINDOWS = ("llama", "mistral", "ministral3", "smollm3", "gemma3_text")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    return config["rope_parameters"].get(_FULL, config["rope_parameters"])


def _layer_types(config: dict[str, Any]) -> list[str]:
    uniform = _SLIDING if config.get("sliding_window") else _FULL
    return config.get("layer_types") or [uniform] * config["num_hidden_layers"]


def _period(config: dict[str, Any]) -> int:
    """Of Gemma's global blocks."""
    return [*_layer_types(config), _FULL].index(_FULL) + 1


def context(architecture: Architecture) -> int:
    """Up to which it computes what transformers does."""
    types = _layer_types(architecture.settings)
    is_ignored = _SLIDING in types and not (architecture.family in _WITH_WINDOWS and _FULL in types)
    return min(architecture.max_context, architecture.settings["sliding_window"] if is_ignored else 2**31)


def obstacles(architecture: Architecture) -> Iterator[str]:
    config, is_gemma = architecture.settings, architecture.family == "gemma3_text"
    rope, types = _rope(config), _layer_types(config)
    if rope["rope_type"] not in FAMILIES[architecture.family]:
        yield f"RoPE of type {rope['rope_type']!r}"
    if rope.get("attention_factor") or rope.get("truncate") is False:
        yield "a RoPE with its own `attention_factor` or `truncate`"
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    if activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
        yield f"the activation {activation!r}"
    for option in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if config.get(option):
            yield f"the config option {option!r}"
    is_global = [(index + 1) % _period(config) == 0 for index in range(len(types))]
    if is_gemma and not (any(is_global) and is_global == [each == _FULL for each in types]):
        yield "global blocks at uneven distances"


def in_its_terms(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Most of its models read only the names from before transformers 5, and would fall back on defaults."""
    rope, types = _rope(config), _layer_types(config)
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]},
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0),
        "head_dim": config.get("head_dim") or architecture.width // config["num_attention_heads"],
        "layer_types": types if set(types) != {_SLIDING} else [_FULL] * len(types),  # it fails without a global one
        "block_dim": architecture.width,
    }
    if local := config["rope_parameters"].get(_SLIDING):
        older |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": _period(config)}
    return older | ({"num_experts": architecture.banks[0].count} if architecture.banks else {})
