"""Write one GGUF file, a tensor at a time."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.model.architecture import HEAD, text_name
from workbench.model.checkpoint import Checkpoint
from workbench.model.configs import parse_config
from workbench.stages.quantized import PreparedLayers
from workbench.targets.gguf.families import Family, Keys, family_of
from workbench.targets.gguf.packing import pack
from workbench.targets.gguf.rope import scaled_rope
from workbench.targets.gguf.types import stored_as
from workbench.targets.gguf.vocabulary import vocabulary_keys
from workbench.targets.tensors import joined, layers_by_tensor, other_tensors, source_type

_FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_FILE_TYPES = {"F32": "ALL_F32"} | {each: f"MOSTLY_{each}_M" for each in ("Q3_K", "Q4_K", "Q5_K")}


def _add(writer: gguf.GGUFWriter, keys: Keys) -> None:
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


@contextmanager
def _opened(checkpoint: Checkpoint, file: Path) -> Iterator[gguf.GGUFWriter]:
    """With the tokenizer in it. The header lists every tensor, so they wait in a file beside it."""
    writer = gguf.GGUFWriter(file, family_of(checkpoint.architecture).name, use_temp_file=True)
    _add(writer, vocabulary_keys(checkpoint))
    if isinstance(template := checkpoint.tokenizer.chat_template, dict):
        template = [{"name": name, "template": each} for name, each in template.items()]
    if template:
        writer.add_chat_template(template)
    with tempfile.TemporaryFile(dir=file.parent) as waiting:
        writer.temp_file = waiting  # type: ignore[assignment]
        try:
            yield writer
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def write_vocabulary(checkpoint: Checkpoint, file: Path) -> None:
    with _opened(checkpoint, file):
        pass


def write_model(layers: PreparedLayers, file: Path) -> Iterator[dict[str, Any]]:
    """Yields after each part, and then what the manifest says about the file."""
    architecture, bytes_by_type = layers.architecture, Counter[str]()
    family = family_of(architecture)
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    table = gguf.get_tensor_name_map(kind, len(architecture.blocks))
    of_rope, rope_tensors = scaled_rope(family, parse_config(layers.checkpoint.settings).get_text_config())
    with _opened(layers.checkpoint, file) as writer:
        _add(writer, {f"{family.name}.{key}": value for key, value in (family.keys() | of_rope).items()})
        for name, tensor in rope_tensors.items():
            writer.add_tensor(name, tensor.numpy())
        for part in architecture.parts:
            for name, tensor, type in _tensors(layers, part):
                for known_as, piece in _named(family, table, name, family.arranged(name, tensor)).items():
                    raw = piece.contiguous().view(torch.uint8).numpy()
                    writer.add_tensor(known_as, raw, raw_dtype=gguf.GGMLQuantizationType[type])
                    bytes_by_type[type] += raw.nbytes if part in architecture.blocks else 0
            yield {}
        ((usual, _),) = bytes_by_type.most_common(1)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    limits = {"most_context": family.context, "long_from": architecture.long_from}
    yield {"cpu_operators": {}, "is_context_cut": family.context < architecture.max_context} | limits


def _tensors(layers: PreparedLayers, part: str) -> Iterator[tuple[str, Tensor, str]]:
    """Under the names that a model without towers has, each with its type. A quantized one is [..., bytes]."""
    plan, architecture, dtype = layers.plan, layers.architecture, source_type(layers.checkpoint)
    for name, members in layers_by_tensor(plan, part).items():
        weights, (_, inputs) = plan.schemes[members[0]].weights, plan.shapes[members[0]]
        type = weights and stored_as(weights, inputs)
        each = [pack(layers.codes(layer), type) if type else layers.weight(layer).to(dtype) for layer in members]
        yield text_name(name), joined(plan, members, each), type.name.upper() if type else _FLOATS[dtype]
    for path, format in plan.tables.items() if part == HEAD else ():
        type = stored_as(format, architecture.tables[path][1])
        assert type
        packed = torch.cat([pack(codes, type) for codes in layers.table_codes(path)])
        yield text_name(f"{path}.weight"), packed, type.name.upper()
    tables = {f"{path}.weight" for path in architecture.tables}
    for name, tensor in other_tensors(layers, part, torch.float32, for_gguf=True).items():
        own = dtype if part == HEAD and name in tables else torch.float32  # most of its operators take only fp32
        yield text_name(name), tensor.to(own), _FLOATS[own]


def _named(family: Family, table: gguf.TensorNameMap, name: str, tensor: Tensor) -> dict[str, Tensor]:
    block = "blk." + "".join(name.split(".")[2:3])
    if name.endswith("experts.gate_up_proj"):
        return dict(
            zip((f"{block}.ffn_{each}_exps.weight" for each in ("gate", "up")), tensor.chunk(2, 1), strict=True)
        )
    if own := "ffn_down_exps.weight" if name.endswith("experts.down_proj") else family.own_name(name):
        return {f"{block}.{own}": tensor}
    if known_as := table.get_name(name, (".weight", ".bias")):
        return {known_as: tensor}
    raise UserError(f"llama.cpp has no place for the tensor {name}. Use another target.")
