"""What a model looks like, as plain values: its layers, and what each is for.

Whatever transformers calls them, its parts are named "model.embed_tokens", "model.layers.<index>" and "lm_head".
"""

import re
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from workbench.base.errors import UserError
from workbench.base.values import Value
from workbench.model.llama_kind import LlamaKind

EMBEDDING, BLOCKS, FINAL_NORM, HEAD = "model.embed_tokens", "model.layers", "model.norm", "lm_head"


class Place(NamedTuple):
    """Where one of a layer's tensors is among those of transformers' model."""

    name: str
    expert: int | None = None  # its index in a tensor that holds every expert's
    transposed: bool = False  # it is kept as [in, out]


class Bank(Value):
    """The experts of one block. Each expert's two projections are layers of their own: "<name>.<expert>.down_proj"."""

    name: str
    count: int
    shapes: dict[str, tuple[int, int]]  # by projection, in the order in which they run
    transposed: bool
    biased: bool

    def layers(self, expert: int) -> list[str]:
        return [f"{self.name}.{expert}.{projection}" for projection in self.shapes]


class Link(NamedTuple):
    """A layer's input channels are the last `channels` outputs of a norm or of another layer, one for one.

    Through attention they come in heads of the size `head`, each of which may be read several times over.
    """

    producer: str
    channels: int
    head: int


class Residual(NamedTuple):
    """A layer's output, times `factor`, is added to the input of `norm`."""

    norm: str
    factor: float


class Roles(Value):
    """What `roles.py` has shown about the layers. One that is in no table here is only ever rounded."""

    norms: dict[str, float] = {}  # noqa: RUF012  # how much each one's stored weight is below its gain
    input_norms: dict[str, str] = {}  # noqa: RUF012  # the norm that a layer reads. Routers count as layers here.
    scalable: dict[str, Link] = {}  # noqa: RUF012  # by reader: its channels can be scaled in the producer
    values: dict[str, Link] = {}  # noqa: RUF012  # by reader: attention's values, whose heads can be rotated
    writers: tuple[str, ...] = ()  # what adds to the residual stream, if that can be rotated
    residuals: dict[str, Residual] = {}  # noqa: RUF012
    narrowing: tuple[str, ...] = ()  # the layers that end an MLP, or the like
    attention: dict[str, int] = {}  # noqa: RUF012  # by block, the size of a key, if the keys can be reached


class Traced(Value):
    """What `flow/` has shown about a model that is not of the Llama kind."""

    has_plain_attention: bool  # which no fused kernel runs


class Architecture(Value):
    """As `discovery` finds it. Paths, and the keys of `floats`, are transformers' own names."""

    family: str
    vocabulary: int
    width: int
    max_context: int
    tied: bool
    settings: dict[str, Any]  # those of its config that can change the logits
    llama_kind: LlamaKind | str  # or why it is not
    paths: dict[str, str]  # of the embedding, the list of blocks, the final norm and the head
    blocks: tuple[str, ...]
    linears: dict[str, tuple[int, int]]  # with the embedding and the head, and without experts
    transposed: tuple[str, ...]
    of_other_classes: tuple[str, ...]  # than `nn.Linear`
    biased: tuple[str, ...]
    banks: tuple[Bank, ...]
    tables: dict[str, tuple[int, int]]  # by path, the shapes of other embeddings as large as the vocabulary
    groups: tuple[tuple[str, ...], ...] = ()  # linear layers that share an input
    floats: dict[str, int] = {}  # noqa: RUF012  # the size of every other tensor of the text model
    left_in_float: dict[str, tuple[str, ...]] = {}  # noqa: RUF012  # the matrices among those, by the reason
    largest_tree: int = 0  # the most tokens in sequences that can share their beginnings
    long_from: int | None = None  # a text of more tokens than this gets other rotary frequencies throughout
    roles: Roles = Roles()
    traced: Traced | str | None = None  # or why it cannot be. A model of the Llama kind has no need.

    @property
    def longest_steady(self) -> int:
        """The longest text in which no token's result depends on how many follow it."""
        return min(self.max_context, self.long_from or self.max_context)

    @property
    def parts(self) -> list[str]:
        """The units that are loaded, quantized and lowered one at a time. The head includes the final norm."""
        return [EMBEDDING, *self.blocks, HEAD]

    @cached_property
    def _shapes(self) -> dict[str, dict[str, tuple[int, int]]]:
        shapes: dict[str, dict[str, tuple[int, int]]] = {part: {} for part in self.parts}
        for name, shape in self.linears.items():
            shapes[part_of(name)][name] = shape
        for bank in self.banks:
            for expert in range(bank.count):
                shapes[part_of(bank.name)] |= zip(bank.layers(expert), bank.shapes.values(), strict=True)
        return shapes

    def matrices(self, part: str | None = None) -> dict[str, tuple[int, int]]:
        """The quantizable layers of one part or of all, with their shapes [out, in]."""
        return {name: shape for each in ([part] if part else self.parts) for name, shape in self._shapes[each].items()}

    @cached_property
    def _small(self) -> list[str]:
        readers = (name for name in self.roles.input_norms if name not in self._shapes[part_of(name)])
        return [*self.roles.norms, *readers]

    @property
    def stream_readers(self) -> dict[str, str]:
        """The layers that read the residual stream, each with its norm. A narrower norm is inside a branch."""
        return self._stream_readers

    @cached_property
    def _stream_readers(self) -> dict[str, str]:
        norms = self.roles.input_norms.items()
        return {name: norm for name, norm in norms if self.floats[f"{self.path(norm)}.weight"] == self.width}

    def small_layers(self, part: str | None = None) -> list[str]:
        """The norms and routers that a rotation or a channel scale can change. They stay in float."""
        return [name for name in self._small if part in (None, part_of(name))]

    @property
    def largest_block(self) -> list[tuple[int, int]]:
        blocks = (list(self._shapes[block].values()) for block in self.blocks)
        return max(blocks, key=lambda shapes: sum(rows * columns for rows, columns in shapes))

    @property
    def widest_input(self) -> int:
        return max(columns for _, columns in self.matrices().values())

    def _bank(self, layer: str) -> Bank | None:
        name = layer.rsplit(".", 2)[0]
        return next((bank for bank in self.banks if bank.name == name), None)

    def is_expert(self, layer: str) -> bool:
        return self._bank(layer) is not None

    def runs_as_linear(self, layer: str) -> bool:
        """Whether transformers multiplies by it with `F.linear`, which is what quantized tensors implement."""
        return not bank.transposed if (bank := self._bank(layer)) else layer not in self.of_other_classes

    def has_bias(self, layer: str) -> bool:
        if bank := self._bank(layer):
            return bank.biased
        return layer in self.biased or f"{self.path(layer)}.bias" in self.floats

    @property
    def float_values(self) -> int:
        """How many values are in no quantizable matrix."""
        biases = sum(rows for layer, (rows, _) in self.matrices().items() if self.has_bias(layer))
        return sum(self.floats.values()) + biases

    def path(self, layer: str) -> str:
        """Its name in transformers' model."""
        return self.paths.get(layer) or self.paths[BLOCKS] + layer.removeprefix(BLOCKS)

    def locate(self, tensor: str) -> Place:
        layer, _, role = tensor.rpartition(".")
        if not (bank := self._bank(layer)):
            return Place(f"{self.path(layer)}.{role}", None, role == "weight" and layer in self.transposed)
        _, expert, projection = layer.rsplit(".", 2)
        name = f"{self.path(bank.name)}.{projection}"
        return Place(name, int(expert), bank.transposed) if role == "weight" else Place(f"{name}_bias", int(expert))

    @property
    def why_not_llama(self) -> str | None:
        return self.llama_kind if isinstance(self.llama_kind, str) else None

    @property
    def llama(self) -> LlamaKind:
        if isinstance(self.llama_kind, str):
            raise UserError(f"This needs a model of the Llama kind, and {self.llama_kind}.")
        return self.llama_kind

    def first_difference(self, recorded: dict[str, Any]) -> str | None:
        """The first setting that has changed since an export recorded `settings`."""
        shared = (name for name in recorded if name in self.settings)
        return next((name for name in shared if recorded[name] != self.settings[name]), None)


def text_name(name: str) -> str:
    """A tensor's name in a text-only model with a head, from its name in one with towers, or in one without a head."""
    name = re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def matches(pattern: str, layer: str) -> bool:
    """A pattern matches any run of whole, dot-separated parts of a layer's name."""
    return fnmatchcase(f".{layer}.", f"*.{pattern}.*")


def part_of(layer: str) -> str:
    return HEAD if layer == FINAL_NORM else ".".join(layer.split(".")[:3])
