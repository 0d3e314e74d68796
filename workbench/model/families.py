"""From a Hugging Face config to an Architecture. A new family is one row of FAMILIES."""

import math
import re
from collections.abc import Callable
from typing import Any

from workbench.base.errors import UserError
from workbench.model.architecture import Architecture, AttentionKind


def _attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: Any) -> dict[str, Any]:
    return _attention_biases(config) | {"mlp_bias": config.mlp_bias}


def _granite(config: Any) -> dict[str, Any]:
    return _llama(config) | {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def _gemma3(config: Any) -> dict[str, Any]:
    return _attention_biases(config) | {
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
        "qk_norm": True,
        "sandwich_norms": True,
        "norm_offset": 1.0,
    }


FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": lambda config: {},
    "qwen2": lambda config: {"qkv_bias": True},
    "qwen3": lambda config: _attention_biases(config) | {"qk_norm": True},
    "granite": _granite,
    "gemma3_text": _gemma3,
}
MULTIMODAL = {"gemma3": "gemma3_text"}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the input's length
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")

# Options that transformers knows, and that we implement only when they are off.
_UNIMPLEMENTED = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
# Notes left by other tools, and settings for training or sampling. None of them changes the logits.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|is_llama_config|.*_token_ids?|.*dropout.*|gradient_checkpointing|pretraining_tp"
    r"|cache_implementation|sliding_window_pattern|task_specific_params|max_(sequence_)?length|(model_)?name"
)


def check_supported(raw: dict[str, Any]) -> None:
    """The refusals that need no import of transformers."""
    family = raw.get("model_type")
    if family not in FAMILIES and family not in MULTIMODAL:
        raise UserError(
            f"Unsupported model type {family!r}. Use a model of type: {', '.join([*FAMILIES, *MULTIMODAL])}."
        )
    if raw.get("quantization_config") or raw.get("quantization"):
        raise UserError("This checkpoint is already quantized. Use the float checkpoint that it was made from.")


def read_architecture(raw: dict[str, Any]) -> Architecture:
    from transformers import CONFIG_MAPPING

    try:
        return _describe(CONFIG_MAPPING[raw["model_type"]].from_dict(dict(raw)))
    except UserError:
        raise
    except Exception as error:  # its validators and its RoPE code raise many kinds
        raise UserError(f"transformers rejects config.json: {' '.join(str(error).split())}. Correct it.") from None


def _describe(whole: Any) -> Architecture:
    config: Any = whole.get_text_config()
    known = type(config)().to_dict().keys()
    for option, value in config.to_dict().items():
        is_off = value is None or value is False
        if not is_off and (option in _UNIMPLEMENTED or (option not in known and not _HARMLESS.fullmatch(option))):
            raise UserError(
                f"The config option {option!r} is not implemented. "
                "If it does not affect the model's output, remove it from config.json in a local copy."
            )
    activation = config.hidden_activation if "hidden_activation" in known else config.hidden_act
    if activation not in ACTIVATIONS:
        raise UserError(f"The activation {activation!r} is not implemented. Use a model with one of {ACTIVATIONS}.")

    if config.max_position_embeddings < 16:
        raise UserError("The config option 'max_position_embeddings' must be 16 or more. Correct it.")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    uniform = "sliding_attention" if "sliding_window" in known and config.sliding_window else "full_attention"
    layer_types = config.layer_types if "layer_types" in known else [uniform] * config.num_hidden_layers
    kinds = sorted(set(layer_types))
    common = {
        "family": config.model_type,
        "vocabulary": config.vocab_size,
        "width": config.hidden_size,
        "mlp_width": config.intermediate_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "max_context": config.max_position_embeddings,
        "norm_eps": config.rms_norm_eps,
        "tied": whole.tie_word_embeddings,
        "attention_kinds": [_attention_kind(config, kind, head_dim) for kind in kinds],
        "layer_kinds": [kinds.index(kind) for kind in layer_types],
        "attention_scale": head_dim**-0.5,
        "activation": activation,
    }
    return Architecture(**common | FAMILIES[config.model_type](config))


def _attention_kind(config: Any, layer_type: str, head_dim: int) -> AttentionKind:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise UserError(f"The layer type {layer_type!r} is not implemented. Use full or sliding attention.")
    per_type = layer_type in config.rope_parameters
    rope = config.rope_parameters[layer_type] if per_type else config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise UserError(
            f"The RoPE type {rope['rope_type']!r} is not implemented. Use a model with one of {ROPE_TYPES}."
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError("The config option 'partial_rotary_factor' is not implemented. Use a model with full RoPE.")
    if rope["rope_type"] == "default":
        frequencies, gain = [rope["rope_theta"] ** (-index / head_dim) for index in range(0, head_dim, 2)], 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type if per_type else None)
        frequencies = scaled.tolist()
    if not all(0 < each < math.inf for each in frequencies):
        raise UserError(f"The RoPE settings in config.json give no usable frequencies: {rope}. Correct them.")
    window = config.sliding_window if layer_type == "sliding_attention" else None
    return AttentionKind(window=window, frequencies=tuple(frequencies), rope_gain=gain)
