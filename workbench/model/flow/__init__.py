"""transformers' forward pass as a list of steps that names no length, from which a target can build a program.

The pass is recorded twice: on a few tokens at the start of the context, and on a few more at its end. What differs
between the two must be the length alone.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from workbench.base.errors import first_line
from workbench.model.architecture import Architecture, Traced
from workbench.model.flow.nodes import ATTENTION, LENGTHS, MIXING, Node, NotTraceable, needed_for, view
from workbench.model.flow.recording import record
from workbench.model.passes import Pass
from workbench.model.protocols import Layers
from workbench.model.skeleton import StandIns

aten = torch.ops.aten
_LONGEST = 2**20
_RESHAPES = {"view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten", "view_as", "reshape_as"}
# These change nothing where their output has the shape and the type of their input.
_COPIES = {
    "alias",
    "detach",
    "clone",
    "contiguous",
    "to",
    "_to_copy",
    "type_as",
    "dropout",
    "slice",
    "narrow",
    "expand",
}
_COPIES |= {"cat", "repeat_interleave", *_RESHAPES}


def _inputs(found: Architecture, run: int) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(LENGTHS[run])[None]
    tokens = found.vocabulary // 4 + (offsets + run) % (found.vocabulary // 4)  # away from padding and images
    return tokens, offsets + run * (min(found.longest_steady, _LONGEST) - LENGTHS[run])


def trace(model: nn.Module, found: Architecture, layers: Layers) -> list[Node]:
    """`model` is a skeleton. Its small tensors, as `layers` gives them, become the constants."""
    context = min(found.longest_steady, _LONGEST)
    short, long = (record(model, layers, *_inputs(found, run), context) for run in range(2))
    if [node.op for node in short] != [node.op for node in long]:
        raise NotTraceable("takes another path through its code for a longer text")
    kept: dict[Node, Node] = {}
    for node, twin in zip(short, long, strict=True):
        node.values += twin.values
        node.arguments = node.given(kept.__getitem__)
        kept[node] = _without_length(node, twin)
    return needed_for(kept[short[-1]], short)


def _name(node: Node) -> str:
    return str(node.op.overloadpacket.__name__ if hasattr(node.op, "overloadpacket") else node.op)


def _without_length(node: Node, twin: Node) -> Node:
    """The node, changed if need be, or an earlier one that gives the same."""
    name, source = _name(node), next(node.leaves(Node), None)
    if node.shape.count(-1) > 1:
        raise NotTraceable("computes attention or a scan in code of its own")
    if name in _COPIES and source and (source.shape, source.values[0].dtype) == (node.shape, node.values[0].dtype):
        return source
    if name in _RESHAPES and source:
        node.op, node.arguments = view, {"x": source.arguments["x"] if source.op is view else source}
        node.arguments["shape"] = node.shape
    elif name == "expand":
        node.arguments["size"] = node.shape
    elif not all(map(_is_same, tree_leaves(node.arguments), tree_leaves(twin.arguments))):
        raise NotTraceable(f"gives the operator {name} something that depends on the length of the text")
    return node


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return first is second or (isinstance(second, Tensor) and first.equal(second))
    return isinstance(first, Node) or bool(first == second)


def _one_token(node: Node) -> Tensor:
    if -1 not in node.shape:
        return node.values[0]
    size = node.sizes(1)[node.axis]
    return node.values[0].narrow(node.axis, size * (LENGTHS[0] - 2), size)


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and got.double().allclose(
        want.double(), 1e-4, 1e-4 * float(want.double().abs().max())
    )


def _check(model: nn.Module, found: Architecture, steps: list[Node]) -> None:
    """That the steps are the model's, and that each but those of `MIXING` treats every token alone."""
    for node in steps:
        if callable(node.op) and not _agree(node.call(node.given(_one_token)), _one_token(node)):
            raise NotTraceable(f"mixes tokens in the operator {_name(node)}")
    if not any(node.op in MIXING for node in steps):
        raise NotTraceable("has no attention")
    if not _agree(steps[-1].values[0], Pass(StandIns(found)).run(model, _inputs(found, 0)[0]).logits):
        raise NotTraceable("has an option of attention that the kernels lack")


def needs_plain_attention(node: Node) -> bool:
    """A fused kernel cannot cap the scores, and takes one size for keys and values."""
    given = node.arguments
    return node.op == ATTENTION and bool(given["cap"] or given["keys"].shape[3] != given["values"].shape[3])


@torch.inference_mode()
def try_tracing(model: nn.Module, found: Architecture) -> Traced | str:
    """What a target needs to know before it traces, or why it cannot."""
    if found.banks or any(reason.startswith("experts") for reason in found.left_in_float):
        return "is a mixture of experts, for which phones have no usable kernel yet"
    try:
        _check(model, found, steps := trace(model, found, StandIns(found)))
    except NotTraceable as reason:
        return str(reason)
    except Exception as error:  # any model's own code
        return f"cannot be traced: {first_line(error)}"
    return Traced(has_plain_attention=any(map(needs_plain_attention, steps)))
