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
from workbench.base.quiet import collector_paused, quiet_imports
from workbench.formats import spell_format
from workbench.formats.codes import Codes, storable
from workbench.model.architecture import EMBEDDING, HEAD, part_of
from workbench.stages.quantized import PreparedLayers
from workbench.targets.executorch.kernels import load_kernels
from workbench.targets.executorch.layers import Weights, packed_values
from workbench.targets.executorch.programs import cpu_operators
from workbench.targets.executorch.xnnpack import XNNPACK
from workbench.targets.executorch.xnnpack.linking import Constant, Linker, Template, save_template
from workbench.targets.executorch.xnnpack.llama_pieces import LlamaPieces
from workbench.targets.executorch.xnnpack.pieces import Pieces, example_inputs
from workbench.targets.folder import lowering_version
from workbench.targets.job import Job
from workbench.targets.target import Lengths

_STAND_IN_ROWS = 64  # of a table that is looked up. The linker gives it its real length.


def cut_into_pieces(layers: PreparedLayers, lengths: Lengths) -> Pieces:
    if not layers.architecture.why_not_llama:
        return LlamaPieces(layers, lengths)
    with quiet_imports():
        from workbench.targets.executorch.xnnpack.traced_pieces import TracedPieces
    return TracedPieces(layers, lengths)


def write_program(job: Job, target: XNNPACK, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields after each part what the manifest says about the program so far."""
    pieces, linker, load = cut_into_pieces(job.layers, job.lengths), Linker(), cache(Template.load)
    layout: dict[str, Any] = {"first_instructions": {}, "rewinds_within": pieces.rewinds_within()}
    for part in job.layers.architecture.parts:
        weights = pieces.weights(part)
        stored = job.store.folder("templates", graph_key(pieces, part, weights), partial(_lower, pieces, part, weights))
        layout["first_instructions"][part] = linker.instruction_count
        reads = [each.name for each in pieces.reads(part)]
        linker.append(load(stored), part, part_constants(part, weights), reads, pieces.writes(part))
        if part == HEAD:
            linker.write(folder, job.metadata(), target.single_file)
        yield layout | {"cpu_operators": cpu_operators(linker.plan)}


def _lower(pieces: Pieces, part: str, weights: Weights, folder: Path) -> None:
    load_kernels()
    weights = _stand_ins(pieces, weights)
    piece, (inputs, axes) = pieces.build(part, weights).eval(), example_inputs(pieces.reads(part), pieces.lengths)
    # Symbolic shapes make lowering three times slower, so only a piece that needs them gets them.
    shapes = torch.export.ShapesCollection()
    for tensor, varying in zip(inputs, axes, strict=True) if pieces.uses_length(part) else ():
        shapes[tensor] = varying
    # In every pass, torch lists all operators again for each namespace, in case one has been added.
    list_once = patch.object(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops))
    # This check takes the longest input for the only one. If that fills the cache, torch would fix the position at 0.
    any_position = patch("executorch.extension.llm.custom_ops.custom_ops._validate_update_cache_params")
    with list_once, any_position, collector_paused():
        with torch.no_grad():
            traced = torch.export.export(piece, inputs, dynamic_shapes=shapes, strict=False)
        save_template(traced, part_constants(part, weights), folder)


def graph_key(pieces: Pieces, part: str, weights: Weights) -> str:
    plan = pieces.plan
    slots = {
        name.removeprefix(part): (each.values.shape, str(each.format)) if isinstance(each, Codes) else each.shape
        for name, each in weights.items()
    }
    layers = [
        (shape, spell_format(plan.schemes[name].activations))
        for name, shape in plan.architecture.matrices(part).items()
    ]
    sites = {site.removeprefix(part): size for site, size in plan.hadamards.items() if part_of(site) == part}
    online = sites, spell_format(plan.recipe.kv_cache)
    return digest(pieces.graph(part), slots, layers, online, pieces.lengths, lowering_version())


def _stand_ins(pieces: Pieces, weights: Weights) -> Weights:
    """Random weights. Real ones can be equal or all zero, and would then be merged or optimized away."""
    generator, tables = torch.Generator().manual_seed(0), (EMBEDDING, *pieces.plan.architecture.tables)

    def like(name: str, weight: Tensor | Codes) -> Tensor | Codes:
        rows = slice(_STAND_IN_ROWS if name.removesuffix(".weight") in tables else None)
        if isinstance(weight, Tensor):
            return torch.rand(weight[rows].shape, generator=generator)
        low, high = map(int, weight.format.limits)
        values = torch.randint(low, high, weight.values[rows].shape, dtype=torch.int8, generator=generator)
        scales = torch.rand(weight.scales[rows].shape, generator=generator)
        return Codes(weight.format, values, storable(scales, weight.format), None)

    return {name: like(name, weight) for name, weight in weights.items()}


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
