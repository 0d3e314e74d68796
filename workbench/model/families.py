"""From a Hugging Face config to an Architecture. A row of FAMILIES makes a family `Dense`, which phones can run."""

import inspect
import json
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, first_line
from workbench.base.quiet import quiet_imports
from workbench.model.architecture import Architecture, AttentionKind, Dense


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
_WITH_TOWERS = ("gemma3",)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the input's length
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")

# Options that transformers knows, and that we implement only when they are off.
_UNIMPLEMENTED = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
# Notes left by other tools, and settings for training or sampling. None of them changes the logits.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|is_llama_config|.*_token_ids?|.*dropout.*|gradient_checkpointing|pretraining_tp"
    r"|dtype|torch_dtype|use_cache|architectures|auto_map"
    r"|cache_implementation|sliding_window_pattern|task_specific_params|max_(sequence_)?length|(model_)?name"
)


class _NotDense(Exception):
    pass


def check_supported(raw: dict[str, Any]) -> None:
    """The refusals that need no import of transformers."""
    if not isinstance(raw.get("model_type"), str):
        raise UserError("config.json has no model_type. Use a folder from save_pretrained().")
    if raw.get("quantization_config") or raw.get("quantization"):
        raise UserError("This checkpoint is already quantized. Use the float checkpoint that it was made from.")


def read_architecture(raw: dict[str, Any]) -> Architecture:
    with quiet_imports():
        config = _parse(raw)
        try:
            return _describe(config)
        except _NotDense as reason:
            obstacle = str(reason)
        except UserError:
            raise
        except Exception as error:  # its RoPE code raises many kinds
            raise _rejected(error) from None
        from workbench.model.discovery import discover

        try:
            return discover(
                config, {name: each for name, each in raw.items() if not _HARMLESS.fullmatch(name)}, obstacle
            )
        except UserError:
            raise
        except ImportError as error:
            raise UserError(
                f"transformers needs another package for this model. {' '.join(str(error).split())}"
            ) from None
        except Exception as error:  # any model's own code
            raise UserError(
                f"This model of type {config.model_type!r} cannot be run layer by layer: {first_line(error)}. "
                "Check its config.json, or use another model."
            ) from error


def parse_config(settings: dict[str, Any]) -> Any:
    """Without its choice of kernels, which can name code on the hub."""
    from transformers import AutoConfig

    def without_kernels(options: dict[str, Any]) -> dict[str, Any]:
        return {
            name: each
            for name, each in options.items()
            if not name.endswith(("attn_implementation", "experts_implementation"))
        }

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(
            json.dumps(json.loads(json.dumps(settings), object_hook=without_kernels))
        )
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _parse(raw: dict[str, Any]) -> Any:
    import transformers

    family, classes = raw["model_type"], raw.get("architectures") or []
    is_known = family in transformers.CONFIG_MAPPING
    if raw.get("auto_map") and not (is_known and all(name in dir(transformers) for name in classes)):
        raise UserError(
            f"This model of type {family!r} needs code of its own from the hub, which is never run. "
            "Use a version of it that transformers has built in."
        )
    if not is_known:
        raise UserError(
            f"transformers {transformers.__version__} has no model of type {family!r}. "
            "Check config.json, or upgrade transformers."
        )
    try:
        return parse_config(raw)
    except Exception as error:  # its validators raise many kinds
        raise _rejected(error) from None


def _rejected(error: Exception) -> UserError:
    return UserError(f"transformers rejects config.json: {' '.join(str(error).split())}. Correct it.")


def _is_read(option: str, config: Any) -> bool:
    """Whether transformers' code for this model names an option that its config does not declare."""
    import transformers

    own = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    shared = (
        Path(transformers.__file__).with_name(f"{name}_utils.py") for name in ("masking", "cache", "modeling_rope")
    )
    reading = re.compile(rf"""config(\.|, ["']){re.escape(option)}\b""")
    return any(reading.search(file.read_text(encoding="utf-8")) for file in (*own, *shared))


def _describe(whole: Any) -> Dense:
    config: Any = whole.get_text_config()
    if config.model_type not in FAMILIES or whole.model_type not in (config.model_type, *_WITH_TOWERS):
        raise _NotDense(f"this one is of type {whole.model_type!r}")
    known = type(config)().to_dict().keys()
    for option, value in config.to_dict().items():
        is_off = value is None or (value is False and option != "is_causal")
        is_extra = option not in known and not _HARMLESS.fullmatch(option)
        if not is_off and ((option in _UNIMPLEMENTED and option in known) or (is_extra and _is_read(option, config))):
            raise _NotDense(f"this one has the config option {option!r}")
    activation = config.hidden_activation if "hidden_activation" in known else config.hidden_act
    if activation not in ACTIVATIONS:
        raise _NotDense(f"this one has the activation {activation!r}")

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
    return Dense(**common | FAMILIES[config.model_type](config))


def _attention_kind(config: Any, layer_type: str, head_dim: int) -> AttentionKind:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise _NotDense(f"this one has layers of type {layer_type!r}")
    per_type = layer_type in config.rope_parameters
    rope = config.rope_parameters[layer_type] if per_type else config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise _NotDense(f"this one has RoPE of type {rope['rope_type']!r}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _NotDense("this one has the config option 'partial_rotary_factor'")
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
