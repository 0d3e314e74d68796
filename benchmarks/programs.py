"""Our XNNPACK programs against others, taking turns in one process on the same threads.

    python benchmarks/programs.py fast FOLDER --model HuggingFaceTB/SmolLM2-135M --text wiki.test.raw
    python benchmarks/programs.py qwen3.5 FOLDER
    python benchmarks/programs.py window FOLDER --against CHECKOUT

Programs are kept in FOLDER, and exported only if they are missing. Run nothing else during the timing.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from peers import CONTEXT, JOBS, PREFILL, job, measure

import workbench as wb
from workbench.display.blocks import Table
from workbench.runtimes.launch import HOST_ENVIRONMENT

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"  # for the models with random weights
QWEN3_5 = {  # 0.8B
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GEMMA3 = {  # 1B
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}


def random_model(family, settings, folder):
    if not folder.exists():
        config = transformers.AutoConfig.for_model(family, **settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return folder


def export_llm(folder):
    """With the config.yaml that is there."""
    if not (folder / "peer.pte").exists():
        print("export_llm:", measure([sys.executable, JOBS, "export_llm"], folder), flush=True)
    return folder / "peer.pte"


def our_export(model, out, *options, checkout=None):
    if not out.exists():
        command = [sys.executable, "-m", "workbench", "export", model, "--out", out, "--store", out.parent / "store"]
        environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
        subprocess.run(list(map(str, [*command, *options])), check=True, env=environment, cwd=out.parent)
    return out / "model.pte"


def timed(programs, **work):
    """A row for each program. The last is the peer."""
    rates = job("program_rates", *programs.values(), environment=HOST_ENVIRONMENT | {"WORK": json.dumps(work)})
    rows = []
    for index, (name, program) in enumerate(programs.items()):
        size = sum(each.stat().st_size for each in program.parent.glob(f"{program.stem}.pt[ed]")) / 1e6
        rows.append({"Program": name, "MB": f"{size:.1f}"})
        for phase in ("prefill", "decode"):
            rate, peer = rates[f"{phase}{index}"], rates[f"{phase}{len(programs) - 1}"]
            rows[-1][f"{phase}, tokens/s"] = f"{rate:.1f} ({rate / peer:.2f}x)"
    return rows


def fast(given):
    if not (given.folder / "config.yaml").exists():
        job("export_llm_inputs", given.model, given.folder, CONTEXT, PREFILL)
    peer = export_llm(given.folder)
    ours = our_export(
        given.model, given.folder / "fast", "--recipe", "fast", "--context", CONTEXT, "--prefill", PREFILL
    )
    study = wb.Study(given.model, evaluation=wb.Text(given.text, windows=8), store=given.folder / "store")
    result, theirs = study.add({"fast": "fast", "export_llm": peer})
    kls = result.scores(wb.Export(ours.parent))["kl"].mean(), theirs.row()["kl"]
    rows = timed({"fast": ours, "export_llm, 8da4w": peer})
    return [row | {"KL": f"{kl:.3f}"} for row, kl in zip(rows, kls, strict=True)]


def qwen3_5(given):
    """ExecuTorch's own example is fp32, and reads one token at a time."""
    model = random_model("qwen3_5_text", QWEN3_5, given.folder / "model")
    if not (given.folder / "config.yaml").exists():
        job("qwen3_5_inputs", model, given.folder, CONTEXT)
    programs = {
        name: our_export(model, given.folder / name, "--recipe", name, "--context", CONTEXT)
        for name in ("int4-all", "float")
    }
    return timed(programs | {"export_llm": export_llm(given.folder)}, prompt=512, new_tokens=16, rounds=2)


def window(given):
    """Against another checkout of this library, at position 4,000."""
    model, options = random_model("gemma3_text", GEMMA3, given.folder / "model"), ["--recipe", "int4-all"]
    options += ["--context", 8192, "--prefill", 512]
    programs = {
        "this checkout": our_export(model, given.folder / "ours", *options),
        given.against.name: our_export(model, given.folder / "other", *options, checkout=given.against.resolve()),
    }
    rows = timed(programs, start=4000 - 32, prompt=32, new_tokens=32, rounds=5)
    held = (job("program_state", program)["mb"] for program in programs.values())
    return [row | {"Cache, MB": f"{mb:.0f}"} for row, mb in zip(rows, held, strict=True)]


def main():
    works = {"fast": fast, "qwen3.5": qwen3_5, "window": window}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--text", default="builtin", help="to score on")
    parser.add_argument("--against", type=Path)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(Table(works[given.work](given)).text())


if __name__ == "__main__":
    main()
