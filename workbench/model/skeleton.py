"""Build transformers' model with no large weights, and hand its large layers to the current `Pass`."""

import inspect
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from workbench.base.errors import UserError
from workbench.base.quiet import quiet_imports
from workbench.model.architecture import BLOCKS, EMBEDDING, HEAD, Architecture
from workbench.model.configs import parse_config
from workbench.model.passes import CURRENT, Pass


def model_class(config: Any) -> Any:
    """The one with all its towers, if it has more than text. None if transformers has no language model for it."""
    mappings = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


def empty_model(config: Any, device: str) -> Any:
    """Its parameters have no memory. Its buffers, such as RoPE's frequencies, are computed, in fp32."""
    with torch.device("meta"):
        model = model_class(config)._from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, torch.zeros(buffer.shape, dtype=dtype, device=device))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # or it would draw random numbers for each, which is slow even so
    model.initialize_weights()
    return model


def fill(model: nn.Module, value: Callable[[str, Tensor], Tensor | None], device: str) -> None:
    """Where `value` gives nothing, a parameter keeps its shape, takes no memory, and turns what reads it to NaN."""
    for name, empty in list(model.state_dict(keep_vars=True).items()):
        path, _, attribute = name.rpartition(".")
        tensor, is_parameter = value(name, empty), isinstance(empty, nn.Parameter)
        if is_parameter and tensor is None:
            tensor = torch.full((), torch.nan, device=device).expand(empty.shape)
        if tensor is not None:
            tensor = nn.Parameter(tensor.to(device), False) if is_parameter else tensor.to(device, empty.dtype)
            setattr(model.get_submodule(path), attribute, tensor)


def _hand_over(method: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(CURRENT.get(), method)(*arguments, **keywords)


def _look_up_with(table: nn.Module, look_up: Callable[[Tensor], Tensor]) -> None:
    """It goes between the table's class and `nn.Embedding`, so that what the class adds, such as a scale, stays."""
    lookup = type("Lookup", (nn.Embedding,), {"forward": staticmethod(look_up)})
    table.__class__ = lookup if type(table) is nn.Embedding else type("Table", (type(table), lookup), {})


def _reach_attention(module: Any, block: str) -> None:
    """Through transformers' attention interface. The module gets a config of its own, so the masks stay as they are."""
    forward = inspect.unwrap(type(module).forward)
    if {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} <= {*forward.__code__.co_names}:
        eager = forward.__globals__["eager_attention_forward"]
        stock = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
        stock = _sdpa if stock is sdpa_attention.sdpa_attention_forward else stock
        module.config, module.hand_over = copy(module.config), (block, partial(stock, module))
        module.config._attn_implementation_internal = _OUR_ATTENTION


def _sdpa(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any) -> Any:
    """In fp32, the only CUDA kernel that takes grouped heads needs memory by the square of the length."""
    if q.is_cuda and sdpa_attention.use_gqa_in_sdpa(mask, k, v):  # otherwise transformers repeats them itself
        k, v = (sdpa_attention.repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    return sdpa_attention.sdpa_attention_forward(module, q, k, v, mask, **keywords)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **keywords: Any) -> Any:
    block, attend = module.hand_over
    return CURRENT.get().attention(block, attend, q, k, v, attention_mask, **keywords)


ALL_ATTENTION_FUNCTIONS.register(_OUR_ATTENTION := "workbench", _attend)


def with_tensors(module: nn.Module, **tensors: Tensor | None) -> nn.Module:
    """A copy that shares everything else."""
    changed = copy(module)
    changed._parameters = module._parameters | {name: each for name, each in tensors.items() if each is not None}  # type: ignore[assignment]
    return changed


def hollow_out(model: Any, found: Architecture, rows_of: Callable[[str, Tensor], Tensor]) -> None:
    """`rows_of` looks tokens up in one of the other large tables, in float."""

    def hand_over(path: str, method: str, *first: Any) -> None:
        model.get_submodule(path).forward = partial(_hand_over, method, *first)

    _look_up_with(model.get_submodule(found.path(EMBEDDING)), partial(_hand_over, "embedding"))
    for path in found.tables:
        _look_up_with(model.get_submodule(path), partial(_hand_over, "table", path, partial(rows_of, f"{path}.weight")))
    hand_over(found.path(HEAD), "head")
    for name in found.linears.keys() - {EMBEDDING, HEAD}:
        hand_over(found.path(name), "linear", name)
    for bank in found.banks:
        hand_over(path := found.path(bank.name), "experts", bank, model.get_submodule(path))
    for name in found.small_layers():
        hand_over(path := found.path(name), "small", name, copy(model.get_submodule(path)))
    for name in found.blocks:
        block = model.get_submodule(found.path(name))
        for module in block.modules():
            _reach_attention(module, name)
        hand_over(found.path(name), "block", name, block.forward)
    path = found.paths[BLOCKS]
    while path := path.rpartition(".")[0]:
        hand_over(path, "body", path, model.get_submodule(path).forward)


class StandIns:
    """Layers of the right shapes that need no weights. Like the real ones, each treats every token alone."""

    def __init__(self, found: Architecture) -> None:
        self.shapes = found.matrices()

    def linear(self, name: str) -> Any:
        rows, columns = self.shapes[name]
        return lambda x: x[..., (torch.arange(rows, device=x.device) + len(name)) % columns].sin()

    def embedding(self, name: str) -> Any:
        return partial(stand_in_rows, self.shapes[name][1])

    def small(self, name: str, module: nn.Module) -> nn.Module:
        return module

    def online(self, site: str) -> nn.Module:
        return nn.Identity()


def stand_in_rows(width: int, tokens: Tensor) -> Tensor:
    return ((1.0 + tokens[..., None]) * torch.arange(1, 1 + width, device=tokens.device)).sin()


class _Recording(Pass):
    def __init__(self, found: Architecture) -> None:
        super().__init__(StandIns(found))
        self.outputs: dict[str, Any] = {}

    def body(self, path: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return self.outputs.setdefault(path, forward(*arguments, **keywords))


class _Finishing(Pass):
    """Skips the body, so that only what the model does after its head is run."""

    def __init__(self, recorded: _Recording, products: Tensor) -> None:
        super().__init__(recorded.layers)
        self.outputs, self.products = recorded.outputs, products

    def body(self, path: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return self.outputs[path]

    def head(self, x: Tensor) -> Tensor:
        return self.products


class Skeleton:
    def __init__(self, model: nn.Module, found: Architecture, device: str) -> None:
        self.model, self.found, self.device = model, found, device
        self._tokens, self._recorded = torch.ones(1, 2, dtype=torch.int64, device=device), _Recording(found)
        with torch.no_grad():
            self._recorded.run(model, self._tokens)

    def logits(self, products: Tensor) -> Tensor:
        """From the head's output [1, T, V], which some models scale or cap."""
        return _Finishing(self._recorded, products).run(self.model, self._tokens).logits


def build_skeleton(
    settings: dict[str, Any], found: Architecture, read: Callable[[str], Tensor], device: str
) -> Skeleton:
    """Its small tensors are held in fp32. Large tables beside the embedding are read a few rows at a time."""
    small = found.floats.keys() - {f"{path}.weight" for path in found.tables}

    def value(name: str, like: Tensor) -> Tensor | None:
        if (tensor := read(name).to(like.dtype) if name in small else None) is not None and tensor.isnan().any():
            raise UserError(f"{name} holds NaN values. Use an earlier checkpoint.")
        return tensor

    with quiet_imports():
        fill(model := empty_model(parse_config(settings), device), value, device)
        hollow_out(model, found, lambda name, tokens: read(name)[tokens.cpu()].to(device, torch.float32))
        return Skeleton(model, found, device)
