"""What a model looks like, as plain numbers.

Whatever transformers calls them, its parts are named "model.embed_tokens", "model.layers.<index>" and "lm_head".
"""

import math
import re
from abc import abstractmethod
from typing import Any, Literal, NamedTuple

from workbench.base.errors import UserError
from workbench.base.values import Value
from workbench.recipes.recipe import EMBEDDING, HEAD

BLOCKS = "model.layers"
# The places in the decoder where activations can be changed at run time.
Site = Literal[
    "embedding_output", "attention_input", "queries", "keys", "values", "mlp_input", "down_input", "head_input"
]


class AttentionKind(Value):
    """What layers of one kind share: how far back they see, and their rotary frequencies."""

    window: int | None
    frequencies: tuple[float, ...]
    rope_gain: float


class Place(NamedTuple):
    """Where one of a layer's tensors is among those of transformers' model."""

    name: str
    expert: int | None = None  # its index in a tensor that holds every expert's
    transposed: bool = False  # it is kept as [in, out]


class Architecture(Value):
    family: str
    vocabulary: int
    width: int
    max_context: int
    tied: bool

    @property
    @abstractmethod
    def blocks(self) -> list[str]: ...

    @abstractmethod
    def _matrices(self, part: str) -> dict[str, tuple[int, int]]: ...

    @abstractmethod
    def has_bias(self, layer: str) -> bool: ...

    @property
    @abstractmethod
    def float_values(self) -> int:
        """How many values are in no quantizable matrix."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """The settings that decide its logits, for an export's manifest."""

    @property
    def parts(self) -> list[str]:
        """The units that are loaded, quantized and lowered one at a time. The head includes the final norm."""
        return [EMBEDDING, *self.blocks, HEAD]

    def matrices(self, part: str | None = None) -> dict[str, tuple[int, int]]:
        """The quantizable layers of one part or of all, with their shapes [out, in]."""
        parts = self.parts if part is None else [part]
        return {name: shape for each in parts for name, shape in self._matrices(each).items()}

    @property
    def widest_input(self) -> int:
        return max(columns for _, columns in self.matrices().values())

    def path(self, layer: str) -> str:
        """Its name in transformers' model."""
        return layer

    def locate(self, tensor: str) -> Place:
        return Place(tensor)

    def is_expert(self, layer: str) -> bool:
        return False

    def runs_as_linear(self, layer: str) -> bool:
        """Whether transformers multiplies by it with `F.linear`, which is what quantized tensors implement."""
        return True

    @property
    def why_not_dense(self) -> str | None:
        return None

    @property
    def dense(self) -> "Dense":
        if not isinstance(self, Dense):
            raise UserError(f"This needs a model of the Llama kind, and {self.why_not_dense}.")
        return self

    def first_difference(self, recorded: dict[str, Any]) -> str | None:
        """The first setting of an earlier `record` that has changed, in words."""
        now = self.record()
        changed = (name for name, before in recorded.items() if name in now and not _agree(before, now[name]))
        return next(({"attention_kinds": "RoPE or sliding window"}.get(name, name) for name in changed), None)


class Bank(Value):
    """The experts of one block. Each expert's two projections are layers of their own: "<name>.<expert>.down_proj"."""

    name: str
    count: int
    shapes: dict[str, tuple[int, int]]  # by projection, in the order in which they run
    transposed: bool
    biased: bool

    def layers(self, expert: int) -> list[str]:
        return [f"{self.name}.{expert}.{projection}" for projection in self.shapes]


class Discovered(Architecture):
    """Any model that transformers has, as `discovery` finds it. Paths, and the keys of `floats`, are its own names."""

    settings: dict[str, Any]  # those of its config that can change the logits
    obstacle: str  # why it is not `Dense`
    embedding_path: str
    blocks_path: str
    head_path: str
    block_names: tuple[str, ...]
    linears: dict[str, tuple[int, int]]  # with the embedding and the head, and without experts
    transposed: tuple[str, ...]
    of_other_classes: tuple[str, ...]  # than `nn.Linear`
    biased: tuple[str, ...]
    banks: tuple[Bank, ...]
    tables: tuple[str, ...]  # the paths of other embeddings as large as the vocabulary
    groups: tuple[tuple[str, ...], ...] = ()  # linear layers that share an input
    floats: dict[str, int] = {}  # noqa: RUF012  # the size of every other tensor of the text model
    left_in_float: dict[str, tuple[str, ...]] = {}  # noqa: RUF012  # the matrices among those, by the reason
    largest_tree: int = 0  # the most tokens in sequences that can share their beginnings

    @property
    def blocks(self) -> list[str]:
        return list(self.block_names)

    def _matrices(self, part: str) -> dict[str, tuple[int, int]]:
        found = {name: shape for name, shape in self.linears.items() if name == part or name.startswith(f"{part}.")}
        for bank in (bank for bank in self.banks if part_of(bank.name) == part):
            for expert in range(bank.count):
                found |= zip(bank.layers(expert), bank.shapes.values(), strict=True)
        return found

    def _bank(self, layer: str) -> Bank | None:
        name = layer.rsplit(".", 2)[0]
        return next((bank for bank in self.banks if bank.name == name), None)

    def is_expert(self, layer: str) -> bool:
        return self._bank(layer) is not None

    def runs_as_linear(self, layer: str) -> bool:
        return not bank.transposed if (bank := self._bank(layer)) else layer not in self.of_other_classes

    def has_bias(self, layer: str) -> bool:
        return bank.biased if (bank := self._bank(layer)) else layer in self.biased

    @property
    def float_values(self) -> int:
        biases = sum(rows for layer, (rows, _) in self.matrices().items() if self.has_bias(layer))
        return sum(self.floats.values()) + biases

    def path(self, layer: str) -> str:
        tables = {EMBEDDING: self.embedding_path, HEAD: self.head_path}
        return tables.get(layer) or self.blocks_path + layer.removeprefix(BLOCKS)

    def locate(self, tensor: str) -> Place:
        layer, _, role = tensor.rpartition(".")
        if not (bank := self._bank(layer)):
            return Place(f"{self.path(layer)}.{role}", None, role == "weight" and layer in self.transposed)
        _, expert, projection = layer.rsplit(".", 2)
        name = f"{self.path(bank.name)}.{projection}"
        return Place(name, int(expert), bank.transposed) if role == "weight" else Place(f"{name}_bias", int(expert))

    @property
    def why_not_dense(self) -> str:
        return self.obstacle

    def record(self) -> dict[str, Any]:
        return {"family": self.family} | self.settings


class Dense(Architecture):
    """A model of the Llama kind, which our own decoder can express. All that differs between families is here."""

    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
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
        return [f"{BLOCKS}.{index}" for index in range(len(self.layer_kinds))]

    @property
    def float_values(self) -> int:
        return sum(self.vectors().values())

    def record(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"max_context"})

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

    def _matrices(self, part: str) -> dict[str, tuple[int, int]]:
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


def text_name(name: str) -> str:
    """A tensor's name in a text-only model with a head, from its name in one with towers, or in one without a head."""
    name = re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def part_of(layer: str) -> str:
    return ".".join(layer.split(".")[:3])
