"""Tiny random models of architectures that only transformers can run, with every kind of block that each has."""

import transformers

from tests import tiny

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_CACHE = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
ARCHITECTURES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "gemma4_text": SHARED_CACHE | {"global_head_dim": 32, "final_logit_softcapping": 5.0},
    "gemma3n_text": SHARED_CACHE | {"laurel_rank": 32, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {},
    "ministral3": {"head_dim": 16},
    "gpt_oss": SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32}
    | {"logits_scaling": 2.0},
    "gpt2": {},
    "granitemoe": {"num_local_experts": 4, "embedding_multiplier": 3.0, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "gemma2": SLIDING | {"head_dim": 16, "final_logit_softcapping": 5.0},
    "olmo2": {},
    "cohere2": SLIDING,
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "falcon": {},
    "bloom": {},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16},
}
# Those with a recurrent or convolution state, or whose attention goes by a token's index.
CANNOT_SHARE = {"qwen3_5_text", "qwen3_5_moe_text", "lfm2", "granitemoehybrid", "bloom", "mamba2"}


def make_config(kind, **changes):
    return transformers.AutoConfig.for_model(
        kind, **tiny.COMMON | {"num_hidden_layers": 2} | ARCHITECTURES[kind] | changes
    )


def make_model(kind, **changes):
    model = transformers.AutoModelForCausalLM.from_config(make_config(kind, **changes))
    return tiny.randomize(model).requires_grad_(False)


def with_a_tower(kind):
    text = make_config({"qwen3_5": "qwen3_5_text", "mistral3": "ministral3", "gemma4": "gemma4_text"}[kind])
    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "head_dim": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64} if kind == "qwen3_5" else {}
    text.pad_token_id = 2
    config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), vision_config=vision)
    return tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).requires_grad_(False)
