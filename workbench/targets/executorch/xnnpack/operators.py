"""How XNNPACK programs run a traced model's steps: those with a state, and those that it would not delegate."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.model.flow.nodes import Node, view
from workbench.targets.executorch.layers import TanhGELU

aten = torch.ops.aten
# Besides those that work element by element, these lower to operators that name no length.
_LENGTH_FREE = {"slice", "select", "cat", "stack", "transpose", "permute", "expand", "mean", "sum", "linear", "softmax"}
_LENGTH_FREE |= {"layer_norm", "rms_norm", "gelu", "silu", "softplus", "relu", "square", "to"}


def names_no_length(node: Node) -> bool:
    if not hasattr(node.op, "overloadpacket"):
        return True
    return torch.Tag.pointwise in node.op.tags or node.op.overloadpacket.__name__ in _LENGTH_FREE


class ShortConvolution(nn.Module):
    """A causal convolution of each channel, which keeps the last few tokens from call to call."""

    def __init__(self, taps: int, channels: int) -> None:
        super().__init__()
        self.past = nn.Buffer(torch.zeros(1, taps - 1, 1, channels))

    def forward(self, x: Tensor, taps: list[Tensor], bias: Tensor | None, kept: Tensor) -> Tensor:
        back = len(taps) - 1
        both = torch.cat([(self.past * kept).view(1, back, -1), x], 1)
        torch.ops.llama.update_cache(view(both[:, -back:], self.past.shape), self.past, 0)
        total = x * taps[-1] if bias is None else x * taps[-1] + bias
        for age, tap in enumerate(taps[:-1]):
            total = total + both[:, age : age - back] * tap
        return total


class DeltaRule(nn.Module):
    def __init__(self, heads: int, key_size: int, value_size: int) -> None:
        super().__init__()
        self.state = nn.Buffer(torch.zeros(1, heads, key_size, value_size))

    def forward(self, kept: Tensor, **inputs: Tensor) -> Tensor:
        given = (inputs[name].contiguous() for name in ("queries", "keys", "values", "decay", "beta"))
        mixed, state = torch.ops.llama.gated_delta_rule(*given, self.state * kept)
        torch.ops.llama.update_cache(state, self.state, 0)
        return mixed


class _RowSum(nn.Module):
    """As a matrix product, since the partitioner has no reduction over the last axis."""

    def __init__(self, size: int, factor: float) -> None:
        super().__init__()
        self.factors = nn.Buffer(torch.full((1, size), factor))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.factors)


def delegated(node: Node, hold: Callable[[nn.Module], nn.Module]) -> Callable[[dict[str, Any]], Tensor]:
    """The step as a function of its arguments. `hold` is given any module that it needs."""
    op, given = node.op, node.arguments
    if op is aten.pow.Tensor_Scalar and given["exponent"] == -0.5:
        return lambda inputs: inputs["self"].rsqrt()
    if op is aten.square.default or (op is aten.pow.Tensor_Scalar and given["exponent"] == 2):
        return lambda inputs: inputs["self"] * inputs["self"]
    if op is aten.gelu.default and given["approximate"] == "tanh":
        return lambda inputs: TanhGELU().forward(inputs["self"])
    if op is aten.stack.default:
        axis = given["dim"] % len(node.shape)
        shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
        return lambda inputs: torch.cat([view(each, shape) for each in inputs["tensors"]], axis)
    if (
        op in (aten.mean.dim, aten.sum.dim_IntList)
        and given["keepdim"]
        and given["dim"] in ([-1], [len(node.shape) - 1])
    ):
        size = given["self"].shape[-1]
        total = hold(_RowSum(size, 1 / size if op is aten.mean.dim else 1.0))
        return lambda inputs: total(inputs["self"])
    return node.call
