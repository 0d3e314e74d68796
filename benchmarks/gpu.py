"""Time recipes on a GPU, on a model with Llama's shapes and random weights.

    python benchmarks/gpu.py FOLDER [--size 1B] [--recipes int4-gptq qlora]

The recipes share a store in FOLDER, so a later one reuses what an earlier one computed.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import workbench as wb

COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384}
SIZES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
CORPUS = Path(__file__).parents[1] / "data/corpus/calibration.jsonl"
LONG_ARTICLE = 14_000  # tokens


def write_model(folder, size):
    config = transformers.LlamaConfig(**COMMON, **SIZES[size], bos_token_id=0, eos_token_id=0)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer, texts = ByteLevelBPETokenizer(), (json.loads(line)["text"] for line in CORPUS.open(encoding="utf-8"))
    tokenizer.train_from_iterator(texts, vocab_size=8000, show_progress=False, special_tokens=["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)


def measure(name, result):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    began, kl = time.perf_counter(), result.row()["kl"]
    seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_allocated() / 1e9
    print(f"{name}: {seconds:.1f} s, {peak:.1f} GB on the GPU, KL {kl:.4g}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--recipes", nargs="*", default=["int4-rtn", "fp8", "int4-gptq", "qlora", "spinquant", "auto"])
    given = parser.parse_args()
    if not (model := given.folder / given.size).exists():
        write_model(model, given.size)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    options = {"store": given.folder / "store", "device": "cuda"}
    study = wb.Study(model, **options)
    for name in given.recipes:
        measure(name, *study.add(name))
    long_text = wb.Text(split="calibration", windows=2, length=LONG_ARTICLE)
    measure(f"int8 on windows of {LONG_ARTICLE}", *wb.Study(model, evaluation=long_text, **options).add("int8"))


if __name__ == "__main__":
    main()
