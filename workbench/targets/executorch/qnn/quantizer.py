"""Which tensors of a graph get a static range, and of what kind: a PT2E quantizer for Qualcomm's HTP."""

from collections.abc import Collection

import torch
from torch import Tensor, fx

from workbench.base.quiet import quiet_imports

with quiet_imports():
    from torchao.quantization.pt2e import FixedQParamsObserver, MinMaxObserver
    from torchao.quantization.pt2e.quantizer import (
        QuantizationAnnotation,
        QuantizationSpec,
        Quantizer,
        SharedQuantizationSpec,
    )
    from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

__all__ = ["HTPQuantizer", "MinMaxObserver"]
aten = torch.ops.aten
# These only move values, so their output has their input's range.
_MOVES = {aten.view.default, aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.unsqueeze.default}
_MOVES |= {aten.flatten.using_ints, aten.unflatten.int}
# Scores this far below their row's largest have no weight, so the range can end there and masked ones saturate.
_NEGLIGIBLE_SCORE = 24


class ScoreObserver(MinMaxObserver):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        largest = x.amax(-1)
        super().forward(torch.stack([largest, largest - _NEGLIGIBLE_SCORE]))
        return x


class CentredObserver(MinMaxObserver):  # type: ignore[misc]
    """Zero is the middle code, as HTP needs for the second input of a product."""

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        middle = (self.quant_max + 1) // 2
        scale = (torch.maximum(-self.min_val, self.max_val) / (middle - 1)).clamp(min=self.eps)
        return scale.view(1), torch.tensor([middle], device=scale.device)


def _spec(bits: int, observer: type = MinMaxObserver) -> QuantizationSpec:
    return QuantizationSpec(
        torch.uint8 if bits == 8 else torch.int32,  # ExecuTorch holds 16-bit codes in int32
        observer.with_args(eps=1e-12),  # type: ignore[attr-defined]
        0,
        2**bits - 1,
        torch.per_tensor_affine,
    )


def _fixed(bits: int, scale: float, zero: int) -> QuantizationSpec:
    observer = FixedQParamsObserver.with_args(scale=scale, zero_point=zero)
    return QuantizationSpec(_spec(bits).dtype, observer, 0, 2**bits - 1, torch.per_tensor_affine)


class HTPQuantizer(Quantizer):  # type: ignore[misc]
    """Every float tensor gets a range, except the weights that are named `frozen`: those already have their codes."""

    def __init__(self, bits: int, cache_bits: int, rope_gain: float, frozen: Collection[str]) -> None:
        super().__init__()
        self.bits, self.cache_bits, self.rope_gain, self.frozen = bits, cache_bits, rope_gain, frozen

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in model.graph.nodes:
            is_float = isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()
            if is_float and node.op != "output" and node.target not in self.frozen:
                _annotation(node).output_qspec = self._output(node)
        for node in model.graph.find_nodes(op="call_function", target=aten.cat.default):
            self._join(node)
        for node in model.graph.find_nodes(op="call_function", target=aten.embedding.default):
            if node.args[0].target.endswith("levels"):  # widened for the product with its scale
                widened = _annotation(next(iter(node.users)))
                widened.input_qspec_map[node] = widened.output_qspec = _fixed(16, 2**-8, 2**15)
        return model

    def _output(self, node: fx.Node) -> object:
        if node.target in _MOVES or node.target in (aten.cat.default, aten.embedding.default):
            return SharedQuantizationSpec(node.all_input_nodes[0])
        if node.target in (aten.sigmoid.default, aten.softmax.int):
            return _fixed(self.bits, 2**-self.bits, 0)
        if any(user.target == aten.softmax.int for user in node.users):
            return _spec(self.bits, ScoreObserver)
        if node.op == "get_attr" and str(node.target).endswith("levels"):
            return _fixed(8, 1, 128)
        if node.op == "placeholder" and node.name in ("cos", "sin"):
            return _fixed(self.bits, self.rope_gain / (2 ** (self.bits - 1) - 1), 2 ** (self.bits - 1))
        if node.op == "placeholder" and node.name in ("keys", "values"):
            return _spec(self.cache_bits, CentredObserver)
        return _spec(self.bits)

    def _join(self, node: fx.Node) -> None:
        """New keys and values take the cache's range, so that a runner can copy their bytes into it."""
        past, new = node.all_input_nodes
        if past.op == "placeholder":
            _annotation(new).input_qspec_map[new.args[0]] = SharedQuantizationSpec(past)
            _annotation(new).output_qspec = SharedQuantizationSpec(past)

    def validate(self, model: fx.GraphModule) -> None:
        """Qualcomm's library checks each operator when the graph is lowered."""


def _annotation(node: fx.Node) -> QuantizationAnnotation:
    return node.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))
