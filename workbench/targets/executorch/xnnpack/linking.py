"""Link an XNNPACK program from lowered pieces.

A piece is lowered once, by the stock evaluator, and saved as a template whose constants are all looked up by key.
Linking lays templates end to end in one method, and points each copy at its own weights.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.exir import ExecutorchBackendConfig, schema, to_edge_transform_and_lower
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary, serialize_pte_binary
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.tensor import get_scalar_type
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.export import ExportedProgram

from workbench.targets.executorch.programs import (
    ALIGNMENT,
    allocate,
    call_kernel,
    new_method,
    write_methods,
    write_with_weights,
)
from workbench.targets.executorch.xnnpack.folding import ATTENTION, call_attention
from workbench.targets.folder import PROGRAM, WEIGHTS
from workbench.targets.job import Metadata

_KEY = re.compile(rb"[0-9a-f]{64}")  # how an XNNPACK graph names its data


class Constant(NamedTuple):
    """Bytes to store, and the key to store them under."""

    data: bytes
    content: str
    key: str

    @classmethod
    def of(cls, tensor: Tensor, context: str = "") -> "Constant":
        """XNNPACK caches packed weights by key across programs, so `context` must cover what is packed with them."""
        data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
        content = _hash(data)
        return cls(data, content, _hash(f"{content}{tuple(tensor.shape)}{tensor.dtype}{context}".encode()))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _laid_out(constant: Constant, sizes: list[int], scalar_type: Any) -> str:
    """The key of a constant that a kernel reads outside the delegate. The runtime checks each key's layout."""
    return _hash(f"{constant.key}{sizes}{int(scalar_type)}".encode())


def save_template(traced: ExportedProgram, stand_ins: Mapping[str, Constant], folder: Path) -> None:
    """Lower a piece, and record which of its constants are the stand-ins for which weights."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config

    _let_slices_follow_the_length()
    partitioner = XnnpackPartitioner()
    # This spec skips the passes for convolutions and the like, each of which would trace the graph again.
    partitioner.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    config = get_xnnpack_edge_compile_config(skip_dim_order=True)
    edge = to_edge_transform_and_lower(traced, partitioner=[partitioner], compile_config=config)
    planner = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False, alloc_mutable_buffers=False)
    lowered = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planner, emit_mutable_buffer_names=True))
    program, named = lowered.executorch_program, lowered._named_data
    constants = {key[-64:]: bytes(named.buffers[entry.buffer_index]) for key, entry in named.pte_data.items()}
    for value in program.execution_plan[0].values:
        if isinstance(tensor := value.val, schema.Tensor) and tensor.data_buffer_idx:
            size = torch.Size(tensor.sizes).numel() * get_scalar_type(tensor.scalar_type).itemsize
            data = bytes(program.constant_buffer[tensor.data_buffer_idx].storage[:size])
            constants[key := _hash(data)] = data
            tensor.data_buffer_idx, tensor.extra_tensor_info = 0, _external(key)
    program.constant_buffer = []

    slots = {constant.content: slot for slot, constant in stand_ins.items()}
    if len(slots) != len(stand_ins) or slots.keys() - constants.keys():
        lost = sorted(stand_ins.keys() - {slots.get(content) for content in constants})
        raise RuntimeError(f"Lowering did not keep these tensors as they are: {lost}")
    fixed = {
        key: torch.frombuffer(bytearray(data), dtype=torch.uint8) for key, data in constants.items() if key not in slots
    }
    save_file(fixed, folder / "fixed.safetensors")
    (folder / "piece.pte").write_bytes(bytes(serialize_pte_binary(PTEFile(program), extract_delegate_segments=True)))
    (folder / "piece.json").write_text(json.dumps({"slots": slots}))


@cache
def _let_slices_follow_the_length() -> None:
    """The stock serializer fixes every axis of a slice. XNNPACK reads a size of 0 as "whatever the input has".

    A slice that counts from the end can be along the tokens, so it is left to ExecuTorch's own kernel.
    """
    from executorch.backends.xnnpack.operators.node_visitor import _node_visitor_dict
    from executorch.backends.xnnpack.partition.config.generic_node_configs import SliceCopyConfig

    takes = SliceCopyConfig.check_constraints

    def check_constraints(self: Any, node: Any, program: Any) -> bool:
        return not any(isinstance(each, int) and each < 0 for each in node.args[2:4]) and takes(self, node, program)

    SliceCopyConfig.check_constraints = check_constraints
    visitor = _node_visitor_dict["aten.slice_copy.Tensor"]
    stock = visitor.define_node

    def define_node(self: Any, node: Any, graph: Any, *arguments: Any) -> None:
        stock(self, node, graph, *arguments)
        serialized = graph.xnodes[-1].xnode_union
        axis = node.args[1] % serialized.num_dims
        serialized.sizes = [size if each == axis else 0 for each, size in enumerate(serialized.sizes)]

    visitor.define_node = define_node


@dataclass
class Template:
    program: schema.Program
    fixed: dict[str, Constant]  # by content: the constants that are not weights
    slots: dict[str, str]  # from a stand-in's content to the weight that replaces it

    @classmethod
    def load(cls, folder: Path) -> "Template":
        program = deserialize_pte_binary((folder / "piece.pte").read_bytes()).program
        fixed = {key: Constant.of(data) for key, data in load_file(folder / "fixed.safetensors").items()}
        return cls(program, fixed, **json.loads((folder / "piece.json").read_text()))


def _external(key: str) -> schema.ExtraTensorInfo:
    return schema.ExtraTensorInfo(fully_qualified_name=key, location=schema.TensorDataLocation.EXTERNAL)


def _is_external(info: schema.ExtraTensorInfo) -> bool:
    return bool(info.location == schema.TensorDataLocation.EXTERNAL)


class Linker:
    """Builds `forward` from templates. Arena 1 is scratch that all pieces share; arena 2 holds what outlives one."""

    def __init__(self) -> None:
        self.plan = new_method("forward", [])
        self.plan.non_const_buffer_sizes = [0, 0, 0]
        self.graphs: list[bytes] = []
        self.buffers: list[bytes] = []
        self.buffer_of: dict[str, int] = {}  # by content, so that equal tensors are stored once
        self.entries: dict[str, DataEntry] = {}
        self.signals: dict[str, int] = {}  # the value that last wrote each name
        self.spare: dict[str, schema.AllocationDetails] = {}

    @property
    def instruction_count(self) -> int:
        return len(self.plan.chains[0].instructions)

    def append(
        self, template: Template, part: str, weights: Mapping[str, Constant], reads: list[str], writes: list[str]
    ) -> None:
        """Later pieces can also read this one's buffers, as "<part>: <buffer>"."""
        plan, piece = self.plan, template.program.execution_plan[0]
        constants = template.fixed | {content: weights[slot] for content, slot in template.slots.items()}
        index = list(range(len(plan.values), len(plan.values) + len(piece.values)))
        for name, local in zip(reads, piece.inputs, strict=True):
            index[local] = self.signals.get(name, index[local])
        first = len(plan.values)
        plan.values += [schema.EValue(self._relocate(value.val, index, constants)) for value in piece.values]
        for local, value in enumerate(piece.values):
            if (info := getattr(value.val, "extra_tensor_info", None)) and not _is_external(info):
                self.signals[f"{part}: {info.fully_qualified_name}"] = first + local

        for name, local in zip(reads, piece.inputs, strict=True):
            if name not in self.signals:
                plan.inputs.append(first + local)
                self._write(name, first + local)
        for name, local in zip(writes, piece.outputs, strict=True):
            self._write(name, index[local])
        plan.outputs = [index[local] for local in piece.outputs]
        plan.non_const_buffer_sizes[1] = max(plan.non_const_buffer_sizes[1], sum(piece.non_const_buffer_sizes))

        for instruction in piece.chains[0].instructions:
            call = instruction.instr_args
            arguments = [index[local] for local in call.args]
            if isinstance(call, schema.KernelCall):
                operator = piece.operators[call.op_index]
                (call_attention if operator.name in ATTENTION else call_kernel)(plan, operator, arguments)
            else:
                delegate = piece.delegates[call.delegate_index]
                graph = template.program.backend_delegate_data[delegate.processed.index].data
                call = schema.DelegateCall(self._add_delegate(delegate, graph, constants), arguments)
                plan.chains[0].instructions.append(schema.Instruction(call))

    def _relocate(self, value: Any, index: list[int], constants: Mapping[str, Constant]) -> Any:
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return type(value)([index[item] if item >= 0 else item for item in value.items])
        if not isinstance(value, schema.Tensor):
            return value
        info = value.extra_tensor_info
        if info and _is_external(info):
            constant = constants[info.fully_qualified_name]
            if value.sizes:  # a table's stand-in had fewer rows
                row = torch.Size(value.sizes[1:]).numel() * get_scalar_type(value.scalar_type).itemsize
                value = replace(value, sizes=[len(constant.data) // row, *value.sizes[1:]])
            key = _laid_out(constant, value.sizes, value.scalar_type)
            self._store(key, constant, TensorLayout(value.scalar_type, value.sizes, value.dim_order))
            return replace(value, extra_tensor_info=_external(key))
        if info and info.fully_qualified_name:  # a KV cache, or another state
            return replace(value, extra_tensor_info=None, allocation_info=allocate(self.plan, value))
        # The sizes are those of the longest input, whether or not it was traced as a variable.
        return replace(value, shape_dynamism=schema.TensorShapeDynamism.DYNAMIC_BOUND)

    def _write(self, name: str, index: int) -> None:
        """Give a piece's output its memory. A name that is written again alternates between two places."""
        tensor = self.plan.values[index].val
        tensor.allocation_info = self.spare.pop(name, None) or allocate(self.plan, tensor)
        if name in self.signals:
            self.spare[name] = self.plan.values[self.signals[name]].val.allocation_info
        self.signals[name] = index

    def _add_delegate(self, delegate: schema.BackendDelegate, graph: bytes, constants: Mapping[str, Constant]) -> int:
        def rename(match: re.Match[bytes]) -> bytes:
            constant = constants[match[0].decode()]
            prefix = "scale_" if graph.endswith(b"scale_", 0, match.start()) else ""
            self._store(prefix + constant.key, constant, None)
            return constant.key.encode()  # of the same length, so the graph's offsets hold

        reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(self.graphs))
        self.graphs.append(_KEY.sub(rename, graph))
        self.plan.delegates.append(replace(delegate, processed=reference, compile_specs=[]))
        return len(self.plan.delegates) - 1

    def _store(self, key: str, constant: Constant, layout: TensorLayout | None) -> None:
        if constant.content not in self.buffer_of:
            self.buffer_of[constant.content] = len(self.buffers)
            self.buffers.append(constant.data)
        self.entries[key] = DataEntry(self.buffer_of[constant.content], ALIGNMENT, layout)

    def write(self, folder: Path, metadata: Metadata, single_file: bool) -> None:
        weights = DataPayload(self.buffers, self.entries)
        if single_file:
            write_with_weights(folder / PROGRAM, self.plan, self.graphs, metadata, weights)
            return
        write_methods(folder / PROGRAM, [self.plan], self.graphs, metadata)
        with (folder / WEIGHTS).open("wb") as file:
            FlatTensorSerializer().serialize(weights).write_to_file(file)


class WeightsFile:
    """The weights that a linked program's file holds now."""

    def __init__(self, path: Path) -> None:
        if path.name == PROGRAM:
            file = deserialize_pte_binary(path.read_bytes())
            self.payload = DataPayload(file.named_data.buffers, file.named_data.pte_data)
            values = (each.val for each in file.program.execution_plan[0].values)
            layouts = [each for each in values if getattr(each, "data_buffer_idx", 0)]
        else:
            self.payload = FlatTensorSerializer().deserialize(Cord(path.read_bytes()))
            layouts = [entry.tensor_layout for entry in self.payload.named_data.values() if entry.tensor_layout]
        self.layouts = {(tuple(layout.sizes), layout.scalar_type) for layout in layouts}

    def find(self, constant: Constant) -> bytes | None:
        """The bytes under the key that this constant was given."""
        keys = [constant.key, f"scale_{constant.key}"]
        keys += [_laid_out(constant, list(sizes), scalar_type) for sizes, scalar_type in self.layouts]
        entries = [self.payload.named_data[key] for key in keys if key in self.payload.named_data]
        return bytes(self.payload.buffers[entries[0].buffer_index]) if entries else None
