"""Write a program for Qualcomm's runner: static shapes, the cache as inputs and outputs, and a delegate per shard."""

import json
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from workbench.base.isolation import peak_bytes
from workbench.base.keys import digest
from workbench.model.architecture import EMBEDDING, HEAD, Architecture
from workbench.targets.executorch.decoder import Rope
from workbench.targets.executorch.programs import chain, write_methods
from workbench.targets.executorch.qnn import QNN
from workbench.targets.executorch.qnn.graphs import Product
from workbench.targets.executorch.qnn.htp_compiler import Method, compile_methods, compile_options, sdk_version
from workbench.targets.executorch.qnn.htp_graph import Encoding, Graph, Value, encoding_of
from workbench.targets.executorch.qnn.static import graph_of
from workbench.targets.folder import PROGRAM
from workbench.targets.job import Job

Parts = Mapping[str, tuple[fx.GraphModule, Mapping[str, Product]]]
_BINARY, _RECORD = "context.bin", "shard.json"


def write_program(job: Job, target: QNN, folder: Path, only_first: bool = False) -> Iterator[dict[str, Any]]:
    """Each shard is compiled apart and kept in the store, so memory follows one shard and a stopped export resumes."""
    plan, (context, prefill) = job.layers.plan, job.lengths
    options, split = compile_options(target, in_fp16=not plan.static), target.split(plan)
    methods = {"kv_forward": 1} | ({"prefill_forward": prefill} if prefill > 1 else {})

    def compile_shard(parts: list[str], out: Path) -> None:
        began, graphs = time.perf_counter(), {part: graph_of(job.layers, part) for part in parts}
        built = {name: _build(plan.architecture, graphs, tokens, context) for name, tokens in methods.items()}
        del graphs
        (out / _BINARY).write_bytes(compile_methods(built, options))
        record = {name: _signature(each) for name, each in built.items()}
        cost = {"lowering_s": time.perf_counter() - began, "peak_mb": peak_bytes() / 1e6}
        (out / _RECORD).write_text(json.dumps(record | {"cost": cost}))

    stored, lowered = [], split[:1] if only_first else split
    for parts in lowered:
        stored.append(job.store.folder("shards", digest(job.key, parts), partial(compile_shard, parts)))
        yield from [{}] * len(parts)
    records = [json.loads((each / _RECORD).read_text()) for each in stored]

    tensors = {name: each for record in records for side in record["kv_forward"] for name, each in side.items()}
    masks = ["mask", "window_mask"] if "window_mask" in tensors else ["mask"]
    blocks = [block for block in plan.architecture.blocks if f"keys {block}" in tensors]
    caches = [f"{role} {block}" for role in ("keys", "values") for block in blocks]
    inputs = ["tokens", *masks, "positions", *caches]
    outputs = ["logits" if "logits" in tensors else f"hidden {blocks[-1]}", *(f"new {name}" for name in caches)]
    window = next((kind.window for kind in plan.architecture.llama.attention_kinds if kind.window), context)
    metadata = job.metadata() | {"get_sliding_window": [window], "get_max_seq_len": [context]}
    if encoding := tensors[outputs[0]]["encoding"]:
        metadata |= {"get_logits_scale": [encoding[0]], "get_logits_zero_point": [encoding[1]]}
    plans = [
        chain(name, target.delegate, options, [each[name] for each in records], inputs, outputs) for name in methods
    ]
    write_methods(folder / PROGRAM, plans, [(each / _BINARY).read_bytes() for each in stored], metadata)
    yield {
        "cpu_operators": {},
        "inputs": {name: tensors[name]["dtype"] for name in inputs},
        "output_encoding": encoding,
        "window": window,
        "qnn_version": sdk_version(),
        "multiplies": target.multiplies(plan, [part for parts in lowered for part in parts]),
        "blocks_by_shard": [len(set(parts) - {EMBEDDING, HEAD}) for parts in split],
    } | ({"cost": records[0]["cost"]} if only_first else {})


def _signature(method: Method) -> list[dict[str, Any]]:
    """What it reads, what it writes, and what the runner passes even if no block reads it."""
    ignored = {"mask": method.reads["window_mask"]} if "window_mask" in method.reads else {}
    return [
        {name: {"shape": x.shape, "dtype": x.dtype, "encoding": x.encoding} for name, x in side.items()}
        for side in (method.reads, method.writes, ignored)
    ]


def _input_encoding(graph: fx.GraphModule, name: str) -> Encoding | None:
    (node,) = (each for each in graph.graph.find_nodes(op="placeholder") if each.name == name)
    user = next(iter(node.users))
    return encoding_of(user.args) if "quantize_per_tensor" in str(user.target) else None


def _build(architecture: Architecture, parts: Parts, tokens: int, context: int) -> Method:
    a, order, graph, past = architecture.llama, architecture.parts, Graph(), context - tokens
    reads, writes = {"positions": Value((1, tokens), is_index=True)}, {}
    angles: dict[int, list[Value]] = {}

    def look_up(table: torch.Tensor, encoding: Encoding | None) -> Value:
        codes = (table / encoding.scale).round() + encoding.zero if encoding else table
        rows = graph.look_up(Value((context, a.head_dim), encoding, codes), reads["positions"])
        rows.encoding = encoding
        return graph.reshape(rows, (tokens, 1, a.head_dim))

    first, last = next(iter(parts)), list(parts)[-1]
    if first == EMBEDDING:
        x = reads["tokens"] = Value((1, tokens), is_index=True)
    else:
        x = reads[f"hidden {order[order.index(first) - 1]}"] = Value((1, tokens, a.width))
    for name, part in parts.items():
        if name in (EMBEDDING, HEAD):
            (x,) = graph.run(*part, x)
            continue
        kind = a.attention_kind(name)
        if kind not in angles:
            rope, encoding = Rope.at(torch.arange(context), a.attention_of(name)), _input_encoding(part[0], "cos")
            angles[kind] = [look_up(table[:, 0], encoding) for table in (rope.cos, rope.sin)]
        is_windowed = (a.attention_of(name).window or context) < context
        mask = reads.setdefault("window_mask" if is_windowed else "mask", Value((1, 1, tokens, context)))
        keys = reads[f"keys {name}"] = Value((1, a.kv_heads, a.head_dim, past))
        values = reads[f"values {name}"] = Value((1, a.kv_heads, past, a.head_dim))
        x, writes[f"new keys {name}"], writes[f"new values {name}"] = graph.run(
            *part, x, *angles[kind], mask, keys, values
        )
    writes["logits" if last == HEAD else f"hidden {last}"] = x
    made = {operation.output: index for index, operation in enumerate(graph.operations)}
    return Method(graph, reads, dict(sorted(writes.items(), key=lambda item: made[item[1]])))
