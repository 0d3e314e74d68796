"""Find the blocks, linear layers and experts of any language model that transformers has, from its config alone.

The model runs on a few tokens with stand-ins for its weights. That shows which layers share an input, whether the
model is causal, and whether sequences can share their beginnings. `roles.py` then finds what each layer is for.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.base.errors import UserError
from workbench.model.architecture import BLOCKS, EMBEDDING, HEAD, Architecture, Bank
from workbench.model.flow import try_tracing
from workbench.model.llama_kind import HARMLESS, LlamaKind
from workbench.model.network import tree_inputs
from workbench.model.passes import Pass
from workbench.model.protocols import Tree
from workbench.model.roles import with_roles
from workbench.model.skeleton import Skeleton, StandIns, empty_model, fill, hollow_out, model_class, stand_in_rows

_DEFAULT_CONTEXT, _LARGEST_TREE, _SMALL = 2048, 4096, 2**22
# Beyond any of these lengths attention works differently, which a mask for a tree would hide.
_LENGTHS = re.compile(r"sliding_window(_size)?|.*window_size|attention_chunk_size|index_topk|original_max_position.*")
_REASONS = {
    "router": "routers, where a small error would choose another expert",
    "narrow": "narrow layers, which would save next to nothing",
    "convolution": "convolutions, which are small",
    "irregular": "layers that blocks share, or that do not run exactly once on every token",
    "outside": "tables and layers outside the blocks",
    "experts": "experts that are not in transformers' common layout",
    "other": "weights that are not those of a linear layer",
}


def discover(config: Any, llama_kind: LlamaKind | str) -> Architecture:
    family = config.model_type
    if getattr(config, "is_encoder_decoder", False) or not model_class(config):
        raise UserError(
            f"A model of type {family!r} is not a causal language model. Use one that predicts the next token."
        )
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = empty_model(config, "cpu")
        draft = _by_structure(model, llama_kind)
        found, ran = _by_running(model, draft)
        found = found.replace(**_floats(model, found, ran))
        # Again, now as it will really run: a weight that the model reads behind its layer's back is NaN.
        fill(
            model := empty_model(config, "cpu"),
            lambda name, like: _random(like) if name in found.floats else None,
            "cpu",
        )
        hollow_out(model, found, partial(_stand_in_table, model))
        found = found.replace(largest_tree=_check(Skeleton(model, found, "cpu"), config.get_text_config()))
        if isinstance(llama_kind, str):
            found = found.replace(traced=try_tracing(model, found))
        return with_roles(model, found, _tokens(found, 2, 8))


def _random(like: Tensor) -> Tensor | None:
    if not isinstance(like, nn.Parameter):
        return None
    values = torch.randn(like.shape if like.numel() <= _SMALL else like.shape[-1:])
    return (1 + 0.1 * values if like.ndim < 2 else values * like.shape[-1] ** -0.5).expand(like.shape)


def _stand_in_table(model: nn.Module, name: str, tokens: Tensor) -> Tensor:
    return stand_in_rows(model.get_parameter(name).shape[1], tokens)


def _tokens(found: Architecture, *shape: int) -> Tensor:
    """From the middle of the vocabulary, away from those that stand for padding or for images."""
    return torch.randint(found.vocabulary // 4, found.vocabulary // 2, shape)


# By structure


def _shape(module: nn.Module) -> tuple[int, int] | None:
    """[out, in], if it is a linear layer. Some subclasses of `nn.Linear`, such as routers, do more."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if not isinstance(module, nn.Linear):
        return None
    if type(module).forward is not nn.Linear.forward:
        small = {
            name: torch.randn(3, 5)[:, 0 if name == "bias" else slice(None)] for name, _ in module.named_parameters()
        }
        try:
            output = torch.func.functional_call(module, small, x := torch.randn(1, 2, 5))
            torch.testing.assert_close(output, F.linear(x, small["weight"], small.get("bias")))
        except Exception:
            return None
    return module.out_features, module.in_features


def _bank(name: str, module: Any) -> Bank | None:
    """transformers marks the experts that follow its common layout."""
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return None
    weights = {each: getattr(module, each) for each in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")}
    shapes = {
        each: tuple((weight.mT if module.is_transposed else weight).shape[1:]) for each, weight in weights.items()
    }
    count = len(module.down_proj)
    return Bank(name=name, count=count, shapes=shapes, transposed=module.is_transposed, biased=module.has_bias)


def _why_in_float(name: str, shape: tuple[int, int], width: int) -> str | None:
    if re.search(r"router|\.gate$", name) and shape[0] < shape[1]:
        return "router"
    return "narrow" if min(shape) < min(max(16, width // 16), 64) else None


def _by_structure(model: Any, llama_kind: LlamaKind | str) -> Architecture:
    paths, text = {module: path for path, module in model.named_modules()}, model.config.get_text_config()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    if not (lists and isinstance(embedding, nn.Embedding) and type(head) is nn.Linear):
        raise RuntimeError("it is not one embedding, a list of blocks and one head")
    blocks = max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    inside = dict(blocks.named_modules(prefix=BLOCKS))
    shapes = {name: shape for name, module in inside.items() if (shape := _shape(module))}
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    shapes = {name: shape for name, shape in shapes.items() if uses[id(inside[name].weight)] == 1}
    if isinstance(llama_kind, str):  # ExecuTorch's graph has a place for every layer, however narrow
        shapes = {name: shape for name, shape in shapes.items() if not _why_in_float(name, shape, head.in_features)}
    rope = getattr(text, "rope_parameters", None) or {}
    settings = json.loads(text.to_json_string(use_diff=False))
    tables = [each for each in paths if isinstance(each, nn.Embedding) and 2 * each.num_embeddings >= head.out_features]
    context = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    return Architecture(
        family=text.model_type,
        vocabulary=head.out_features,
        width=head.in_features,
        max_context=context if context > 0 else _DEFAULT_CONTEXT,
        tied=False,  # the weights say
        settings={name: each for name, each in settings.items() if not HARMLESS.fullmatch(name)},
        llama_kind=llama_kind,
        long_from=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
        paths={EMBEDDING: paths[embedding], BLOCKS: paths[blocks], HEAD: paths[head]},
        blocks=tuple(f"{BLOCKS}.{index}" for index in range(len(blocks))),
        linears={
            EMBEDDING: (embedding.num_embeddings, embedding.embedding_dim),
            **shapes,
            HEAD: (head.out_features, head.in_features),
        },
        transposed=tuple(name for name in shapes if isinstance(inside[name], Conv1D)),
        of_other_classes=tuple(name for name in shapes if type(inside[name]) is not nn.Linear),
        biased=tuple(name for name in [*shapes, HEAD] if inside.get(name, head).bias is not None),
        banks=tuple(bank for name, module in inside.items() if (bank := _bank(name, module))),
        tables={paths[each]: (each.num_embeddings, each.embedding_dim) for each in tables if each is not embedding},
    )


# By running it


class _Tracing(Pass):
    def __init__(self, found: Architecture) -> None:
        super().__init__(StandIns(found))
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)  # in the order of their first call
        self.blocks: list[str] = []
        self.groups: dict[Any, list[str]] = defaultdict(list)

    def linear(self, name: str, x: Tensor) -> Tensor:
        self.inputs[name].append(x)
        self.groups[len(self.blocks), id(x), x._version].append(name)
        return self.layer(name)(x)

    def experts(self, bank: Bank, module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.inputs[bank.name].append(x)
        return super().experts(bank, module, x, top_k_index, top_k_weights)

    def block(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.blocks.append(name)
        return forward(*arguments, **keywords)


def _by_running(model: Any, draft: Architecture) -> tuple[Architecture, set[str]]:
    """Only the layers that run once on every token are kept. Also gives the path of every module that ran."""
    ran, tracing, tokens = set[str](), _Tracing(draft), _tokens(draft, 2, 8)
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: ran.add(path))
    stood_in = {f"{draft.path(name)}.weight" for name in draft.linears}
    fill(model, lambda name, like: torch.ones(()).expand(like.shape) if name in stood_in else _random(like), "cpu")
    hollow_out(model, draft, partial(_stand_in_table, model))
    tracing.run(model, tokens)
    if len(set(tracing.blocks)) != len(tracing.blocks) or not tracing.blocks:
        raise RuntimeError("its blocks do not each run once, as modules")

    regular = [
        name for name, seen in tracing.inputs.items() if [x.shape[:-1].numel() for x in seen] == [tokens.numel()]
    ]
    found = draft.replace(
        blocks=tracing.blocks,
        linears={name: draft.linears[name] for name in [EMBEDDING, *regular, HEAD] if name in draft.linears},
        banks=[bank for bank in draft.banks if bank.name in regular],
        groups=[group for names in tracing.groups.values() if (group := [each for each in names if each in regular])],
        tables={path: shape for path, shape in draft.tables.items() if path in ran},
    )
    return found, ran


def _floats(model: Any, found: Architecture, ran: set[str]) -> dict[str, Any]:
    """The text model's other tensors, with their sizes. For the matrices among them, why they stay as they are."""
    ours = {found.locate(f"{name}.{role}").name for name in found.matrices() for role in ("weight", "bias")}
    blocks, floats, reasons = tuple(f"{found.path(block)}." for block in found.blocks), {}, defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        module = model.get_submodule(path := name.rpartition(".")[0])
        is_used = path in ran or name.startswith(blocks) or f"{found.paths[BLOCKS]}.".startswith(f"{path}.")
        if name in ours or not is_used:
            continue
        floats[name] = tensor.numel()
        if (
            isinstance(tensor, nn.Parameter)
            and sum(size > 1 for size in tensor.shape) + isinstance(module, nn.Linear) > 1
        ):
            reasons[_REASONS[_reason(path, module, tensor, name.startswith(blocks), found.width)]].append(name)
    return {"floats": floats, "left_in_float": dict(reasons)}


def _reason(path: str, module: nn.Module, tensor: Tensor, is_in_a_block: bool, width: int) -> str:
    if not is_in_a_block:
        return "outside"
    if isinstance(module, nn.Conv1d):
        return "convolution"
    if tensor.ndim == 3 and "expert" in f"{path} {type(module).__name__}".lower():
        return "experts"
    if "router" in type(module).__name__.lower():
        return "router"
    why = _why_in_float(path, (tensor.shape[0], tensor.shape[-1]), width) if tensor.ndim == 2 else None
    return why or ("irregular" if _shape(module) else "other")


def _check(skeleton: Skeleton, text: Any) -> int:
    """That the model can be run in our way. Returns the size of the largest tree that is exact."""
    found, layers = skeleton.found, StandIns(skeleton.found)
    model: Any = skeleton.model
    tokens = _tokens(found, 3, 8)
    tokens[1:, :3] = tokens[0, :3]
    hidden = Pass(layers).hidden(model, tokens)
    logits = Pass(layers).run(model, tokens).logits
    if not logits.isfinite().all():
        raise RuntimeError("it reads a layer's weights without calling the layer")
    if logits.shape != (3, 8, found.vocabulary):
        raise RuntimeError("its logits are not those of its head")
    if not _agree(skeleton.logits(layers.linear(HEAD)(hidden[:1])), logits[:1]):
        raise RuntimeError("its logits depend on more than its head")
    if not _agree(hidden[1, :3], hidden[0, :3]):
        raise UserError(
            f"In this model of type {found.family!r} a token sees those after it, so it is not causal. "
            "Use one that predicts the next token."
        )

    if _REASONS["convolution"] in found.left_in_float:  # stand-ins could hide a weak dependence on the neighbours
        return 0
    options = text.to_dict()
    options |= {
        name: each for inner in list(options.values()) if isinstance(inner, dict) for name, each in inner.items()
    }
    limits = [
        each for name, each in options.items() if _LENGTHS.fullmatch(str(name)) and type(each) is int and each > 0
    ]
    largest, tree = min([_LARGEST_TREE, *limits]), Tree()
    length = min(8, largest)
    for index, sequence in enumerate(tokens[:, :length].tolist()):
        tree.add(sequence, min(3, length) * bool(index), 0)
    try:
        shared = Pass(layers).hidden(model, **tree_inputs([tree], "cpu"))[0, tree.scored]
    except Exception:  # it takes no such mask
        return 0
    return largest if _agree(shared, hidden[:, :length].flatten(0, 1)) else 0


def _agree(got: Tensor, want: Tensor) -> bool:
    return bool((got - want).abs().max() <= 1e-3 * want.abs().max())
