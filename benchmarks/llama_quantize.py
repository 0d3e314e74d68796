"""Our GGUF files against llama-quantize's, on the same calibration text and at no more bytes.

    python benchmarks/llama_quantize.py MODEL FOLDER TEXT [--types Q4_K_M IQ4_NL] [--tools DIR]

llama-imatrix and llama-quantize come from --tools, or from the PATH. Every file is scored on TEXT, and timed, in
llama-cpp-python. Run nothing else meanwhile.
"""

import argparse
import subprocess
from pathlib import Path

import transformers

import workbench as wb
from workbench.display.blocks import Table


def peer_files(study, types, folder, tools):
    """From our float GGUF, with an importance matrix from the windows that `auto` reads."""

    def run(program, *arguments):
        subprocess.run([Path(tools, program), *map(str, arguments)], check=True, capture_output=True)

    in_float, auto = study.add(["float", "auto"])
    source = in_float.export("gguf", folder / "float").folder / "model.gguf"
    if not (matrix := folder / "imatrix.gguf").exists():
        windows = auto._model.work.calibration.tokens
        (text := folder / "calibration.txt").write_text(
            transformers.AutoTokenizer.from_pretrained(source.parent).decode(windows.flatten()), encoding="utf-8"
        )
        run("llama-quantize", source, reader := folder / "Q8_0.gguf", "Q8_0")  # which runs far faster than fp16
        options = "-c", windows.shape[1], "--no-ppl", "--parse-special"
        run("llama-imatrix", "-m", reader, "-f", text, "-o", matrix, *options)
    for type in types:
        run("llama-quantize", "--imatrix", matrix, source, folder / f"{type}.gguf", type)
    return {type: folder / f"{type}.gguf" for type in types}


def row(name, result):
    export = result.export("gguf")
    kl, speed = result.scores(export)["kl"].mean(), export.profile(again=True).rows[0]
    rates = {phase: f"{speed[f'{phase}_tok_s']:.0f}" for phase in ("prefill", "decode")}
    return {"File": name, "MB": f"{export.mb:.1f}", "KL": f"{kl:.4f}"} | rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("text")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "IQ4_NL", "Q4_K_M"])
    parser.add_argument("--calibration-windows", type=int)
    parser.add_argument("--tools", default="")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    texts = {"calibration": wb.Text(windows=given.calibration_windows), "evaluation": wb.Text(given.text, windows=8)}
    study, rows = wb.Study(given.model, store=given.folder / "store", **texts), []
    for type, file in peer_files(study, given.types, given.folder, given.tools).items():
        ours = wb.PRESETS["auto"].replace(target="gguf", max_mb=file.stat().st_size / 1e6)
        rows += [row(each.name, each) for each in study.add({f"llama-quantize {type}": file, "auto": ours})]
    print(Table(rows).text())


if __name__ == "__main__":
    main()
