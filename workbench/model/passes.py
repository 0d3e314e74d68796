"""One forward pass through a skeleton: transformers' own model, whose large layers have no weights.

Each of those layers hands its call to the `Pass` that is under way, so one skeleton serves every stage and thread.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.architecture import EMBEDDING, HEAD, Bank
from workbench.model.protocols import Layers

CURRENT: ContextVar["Pass"] = ContextVar("pass")
_QUERIES_AT_ONCE = 512


class _ReachedTheHead(Exception):
    pass


def routed_tokens() -> Tensor | None:
    """While an expert runs, which of the pass's tokens it was given."""
    return current.routed if (current := CURRENT.get(None)) else None


def activate(experts: Any, x: Tensor) -> Tensor:
    """What a bank of experts does between its two projections."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


class Pass:
    """Layers are built as they are reached. With `built`, they are kept there, and other passes can share them."""

    def __init__(self, layers: Layers, built: dict[str, nn.Module] | None = None) -> None:
        self.layers, self.built, self.batch, self.stops_at_head = layers, built, 1, False
        self.routed: Tensor | None = None

    def run(self, model: nn.Module, tokens: Tensor, **inputs: Any) -> Any:
        self.batch = len(tokens)
        return self.inside(lambda: model(input_ids=tokens, return_dict=True, **{"use_cache": False} | inputs))

    def hidden(self, model: nn.Module, tokens: Tensor, **inputs: Any) -> Tensor:
        """What the head reads, [B, T, D]."""
        self.stops_at_head = True
        try:
            self.run(model, tokens, **inputs)
        except _ReachedTheHead as reached:
            return reached.args[0]
        raise RuntimeError("the model never calls its head")

    def inside(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        before = CURRENT.set(self)
        try:
            return function(*arguments, **keywords)
        finally:
            CURRENT.reset(before)

    def _once(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        built = {} if self.built is None else self.built
        if name not in built:
            built[name] = build()
        return built[name]

    def layer(self, name: str) -> nn.Module:
        return self._once(name, partial(self.layers.embedding if name == EMBEDDING else self.layers.linear, name))

    def online(self, site: str) -> nn.Module:
        return self._once(f"{site} online", partial(self.layers.online, site))

    def apply(self, name: str, x: Tensor) -> Tensor:
        return self.layer(name)(self.online(name)(x))

    def as_batch(self, x: Tensor) -> Tensor:
        """Our layers always see [B, T, width], however the model lays its tokens out."""
        return x if x.ndim == 3 and len(x) == self.batch else x.reshape(self.batch, -1, x.shape[-1])

    # What the skeleton calls

    def embedding(self, tokens: Tensor) -> Tensor:
        return _own(self.online(EMBEDDING)(self.layer(EMBEDDING)(tokens)))

    def table(self, path: str, rows_of: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        return self.online(path)(rows_of(tokens))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return _own(self.apply(name, self.as_batch(x))).reshape(*x.shape[:-1], -1)

    def small(self, name: str, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        return self._once(name, partial(self.layers.small, name, module))(*arguments, **keywords)

    def attention(
        self, block: str, attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any
    ) -> Any:
        """`q`, `k` and `v` are [B, heads, T, size]."""
        q, k, v = (self.online(f"{block}.{site}")(x) for site, x in (("queries", q), ("keys", k), ("values", v)))
        is_plain = isinstance(mask, Tensor) and mask.dtype == torch.bool and "position_bias" not in keywords
        if not is_plain or q.shape[2] <= _QUERIES_AT_ONCE:
            return attend(q, k, v, mask, **keywords)
        outputs = []
        for queries, seen in zip(q.split(_QUERIES_AT_ONCE, 2), mask.split(_QUERIES_AT_ONCE, 2), strict=True):
            # Under a sliding window, most keys are hidden from a whole run of queries.
            visible = seen.flatten(0, 2).any(0).nonzero()
            keys = slice(int(visible[0]), int(visible[-1]) + 1) if len(visible) else slice(None)
            outputs.append(attend(queries, k[:, :, keys], v[:, :, keys], seen[..., keys], **keywords)[0])
        return torch.cat(outputs, 1), None

    def head(self, x: Tensor) -> Tensor:
        if self.stops_at_head:
            raise _ReachedTheHead(x)
        return self.apply(HEAD, x)

    def experts(self, bank: Bank, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`x` is [B * T, D], and the others are [B * T, experts for each token]."""
        total = torch.zeros_like(x)
        for expert in top_k_index.unique().tolist():
            self.routed, place = (top_k_index == expert).nonzero(as_tuple=True)
            first, second = bank.layers(expert)
            output = self.apply(second, activate(module, self.apply(first, x[self.routed][None])))[0]
            if module.has_post_expert_norm:
                output = module._apply_post_expert_norm(output, torch.full_like(place, expert))
            total.index_add_(0, self.routed, output * top_k_weights[self.routed, place, None])
        self.routed = None
        return total

    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return forward(*arguments, **keywords)

    def body(self, path: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """A module that holds the blocks."""
        return forward(*arguments, **keywords)


def _own(output: Tensor) -> Tensor:
    """Some models write over a layer's output, which those that watch the gradients still need."""
    return output.clone() if output.requires_grad else output
