"""The prepare and convert stages: two ways to run the same codes in PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from workbench.base.quiet import quiet_imports
from workbench.formats import NF4, Blocks, Codebook, Format, Int, Scheme
from workbench.formats.codes import Codes, centred, grouped, nearest_levels
from workbench.formats.rounding import round_weight
from workbench.model.architecture import HEAD
from workbench.recipes.plan import Plan
from workbench.stages.gpu import KernelLinear, uses_gpu_kernel
from workbench.stages.layers import Adapted, Derived, FloatLayers, Linear, RoundTokens, Table, straight_through

_WEIGHTS_AT_ONCE, _TABLE_VALUES_AT_ONCE = 2**27, 2**24


class Slices(nn.ModuleList):
    """A linear layer in runs of its outputs."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([each(x) for each in self], -1)


class FakeQuantizedLinear(Linear):
    """Float weights that snap to the frozen grid of their codes."""

    def __init__(
        self, codes: Codes, bias: Tensor | None, activations: Format | None, weight: Tensor | None = None
    ) -> None:
        super().__init__(codes.dequantize() if weight is None else weight, bias, activations)
        self.format, (scales, zeros) = codes.format, codes.grid
        self.scales, self.zeros = nn.Buffer(scales), None if zeros is None else nn.Buffer(zeros)

    def snap(self, weight: Tensor) -> Tensor:
        levels = nearest_levels(grouped(weight, self.format), self.scales, self.zeros, self.format)
        return centred(levels, self.zeros).mul_(self.scales).flatten(1)

    def effective_weight(self) -> Tensor:
        return straight_through(self.weight, self.snap(self.weight.detach()))


class RoundRows(nn.Module):
    """Rounds the rows of a table as they are looked up, since the whole can be larger than the rest of the model."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format

    def forward(self, rows: Tensor) -> Tensor:
        return round_weight(rows.flatten(0, -2), self.format).dequantize().view(rows.shape)


class CacheRounded(Derived):
    """Float weights, with keys and values rounded as the plan's KV cache holds them."""

    def __init__(self, base: FloatLayers, plan: Plan) -> None:
        super().__init__(base)
        self.plan = plan

    def online(self, site: str) -> nn.Module:
        cache, kind = self.plan.token_cache, site.rpartition(".")[2]
        # The kernel that reads an int8 cache takes int8 queries.
        if cache and (kind in ("keys", "values") or (kind == "queries" and cache == Int(8))):
            return nn.Sequential(super().online(site), RoundTokens(cache))
        return super().online(site)


class PreparedLayers(CacheRounded):
    """Fake-quantized and differentiable. `adapters` holds "<layer>.A" and "<layer>.B"."""

    def __init__(
        self,
        base: FloatLayers,
        plan: Plan,
        codes: Callable[[str], Codes],
        adapters: Mapping[str, Tensor | Codes] | None = None,
    ) -> None:
        super().__init__(base, plan)
        self.codes, self.adapters = codes, adapters or {}

    def linear(self, name: str) -> nn.Module:
        weights, activations = self.plan.schemes[name]
        layer = self.quantized_linear(name) if weights else Linear(self.weight(name), self.bias(name), activations)
        if f"{name}.A" in self.adapters:
            factors = self.adapters[f"{name}.A"], self.adapters[f"{name}.B"]
            return Adapted(layer, *(self.factor(f) if isinstance(f, Codes) else Linear(f, None) for f in factors))
        return layer

    def online(self, site: str) -> nn.Module:
        return RoundRows(self.plan.tables[site]) if site in self.plan.tables else super().online(site)

    def for_many_calls(self) -> FloatLayers:
        """Dequantized, if there is ample memory for that, and no kernel of another kind would be left out."""
        if self.plan.static or self.device != "cpu" or 8 * self.plan.parameters > psutil.virtual_memory().available:
            return self
        return Dequantized(self.base, self.plan, self.codes, self.adapters)

    def table_codes(self, path: str) -> Iterator[Codes]:
        """Of one of the plan's `tables`, a run of rows at a time."""
        table = self.checkpoint.stored(f"{path}.weight")
        runs = table.split(_TABLE_VALUES_AT_ONCE // table.shape[1])
        return (round_weight(rows.float(), self.plan.tables[path]) for rows in runs)

    def factor(self, codes: Codes) -> nn.Module:
        """Half of an int8 adapter."""
        return FakeQuantizedLinear(codes, None, Int(8))

    def quantized_linear(self, name: str) -> nn.Module:
        return self._in_slices(name, partial(FakeQuantizedLinear, activations=self.plan.schemes[name].activations))

    def _in_slices(self, name: str, build: Callable[[Codes, Tensor | None], nn.Module]) -> nn.Module:
        """A call widens its weights several times over, which a huge head can afford only a slice at a time."""
        codes = self.codes(name)
        size = _WEIGHTS_AT_ONCE // codes.values.shape[1]
        if name != HEAD or len(codes.values) <= size or codes.nested:
            return build(codes, self.bias(name))
        starts, bias = range(0, len(codes.values), size), self.bias(name)
        return Slices(build(codes.rows(at, at + size), None if bias is None else bias[at : at + size]) for at in starts)

    def rounded_weight(self, name: str) -> Tensor:
        """What its codes stand for, or the float weight of a layer that has none."""
        return self.codes(name).dequantize() if self.plan.schemes.get(name, Scheme()).weights else self.weight(name)

    def embedding(self, name: str) -> nn.Module:
        return Table(self.rounded_weight(name))


class Dequantized(PreparedLayers):
    """Float weights that hold what the codes stand for."""

    def quantized_linear(self, name: str) -> nn.Module:
        return Linear(self.codes(name).dequantize(), self.bias(name), self.plan.schemes[name].activations)

    def factor(self, codes: Codes) -> nn.Module:
        return Linear(codes.dequantize(), None, Int(8))


class ConvertedLayers(PreparedLayers):
    """torchao's own quantized tensors, holding our codes."""

    def factor(self, codes: Codes) -> nn.Module:
        return Linear(torchao_tensor(codes, int8_activations=True), None)

    def quantized_linear(self, name: str) -> nn.Module:
        weights, activations = scheme = self.plan.schemes[name]
        if uses_gpu_kernel(self.plan, name, self.device):
            return KernelLinear(self.codes(name), scheme, self.bias(name))
        in_torchao = isinstance(weights, Int) and activations == Int(8)
        rounding = None if in_torchao else activations
        return self._in_slices(name, lambda codes, bias: Linear(torchao_tensor(codes, in_torchao), bias, rounding))


def torchao_tensor(codes: Codes, int8_activations: bool) -> Tensor:
    with quiet_imports():
        from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor

    if isinstance(codes.format, NF4):
        return _nf4_tensor(codes, codes.format)
    if isinstance(codes.format, Codebook | Blocks):  # torchao has no tensor for these that runs on a CPU
        return codes.dequantize()
    block = [1, codes.format.group or codes.values.shape[1]]
    if not isinstance(codes.format, Int):
        return Float8Tensor(codes.values, codes.scales, block_size=block, dtype=torch.float32)
    zeros = torch.zeros_like(codes.scales, dtype=torch.int8) if codes.zeros is None else codes.zeros
    dtype = getattr(torch, f"int{codes.format.bits}")
    activations = "int8_asym_per_token" if int8_activations else None
    return IntxUnpackedToInt8Tensor(codes.values, codes.scales, zeros, dtype, tuple(block), torch.float32, activations)


def _nf4_tensor(codes: Codes, format: NF4) -> Tensor:
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor, SubclassTensorArgs

    values, nested = codes.values, codes.nested
    layout = SubclassTensorArgs(values.shape, values.stride(), 0, torch.float32, values.device, False)
    indices = values.flatten().view(torch.uint8)
    sizes = format.group, codes.scales.numel(), format.scale_run(*values.shape)
    scales = nested["scale_codes"], nested["factors"], nested["mean"]
    return NF4Tensor(
        layout, *sizes, *scales, indices[0::2] << 4 | indices[1::2], torch.tensor(format.levels, device=values.device)
    )
