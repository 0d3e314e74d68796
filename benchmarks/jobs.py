"""The processes that peers.py starts: python jobs.py NAME ARGUMENTS

Each job imports only what it needs, because imports are timed and the peers' environments lack our library.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROMPT, NEW_TOKENS, ROUNDS = 128, 64, 15


def our_export(model: str, store: str, out: str, context: str, prefill: str) -> None:
    import workbench as wb

    wb.Study(model, store=store).add("int4-all")[0].export("xnnpack", out, context=int(context), prefill=int(prefill))


def export_llm_inputs(model: str, folder: str, context: str, prefill: str) -> None:
    """A Llama-type checkpoint in Meta's layout, and the config for export_llm's 8da4w."""
    import torch

    import workbench as wb
    from workbench.targets.executorch import vectors

    checkpoint = wb.Study(model)._evaluator.checkpoint
    found, a = checkpoint.architecture, checkpoint.architecture.llama
    renames = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    renames |= {"post_attention_layernorm": "ffn_norm"} | {f"self_attn.{p}_proj": f"attention.w{p}" for p in "qkvo"}
    renames |= {f"mlp.{p}_proj": f"feed_forward.w{n}" for n, p in enumerate(["gate", "down", "up"], 1)}
    weights = {}
    for name in [*(f"{layer}.weight" for layer in found.matrices()), *vectors(found)]:
        tensor = checkpoint.tensor(name)
        if "q_proj" in name or "k_proj" in name:  # Meta's RoPE pairs neighbouring rows
            tensor = tensor.unflatten(0, (-1, 2, a.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in renames.items():
            name = name.replace(ours, theirs)
        weights[name] = tensor.bfloat16()
    torch.save(weights, Path(folder, "consolidated.00.pth"))

    theta = json.loads((checkpoint.folder / "config.json").read_text())["rope_theta"]
    params = {"dim": a.width, "hidden_dim": a.mlp_width, "n_heads": a.heads, "n_kv_heads": a.kv_heads}
    params |= {
        "n_layers": len(found.blocks),
        "norm_eps": a.norm_eps,
        "rope_theta": float(theta),
        "vocab_size": found.vocabulary,
    }
    config = {
        "base": {
            "model_class": "smollm2",
            "checkpoint": f"{folder}/consolidated.00.pth",
            "params": f"{folder}/params.json",
        },
        "model": {"use_kv_cache": True, "use_sdpa_with_kv_cache": True, "dtype_override": "fp32"},
        "quantization": {"qmode": "8da4w", "group_size": 32, "embedding_quantize": "8,0"},
        "export": {
            "max_seq_length": int(prefill),
            "max_context_length": int(context),
            "output_name": f"{folder}/peer.pte",
        },
        "backend": {"xnnpack": {"enabled": True, "extended_ops": True}},
    }
    Path(folder, "params.json").write_text(json.dumps(params))
    Path(folder, "config.yaml").write_text(json.dumps(config))


def export_llm() -> None:
    """What its command does with this folder's config.yaml. That command's parser fails on Python 3.14."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig
    from omegaconf import OmegaConf

    export_llama(OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(LlmConfig), OmegaConf.load("config.yaml"))))


def qwen3_5_inputs(model: str, folder: str, context: str) -> None:
    """The checkpoint as ExecuTorch's example converts it, and that example's own config."""
    import yaml
    from executorch.examples.models import qwen3_5
    from executorch.examples.models.qwen3_5.convert_weights import convert_weights

    convert_weights(model, f"{folder}/converted.pth")
    source = json.loads(Path(model, "config.json").read_text())
    names = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_heads": "num_attention_heads"}
    names |= {"n_kv_heads": "num_key_value_heads", "n_layers": "num_hidden_layers", "norm_eps": "rms_norm_eps"}
    names |= {each: each for each in source if each.startswith("linear_") or each in ("head_dim", "vocab_size")}
    params = {ours: source[theirs] for ours, theirs in names.items()} | {"layer_types": source["layer_types"]}
    params |= {each: source["rope_parameters"][each] for each in ("rope_theta", "partial_rotary_factor")}
    flags = "use_hf_rope", "use_qk_norm", "qk_norm_before_rope", "use_q_gate", "rms_norm_add_unit_offset"
    Path(folder, "params.json").write_text(json.dumps(params | dict.fromkeys(flags, True)))

    config = yaml.safe_load(
        Path(qwen3_5.__file__).with_name("config").joinpath("qwen3_5_xnnpack_fp32.yaml").read_text()
    )
    config["base"] |= {"model_class": "qwen3_5_0_8b", "params": f"{folder}/params.json"}
    config["base"]["checkpoint"] = f"{folder}/converted.pth"
    config["export"] = dict.fromkeys(("max_seq_length", "max_context_length"), int(context))
    config["export"]["output_name"] = f"{folder}/peer.pte"
    Path(folder, "config.yaml").write_text(json.dumps(config))


def _timer(
    path: str, prompt: int = PROMPT, new_tokens: int = NEW_TOKENS, start: int = 0
) -> Callable[[], tuple[float, float]]:
    """Loads a program, and fills its cache up to `start`. Calling the result gives its prefill and decode rates."""
    import torch

    from workbench.targets.executorch.kernels import load_program

    weights = Path(path).with_suffix(".ptd")
    program = load_program(Path(path), weights if weights.exists() else None)
    method, token = program.load_method("forward"), torch.tensor([[1]])
    longest = program.method_meta("forward").input_tensor_meta(0).sizes()[1]

    def read(first: int, end: int) -> None:
        for position in range(first, end, longest):
            method([torch.arange(position, min(position + longest, end))[None] + 1, torch.tensor([position])])

    def rates(_keep_alive: object = program) -> tuple[float, float]:
        began = time.perf_counter()
        read(start, start + prompt)
        prefilled = time.perf_counter()
        for position in range(start + prompt, start + prompt + new_tokens):
            method([token, torch.tensor([position])])
        return prompt / (prefilled - began), new_tokens / (time.perf_counter() - prefilled)

    read(0, start)
    return rates


def program_rates(*paths: str) -> dict[str, float]:
    """Medians over rounds in which the programs take turns, so that drift in the machine hits them alike.

    The variable WORK can hold, as JSON, the number of "rounds" and `_timer`'s lengths.
    """
    work = json.loads(os.environ.get("WORK", "{}"))
    count = work.pop("rounds", ROUNDS)
    timers = [_timer(path, **work) for path in paths]
    rounds = [[timer() for timer in timers] for _ in range(count + 1)][1:]
    return {
        f"{phase}{index}": statistics.median(each[index][column] for each in rounds)
        for index in range(len(paths))
        for column, phase in enumerate(["prefill", "decode"])
    }


def program_state(path: str) -> dict[str, float]:
    """The memory that one of our programs keeps between its pieces: its caches, and what the pieces pass on."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    return {
        "mb": deserialize_pte_binary(Path(path).read_bytes()).program.execution_plan[0].non_const_buffer_sizes[-1] / 1e6
    }


def program_memory(path: str) -> dict[str, float]:
    from workbench.base.isolation import peak_bytes
    from workbench.targets.executorch.kernels import start_runtime

    start_runtime()
    baseline = peak_bytes()
    _timer(path)()
    return {"peak_mb": (peak_bytes() - baseline) / 1e6}


def calibration_tokens(model: str, folder: str, calibration: str) -> None:
    """The peer gets its calibration as tokens, so our store starts with the text tokenized too."""
    tokens = _our_result(model, folder, calibration, "default")._evaluator.texts.calibration().tokens
    Path(folder, "calibration.json").write_text(json.dumps(tokens.tolist()))


def _our_result(model: str, folder: str, calibration: str, rounding: str, evaluation: str = "builtin") -> Any:
    import workbench as wb

    known = {"no-refit": wb.GPTQ(refit=0), "default": wb.GPTQ(), "auto": wb.PRESETS["auto"].rounding}
    method = known[rounding].replace(windows=None)
    recipe = wb.Recipe(weights=wb.Int(4, group=32), embedding=None, head=None, rounding=method)
    return wb.Study(model, calibration=calibration, evaluation=evaluation, store=Path(folder, "store-gptq")).add(
        {"gptq": recipe}
    )[0]


def our_gptq(model: str, folder: str, calibration: str, rounding: str) -> None:
    result = _our_result(model, folder, calibration, rounding)
    result._model.codes()


def peer_gptq(model: str, folder: str, observer: str) -> None:
    """In fp32, because bf16 matrix products are far slower on most CPUs. The observer chooses the scales."""
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import AutoModelForCausalLM

    tokens = json.loads(Path(folder, "calibration.json").read_text())
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"observer": observer}}
    recipe = GPTQModifier(config_groups={"all": group}, ignore=["lm_head"])
    source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(row) for row in tokens]})
    oneshot(
        model=source, dataset=data, recipe=recipe, num_calibration_samples=len(tokens), max_seq_length=len(tokens[0])
    )
    _save_rounded(source, folder, observer)


def peer_auto_round(model: str, folder: str, blocks: str) -> None:
    """At its defaults, but for fp32 and everyone's format and text. Later blocks play no part in tuning the first."""
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = torch.tensor(json.loads(Path(folder, "calibration.json").read_text()))
    source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    del source.model.layers[int(blocks) :]
    text = {"dataset": list(tokens.split(1)), "nsamples": len(tokens), "seqlen": tokens.shape[1]}
    peer = AutoRound(source, AutoTokenizer.from_pretrained(model), group_size=32, device_map="cpu", amp=False, **text)
    _save_rounded(peer.quantize()[0], folder, "auto-round")


def _save_rounded(model: Any, folder: str, peer: str) -> None:
    from safetensors.torch import save_file

    rounded = {f"{name}.weight": each.weight.data for name, each in model.named_modules() if name.endswith("_proj")}
    save_file(rounded, Path(folder, f"peer-{peer}.safetensors"))


def gptq_quality(
    model: str, folder: str, calibration: str, evaluation: str, blocks: str, *roundings: str
) -> dict[str, float]:
    """KL of each set of rounded weights in the first `blocks`, all scored in transformers."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    source, rounded = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in range(2))
    results = {each: _our_result(model, folder, calibration, each, evaluation) for each in roundings}
    windows = torch.from_numpy(results[roundings[0]]._evaluator.texts.evaluation.tokens)[::2, None]
    references = [source(window).logits[0].log_softmax(-1) for window in windows]

    def score(weights: dict[str, torch.Tensor]) -> float:
        first = {name: each for name, each in weights.items() if int(name.split(".")[2]) < int(blocks)}
        rounded.load_state_dict(first, strict=False)
        pairs = zip((rounded(window).logits[0].log_softmax(-1) for window in windows), references, strict=True)
        return statistics.mean((want.exp() * (want - got)).sum(-1).mean().item() for got, want in pairs)

    scores = {}
    for file in Path(folder).glob("peer-*.safetensors"):
        scores[file.stem.removeprefix("peer-")] = score(peer := load_file(file))
    for rounding, result in results.items():
        codes = result._model.codes()
        scores[rounding] = score({name: codes(name.removesuffix(".weight")).dequantize() for name in peer})
    return scores


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
