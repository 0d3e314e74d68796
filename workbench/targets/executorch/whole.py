"""The whole decoder as one module, for backends that take it in one piece through ExecuTorch's own pipeline."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch import Tensor, nn

from workbench.formats.codes import Codes
from workbench.model.llama_kind import AttentionKind
from workbench.stages.layers import Linear, Table
from workbench.stages.quantized import torchao_tensor
from workbench.targets.executorch.attention import OneCall
from workbench.targets.executorch.decoder import Block, Embed, Head, RMSNorm, Rope, visible
from workbench.targets.executorch.layers import ExportLayers, part_weights
from workbench.targets.executorch.programs import cpu_operators
from workbench.targets.folder import PROGRAM
from workbench.targets.job import Job

_PRODUCTS = ("linear", "mm", "int8pack_mm", "conv")


class WeightOnlyLayers(ExportLayers):
    """torchao's tensors, which trace to a dequantization that backends fold into their own kernels."""

    has_hadamard_kernel = False

    def quantized(self, codes: Codes, bias: Tensor | None) -> nn.Module:
        return Linear(torchao_tensor(codes, int8_activations=False), bias)

    def embedding(self, name: str) -> nn.Module:
        weight = self.weights[f"{name}.weight"]
        return Table(torchao_tensor(weight, int8_activations=False) if isinstance(weight, Codes) else weight)

    def norm(self, name: str) -> nn.Module:
        return RMSNorm(self.tensor(f"{name}.weight"), self.architecture.norm_eps)


class _Positions(nn.Module):
    """Rotary angles from a table, which float16 could not compute, and the mask where a backend needs one."""

    def __init__(self, kind: AttentionKind, context: int, always_masks: bool) -> None:
        super().__init__()
        rope, self.context, self.window = Rope.at(torch.arange(context), kind), context, kind.window
        self.cos, self.sin = nn.Buffer(rope.cos[:, 0]), nn.Buffer(rope.sin[:, 0])
        self.masks = always_masks or (kind.window or context) < context

    def forward(self, positions: Tensor) -> tuple[Rope, Tensor | None]:
        rope = Rope(*(F.embedding(positions, table).unsqueeze(1) for table in (self.cos, self.sin)))
        return rope, visible(positions, torch.arange(self.context), self.window) if self.masks else None


class WholeModel(nn.Module):
    """`attention` makes a block's cache from its shape [1, context, H, E].

    With a prefill length of 1 every shape is fixed, and the position stays a tensor.
    """

    def __init__(self, job: Job, layers: type[ExportLayers], attention: Callable[[tuple[int, ...]], nn.Module]) -> None:
        super().__init__()
        a, (self.context, prefill) = job.layers.architecture.llama, job.lengths
        parts = job.layers.architecture.parts
        weights = {name: each for part in parts for name, each in part_weights(job.layers, part).items()}
        source, self.is_static = layers(job.layers.plan, weights), prefill == 1
        self.offsets = nn.Buffer(torch.arange(prefill + 1))  # one spare, or tracing would set the longest input apart
        self.embed, self.head = Embed(a, source), Head(a, source)
        self.blocks, self.kinds = nn.ModuleList(Block(a, name, source) for name in parts[1:-1]), a.layer_kinds
        self.caches = nn.ModuleList(attention((1, self.context, a.kv_heads, a.head_dim)) for _ in self.blocks)
        self.positions = nn.ModuleList(_Positions(kind, self.context, self.is_static) for kind in a.attention_kinds)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        start: Any = input_pos
        positions = input_pos + self.offsets[: tokens.shape[1]]
        if not self.is_static:
            start = input_pos[0].item()
            torch._check(start >= 0)
            torch._check(start + tokens.shape[1] <= self.context)
        x, by_kind = self.embed(tokens), [each(positions) for each in self.positions]
        for block, cache, kind in zip(self.blocks, self.caches, self.kinds, strict=True):
            rope, mask = by_kind[kind]
            x = block(x, OneCall(cache, start, mask), rope)
        return self.head(x[:, -1])


def trace_whole(model: WholeModel, job: Job) -> torch.export.ExportedProgram:
    prefill = job.lengths.prefill
    inputs = torch.zeros(1, prefill, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    axes = ({1: torch.export.Dim("tokens", min=1, max=prefill)}, None) if prefill > 1 else None
    with torch.no_grad():
        return torch.export.export(model.eval(), inputs, dynamic_shapes=axes, strict=False)


def write_whole(model: WholeModel, job: Job, partitioner: Any, folder: Path, passes: Any = None) -> dict[str, Any]:
    """Returns what the manifest says about the program."""
    edge = to_edge_transform_and_lower(
        trace_whole(model, job),
        transform_passes=passes,
        partitioner=[partitioner],
        constant_methods={name: each[0] if len(each) == 1 else each for name, each in job.metadata().items()},
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
    )
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    lowered = edge.to_executorch(config)
    plan = next(each for each in lowered.executorch_program.execution_plan if each.name == "forward")
    on_cpu = cpu_operators(plan)
    if products := [name for name in on_cpu if name.endswith(_PRODUCTS)]:
        raise RuntimeError(f"The backend left matrix products to the CPU: {products}")
    with (folder / PROGRAM).open("wb") as file:
        lowered.write_to_file(file)
    return {"cpu_operators": on_cpu, "delegate_calls": len(plan.delegates)}
