"""The numbers from which the ExecuTorch targets build their own graph. A row of FAMILIES adds a family to them."""

import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from workbench.base.errors import UserError
from workbench.base.values import Value


class AttentionKind(Value):
    """What layers of one kind share: how far back they see, and their rotary frequencies."""

    window: int | None
    frequencies: tuple[float, ...]
    rope_gain: float


class LlamaKind(Value):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    attention_kinds: tuple[AttentionKind, ...]
    layer_kinds: tuple[int, ...]  # per layer, an index into attention_kinds
    attention_scale: float
    activation: Literal["silu", "gelu_pytorch_tanh"]
    qk_norm: bool = False
    sandwich_norms: bool = False  # a norm after each branch as well as before it
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def attention_kind(self, block: str) -> int:
        return self.layer_kinds[int(block.rpartition(".")[2])]

    def attention_of(self, block: str) -> AttentionKind:
        return self.attention_kinds[self.attention_kind(block)]

    def shape_at(self, site: str) -> tuple[int, ...]:
        """Of one sequence's activations, with -1 for the tokens."""
        by_head = {"queries": self.heads, "keys": self.kv_heads, "values": self.kv_heads}
        if (kind := site.rpartition(".")[2]) in by_head:
            return 1, -1, by_head[kind], self.head_dim
        return 1, -1, {"down_proj": self.mlp_width, "o_proj": self.heads * self.head_dim}.get(kind, self.width)


class NotLlamaKind(Exception):
    pass


def _granite(config: Any) -> dict[str, Any]:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def _gemma3(config: Any) -> dict[str, Any]:
    return {
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
        "qk_norm": True,
        "sandwich_norms": True,
    }


FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": lambda config: {},
    "mistral": lambda config: {},
    "qwen2": lambda config: {},
    "qwen3": lambda config: {"qk_norm": True},
    "granite": _granite,
    "gemma3_text": _gemma3,
}
_WITH_TOWERS = ("gemma3",)
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the input's length
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")

# Options that transformers knows, and that we implement only when they are off.
_UNIMPLEMENTED = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
# Notes left by other tools, and settings for training or sampling. None of them changes the logits.
HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|is_llama_config|.*_token_ids?|.*dropout.*|gradient_checkpointing|pretraining_tp"
    r"|dtype|torch_dtype|use_cache|architectures|auto_map"
    r"|cache_implementation|sliding_window_pattern|task_specific_params|max_(sequence_)?length|(model_)?name"
)


def _is_read(option: str, config: Any) -> bool:
    """Whether transformers' code for this model names an option that its config does not declare."""
    import transformers

    own = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    shared = (
        Path(transformers.__file__).with_name(f"{name}_utils.py") for name in ("masking", "cache", "modeling_rope")
    )
    reading = re.compile(rf"""config(\.|, ["']){re.escape(option)}\b""")
    return any(reading.search(file.read_text(encoding="utf-8")) for file in (*own, *shared))


def describe(whole: Any) -> LlamaKind:
    """From transformers' config."""
    config: Any = whole.get_text_config()
    if config.model_type not in FAMILIES or whole.model_type not in (config.model_type, *_WITH_TOWERS):
        raise NotLlamaKind(f"this one is of type {whole.model_type!r}")
    known = type(config)().to_dict().keys()
    for option, value in config.to_dict().items():
        is_off = value is None or (value is False and option != "is_causal")
        is_extra = option not in known and not HARMLESS.fullmatch(option)
        if not is_off and ((option in _UNIMPLEMENTED and option in known) or (is_extra and _is_read(option, config))):
            raise NotLlamaKind(f"this one has the config option {option!r}")
    activation = config.hidden_activation if "hidden_activation" in known else config.hidden_act
    if activation not in ACTIVATIONS:
        raise NotLlamaKind(f"this one has the activation {activation!r}")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    uniform = "sliding_attention" if "sliding_window" in known and config.sliding_window else "full_attention"
    layer_types = config.layer_types if "layer_types" in known else [uniform] * config.num_hidden_layers
    kinds = sorted(set(layer_types))
    common = {
        "width": config.hidden_size,
        "mlp_width": config.intermediate_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": head_dim,
        "norm_eps": config.rms_norm_eps,
        "attention_kinds": [_attention_kind(config, kind, head_dim) for kind in kinds],
        "layer_kinds": [kinds.index(kind) for kind in layer_types],
        "attention_scale": head_dim**-0.5,
        "activation": activation,
    }
    return LlamaKind(**common | FAMILIES[config.model_type](config))


def _attention_kind(config: Any, layer_type: str, head_dim: int) -> AttentionKind:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise NotLlamaKind(f"this one has layers of type {layer_type!r}")
    per_type = layer_type in config.rope_parameters
    rope = config.rope_parameters[layer_type] if per_type else config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise NotLlamaKind(f"this one has RoPE of type {rope['rope_type']!r}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotLlamaKind("this one has the config option 'partial_rotary_factor'")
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
