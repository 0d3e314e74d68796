"""Write an XNNPACK program.

Lowering is slow and most blocks are one graph, so each distinct piece is lowered once, with stand-in weights.
"""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._export import utils as export_utils

from workbench.base.keys import digest
from workbench.base.quiet import collector_paused
from workbench.formats import Format, Int, spell_format
from workbench.formats.codes import Codes, storable
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.model.llama_kind import LlamaKind
from workbench.recipes.plan import Plan
from workbench.targets.executorch import vectors
from workbench.targets.executorch.kernels import load_kernels
from workbench.targets.executorch.layers import BRIDGE, Weights, fuse, packed_values, part_weights
from workbench.targets.executorch.programs import cpu_operators
from workbench.targets.executorch.xnnpack import XNNPACK
from workbench.targets.executorch.xnnpack.linking import Constant, Linker, Template, save_template
from workbench.targets.executorch.xnnpack.pieces import Piece, build_piece, example_inputs
from workbench.targets.folder import lowering_version
from workbench.targets.job import Job
from workbench.targets.target import Lengths


def write_program(job: Job, target: XNNPACK, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields after each part what the manifest says about the program so far."""
    layers, store, lengths = job.layers, job.store, job.lengths
    plan, linker, load = layers.plan, Linker(), cache(Template.load)
    layout: dict[str, Any] = {"first_instructions": {}}
    for part in plan.architecture.parts:
        key = _graph_key(plan, part, lengths)
        template = load(store.folder("templates", key, partial(_lower, plan, part, lengths)))
        layout["first_instructions"][part] = linker.instruction_count
        linker.append(template, part_constants(part, part_weights(layers, part)))
        if part == HEAD:
            linker.write(folder, job.metadata(), target.single_file)
        yield layout | {"cpu_operators": cpu_operators(linker.plan)}


def trace(piece: Piece, architecture: LlamaKind, lengths: Lengths) -> torch.export.ExportedProgram:
    """Symbolic shapes make lowering three times slower, so only a piece that needs them gets them."""
    inputs, axes = example_inputs(architecture, piece.reads, lengths)
    with torch.no_grad():
        return torch.export.export(
            piece.eval(), inputs, dynamic_shapes=axes if piece.uses_length else None, strict=False
        )


def _lower(plan: Plan, part: str, lengths: Lengths, folder: Path) -> None:
    load_kernels()
    weights = _stand_ins(plan, part)
    piece = build_piece(plan, part, weights, lengths)
    # In every pass, torch lists all operators again for each namespace, in case one has been added.
    list_once = patch.object(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops))
    # This check takes the longest input for the only one. If that fills the cache, torch would fix the position at 0.
    any_position = patch("executorch.extension.llm.custom_ops.custom_ops._validate_update_cache_params")
    with list_once, any_position, collector_paused():
        traced = trace(piece, plan.architecture.llama, lengths)
        save_template(traced, part_constants(part, weights), piece.reads, piece.writes, folder)


def _graph_key(plan: Plan, part: str, lengths: Lengths) -> str:
    a = plan.architecture
    role = part if part in (EMBEDDING, HEAD) else (a.llama.attention_kind(part), part == a.blocks[-1])
    ranks, in_int8 = plan.adapters, plan.int8_adapters
    layers = [(*map(spell_format, plan.schemes[name]), ranks.get(name), name in in_int8) for name in a.matrices(part)]
    sites = {site.removeprefix(part): size for site, size in plan.hadamards.items() if part_of(site) == part}
    online = sites, part == HEAD and plan.has_bridge, spell_format(plan.recipe.kv_cache)
    shapes = a.llama.model_dump(exclude={"layer_kinds"}), a.vocabulary, [n.removeprefix(part) for n in vectors(a, part)]
    return digest(shapes, role, layers, online, lengths, lowering_version())


def _stand_ins(plan: Plan, part: str) -> Weights:
    """Random weights. Real ones can be equal or all zero, and would then be merged or optimized away."""
    generator = torch.Generator().manual_seed(0)
    weights: dict[str, Tensor | Codes] = {
        name: torch.rand(size, generator=generator) for name, size in vectors(plan.architecture, part).items()
    }

    def matrix(rows: int, columns: int, format: Format | None) -> Tensor | Codes:
        if not format:
            return torch.rand(rows, columns, generator=generator)
        low, high = map(int, format.limits)
        values = torch.randint(low, high, (rows, columns), dtype=torch.int8, generator=generator)
        scales = torch.rand(rows, columns // (format.group or columns), generator=generator)
        return Codes(format, values, storable(scales, format), None)

    for layer, (rows, columns) in plan.architecture.matrices(part).items():
        weights[f"{layer}.weight"] = matrix(rows, columns, plan.schemes[layer].weights)
        if rank := plan.adapters.get(layer):
            format = Int(8) if layer in plan.int8_adapters else None
            weights |= {f"{layer}.A": matrix(rank, columns, format), f"{layer}.B": matrix(rows, rank, format)}
    if part == HEAD and plan.has_bridge:
        weights[BRIDGE] = torch.rand(plan.architecture.width, plan.architecture.width, generator=generator)
    return fuse(weights)


def stored_scales(part: str, codes: Codes) -> Tensor:
    in_bf16 = part != EMBEDDING and codes.format.scale_bits == 16  # the lookup kernels read fp32
    return codes.scales.bfloat16() if in_bf16 else codes.scales


def part_constants(part: str, weights: Weights) -> dict[str, Constant]:
    """A part's tensors as the program stores them, by names that hold for any block."""
    constants = {}
    for name, weight in weights.items():
        slot = name.removeprefix(part)
        if isinstance(weight, Codes):
            scales = constants[f"{slot}.scales"] = Constant.of(stored_scales(part, weight))
            constants[slot] = Constant.of(packed_values(weight), context=scales.key)
        else:
            constants[slot] = Constant.of(weight)
    return constants
