"""The float, prepare and convert stages: three ways to run the same weights in PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.formats import Format, Int
from workbench.methods.codes import Codes, centred, grouped, nearest_levels, round_activations
from workbench.model.checkpoint import Checkpoint
from workbench.model.decoder import RMSNorm
from workbench.model.plan import Plan
from workbench.quiet import quiet_imports


class Linear(nn.Module):
    """A linear layer that may round its input. Gradients pass straight through the rounding."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activations: Format | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=type(weight) is Tensor)
        self.bias = None if bias is None else nn.Parameter(bias)
        self.activations = activations

    def effective_weight(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.activations:
            x = _straight_through(x, round_activations(x.detach(), self.activations))
        return F.linear(x, self.effective_weight(), self.bias)


class FakeQuantizedLinear(Linear):
    """Trainable float weights that snap to the frozen grid of their codes."""

    def __init__(self, codes: Codes, bias: Tensor | None, activations: Format | None) -> None:
        super().__init__(codes.dequantize(), bias, activations)
        self.format = codes.format
        self.scales = nn.Buffer(codes.scales[..., None])
        self.zeros = None if codes.zeros is None else nn.Buffer(codes.zeros[..., None].float())

    def effective_weight(self) -> Tensor:
        levels = nearest_levels(grouped(self.weight.detach(), self.format), self.scales, self.zeros, self.format)
        return _straight_through(self.weight, centred(levels, self.zeros).mul_(self.scales).flatten(1))


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()) if x.requires_grad and torch.is_grad_enabled() else rounded


class FloatLayers:
    """The source model's layers, read from the checkpoint when they are asked for."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.checkpoint, self.architecture, self.device = checkpoint, checkpoint.architecture, device

    def weight(self, name: str) -> Tensor:
        return self.checkpoint.tensor(f"{name}.weight").to(self.device)

    def bias(self, name: str) -> Tensor | None:
        has_bias = self.architecture.has_bias(name)
        return self.checkpoint.tensor(f"{name}.bias").to(self.device) if has_bias else None

    def gain(self, name: str) -> Tensor:
        return self.weight(name) + self.architecture.norm_offset

    def linear(self, name: str) -> nn.Module:
        return Linear(self.weight(name), self.bias(name))

    def embedding(self, name: str) -> nn.Module:
        return nn.Embedding.from_pretrained(self.weight(name))

    def norm(self, name: str) -> nn.Module:
        return RMSNorm(self.gain(name), self.architecture.norm_eps)


class PreparedLayers(FloatLayers):
    """Fake-quantized and differentiable."""

    def __init__(self, checkpoint: Checkpoint, device: str, plan: Plan, codes: Callable[[str], Codes]) -> None:
        super().__init__(checkpoint, device)
        self.plan, self.codes = plan, codes

    def linear(self, name: str) -> nn.Module:
        weights, activations = self.plan.schemes[name]
        if weights is None:
            return Linear(self.weight(name), self.bias(name), activations)
        return self.quantized_linear(self.codes(name), self.bias(name), activations)

    def quantized_linear(self, codes: Codes, bias: Tensor | None, activations: Format | None) -> nn.Module:
        return FakeQuantizedLinear(codes, bias, activations)

    def embedding(self, name: str) -> nn.Module:
        if self.plan.schemes[name].weights is None:
            return super().embedding(name)
        return nn.Embedding.from_pretrained(self.codes(name).dequantize())


class ConvertedLayers(PreparedLayers):
    """torchao's own quantized tensors, holding our codes."""

    def quantized_linear(self, codes: Codes, bias: Tensor | None, activations: Format | None) -> nn.Module:
        in_torchao = isinstance(codes.format, Int) and isinstance(activations, Int)
        return Linear(torchao_tensor(codes, in_torchao), bias, None if in_torchao else activations)


def torchao_tensor(codes: Codes, int8_activations: bool) -> Tensor:
    with quiet_imports():
        from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor

    block = [1, codes.format.group or codes.values.shape[1]]
    if not isinstance(codes.format, Int):
        return Float8Tensor(codes.values, codes.scales, block_size=block, dtype=torch.float32)
    zeros = torch.zeros_like(codes.scales, dtype=torch.int8) if codes.zeros is None else codes.zeros
    dtype = getattr(torch, f"int{codes.format.bits}")
    activations = "int8_asym_per_token" if int8_activations else None
    return IntxUnpackedToInt8Tensor(codes.values, codes.scales, zeros, dtype, tuple(block), torch.float32, activations)
