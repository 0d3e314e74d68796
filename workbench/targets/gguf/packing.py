"""Codes as the bytes of llama.cpp's blocks. The tests read each type back with the `gguf` package's dequantizer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.formats import Blocks, Int
from workbench.formats.codes import Codes

_ROWS_AT_ONCE = 4096


class _Parts(NamedTuple):
    """One row for each block."""

    q: Tensor  # [n, span]: each level's index
    d: Tensor  # [n, 2]: the bytes of the scale, or of the scales' unit
    m: Tensor  # [n, 2]: the same for the offsets
    scales: Tensor  # [n, groups]: multiples of the unit
    mins: Tensor  # the same for the offsets


def _bytes(half: Tensor) -> Tensor:
    return half.reshape(-1, 1).half().contiguous().view(torch.uint8)


def _fields(values: Tensor, bits: int, stride: int, shift: int = 0) -> Tensor:
    """Pack `bits` of each value, from its bit `shift` on. Values that are `stride` apart share a byte, lowest first."""
    fields = (values.byte() >> shift & 2**bits - 1).view(len(values), -1, 8 // bits, stride)
    packed = fields[:, :, 0].clone()
    for place in range(1, 8 // bits):
        packed |= fields[:, :, place] << bits * place
    return packed.flatten(1)


def _six_bit_pairs(p: _Parts) -> Tensor:
    """Eight scales and eight offsets in twelve bytes. The last four of each lend their top bits to the first four."""
    first = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (p.scales, p.mins)]
    return torch.cat([*first, p.scales[:, 4:] & 15 | (p.mins[:, 4:] & 15) << 4], 1)


_LAYOUTS: dict[str, Callable[[_Parts], list[Tensor]]] = {
    "q4_0": lambda p: [p.d, _fields(p.q, 4, 16)],
    "iq4_nl": lambda p: [p.d, _fields(p.q, 4, 16)],
    "q4_1": lambda p: [p.d, p.m, _fields(p.q, 4, 16)],
    "q5_0": lambda p: [p.d, _fields(p.q, 1, 1, 4), _fields(p.q, 4, 16)],
    "q5_1": lambda p: [p.d, p.m, _fields(p.q, 1, 1, 4), _fields(p.q, 4, 16)],
    "q8_0": lambda p: [p.d, p.q - 127],
    "iq4_xs": lambda p: [p.d, _fields(p.scales + 32, 2, 1, 4), _fields(p.scales + 32, 4, 1), _fields(p.q, 4, 16)],
    "q2_k": lambda p: [p.scales | p.mins << 4, _fields(p.q, 2, 32), p.d, p.m],
    "q3_k": lambda p: [
        *(_fields(p.q, 1, 32, 2), _fields(p.q, 2, 32)),
        *(_fields(p.scales + 32, 4, 8), _fields(p.scales + 32, 2, 4, 4), p.d),
    ],
    "q4_k": lambda p: [p.d, p.m, _six_bit_pairs(p), _fields(p.q, 4, 32)],
    "q5_k": lambda p: [p.d, p.m, _six_bit_pairs(p), _fields(p.q, 1, 32, 4), _fields(p.q, 4, 32)],
    "q6_k": lambda p: [_fields(p.q, 4, 64), _fields(p.q, 2, 32, 4), p.scales, p.d],
}


def _parts(codes: Codes, type: Blocks) -> _Parts:
    indices, scales, nothing = codes.values, codes.scales, torch.empty(0)
    if isinstance(codes.format, Int):
        indices = (indices.short() - int(type.limits[0])).byte()
        scales = scales.repeat_interleave(indices.shape[1] // type.group // scales.shape[1], 1)
    q = indices.view(torch.uint8).reshape(-1, type.span)
    offsets = torch.zeros_like(scales) if codes.zeros is None else codes.zeros * scales
    if codes.units is None:
        return _Parts(q, _bytes(scales), _bytes(-offsets), nothing, nothing)
    d, m = (codes.units[..., place].reshape(-1, 1) for place in (0, -1))
    multiples = ((each.reshape(len(q), -1) / unit).round().char() for each, unit in ((scales, d), (offsets, m)))
    return _Parts(q, _bytes(d), _bytes(m), *(each.view(torch.uint8) for each in multiples))


def pack(codes: Codes, type: Blocks) -> Tensor:
    """[out, bytes]"""
    pieces = (codes.rows(start, start + _ROWS_AT_ONCE) for start in range(0, len(codes.values), _ROWS_AT_ONCE))
    return torch.cat([torch.cat(_LAYOUTS[type.name](_parts(each, type)), 1) for each in pieces]).view(
        len(codes.values), -1
    )
