"""Peak memory at Gemma 3 27B's widths and vocabulary, with random weights and a few blocks.

    python benchmarks/scale.py FOLDER [--depths 2 4] [--refit 0]

Each depth is rounded with GPTQ, scored and exported in a process of its own. FOLDER needs about 20 GB.
"""

import argparse
import json
import multiprocessing
import shutil
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, Gemma3TextConfig

import workbench as wb
from workbench.base.isolation import peak_bytes
from workbench.model.architecture import HEAD
from workbench.model.configs import read_architecture

WIDTHS = {"hidden_size": 5376, "intermediate_size": 21504, "vocab_size": 262208, "head_dim": 128}
WIDTHS |= {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168}


def write_model(folder, depth):
    config = Gemma3TextConfig(**WIDTHS, num_hidden_layers=depth, dtype="bfloat16")
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)
    architecture, index = read_architecture(config.to_dict()), {}
    for number, part in enumerate(architecture.parts):
        tensors = {name: torch.zeros(size, dtype=torch.bfloat16) for name, size in architecture.vectors(part).items()}
        for layer, (rows, columns) in {} if part == HEAD else architecture.matrices(part).items():
            tensors[f"{layer}.weight"] = matrix = torch.empty(rows, columns, dtype=torch.bfloat16)
            for each in matrix.split(4096):
                each.copy_(torch.randn(each.shape) * 0.01)
        save_file(tensors, folder / f"model-{number}.safetensors")
        index |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def measure(folder, depth, refit):
    text = wb.Text(windows=2, length=128)
    study = wb.Study(folder / "model", calibration=text, evaluation=text, store=folder / "store")
    (result,) = study.add({"int4": wb.PRESETS["int4-server"].replace(rounding=wb.GPTQ(refit=refit))})
    row, began = {"depth": depth, "estimate": study.estimate().rows[0]}, time.perf_counter()
    steps = {"round": result._model.codes, "score": result.scores, "export": lambda: result.export("torchao")}
    for name, step in steps.items():
        step()
        row[name] = {"seconds": round(time.perf_counter() - began), "peak_gb": round(peak_bytes() / 1e9, 2)}
    print(json.dumps(row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--refit", type=float, default=0)
    given = parser.parse_args()
    for depth in given.depths:
        (folder := given.folder / f"depth-{depth}").mkdir(parents=True)
        write_model(folder / "model", depth)
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(folder, depth, given.refit))
        process.start()
        process.join()
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
