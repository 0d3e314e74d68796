"""Translate a part's PT2E graph into Qualcomm's operators.

ExecuTorch's own lowering traces the graph again in pass after pass. Ours has a dozen operators and needs no pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from workbench.formats.codes import Codes
from workbench.targets.executorch.qnn.graphs import Product

aten = torch.ops.aten
_PLAIN = {
    aten.add.Tensor: "ElementWiseAdd",
    aten.mul.Tensor: "ElementWiseMultiply",
    aten.matmul.default: "MatMul",
    aten.sigmoid.default: "Sigmoid",
    aten.gelu.default: "Gelu",
}
_RESHAPES = {aten.view.default, aten.reshape.default, aten.unsqueeze.default}
_RESHAPES |= {aten.flatten.using_ints, aten.unflatten.int}


class Encoding(NamedTuple):
    """A value is scale * (code - zero)."""

    scale: float
    zero: int
    bits: int


@dataclass(eq=False)
class Value:
    """A tensor in the graph. Without an encoding it is float, or an index."""

    shape: tuple[int, ...]
    encoding: Encoding | None = None
    data: Tensor | Codes | None = None
    is_index: bool = False

    @property
    def dtype(self) -> str:
        return "int32" if self.is_index else f"uint{self.encoding.bits}" if self.encoding else "float32"


class Operation(NamedTuple):
    kind: str
    inputs: Sequence[Value]
    output: Value
    parameters: Mapping[str, np.ndarray | np.generic]


@dataclass
class Graph:
    operations: list[Operation] = field(default_factory=list)

    def add(self, kind: str, inputs: Sequence[Value], shape: Sequence[int], **parameters: Any) -> Value:
        self.operations.append(Operation(kind, inputs, output := Value(tuple(shape)), parameters))
        return output

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        result = self.add("Reshape", [x], shape)
        result.encoding = x.encoding
        return result

    def look_up(self, table: Value, indices: Value) -> Value:
        return self.add("Gather", [table, indices], [*indices.shape, table.shape[1]], axis=np.int32(0))

    def run(self, part: fx.GraphModule, products: Mapping[str, Product], *inputs: Value) -> Any:
        return _Translator(part, products, self).run(*inputs, enable_io_processing=False)


def encoding_of(arguments: Sequence[Any]) -> Encoding:
    """From the arguments of a quantize or dequantize operator."""
    _, scale, zero, _, highest, _ = arguments
    return Encoding(scale, zero, highest.bit_length())


class _Translator(fx.Interpreter):
    def __init__(self, part: fx.GraphModule, products: Mapping[str, Product], target: Graph) -> None:
        super().__init__(part)
        self.products, self.target = products, target
        self.twins: dict[Value, Value] = {}  # a reshaped product and the convolution's own output share an encoding

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Value:
        tensor = self.fetch_attr(target).detach()
        return Value(tuple(tensor.shape), data=self.products[target].codes if target in self.products else tensor)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Value:
        if "quantize_per_tensor" in str(target):
            return self._encode(args[0], encoding_of(args))
        graph, x = self.target, args[0]
        shape = target(*fx.node.map_aggregate(args, _placeholder), **kwargs).shape
        if target in _PLAIN:
            return graph.add(_PLAIN[target], args, shape)
        if target in _RESHAPES:
            return graph.add("Reshape", [x], shape)
        match target:
            case aten.linear.default:
                return self._convolve(x, args[1], shape)
            case aten.embedding.default:
                return graph.look_up(x, args[1])
            case aten.permute.default:
                return graph.add("Transpose", [x], shape, perm=np.array(args[1], np.uint32))
            case aten.cat.default:
                return graph.add("Concat", x, shape, axis=np.uint32(args[1] % len(shape)))
            case aten.softmax.int:
                return graph.add("Softmax", [x], shape, axis=np.uint32(args[1] % len(shape)))
            case aten.slice.Tensor:
                ranges = np.array([[0, size, 1] for size in shape], np.int32)
                ranges[args[1], :2] += args[2] or 0
                return graph.add("StridedSlice", [x], shape, ranges=ranges)
            case aten.rms_norm.default:
                gain, axes = args[2], np.array([len(shape) - 1], np.uint32)
                no_bias = Value(gain.shape, gain.encoding and gain.encoding._replace(zero=0), torch.zeros(gain.shape))
                return graph.add("RmsNorm", [x, gain, no_bias], shape, epsilon=np.float32(args[3]), axes=axes)
        raise NotImplementedError(f"There is no HTP operator for {target}.")

    def _encode(self, x: Value, encoding: Encoding) -> Value:
        if x.encoding not in (None, encoding):
            x = self.target.add("Convert", [x], x.shape)
        x.encoding = self.twins.get(x, x).encoding = encoding
        return x

    def _convolve(self, x: Value, weight: Value, shape: Sequence[int]) -> Value:
        """A 1 x 1 convolution over the tokens. Block scales exist for no other product."""
        (outputs, inputs), tokens, one = weight.shape, x.shape[-2], np.ones(2, np.uint32)
        image = self.target.reshape(x, (1, 1, tokens, inputs))
        kernel = Value((1, 1, inputs, outputs), data=weight.data.T if isinstance(weight.data, Tensor) else weight.data)
        settings = {"stride": one, "pad_amount": np.zeros((2, 2), np.uint32), "dilation": one, "group": np.uint32(1)}
        product = self.target.add("Conv2d", [image, kernel], (1, 1, tokens, outputs), **settings)
        self.twins[result := self.target.reshape(product, shape)] = product
        return result


def _placeholder(value: Any) -> Any:
    if not isinstance(value, Value):
        return value
    return torch.empty(value.shape, dtype=torch.int32 if value.is_index else torch.float32, device="meta")
