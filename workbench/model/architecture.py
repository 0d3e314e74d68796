"""What a model looks like, as plain numbers. Everything that differs between families is a field here."""

import math
from typing import Any, Literal

from workbench.base.values import Value
from workbench.recipes.recipe import EMBEDDING, HEAD

# The places in the decoder where activations can be changed at run time.
Site = Literal[
    "embedding_output", "attention_input", "queries", "keys", "values", "mlp_input", "down_input", "head_input"
]


class AttentionKind(Value):
    """What layers of one kind share: how far back they see, and their rotary frequencies."""

    window: int | None
    frequencies: tuple[float, ...]
    rope_gain: float


class Architecture(Value):
    family: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float
    tied: bool
    attention_kinds: tuple[AttentionKind, ...]
    layer_kinds: tuple[int, ...]  # per layer, an index into attention_kinds
    attention_scale: float
    activation: Literal["silu", "gelu_pytorch_tanh"]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sandwich_norms: bool = False  # a norm after each branch as well as before it
    norm_offset: float = 0.0  # stored gains are this much below the real ones
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def blocks(self) -> list[str]:
        return [f"model.layers.{index}" for index in range(len(self.layer_kinds))]

    @property
    def parts(self) -> list[str]:
        """The units that are loaded, quantized and lowered one at a time. The head includes the final norm."""
        return [EMBEDDING, *self.blocks, HEAD]

    def first_difference(self, recorded: dict[str, Any]) -> str | None:
        """The first setting of an earlier `model_dump` that has changed, in words."""
        now = self.model_dump(mode="json")
        changed = (name for name, before in recorded.items() if name in now and not _agree(before, now[name]))
        return next(({"attention_kinds": "RoPE or sliding window"}.get(name, name) for name in changed), None)

    def attention_kind(self, block: str) -> int:
        return self.layer_kinds[int(block.rpartition(".")[2])]

    def attention_of(self, block: str) -> AttentionKind:
        return self.attention_kinds[self.attention_kind(block)]

    def shape_at(self, site: Site) -> tuple[int, ...]:
        """Of one sequence's activations, with -1 for the tokens."""
        by_head = {"queries": self.heads, "keys": self.kv_heads, "values": self.kv_heads}
        if site in by_head:
            return 1, -1, by_head[site], self.head_dim
        return 1, -1, self.mlp_width if site == "down_input" else self.width

    def matrices(self, part: str | None = None) -> dict[str, tuple[int, int]]:
        """The quantizable layers of one part or of all, with their shapes [out, in]."""
        if part is None:
            return {name: shape for each in self.parts for name, shape in self.matrices(each).items()}
        if part in (EMBEDDING, HEAD):
            return {part: (self.vocabulary, self.width)}
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            f"{part}.self_attn.q_proj": (queries, self.width),
            f"{part}.self_attn.k_proj": (keys, self.width),
            f"{part}.self_attn.v_proj": (keys, self.width),
            f"{part}.self_attn.o_proj": (self.width, queries),
            f"{part}.mlp.gate_proj": (self.mlp_width, self.width),
            f"{part}.mlp.up_proj": (self.mlp_width, self.width),
            f"{part}.mlp.down_proj": (self.width, self.mlp_width),
        }

    def vectors(self, part: str | None = None) -> dict[str, int]:
        """The norm gains and biases of one part or of all, with their lengths. They always stay in float."""
        if part is None:
            return {name: size for each in self.parts for name, size in self.vectors(each).items()}
        if part in (EMBEDDING, HEAD):
            return {"model.norm.weight": self.width} if part == HEAD else {}
        norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], self.width)
        if self.sandwich_norms:
            norms |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], self.width)
        if self.qk_norm:
            norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], self.head_dim)
        biases = {f"{name}.bias": rows for name, (rows, _) in self.matrices(part).items() if self.has_bias(name)}
        return {f"{part}.{name}.weight": size for name, size in norms.items()} | biases

    def input_norm(self, layer: str) -> str | None:
        """The norm whose output this linear layer reads, if it reads one."""
        block, projection = part_of(layer), layer.rpartition(".")[2]
        if projection in ("q_proj", "k_proj", "v_proj"):
            return f"{block}.input_layernorm"
        if projection in ("gate_proj", "up_proj"):
            return f"{block}.{'pre_feedforward' if self.sandwich_norms else 'post_attention'}_layernorm"
        return "model.norm" if layer == HEAD else None

    def has_bias(self, layer: str) -> bool:
        if layer in (EMBEDDING, HEAD):
            return False
        return self.mlp_bias if ".mlp." in layer else self.output_bias if layer.endswith("o_proj") else self.qkv_bias


def _agree(first: Any, second: Any) -> bool:
    """Rotary frequencies are computed, so their last digits can vary by machine."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_agree(first[name], second[name]) for name in first.keys() & second.keys())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    is_float = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-5) if is_float else bool(first == second)


def part_of(layer: str) -> str:
    return ".".join(layer.split(".")[:3])
