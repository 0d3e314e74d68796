"""The graph that the ExecuTorch targets lower, for models of the Llama kind.

B is the batch, T the tokens, D the width, H the heads (or key-value heads) and E the head size.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.model.architecture import EMBEDDING, FINAL_NORM, HEAD, part_of
from workbench.model.llama_kind import AttentionKind, LlamaKind


class Layers(Protocol):
    """Supplies the weighted layers, by name, as one backend wants them."""

    def linear(self, name: str) -> nn.Module: ...
    def embedding(self, name: str) -> nn.Module: ...
    def norm(self, name: str) -> nn.Module: ...
    def online(self, site: str) -> nn.Module:
        """A rotation of the activations at a site, or nothing. Layers that share an input go by the first of them."""
        ...


class Cache(Protocol):
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Remember these keys and values, and attend to the past. All are [B, T, H, E]."""
        ...


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which key positions [S] each query position [T] may see: [T, S]."""
    seen = queries[:, None] >= keys
    return seen & (queries[:, None] - window < keys) if window else seen


class RMSNorm(nn.Module):
    def __init__(self, gain: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(gain, requires_grad=False), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


@dataclass
class Rope:
    cos: Tensor  # [T, 1, E]
    sin: Tensor  # [T, 1, E], negated in its first half

    @classmethod
    def at(cls, positions: Tensor, kind: AttentionKind) -> "Rope":
        signed = [-frequency for frequency in kind.frequencies] + list(kind.frequencies)
        angles = positions.float().view(-1, 1, 1) * torch.tensor(signed, device=positions.device)
        return cls(scaled(angles.cos(), kind.rope_gain), scaled(angles.sin(), kind.rope_gain))

    def __call__(self, x: Tensor) -> Tensor:  # [B, T, H, E]
        half = x.shape[-1] // 2
        return x * self.cos + torch.cat([x[..., half:], x[..., :half]], -1) * self.sin


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Attention(nn.Module):
    def __init__(self, architecture: LlamaKind, name: str, layers: Layers) -> None:
        super().__init__()
        self.architecture = architecture
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (layers.linear(f"{name}.{p}_proj") for p in "qkvo")
        self.q_norm, self.k_norm = (
            layers.norm(f"{name}.{p}_norm") if architecture.qk_norm else nn.Identity() for p in "qk"
        )
        self.queries, self.keys, self.values = (
            layers.online(f"{part_of(name)}.{site}") for site in ("queries", "keys", "values")
        )

    def mix(self, x: Tensor, rope: Rope, cache: Cache) -> Tensor:
        """Everything up to the output projection: [B, T, D] to [B, T, H * E]."""
        a, batch = self.architecture, x.shape[0]
        queries = rope(self.q_norm(self.q_proj(x).view(batch, -1, a.heads, a.head_dim)))
        keys = rope(self.k_norm(self.k_proj(x).view(batch, -1, a.kv_heads, a.head_dim)))
        values = self.v_proj(x).view(batch, -1, a.kv_heads, a.head_dim)
        mixed = cache.attend(self.queries(queries), self.keys(keys), self.values(values), a.attention_scale)
        return mixed.reshape(batch, -1, a.heads * a.head_dim)


class MLP(nn.Module):
    def __init__(self, architecture: LlamaKind, name: str, layers: Layers) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            layers.linear(f"{name}.{p}_proj") for p in ("gate", "up", "down")
        )
        self.activation: nn.Module = nn.SiLU() if architecture.activation == "silu" else nn.GELU("tanh")
        self.down_input = layers.online(f"{name}.down_proj")

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.down_input(self.activation(self.gate_proj(x)) * self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, architecture: LlamaKind, name: str, layers: Layers) -> None:
        super().__init__()
        self.sandwich, self.residual_scale = architecture.sandwich_norms, architecture.residual_scale
        self.input_layernorm = layers.norm(f"{name}.input_layernorm")
        self.self_attn = Attention(architecture, f"{name}.self_attn", layers)
        self.post_attention_layernorm = layers.norm(f"{name}.post_attention_layernorm")
        self.mlp = MLP(architecture, f"{name}.mlp", layers)
        self.attention_input = layers.online(f"{name}.self_attn.q_proj")
        self.mlp_input = layers.online(f"{name}.mlp.gate_proj")
        if self.sandwich:
            self.pre_feedforward_layernorm = layers.norm(f"{name}.pre_feedforward_layernorm")
            self.post_feedforward_layernorm = layers.norm(f"{name}.post_feedforward_layernorm")

    def forward(self, x: Tensor, cache: Cache, rope: Rope, last_only: bool = False) -> Tensor:
        """With `last_only` the output is the last token's, and the others go no further than the cache."""
        branch = self.self_attn.mix(self.attention_input(self.input_layernorm(x)), rope, cache)
        if last_only:
            x, branch = x[:, -1].unsqueeze(1), branch[:, -1].unsqueeze(1)
        branch = self.self_attn.o_proj(branch)
        x = x + scaled(self.post_attention_layernorm(branch) if self.sandwich else branch, self.residual_scale)

        norm = self.pre_feedforward_layernorm if self.sandwich else self.post_attention_layernorm
        branch = self.mlp(self.mlp_input(norm(x)))
        return x + scaled(self.post_feedforward_layernorm(branch) if self.sandwich else branch, self.residual_scale)


class Embed(nn.Module):
    """The first part: tokens [B, T] to [B, T, D]."""

    def __init__(self, architecture: LlamaKind, layers: Layers) -> None:
        super().__init__()
        self.embed_tokens, self.scale = layers.embedding(EMBEDDING), architecture.embedding_scale
        self.output = layers.online(EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        return scaled(self.output(self.embed_tokens(tokens)), self.scale)


class Head(nn.Module):
    """The last part: [..., D] to logits."""

    def __init__(self, architecture: LlamaKind, layers: Layers) -> None:
        super().__init__()
        self.norm, self.lm_head, self.scale = layers.norm(FINAL_NORM), layers.linear(HEAD), architecture.logit_scale
        self.input = layers.online(HEAD)

    def forward(self, x: Tensor) -> Tensor:
        return scaled(self.lm_head(self.input(self.norm(x))), self.scale)


def build_part(architecture: LlamaKind, name: str, layers: Layers) -> nn.Module:
    if name in (EMBEDDING, HEAD):
        return (Head if name == HEAD else Embed)(architecture, layers)
    return Block(architecture, name, layers)
