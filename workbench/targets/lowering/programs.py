"""Program files, written straight in ExecuTorch's schema."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary, serialize_pte_binary
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from workbench.targets.lowering.job import Metadata

ALIGNMENT = 64
Signature = Sequence[Mapping[str, Mapping[str, Any]]]  # the tensors that a delegate reads, writes and ignores


def new_method(name: str, values: list[schema.EValue]) -> schema.ExecutionPlan:
    outputs = list(range(len(values)))
    chains = [schema.Chain([], [], [], None)]
    return schema.ExecutionPlan(name, schema.ContainerMetadata("", ""), values, [], outputs, chains, [], [], [0])


def write_methods(path: Path, methods: list[schema.ExecutionPlan], graphs: list[bytes], metadata: Metadata) -> None:
    """`metadata` becomes the constant methods that a runner reads."""
    kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
    constants = [new_method(name, [schema.EValue(kinds[type(v)](v)) for v in each]) for name, each in metadata.items()]
    data = [*map(schema.BackendDelegateInlineData, graphs)]
    program = schema.Program(0, methods + constants, [schema.Buffer(b"")], data, [], schema.SubsegmentOffsets(0, []))
    _save(PTEFile(program), path)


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
    plan.non_const_buffer_sizes[-1] += -(-size // ALIGNMENT) * ALIGNMENT
    return schema.AllocationDetails(len(plan.non_const_buffer_sizes) - 1, offset & 0xFFFFFFFF, offset >> 32)


def cpu_operators(plan: schema.ExecutionPlan) -> dict[str, int]:
    """How many calls each operator outside the delegate gets in one forward pass."""
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    return dict(Counter(plan.operators[call.op_index].name for call in calls if isinstance(call, schema.KernelCall)))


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
