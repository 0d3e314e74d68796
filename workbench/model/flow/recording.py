"""Record one forward pass of a skeleton. Whatever does not come from the tokens or their positions is a constant."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.flow import nodes
from workbench.model.flow.nodes import Node, NotTraceable, needed_for
from workbench.model.passes import Pass
from workbench.model.protocols import Layers

aten = torch.ops.aten
_SPLITS = aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_DELTA_RULE = "torch_chunk_gated_delta_rule"  # as each of transformers' files that has one names it


class _Recorder(TorchDispatchMode):
    def __init__(self, attention: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attention, self.nodes, self.block = attention, list[Node](), None
        self.known: dict[int, tuple[Tensor, Node]] = {}  # by id. Holding each tensor keeps its id from being reused.
        self.bases: dict[int, tuple[Tensor, Node]] = {}  # what each slice was cut from, and by which step
        self.learned: set[Node] = set()  # those that come from a layer's output

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first step would import it

    def node_of(self, tensor: Tensor) -> Any:
        return self.known.get(id(tensor), (None, tensor))[1]

    def add(self, op: Any, arguments: dict[str, Any], value: Tensor, output: int | None = None) -> Tensor:
        with _disable_current_modes():
            node = Node(op, tree_map_only(Tensor, self.node_of, arguments), [value.clone()], self.block, output)
        if op in (nodes.LOOKUP, nodes.LINEAR) or not self.learned.isdisjoint(node.leaves(Node)):
            self.learned.add(node)
        self.nodes.append(node)
        self.known[id(value)] = value, node
        if op in _SCATTERS:
            self.bases[id(value)] = arguments["self"], node
        return value

    def whole(self, op: str, compute: Callable[[], Tensor], **arguments: Any) -> Tensor:
        """One step, whatever `compute` does."""
        with _disable_current_modes():
            return self.add(op, arguments, compute())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        declared = func._schema.arguments
        given = {each.name: each.default_value for each in declared if each.has_default_value()}
        given |= dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        read = [self.node_of(each) for each in tree_leaves(given) if id(each) in self.known]
        if not read:
            return func(*args, **kwargs or {})
        if func is aten.conv1d.default:
            with self:
                return self._convolution(**given)
        if func is aten.scaled_dot_product_attention.default:
            with self:
                return self.attention(*args[:3], given["attn_mask"], given["scale"]).transpose(1, 2)
        if func._schema.is_mutable:
            return self._write(func, given)
        self._keep(func, given, result := func(*args, **kwargs or {}), read)
        return result

    def _keep(self, func: Any, given: dict[str, Any], result: Any, read: list[Node]) -> None:
        if func.overloadpacket in _SPLITS:
            ends = list(accumulate(each.shape[given["dim"]] for each in result))
            for each, start, end in zip(result, [0, *ends], ends, strict=False):
                cut = {"dim": given["dim"], "start": start, "end": end, "step": 1}
                self.add(aten.slice.Tensor, {"self": given["self"]} | cut, each)
        elif isinstance(result, tuple | list):
            for index, each in enumerate(result):
                self.add(func, given, each, index)
        elif not isinstance(result, Tensor):
            if not self.learned.isdisjoint(read):
                raise NotTraceable("takes another path through its code for other activations")
        elif id(result) not in self.known:
            self.add(func, given, result)

    def _write(self, func: Any, given: dict[str, Any]) -> Tensor:
        """As the operator that returns a new tensor. A slice that was written is put back into its base."""
        target, name = given["self"], func.overloadpacket.__name__.removesuffix("_")
        before = given if id(target) in self.known else given | {"self": target.clone()}
        written = self.add(getattr(getattr(aten, name), func._overloadname), before, func(**given))
        while id(written) in self.bases:
            base, cut = self.bases[id(written)]
            written = self.add(_SCATTERS[cut.op], cut.arguments | {"self": base, "src": written}, base)
        return target

    def _convolution(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """Without the outputs past the last token, which the model cuts off next."""
        size = weight.shape[2]
        if options != {"stride": [1], "padding": [size - 1], "dilation": [1], "groups": input.shape[1]}:
            raise NotTraceable("has a convolution that is not a causal one for each channel")
        taps = [each.contiguous() for each in weight[:, 0].unbind(1)]

        def compute() -> Tensor:
            return F.conv1d(input, weight, bias, **options)[..., : input.shape[2]].mT

        return self.whole(nodes.CONVOLUTION, compute, x=input.transpose(1, 2), taps=taps, bias=bias).transpose(1, 2)


class _Recorded(Pass):
    def __init__(self, layers: Layers, context: int) -> None:
        super().__init__(layers)
        self.context, self.recorder = context, _Recorder(self._attend)
        self.windows: dict[int, tuple[Tensor, int | None]] = {}  # by the address of each mask
        self.turned: dict[int, tuple[Tensor, Tensor]] = {}  # so that layers that share keys still do

    def embedding(self, tokens: Tensor) -> Tensor:
        return self.recorder.whole(nodes.LOOKUP, partial(super().embedding, tokens), name=EMBEDDING, x=tokens)

    def table(self, path: str, rows_of: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        return self.recorder.whole(nodes.LOOKUP, partial(rows_of, tokens), name=path, x=tokens)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.recorder.whole(nodes.LINEAR, partial(super().linear, name, x), name=name, x=x)

    def head(self, x: Tensor) -> Tensor:
        return self.linear(HEAD, x)

    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.recorder.block = name  # type: ignore[assignment]
        output = forward(*arguments, **keywords)
        self.recorder.block = None
        return output

    def mask(self, q_length: int, mask_function: Callable[..., Tensor], **others: Any) -> Tensor:
        """Stands for the window that `mask_function` gives."""
        with _disable_current_modes():
            keys, zero = torch.arange(self.context), torch.tensor(0)
            queries = keys[[0, self.context // 2, -2, -1], None]
            window = int((seen := mask_function(zero, zero, queries, keys))[-1].sum())
            if not seen.equal((keys <= queries) & (keys > queries - window)):
                raise NotTraceable("attends to something other than all earlier tokens, or a window of them")
            mask = torch.full((1, 1, q_length, q_length), -torch.inf).triu(1)
        self.windows[mask.data_ptr()] = mask, window if window < self.context else None
        return mask

    def attention(
        self, block: str, attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any
    ) -> Any:
        if any(keywords.get(name) is not None for name in ("s_aux", "position_bias")):
            raise NotTraceable("adds sinks or a bias to its attention scores")
        return self._attend(q, k, v, mask, keywords.get("scaling"), keywords.get("softcap")), None

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, cap: float | None = None) -> Tensor:
        if not isinstance(mask, Tensor) or mask.data_ptr() not in self.windows:
            raise NotTraceable("makes its own attention mask")
        window, scale = self.windows[mask.data_ptr()][1], q.shape[3] ** -0.5 if scale is None else float(scale)

        def compute() -> Tensor:
            keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = q @ keys.mT * scale
            scores = (cap * (scores / cap).tanh() if cap else scores) + mask
            scores += torch.full_like(mask, -torch.inf).tril(-(window or self.context))
            return (scores.softmax(-1) @ values).transpose(1, 2).contiguous()

        turned = (self.turned.setdefault(id(x), (x, x.transpose(1, 2)))[1] for x in (q, k, v))
        given = dict(zip(("queries", "keys", "values"), turned, strict=True))
        return self.recorder.whole(nodes.ATTENTION, compute, **given, window=window, scale=scale, cap=cap)

    def delta_rule(self, stock: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        def for_each_value_head(x: Tensor) -> Tensor:
            if keywords.get("use_qk_l2norm_in_kernel"):
                x = x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()
            return torch.cat([x] * (v.shape[2] // x.shape[2]), -1).view(*v.shape[:3], -1)

        given = {"queries": for_each_value_head(q) * q.shape[3] ** -0.5, "keys": for_each_value_head(k), "values": v}
        given |= {"decay": keywords["g"].exp(), "beta": keywords["beta"]}
        turned = {name: each.transpose(1, 2) for name, each in given.items()}
        mixed = self.recorder.whole(nodes.DELTA_RULE, lambda: stock(q, k, v, **keywords)[0].transpose(1, 2), **turned)
        return mixed.transpose(1, 2), None


@torch.inference_mode()  # which also keeps operators such as `linear` whole
def record(model: nn.Module, layers: Layers, tokens: Tensor, positions: Tensor, context: int) -> list[Node]:
    """The steps that the logits need. The logits are the last."""
    run = _Recorded(layers, context)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, sdpa=run.mask, eager=run.mask))
        for file in {sys.modules[type(each).__module__] for each in model.modules()}:
            if stock := vars(file).get(_DELTA_RULE):
                stack.enter_context(patch.object(file, _DELTA_RULE, partial(run.delta_rule, stock)))
        tokens = run.recorder.add(nodes.TOKENS, {}, tokens.clone())
        positions = run.recorder.add(nodes.POSITIONS, {}, positions.clone())
        with run.recorder:
            logits = run.run(model, tokens, position_ids=positions).logits
    return needed_for(run.recorder.node_of(logits), run.recorder.nodes)
