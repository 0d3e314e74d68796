"""Our own graph for models of the Llama kind. Layers are known by their Hugging Face names.

B is the batch, T the tokens, D the width, H the heads (or key-value heads) and E the head size.
"""

from collections.abc import Generator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.model.architecture import Architecture, AttentionKind, Dense, Site
from workbench.model.caches import Cache, EndToEnd, KVCache, NoCache
from workbench.model.network import Whole
from workbench.recipes.recipe import EMBEDDING, HEAD


class Layers(Protocol):
    """Supplies the weighted layers, by name. Float, fake-quantized and exported models differ only in this."""

    def linear(self, name: str) -> nn.Module: ...
    def embedding(self, name: str) -> nn.Module: ...
    def norm(self, name: str) -> nn.Module: ...
    def online(self, site: Site) -> nn.Module:
        """What is done to the activations at a site: a rotation, rounding for the KV cache, or nothing."""
        ...


class Parts(Layers, Protocol):
    """Supplies whole parts, which take and give what `Embed`, `Block` and `Head` do."""

    architecture: Architecture
    device: str

    def part(self, name: str) -> nn.Module: ...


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
    def __init__(self, architecture: Dense, name: str, layers: Layers) -> None:
        super().__init__()
        self.architecture = architecture
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (layers.linear(f"{name}.{p}_proj") for p in "qkvo")
        self.q_norm, self.k_norm = (
            layers.norm(f"{name}.{p}_norm") if architecture.qk_norm else nn.Identity() for p in "qk"
        )
        self.queries, self.keys, self.values = layers.online("queries"), layers.online("keys"), layers.online("values")

    def mix(self, x: Tensor, rope: Rope, cache: Cache) -> Tensor:
        """Everything up to the output projection: [B, T, D] to [B, T, H * E]."""
        a, batch = self.architecture, x.shape[0]
        queries = rope(self.q_norm(self.q_proj(x).view(batch, -1, a.heads, a.head_dim)))
        keys = rope(self.k_norm(self.k_proj(x).view(batch, -1, a.kv_heads, a.head_dim)))
        values = self.v_proj(x).view(batch, -1, a.kv_heads, a.head_dim)
        mixed = cache.attend(self.queries(queries), self.keys(keys), self.values(values), a.attention_scale)
        return mixed.reshape(batch, -1, a.heads * a.head_dim)


class MLP(nn.Module):
    def __init__(self, architecture: Dense, name: str, layers: Layers) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            layers.linear(f"{name}.{p}_proj") for p in ("gate", "up", "down")
        )
        self.activation: nn.Module = nn.SiLU() if architecture.activation == "silu" else nn.GELU("tanh")
        self.down_input = layers.online("down_input")

    def expand(self, x: Tensor) -> Tensor:
        """Everything up to the down projection."""
        return self.down_input(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Step(NamedTuple):
    """Linear layers that are about to run, by their names inside the block, and the input that they share."""

    linears: tuple[str, ...]
    input: Tensor
    residual: Tensor | None = None  # what their output is added to, where no norm comes between


class Block(nn.Module):
    def __init__(self, architecture: Dense, name: str, layers: Layers) -> None:
        super().__init__()
        self.kind = architecture.attention_of(name)
        self.sandwich, self.residual_scale = architecture.sandwich_norms, architecture.residual_scale
        self.input_layernorm = layers.norm(f"{name}.input_layernorm")
        self.self_attn = Attention(architecture, f"{name}.self_attn", layers)
        self.post_attention_layernorm = layers.norm(f"{name}.post_attention_layernorm")
        self.mlp = MLP(architecture, f"{name}.mlp", layers)
        self.attention_input, self.mlp_input = layers.online("attention_input"), layers.online("mlp_input")
        if self.sandwich:
            self.pre_feedforward_layernorm = layers.norm(f"{name}.pre_feedforward_layernorm")
            self.post_feedforward_layernorm = layers.norm(f"{name}.post_feedforward_layernorm")

    def steps(
        self, x: Tensor, cache: Cache | None = None, rope: Rope | None = None, last_only: bool = False
    ) -> Generator[Step, None, None]:
        """The forward pass, pausing before each group of linear layers so that calibration can replace them.

        The last step has no layers, and holds the block's output. With `last_only` that is for the last token alone,
        and the others go no further than the cache.
        """
        cache = cache or NoCache(self.kind.window)
        rope = rope or Rope.at(cache.start + torch.arange(x.shape[1], device=x.device), self.kind)

        branch = self.attention_input(self.input_layernorm(x))
        yield Step(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), branch)
        branch = self.self_attn.mix(branch, rope, cache)
        if last_only:
            x, branch = x[:, -1].unsqueeze(1), branch[:, -1].unsqueeze(1)
        yield Step(("self_attn.o_proj",), branch, None if self.sandwich else x)
        branch = self.self_attn.o_proj(branch)
        x = x + scaled(self.post_attention_layernorm(branch) if self.sandwich else branch, self.residual_scale)

        branch = self.mlp_input((self.pre_feedforward_layernorm if self.sandwich else self.post_attention_layernorm)(x))
        yield Step(("mlp.gate_proj", "mlp.up_proj"), branch)
        branch = self.mlp.expand(branch)
        yield Step(("mlp.down_proj",), branch, None if self.sandwich else x)
        branch = self.mlp.down_proj(branch)
        yield Step(
            (), x + scaled(self.post_feedforward_layernorm(branch) if self.sandwich else branch, self.residual_scale)
        )

    def forward(
        self, x: Tensor, cache: Cache | None = None, rope: Rope | None = None, last_only: bool = False
    ) -> Tensor:
        return next(step.input for step in self.steps(x, cache, rope, last_only) if not step.linears)


class Embed(nn.Module):
    """The first part: tokens [B, T] to [B, T, D]."""

    def __init__(self, architecture: Dense, layers: Layers) -> None:
        super().__init__()
        self.embed_tokens, self.scale = layers.embedding(EMBEDDING), architecture.embedding_scale
        self.output = layers.online("embedding_output")

    def forward(self, tokens: Tensor) -> Tensor:
        return scaled(self.output(self.embed_tokens(tokens)), self.scale)


class Head(nn.Module):
    """The last part: [..., D] to logits."""

    def __init__(self, architecture: Dense, layers: Layers) -> None:
        super().__init__()
        self.norm, self.lm_head, self.scale = layers.norm("model.norm"), layers.linear(HEAD), architecture.logit_scale
        self.input = layers.online("head_input")

    def forward(self, x: Tensor) -> Tensor:
        return scaled(self.lm_head(self.input(self.norm(x))), self.scale)


def build_part(architecture: Dense, name: str, layers: Layers) -> nn.Module:
    if name in (EMBEDDING, HEAD):
        return (Head if name == HEAD else Embed)(architecture, layers)
    return Block(architecture, name, layers)


class Decoder(Whole):
    """All the parts at once. Scoring and calibration build them one at a time instead."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.device, architecture = parts.device, parts.architecture.dense
        self.kinds = [architecture.attention_of(name) for name in architecture.blocks]
        self.embed = parts.part(EMBEDDING)
        self.layers = nn.ModuleList(map(parts.part, parts.architecture.blocks))
        self.head = parts.part(HEAD)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        x = self.embed(tokens)
        for index, block in enumerate(self.layers):
            x = block(x, caches[index] if caches else None)
        return self.head(x)

    def new_cache(self, context: int) -> list[KVCache]:
        return [KVCache(kind.window, context) for kind in self.kinds]

    def step(self, unread: list[list[int]], caches: list[Any]) -> Tensor:
        """The sequences lie end to end, so a step for several costs about the same as for one."""
        sizes = [len(tokens) for tokens in unread]
        spans = [each[0].start + torch.arange(size) for each, size in zip(caches, sizes, strict=True)]
        positions = torch.cat(spans).to(self.device)
        x = self.embed(torch.tensor([[token for tokens in unread for token in tokens]], device=self.device))
        for block, kind, of_block in zip(self.layers, self.kinds, zip(*caches, strict=True), strict=True):
            x = block(x, EndToEnd(of_block, sizes), Rope.at(positions, kind))
        return self.head(x[0, [end - 1 for end in accumulate(sizes)]])
