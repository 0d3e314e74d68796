"""Program files, written straight in ExecuTorch's schema."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import (
    PTEFile,
    _ExtendedHeader,
    _insert_flatbuffer_header,
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from workbench.targets.job import Metadata

ALIGNMENT = 64
Signature = Sequence[Mapping[str, Mapping[str, Any]]]  # the tensors that a delegate reads, writes and ignores


def new_method(name: str, values: list[schema.EValue]) -> schema.ExecutionPlan:
    outputs = list(range(len(values)))
    chains = [schema.Chain([], [], [], None)]
    return schema.ExecutionPlan(name, schema.ContainerMetadata("", ""), values, [], outputs, chains, [], [], [0])


def _program(methods: list[schema.ExecutionPlan], graphs: list[bytes], metadata: Metadata) -> schema.Program:
    """`metadata` becomes the constant methods that a runner reads."""
    kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
    constants = [new_method(name, [schema.EValue(kinds[type(v)](v)) for v in each]) for name, each in metadata.items()]
    data = [*map(schema.BackendDelegateInlineData, graphs)]
    return schema.Program(0, methods + constants, [schema.Buffer(b"")], data, [], schema.SubsegmentOffsets(0, []))


def write_methods(path: Path, methods: list[schema.ExecutionPlan], graphs: list[bytes], metadata: Metadata) -> None:
    _save(PTEFile(_program(methods, graphs, metadata)), path)


def write_with_weights(
    path: Path, method: schema.ExecutionPlan, graphs: list[bytes], metadata: Metadata, weights: DataPayload
) -> None:
    """One file, in place of a program and its external weights.

    Kernels read constants from one segment, and delegates read named segments. The stock serializer would store a tied
    embedding and head in both, so the segments are laid out here, where they can overlap.
    """
    tensors = [each.val for each in method.values if getattr(each.val, "extra_tensor_info", None)]
    read = [weights.named_data[each.extra_tensor_info.fully_qualified_name].buffer_index for each in tensors]
    for_kernels = list(dict.fromkeys(read))
    for tensor, index in zip(tensors, read, strict=True):
        tensor.data_buffer_idx = 1 + for_kernels.index(index)  # 0 stands for no constant
        tensor.extra_tensor_info = replace(tensor.extra_tensor_info, location=schema.TensorDataLocation.SEGMENT)
    for index, delegate in enumerate(method.delegates, len(weights.buffers)):
        delegate.processed = schema.BackendDelegateDataReference(schema.DataLocation.SEGMENT, index)

    blobs, end = [*weights.buffers, *graphs], 0
    segments: dict[int, schema.DataSegment] = {}  # in the order of the file
    for index in dict.fromkeys([*for_kernels, *range(len(blobs))]):
        segments[index] = schema.DataSegment(_aligned(end), len(blobs[index]))
        end = segments[index].offset + segments[index].size
    last, program = segments[for_kernels[-1]], _program([method], [], metadata)
    program.segments = [
        *(segments[index] for index in range(len(blobs))),
        schema.DataSegment(0, last.offset + last.size),
    ]
    program.constant_buffer = []
    program.constant_segment = schema.SubsegmentOffsets(len(blobs), [0, *(segments[i].offset for i in for_kernels)])
    program.named_data = [schema.NamedData(key, entry.buffer_index) for key, entry in weights.named_data.items()]

    table = bytes(serialize_pte_binary(PTEFile(program)))
    start = _aligned(size := len(table) + ALIGNMENT)
    header = _ExtendedHeader(program_size=size, segment_base_offset=start, segment_data_size=end).to_bytes()
    with path.open("wb") as file:
        file.write(_insert_flatbuffer_header(table, r"ET\d\d", header.ljust(ALIGNMENT, b"\0")))
        for index, segment in segments.items():
            file.seek(start + segment.offset)
            file.write(blobs[index])


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _save(program: PTEFile, path: Path) -> None:
    with path.open("wb") as file:
        serialize_pte_binary(program, extract_delegate_segments=True).write_to_file(file)


def write_single_step(source: Path, destination: Path) -> Iterator[None]:
    """The same program, declared to take one token. ExecuTorch's generic runner feeds only the declared length."""
    file = deserialize_pte_binary(source.read_bytes())
    forward = next(plan for plan in file.program.execution_plan if plan.name == "forward")
    forward.values[forward.inputs[0]].val.sizes = [1, 1]
    _save(file, destination)
    yield


def allocate(plan: schema.ExecutionPlan, tensor: schema.Tensor) -> schema.AllocationDetails:
    """Room in the method's last arena."""
    size = torch.Size(tensor.sizes).numel() * get_scalar_type(tensor.scalar_type).itemsize
    offset = plan.non_const_buffer_sizes[-1]
    plan.non_const_buffer_sizes[-1] += _aligned(size)
    return schema.AllocationDetails(len(plan.non_const_buffer_sizes) - 1, offset & 0xFFFFFFFF, offset >> 32)


def call_kernel(plan: schema.ExecutionPlan, operator: schema.Operator, arguments: list[int]) -> None:
    if operator not in plan.operators:
        plan.operators.append(operator)
    plan.chains[0].instructions.append(schema.Instruction(schema.KernelCall(plan.operators.index(operator), arguments)))


def cpu_operators(plan: schema.ExecutionPlan) -> dict[str, int]:
    """How many calls each operator outside the delegate gets in one forward pass that takes every jump."""
    counts, resumes_at = Counter[str](), 0
    for index, instruction in enumerate(plan.chains[0].instructions):
        if index < resumes_at:
            continue
        if isinstance(call := instruction.instr_args, schema.KernelCall):
            counts[plan.operators[call.op_index].name] += 1
        elif isinstance(call, schema.JumpFalseCall):
            resumes_at = call.destination_instruction
    return dict(counts)


def chain(
    name: str, backend: str, options: Any, signatures: Sequence[Signature], inputs: list[str], outputs: list[str]
) -> schema.ExecutionPlan:
    """A method that calls delegate after delegate. The caller owns the memory of its inputs and outputs."""
    tensors = {key: each for signature in signatures for side in signature for key, each in side.items()}
    names, plan = list(tensors), new_method(name, [])
    plan.non_const_buffer_sizes = [0, 0]
    for key in names:
        described = tensors[key]
        kind, sizes = scalar_type_enum(getattr(torch, described["dtype"])), described["shape"]
        tensor = schema.Tensor(
            kind, 0, sizes, [*range(len(sizes))], False, 0, 0, None, schema.TensorShapeDynamism.STATIC
        )
        if key not in inputs + outputs:
            tensor.allocation_info = allocate(plan, tensor)
        plan.values.append(schema.EValue(tensor))
    plan.inputs, plan.outputs = [*map(names.index, inputs)], [*map(names.index, outputs)]
    for index, (reads, writes, _) in enumerate(signatures):
        data = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, index)
        plan.delegates.append(schema.BackendDelegate(backend, data, [options]))
        call = schema.DelegateCall(index, [*map(names.index, [*reads, *writes])])
        plan.chains[0].instructions.append(schema.Instruction(call))
    return plan
