"""The processes that peers.py starts: python jobs.py NAME ARGUMENTS

Each job imports only what it needs, because imports are timed and the peers' environments lack our library.
"""

import json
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


def _timer(path: str) -> Callable[[], tuple[float, float]]:
    """Loads a program. Each call of the result gives its prefill and decode rates."""
    import torch

    from workbench.targets.executorch.kernels import load_program

    weights = Path(path).with_suffix(".ptd")
    program = load_program(Path(path), weights if weights.exists() else None)
    method, prompt, token = program.load_method("forward"), torch.arange(1, PROMPT + 1)[None], torch.tensor([[1]])

    def rates(_keep_alive: object = program) -> tuple[float, float]:
        began = time.perf_counter()
        method([prompt, torch.tensor([0])])
        prefilled = time.perf_counter()
        for position in range(PROMPT, PROMPT + NEW_TOKENS):
            method([token, torch.tensor([position])])
        return PROMPT / (prefilled - began), NEW_TOKENS / (time.perf_counter() - prefilled)

    return rates


def program_rates(*paths: str) -> dict[str, float]:
    """Medians over rounds in which the programs take turns, so that drift in the machine hits them alike."""
    timers = [_timer(path) for path in paths]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS + 1)][1:]
    return {
        f"{phase}{index}": statistics.median(each[index][column] for each in rounds)
        for index in range(len(paths))
        for column, phase in enumerate(["prefill", "decode"])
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
    tokens = _our_result(model, folder, calibration, "0")._evaluator.texts.calibration().tokens
    Path(folder, "calibration.json").write_text(json.dumps(tokens.tolist()))


def _our_result(model: str, folder: str, calibration: str, refit: str, evaluation: str = "builtin") -> Any:
    import workbench as wb

    recipe = wb.Recipe(weights=wb.Int(4, group=32), embedding=None, head=None, rounding=wb.GPTQ(refit=float(refit)))
    return wb.Study(model, calibration=calibration, evaluation=evaluation, store=Path(folder, "store-gptq")).add(
        {"gptq": recipe}
    )[0]


def our_gptq(model: str, folder: str, calibration: str, refit: str) -> None:
    result = _our_result(model, folder, calibration, refit)
    result._model.codes()


def peer_gptq(model: str, folder: str, observer: str) -> None:
    """In fp32, because bf16 matrix products are far slower on most CPUs. The observer chooses the scales."""
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from safetensors.torch import save_file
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
    rounded = {f"{name}.weight": each.weight.data for name, each in source.named_modules() if name.endswith("_proj")}
    save_file(rounded, Path(folder, f"peer-{observer}.safetensors"))


def gptq_quality(model: str, folder: str, calibration: str, evaluation: str, *refits: str) -> dict[str, float]:
    """KL of each set of rounded weights, all scored in transformers."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    source, rounded = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in range(2))
    results = {refit: _our_result(model, folder, calibration, refit, evaluation) for refit in refits}
    windows = torch.from_numpy(results[refits[0]]._evaluator.texts.evaluation.tokens)[::2, None]
    references = [source(window).logits[0].log_softmax(-1) for window in windows]

    def score(weights: dict[str, torch.Tensor]) -> float:
        rounded.load_state_dict(weights, strict=False)
        pairs = zip((rounded(window).logits[0].log_softmax(-1) for window in windows), references, strict=True)
        return statistics.mean((want.exp() * (want - got)).sum(-1).mean().item() for got, want in pairs)

    scores = {}
    for file in Path(folder).glob("peer-*.safetensors"):
        scores[file.stem.removeprefix("peer-")] = score(peer := load_file(file))
    for refit, result in results.items():
        codes = result._model.codes()
        scores[refit] = score({name: codes(name.removesuffix(".weight")).dequantize() for name in peer})
    return scores


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
