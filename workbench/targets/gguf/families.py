"""What llama.cpp's graph for each family expects: its settings, its tensors' layout, and what it cannot compute.

`gguf`'s table gives the tensors' names. A subclass of `Family`, listed in FAMILIES, adds a family.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from workbench.model.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

Keys = dict[str, Any]  # without the architecture's name, which comes before each in the file
_YARN_AS_BUILT_IN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_SLIDING = "sliding_attention"


class Family:
    name: ClassVar[str]  # llama.cpp's
    activation: ClassVar[str] = "silu"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    biased: ClassVar[str] = "[qkv]_proj"  # the layers whose biases it reads
    slides: ClassVar[bool] = False  # whether it knows a sliding window

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.config = architecture, (config := architecture.settings)
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim = config.get("head_dim") or architecture.width // self.heads
        self.rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
        self.layer_types: list[str] = config.get("layer_types") or []

    @property
    def rotated_dims(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", 1))

    @property
    def context(self) -> int:
        """Up to which llama.cpp computes what transformers does."""
        has_window = _SLIDING in (self.layer_types or [_SLIDING]) and not self.slides
        return min(self.architecture.max_context, (has_window and self.config.get("sliding_window")) or 2**31)

    def obstacles(self) -> Iterator[str]:
        """What the model has, and llama.cpp's graph lacks."""
        config, a = self.config, self.architecture
        activation = config.get("hidden_activation") or config.get("hidden_act") or self.activation
        if activation != self.activation:
            yield f"the activation {activation!r}"
        if self.rope["rope_type"] not in self.rope_types:
            yield f"RoPE of type {self.rope['rope_type']!r}"
        for option, usual in _YARN_AS_BUILT_IN.items() if self.rope["rope_type"] == "yarn" else ():
            if self.rope.get(option) not in (None, usual):
                yield f"YaRN with {option} = {self.rope[option]}"
        for option in ("attn_logit_softcapping", "clip_qkv", "conv_bias", "mlp_only_layers"):
            if config.get(option):
                yield f"the config option {option!r}"
        if config.get("use_bidirectional_attention") in (True, "all"):
            yield "attention in both directions"
        for layer in a.matrices():
            if a.has_bias(layer) and not re.fullmatch(self.biased, layer.rpartition(".")[2]):
                yield f"a bias in {layer}"

    def keys(self) -> Keys:
        a, config = self.architecture, self.config
        keys: Keys = {
            "block_count": len(a.blocks),
            "context_length": self.context,
            "embedding_length": a.width,
            "vocab_size": a.vocabulary,
            "feed_forward_length": config.get("intermediate_size", 0),
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps") or config["norm_eps"]),
            "rope.dimension_count": self.rotated_dims,
            "rope.freq_base": float(self.rope["rope_theta"]),
        }
        if a.banks:
            keys["expert_count"] = a.banks[0].count
            keys["expert_used_count"] = config.get("num_experts_per_tok") or config["top_k_experts"]
            keys["expert_feed_forward_length"] = a.banks[0].shapes["down_proj"][1]
        if shared := config.get("shared_expert_intermediate_size"):
            keys["expert_shared_feed_forward_length"] = shared
        return keys

    def moved_inputs(self, layer: str) -> int | None:
        """If `arranged` reorders a layer's inputs, the length of the runs that stay together."""
        return None

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """A matrix may be packed already, so its rows can move, and whole blocks within them."""
        return tensor

    def own_name(self, name: str) -> str | None:
        """Within its block, for a tensor that `gguf`'s table lacks."""
        return "ffn_gate_inp.weight" if name.endswith("router.weight") else None


class Llama(Family):
    name, biased = "llama", "(q|k|v|o|gate|up|down)_proj"
    rope_types = (*Family.rope_types, "llama3")

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """Its RoPE turns neighbouring channels, where transformers' pairs the two halves of a head."""
        if not re.search(r"\.[qk]_proj\.", name):
            return tensor
        return tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)


class Ministral3(Llama):
    name = "mistral3"

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.temperature_scale": float(self.rope.get("llama_4_scaling_beta") or 0),
            "rope.scaling.original_context_length": self.rope["original_max_position_embeddings"],
        }


class SmolLM3(Llama):
    name, biased, rope_types = "smollm3", Family.biased, Family.rope_types

    def obstacles(self) -> Iterator[str]:
        yield from super().obstacles()
        blocks = range(len(self.architecture.blocks))
        if any(bool(self.config["no_rope_layers"][index]) != (index % 4 != 3) for index in blocks):
            yield "other blocks without RoPE than every fourth"


class Granite(Llama):
    name = "granite"

    def keys(self) -> Keys:
        names = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
        names |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}
        return super().keys() | {key: float(self.config[name]) for key, name in names.items()}


class GraniteMoE(Granite):
    name = "granitemoe"


class Qwen2(Family):
    name = "qwen2"


class Qwen3(Family):
    name = "qwen3"


class _Routed(Family):
    normalizes: ClassVar[bool] = False  # whether it makes the chosen experts' shares add up to 1

    def obstacles(self) -> Iterator[str]:
        yield from super().obstacles()
        if self.config["norm_topk_prob"] != self.normalizes:
            yield f"norm_topk_prob = {self.config['norm_topk_prob']}"
        if len(self.architecture.banks) < len(self.architecture.blocks):
            yield "blocks without experts"


class Qwen2MoE(_Routed):
    name = "qwen2moe"


class Qwen3MoE(_Routed):
    name, normalizes = "qwen3moe", True


class OLMoE(_Routed):
    name = "olmoe"


class Qwen35(Family):
    name = "qwen35"

    def obstacles(self) -> Iterator[str]:
        yield from super().obstacles()
        if self.config["linear_key_head_dim"] != self.config["linear_value_head_dim"]:
            yield "keys and values of different sizes in its linear attention"

    def keys(self) -> Keys:
        config = self.config
        return super().keys() | {
            "rope.dimension_sections": [*self.rope.get("mrope_section", [11, 11, 10]), 0][:4],
            "attention.recurrent_layers": [each == "linear_attention" for each in self.layer_types],
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }

    def moved_inputs(self, layer: str) -> int | None:
        shares_keys = self.config["linear_num_key_heads"] != self.config["linear_num_value_heads"]
        return self.config["linear_value_head_dim"] if shares_keys and "linear_attn.out_proj" in layer else None

    def _by_turns(self, tensor: Tensor, axis: int) -> Tensor:
        """transformers keeps the value heads of one key head together. In llama.cpp, the key heads take turns."""
        keys, values = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        return tensor.unflatten(axis, (keys, values // keys, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        import torch

        if ".linear_attn." not in name:
            return tensor + 1 if name.endswith("norm.weight") else tensor
        role = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if role in ("in_proj_qkv", "conv1d"):
            start = 2 * self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"]
            return torch.cat([tensor[:start], self._by_turns(tensor[start:], 0)]).squeeze(1)
        if role == "norm":
            return tensor
        return self._by_turns(-tensor.exp() if role == "A_log" else tensor, int(role == "out_proj"))

    def own_name(self, name: str) -> str | None:
        return "ssm_dt.bias" if name.endswith("dt_bias") else None


class Qwen35MoE(Qwen35):
    name = "qwen35moe"


class Phi3(Family):
    name, rope_types = "phi3", ("default", "longrope")


class LFM2(Family):
    name = "lfm2"

    def keys(self) -> Keys:
        return super().keys() | {
            "feed_forward_length": self.architecture.linears[f"{self.architecture.blocks[0]}.feed_forward.w1"][0],
            "attention.head_count_kv": [0 if each == "conv" else self.kv_heads for each in self.layer_types],
            "shortconv.l_cache": self.config["conv_L_cache"],
        }

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.squeeze(1) if name.endswith("conv.conv.weight") else tensor


class _Gemma(Family):
    activation, slides = "gelu_pytorch_tanh", True

    @property
    def _local_rope(self) -> dict[str, Any]:
        return self.config["rope_parameters"].get(_SLIDING, self.rope)

    def obstacles(self) -> Iterator[str]:
        yield from super().obstacles()
        if self._local_rope["rope_type"] != "default":
            yield f"RoPE of type {self._local_rope['rope_type']!r} in its sliding layers"

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.sliding_window": self.config["sliding_window"],
            "attention.sliding_window_pattern": [each == _SLIDING for each in self.layer_types],
            "rope.freq_base_swa": float(self._local_rope["rope_theta"]),
            "final_logit_softcapping": float(self.config.get("final_logit_softcapping") or 0),
        }


class Gemma3(_Gemma):
    name = "gemma3"

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        if not name.endswith("q_norm.weight"):
            return tensor + 1 if name.endswith("norm.weight") else tensor
        # llama.cpp has its own idea of attention's scale, and tells the 27B model by its depth.
        assumed = self.architecture.width // self.heads if len(self.architecture.blocks) == 62 else self.head_dim
        return (tensor + 1) * (assumed / self.config["query_pre_attn_scalar"]) ** 0.5


class Gemma4(_Gemma):
    name, rope_types = "gemma4", ("default", "proportional")

    def _by_block(self, layer: str) -> list[int]:
        """The outputs of that layer in each block. One that shares another's cache has as many as its kind."""
        a = self.architecture
        sizes = [a.linears.get(f"{block}.{layer}", [0])[0] for block in a.blocks]
        return [size or sizes[self.layer_types.index(kind)] for size, kind in zip(sizes, self.layer_types, strict=True)]

    @property
    def rotated_dims(self) -> int:
        """All of a global head. Its frequencies say which channels stand still."""
        return self._by_block("self_attn.q_proj")[self.layer_types.index("full_attention")] // self.heads

    def obstacles(self) -> Iterator[str]:
        yield from super().obstacles()
        shared = self.config["num_kv_shared_layers"]
        if shared and self.layer_types[-shared - 2 : -shared] != [_SLIDING, "full_attention"]:
            yield "shared caches that do not come from a sliding block and then a global one"

    def keys(self) -> Keys:
        sizes = zip(self._by_block("self_attn.k_proj"), self._by_block("self_attn.q_proj"), strict=True)
        keys = dict.fromkeys(["attention.key_length", "attention.value_length"], self.rotated_dims)
        keys |= dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], self.head_dim)
        return (super().keys() | keys) | {
            "rope.dimension_count_swa": self.head_dim,
            "attention.head_count_kv": [self.heads * of_keys // of_queries for of_keys, of_queries in sizes],
            "feed_forward_length": self._by_block("mlp.gate_proj"),
            "attention.shared_kv_layers": self.config["num_kv_shared_layers"],
            "embedding_length_per_layer_input": self.config["hidden_size_per_layer_input"] or 0,
        }

    def own_name(self, name: str) -> str | None:
        names = {"layer_scalar": "layer_output_scale.weight", "router.scale": "ffn_gate_inp.scale"}
        return (names | {"router.per_expert_scale": "ffn_down_exps.scale"}).get(name.split(".", 3)[-1])


FAMILIES: dict[str, type[Family]] = dict.fromkeys(["llama", "mistral", "mixtral"], Llama)
FAMILIES |= {"ministral3": Ministral3, "smollm3": SmolLM3, "granite": Granite, "granitemoe": GraniteMoE}
FAMILIES |= {"qwen2": Qwen2, "qwen2_moe": Qwen2MoE, "qwen3": Qwen3, "qwen3_moe": Qwen3MoE, "olmoe": OLMoE}
FAMILIES |= {"qwen3_5_text": Qwen35, "qwen3_5_moe_text": Qwen35MoE, "phi3": Phi3, "lfm2": LFM2}
FAMILIES |= {"gemma3_text": Gemma3, "gemma4_text": Gemma4}


def family_of(architecture: Architecture) -> Family:
    return FAMILIES[architecture.family](architecture)
