"""Find what each layer is for, as far as rotations and channel scales need to know.

Structure suggests a change that should leave the model as it is, such as scaling one layer's outputs and undoing that
in the layers that read them. The model's own forward pass then shows whether it does. In that pass every layer gives
fixed random numbers, so a change shows only where it is next read, and is not lost in the depth of the model.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.architecture import (
    BLOCKS,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Architecture,
    Bank,
    Link,
    Residual,
    Roles,
    part_of,
)
from workbench.model.passes import CURRENT, Pass
from workbench.model.skeleton import StandIns, with_tensors

Changes = dict[str, Callable[[Tensor], Tensor]]  # by layer, of [tokens, channels]
_PRODUCERS_TRIED = 3


class _Probe(Pass):
    """Records what each layer reads and gives. With `first`, layers give what they gave there, after any `changes`."""

    def __init__(self, found: Architecture, first: "_Probe | None" = None, changes: Changes | None = None) -> None:
        super().__init__(StandIns(found))
        self.shapes, self.changes = found.linears, changes or {}
        self.inputs: dict[str, Tensor] = {}  # in the order in which they run
        self.outputs: dict[str, Any] = dict(first.outputs) if first else {}
        self.norms: dict[str, tuple[Tensor, Tensor]] = {}  # the input and the output
        self.heads: dict[str, tuple[int, int]] = {}  # of the values, and their size, by the layer after attention
        self.key_sizes: dict[str, int] = {}
        self._attended: tuple[int, int] | None = None

    def _changed(self, name: str, y: Tensor) -> Tensor:
        return self.changes.get(name, lambda same: same)(_rows(y)).reshape(y.shape)

    def _give(self, name: str, x: Tensor, width: int) -> Tensor:
        self.inputs[name] = _rows(x)
        if name not in self.outputs:
            self.outputs[name] = torch.randn(*x.shape[:-1], width)
        return self._changed(name, self.outputs[name])

    def embedding(self, tokens: Tensor) -> Tensor:
        return self._changed(EMBEDDING, super().embedding(tokens))

    def linear(self, name: str, x: Tensor) -> Tensor:
        if self._attended:
            self.heads[name], self._attended = self._attended, None
        return self._give(name, x, self.shapes[name][0])

    def experts(self, bank: Bank, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.inputs[f"{bank.name} routing"] = _rows(top_k_weights * (1 + top_k_index))
        return self._give(bank.name, x, x.shape[-1])

    def attention(
        self, block: str, attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Any, **keywords: Any
    ) -> Any:
        self._attended, self.key_sizes[block] = (v.shape[1], v.shape[3]), k.shape[3]
        return attend(q, k, v, mask, **keywords)

    def head(self, x: Tensor) -> Tensor:
        self.inputs[HEAD] = _rows(x)
        return super().head(x)

    def after_norm(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        self.norms[name] = _rows(x), _rows(y)
        return self._changed(name, y)

    def after_router(self, name: str, x: Tensor, output: Any) -> Any:
        self.inputs[name] = _rows(x)
        return self.outputs.setdefault(name, output)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).clone()


def _agree(got: Any, want: Any) -> bool:
    if isinstance(want, tuple):
        return all(map(_agree, got, want))
    if not isinstance(want, Tensor):
        return bool(got == want)
    return got.shape == want.shape and bool((got - want).abs().max() <= 1e-4 * want.abs().max())


def _mix(size: int, x: Tensor) -> Tensor:
    """An orthogonal map of each run of `size` channels, which mixes them all and needs no matrix."""
    spectrum = torch.fft.fft(x.reshape(-1, size) * torch.arange(size).square().sin().add(0.1).sign(), norm="ortho")
    return (spectrum.real - spectrum.imag).view(x.shape)


def _scale(x: Tensor) -> Tensor:
    return x * (1.5 + torch.arange(x.shape[-1]).sin())


class _Finder:
    def __init__(self, model: Any, found: Architecture, tokens: Tensor) -> None:
        self.model, self.found, self.tokens = model, found, tokens
        self.offsets: dict[str, float | None] = {}  # None for a module that turned out to be no norm
        self.routers: dict[str, bool] = {}
        self.modules = self._watch_small_modules()
        self.first = self.run(None, {})
        self.input_norms = self._input_norms()

    def run(self, first: _Probe | None, changes: Changes) -> _Probe:
        (probe := _Probe(self.found, first, changes)).hidden(self.model, self.tokens)
        return probe

    def holds(self, changes: Changes, expected: Changes) -> bool:
        """Whether changing these outputs changes these inputs as expected, and no others."""
        seen = self.run(self.first, changes).inputs
        return all(
            _agree(seen[name], expected.get(name, lambda same: same)(x)) for name, x in self.first.inputs.items()
        )

    # Norms, and what reads them

    def _watch_small_modules(self) -> dict[str, Any]:
        """Outside the blocks, modules go by their paths."""
        modules, blocks = {}, f"{self.found.paths[BLOCKS]}."
        for path, module in self.model.named_modules():
            if f"{path}.weight" in self.found.floats and not isinstance(module, nn.Embedding | nn.Conv1d):
                name = f"{BLOCKS}.{path.removeprefix(blocks)}" if path.startswith(blocks) else path
                module.register_forward_hook(partial(self._after, name), with_kwargs=True)
                modules[name] = module
        return modules

    def _after(self, name: str, module: Any, arguments: Any, keywords: Any, output: Any) -> Any:
        probe, weight = CURRENT.get(), module.weight
        if not isinstance(probe, _Probe) or keywords or len(arguments) != 1:
            return output
        if (x := arguments[0]).shape[-1:] != weight.shape[-1:]:
            return output
        if weight.ndim == 1:
            if name not in self.offsets:
                self.offsets[name] = _offset(module, x, output)
            return output if self.offsets[name] is None else probe.after_norm(name, x, output)
        if name not in self.routers:  # it must use its input only in a product with its weight
            factors = _scale(torch.ones(x.shape[-1]))
            other = with_tensors(module, weight=weight.flip(-1) / factors).forward(x.flip(-1) * factors)
            self.routers[name] = weight.ndim == 2 and name.startswith(BLOCKS) and _agree(other, output)
        return probe.after_router(name, x, output) if self.routers[name] else output

    def _input_norms(self) -> dict[str, str]:
        def mark(x: Tensor) -> tuple[object, ...]:
            return x.shape, *x[-1, :4].tolist()

        made = {mark(y): name for name, (_, y) in self.first.norms.items()}
        read = {name: made[mark(x)] for name, x in self.first.inputs.items() if mark(x) in made}
        return {name: norm for name, norm in read.items() if name == HEAD or part_of(norm) == part_of(name)}

    # Links

    def _holding(self, links: dict[str, Link], change: Callable[[Link, Tensor], Tensor]) -> dict[str, Link]:
        """Links that have the same names in each block are tried together."""

        def at_producer(link: Link, y: Tensor) -> Tensor:
            return torch.cat([y[:, : -link.channels], change(link, y[:, -link.channels :])], 1)

        def at_reader(link: Link, x: Tensor) -> Tensor:
            by_sharer = x.unflatten(1, (link.channels // link.head, -1, link.head)).transpose(1, 2)
            return change(link, by_sharer.reshape(-1, link.channels)).view(by_sharer.shape).transpose(1, 2).flatten(1)

        kinds: dict[str, dict[str, Link]] = defaultdict(dict)
        for reader, link in links.items():
            kinds[re.sub(r"\d+", "", link.producer, count=1)][reader] = link
        return {
            reader: link
            for alike in kinds.values()
            if self.holds(
                {link.producer: partial(at_producer, link) for link in alike.values()},
                {reader: partial(at_reader, link) for reader, link in alike.items()},
            )
            for reader, link in alike.items()
        }

    def scalable(self) -> dict[str, Link]:
        """Experts are left out, since each sees other tokens."""
        inputs, linears = self.first.inputs, self.found.linears
        skipped = {self.input_norms.get(name) for name in (HEAD, *(bank.name for bank in self.found.banks))}
        of_norms = {
            name: Link(norm, inputs[name].shape[1], inputs[name].shape[1])
            for name, norm in self.input_norms.items()
            if norm not in skipped
        }
        links = self._holding(of_norms, lambda _, x: _scale(x))
        earlier = {name: [*self.found.matrices(part_of(name))] for name in linears if name not in self.input_norms}
        for back in range(1, 1 + _PRODUCERS_TRIED):
            tried = {}
            for name, block in earlier.items():
                heads, size = self.first.heads.get(name, (1, linears[name][1]))
                producer = block[index] if (index := block.index(name) - back) >= 0 else None
                fits = producer and linears[producer][0] >= heads * size and linears[name][1] % (heads * size) == 0
                if producer and fits and name not in links:
                    tried[name] = Link(producer, heads * size, size)
            links |= self._holding(tried, lambda _, x: _scale(x))
        return links

    def values(self, scalable: dict[str, Link]) -> dict[str, Link]:
        links = {name: link for name, link in scalable.items() if name in self.first.heads}
        return self._holding(links, lambda link, x: _mix(link.head, x))

    # The residual stream

    def candidate_writers(self) -> list[str]:
        layers = (name for name, (rows, _) in self.found.linears.items() if rows == self.found.width)
        return [name for name in layers if name not in (EMBEDDING, HEAD) and name not in self.input_norms]

    def stream_rotates(self) -> bool:
        """With each norm's gain moved into the layers that read it."""
        width, banks = self.found.width, [bank.name for bank in self.found.banks]
        norms, config = {name: self.modules[name] for name in self.input_norms.values()}, self.model.config
        if config.get_text_config() is not config:  # its other towers write to the stream too, and stay as they are
            return False
        if any(getattr(each, "bias", None) is not None for each in norms.values()) or HEAD not in self.input_norms:
            return False
        if any(self.model.get_submodule(self.found.path(name)).has_post_expert_norm for name in banks):
            return False
        gains = {name: each.weight + self.offsets[name] for name, each in norms.items() if len(each.weight) == width}

        def at_reader(norm: str, x: Tensor) -> Tensor:
            return _mix(width, x / gains[norm])

        changes: Changes = dict.fromkeys([EMBEDDING, *self.candidate_writers(), *banks], partial(_mix, width))
        changes |= {name: partial(torch.div, other=gain) for name, gain in gains.items()}
        expected: Changes = {name: partial(at_reader, norm) for name, norm in self.input_norms.items() if norm in gains}
        return self.found.linears[EMBEDDING][1] == width and self.holds(changes, expected)

    def residuals(self) -> dict[str, Residual]:
        """Layers whose output is all that the stream gains from one norm to the next."""
        order, writers, found = list(self.first.inputs), set(self.candidate_writers()), dict[str, Residual]()
        following = None
        for at, name in reversed(list(enumerate(order))):
            before = next((self.input_norms[each] for each in order[:at][::-1] if each in self.input_norms), None)
            if name in writers and before and following:
                (start, _), (end, _), y = (
                    self.first.norms[before],
                    self.first.norms[following],
                    self.first.outputs[name],
                )
                if start.shape == end.shape == (y := _rows(y)).shape:
                    factor = float(f"{((end - start) * y).sum() / y.square().sum():.5g}")
                    found |= {name: Residual(before, factor)} if factor and _agree(start + factor * y, end) else {}
            following = self.input_norms.get(name, following)
        return found


def _offset(module: Any, x: Tensor, y: Any) -> float | None:
    """How much a norm's gain is above its weight, if its output is that gain times something, plus its bias."""
    bias = getattr(module, "bias", None)
    for offset in (0.0, 1.0):
        neutral = {"weight": torch.full_like(module.weight, 1 - offset), "bias": None if bias is None else 0 * bias}
        plain = with_tensors(module, **neutral).forward(x)
        if isinstance(y, Tensor) and _agree(plain * (module.weight + offset) + (0 if bias is None else bias), y):
            return offset
    return None


def with_roles(model: nn.Module, found: Architecture, tokens: Tensor) -> Architecture:
    """`model` is a skeleton whose small tensors are random."""
    finder = _Finder(model, found, tokens)
    scalable, input_norms, final = finder.scalable(), finder.input_norms, finder.input_norms.get(HEAD)
    writers = finder.candidate_writers()
    for bank in found.banks:
        first, second = zip(*map(bank.layers, range(bank.count)), strict=True)
        writers += second
        if bank.name in input_norms:
            input_norms = input_norms | dict.fromkeys(first, input_norms[bank.name])
            del input_norms[bank.name]
    sharing = {name for group in found.groups if group[1:] for name in group}  # one input has one transform
    norms = {FINAL_NORM if name == final else name: finder.offsets[name] for name in finder.first.norms}
    roles = Roles(
        norms={name: offset or 0.0 for name, offset in norms.items() if name == FINAL_NORM or name.startswith(BLOCKS)},
        input_norms=input_norms | ({HEAD: FINAL_NORM} if final else {}),
        scalable=scalable,
        values=finder.values(scalable),
        writers=tuple(writers) if finder.stream_rotates() else (),
        residuals=finder.residuals(),
        narrowing=tuple(name for name in writers if name not in finder.first.heads and name not in sharing),
        attention=finder.first.key_sizes,
    )
    return found.replace(roles=roles, paths=found.paths | ({FINAL_NORM: final} if final else {}))
