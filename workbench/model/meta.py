"""Translate Meta's layout, plain or INT4_EO8, into Hugging Face's. Its pickle is read without running any code."""

import base64
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from workbench.base.errors import UserError, first_line
from workbench.base.values import read_json
from workbench.model.architecture import EMBEDDING, HEAD

_RENAMED = {
    "tok_embeddings": EMBEDDING,
    "output": HEAD,
    "norm": "model.norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{p}": f"self_attn.{p}_proj" for p in "qkvo"},
    **{"feed_forward.w1": "mlp.gate_proj", "feed_forward.w2": "mlp.down_proj", "feed_forward.w3": "mlp.up_proj"},
}
_ROLES = {"weight": "weight", "scales": "scales", "adaptor.A.weight": "A", "adaptor.B.weight": "B"}
_NAME = re.compile(rf"(layers\.\d+\.)?({'|'.join(_RENAMED)})\.({'|'.join(_ROLES)})")
_PARAMETERS = {"dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "rope_theta", "use_scaled_rope"}
_PARAMETERS |= {"rope_scale_factor", "quantization_args", "lora_args", "max_seq_len", "max_batch_size"}
_PARAMETERS |= {"vocab_size", "multiple_of", "ffn_dim_multiplier", "hidden_dim"}  # the tensors' shapes say these

_SPECIAL = ["begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"]
_SPECIAL += ["finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"]
_SPECIAL += ["python_tag", "image"]
_SPECIAL += [f"reserved_special_token_{index + 2}" for index in range(256 - len(_SPECIAL))]
_LLAMA3_CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def translate(weights: Path, parameters: Path, tokenizer: Path, is_chat: bool, out: Path) -> None:
    """A quantized checkpoint keeps its int8 "weight", and has "scales", adapters "A" and "B", and released.json."""
    params = read_json(parameters, "Download it again")
    for option in sorted(params.keys() - _PARAMETERS):
        raise UserError(f"The option {option!r} in {parameters} is not implemented. Use a text-only Llama.")
    for option in sorted({"dim", "n_layers", "n_heads"} - params.keys()):
        raise UserError(f"{parameters} has no {option!r}. Download it again.")
    tensors = _read_tensors(weights, params["dim"] // params["n_heads"])
    for name in sorted({f"{EMBEDDING}.weight", "model.layers.0.mlp.up_proj.weight"} - tensors.keys()):
        raise UserError(f"{weights} has no {name}. Use the files of one Llama model.")
    if any(name.endswith(".scales") for name in tensors):
        (out / "released.json").write_text(json.dumps(_describe_release(tensors, params, weights)))
    config = _config(params, tensors) | _write_tokenizer(tokenizer, is_chat, out)
    config["max_position_embeddings"] = 131072 if params.get("use_scaled_rope") else config["max_position_embeddings"]
    if config["tie_word_embeddings"]:
        tensors.pop(f"{HEAD}.weight", None)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(config))


def _read_tensors(path: Path, head_dim: int) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        stored = {name: tensor.detach() for name, tensor in stored.get("model", stored).items()}
    except Exception as error:  # a bad archive and a refused pickle raise many kinds
        raise UserError(
            f"{path} is cut short, or holds more than tensors, and pickled code is never run "
            f"({first_line(error)[:80]}). Download it again."
        ) from None
    tensors = {}
    for name, tensor in stored.items():
        if name == "rope.freqs" or (name.endswith(".zeros") and not tensor.any()):
            continue
        if not (match := _NAME.fullmatch(name)):
            raise UserError(f"{path} holds {name}, which Llama's layout has no place for. Use a text-only Llama.")
        block, layer, role = f"model.{match[1]}" if match[1] else "", _RENAMED[match[2]], _ROLES[match[3]]
        tensor = tensor.reshape(len(tensor), -1) if role == "scales" else tensor
        if layer.endswith(("q_proj", "k_proj")) and role != "A" and len(tensor) % head_dim == 0:
            # Meta rotates neighbouring channels of a head together, and we rotate its two halves.
            tensor = tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        tensors[f"{block}{layer}.{role}"] = tensor.contiguous()
    if f"{HEAD}.weight" in tensors:  # it may share the embedding's memory, which safetensors refuses
        tensors[f"{HEAD}.weight"] = tensors[f"{HEAD}.weight"].clone()
    return tensors


def _describe_release(tensors: dict[str, Tensor], params: dict[str, Any], path: Path) -> dict[str, Any]:
    """Also puts the scales on our grid, and folds the adapters' factor into B."""
    formats, ranks, moved = {}, {}, 0.0
    for layer in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        codes, scales = tensors.get(f"{layer}.weight", torch.zeros(0, 1)), tensors[f"{layer}.scales"].float()
        bits, (group, remainder) = 8 if layer in (EMBEDDING, HEAD) else 4, divmod(codes.shape[1], scales.shape[1])
        is_whole = codes.dtype == torch.int8 and len(codes) == len(scales) and not remainder
        if not (is_whole and (scales >= 0).all() and (bits == 8 or -8 <= codes.min() <= codes.max() <= 7)):
            raise UserError(f"{layer} in {path} is not int{bits} with positive scales. Use an INT4_EO8 checkpoint.")
        formats[layer] = "int8" if bits == 8 and scales.shape[1] == 1 else f"int{bits}-g{group}"
        scales = scales.clamp(min=2.0**-60)
        tensors[f"{layer}.scales"] = scales if formats[layer] == "int8" else scales.bfloat16().float()
        moved = max(moved, float((tensors[f"{layer}.scales"] / scales - 1).abs().max()))
    for layer in {name[:-2] for name in tensors if name.endswith((".A", ".B"))}:
        first, second, codes = (tensors.get(f"{layer}.{role}", torch.zeros(0, 0)) for role in ("A", "B", "weight"))
        if (len(second), len(first), first.shape[1]) != (len(codes), second.shape[1], codes.shape[1]):
            raise UserError(f"The adapter of {layer} in {path} has the wrong shape. Download it again.")
        ranks[layer], factor = len(first), (params.get("lora_args") or {}).get("scale", 2.0)
        tensors |= {f"{layer}.A": first.float(), f"{layer}.B": second.float() * factor}

    # Meta released two kinds, and only the one without adapters is rotated.
    is_rotated = (params.get("quantization_args") or {}).get("spinquant", not ranks)
    width = len(tensors["model.layers.0.mlp.up_proj.weight"])
    if is_rotated and width & (width - 1):
        raise UserError(f"{path} needs a Hadamard transform of size {width}. Only powers of two are implemented.")
    note = f"Meta's {'SpinQuant' if is_rotated else 'QLoRA' if ranks else 'int4'} checkpoint."
    note += f" XNNPACK stores group scales in bf16, which moved them by up to {moved:.1%}." if moved else ""
    hadamards = {layer: width for layer in formats if is_rotated and layer.endswith("down_proj")}
    return {"formats": formats, "hadamards": hadamards, "ranks": ranks, "note": note}


def _config(params: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(params.get("rope_theta", 10000))}
    if params.get("use_scaled_rope"):
        # params.json does not say. Llama 3.2's 1B and 3B use 32, and the wider 3.1 and 3.3 use 8.
        factor = float(params.get("rope_scale_factor", 32 if params["dim"] < 4096 else 8))
        rope |= {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    table = tensors[f"{EMBEDDING}.weight"]
    return {
        "model_type": "llama",
        "vocab_size": len(table),
        "hidden_size": params["dim"],
        "intermediate_size": len(tensors["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads") or params["n_heads"],
        "rms_norm_eps": params.get("norm_eps", 1e-5),
        "rope_parameters": rope,
        "tie_word_embeddings": table.is_floating_point() and table.equal(tensors.get(f"{HEAD}.weight", table)),
    }


def _write_tokenizer(path: Path, is_chat: bool, out: Path) -> dict[str, Any]:
    """Llama 3's file is tiktoken's text, and Llama 2's is SentencePiece. Returns what that says about the config."""
    from tokenizers.processors import TemplateProcessing
    from transformers import LlamaTokenizer, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):  # type: ignore[misc]
        @staticmethod
        def load_tiktoken_bpe(name: str) -> dict[bytes, int]:  # tiktoken's own would cache the file by its path
            pairs = map(bytes.split, filter(None, Path(name).read_bytes().splitlines()))
            return {base64.b64decode(token): int(rank) for token, rank in pairs}

    shutil.copyfile(path, out / "tokenizer.model")
    try:
        if not re.match(rb"[\w+/=]+ 0\s", path.read_bytes()):
            tokenizer = LlamaTokenizer.from_pretrained(out, add_bos_token=True)
            tokenizer.save_pretrained(out)
            return {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 4096}
        core = Converter(str(path), extra_special_tokens=[f"<|{name}|>" for name in _SPECIAL]).converted()
    except Exception as error:  # each tokenizer backend has its own kinds
        raise UserError(f"Cannot read {path} as a tokenizer: {first_line(error)}. Download it again.") from None
    start, ends = "<|begin_of_text|>", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
    core.post_processor = TemplateProcessing(f"{start} $A", special_tokens=[(start, core.token_to_id(start))])
    chat = {"eos_token": ends[-1], "chat_template": _LLAMA3_CHAT} if is_chat else {"eos_token": ends[0]}
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token=start, **chat).save_pretrained(out)
    ids = {"bos_token_id": core.token_to_id(start), "eos_token_id": list(map(core.token_to_id, ends))}
    return ids | {"max_position_embeddings": 8192}
