"""Check that exports give the same logits on Arm as on this machine. It runs under an emulator, so nothing is timed.

    python -m benchmarks.arm FOLDER --libstdcxx DIR [--export DIR ...]

It needs qemu-aarch64 and aarch64-linux-gnu-g++, and in DIR an aarch64 libstdc++ from GCC 13 or later. The runtime is
that of ExecuTorch's own aarch64 wheel. Without --export it checks tiny models, in each format and transform.
"""

import argparse
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import torch

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.display.blocks import Table
from workbench.runtimes.host import HostProgram

COMPILER, CONVERSATIONS, CALLS = "aarch64-linux-gnu-g++", 8, [9, 1, 3, 1]
SAME_DB, CLOSE_DB = 100, 25
# With dot products; with i8mm and SVE too. The wheels do not load on a Cortex-A53.
PROCESSORS = "cortex-a76", "max,sme=off"
LIBRARIES = "executorch", "executorch_backend_xnnpack", "executorch_kernels_optimized", "executorch_kernels_quantized"
INT4 = wb.PRESETS["int4-rtn"]
CASES = {
    "float": ("llama", wb.Recipe()),
    "int8": ("llama", wb.PRESETS["int8"]),
    "int4 in groups of 32, table too": ("llama", INT4.replace(embedding=wb.Int(4, 32), head=wb.Int(4, 32))),
    "int4 in groups of 64 and 128": (
        "llama",
        INT4.replace(weights=wb.Int(4, 64), overrides={"down_proj": "int4-g128"}),
    ),
    "int4 per channel": ("llama", INT4.replace(weights=wb.Int(4), head=wb.Int(4))),
    "online Hadamards": ("llama", INT4.replace(rotation=wb.OnlineHadamard())),
    # Under R1, an int8 embedding puts the first block's inputs on exact ties, which the two processors round apart.
    "R1, R2 and R4, a ring": ("mistral", INT4.replace(rotation=wb.QuaRot(), embedding=None)),
    "int8 cache": ("llama", wb.Recipe(kv_cache=wb.Int(8))),
    "int8 adapters": ("llama", INT4.replace(adapter=wb.QLoRA(rank=4, steps=4))),
    "Qwen3.5": ("qwen3_5_text", INT4),
    "Gemma 4": ("gemma4_text", INT4),
    "LFM2": ("lfm2", INT4),
}


def build_runner(folder):
    """The LLM kernels' library links to torch, and to the Python bindings, for which an empty file stands in."""
    folders = [folder / each for each in ("executorch/lib", "executorch/extension/llm/custom_ops", "torch/lib")]
    folders.append(folder / "nvidia/cu13/lib")  # which torch's aarch64 wheel links to
    if (runner := folder / "arm_runner").exists():
        return runner, folders
    wanted = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("executorch", "torch")]
    wanted += ["nvidia-cuda-cupti==13.*", "nvidia-cuda-runtime==13.*"]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    options += [f"--platform=manylinux_2_{each}_aarch64" for each in (17, 25, 28)]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)
    for wheel in map(zipfile.ZipFile, folder.glob("*.whl")):
        used = r"executorch/(lib|include|extension/llm/custom_ops)/|torch/lib/lib(?!torch_cuda|torch_python)|nvidia/"
        wheel.extractall(folder, [name for name in wheel.namelist() if re.match(used, name)])
    bindings = folders[0] / f"_C.cpython-{sys.version_info.major}{sys.version_info.minor}-aarch64-linux-gnu.so"
    subprocess.run([COMPILER, "-shared", "-xc", "/dev/null", "-o", bindings], check=True)
    include = folder / "executorch/include"
    flags = ["-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED", f"-isystem{include}"]
    flags += [f"-isystem{include}/executorch/runtime/core/portable_type/c10", *(f"-L{each}" for each in folders)]
    flags += [
        "-Wl,--no-as-needed,--allow-shlib-undefined",
        *(f"-l{each}" for each in (*LIBRARIES, "custom_ops_aot_lib")),
    ]
    subprocess.run([COMPILER, Path(__file__).with_name("arm_runner.cpp"), *flags, "-o", runner], check=True)
    return runner, folders


def system_root(folder):
    """The runtime reads what processor it is on, and qemu would show it this machine's files."""
    cpu = "sys/devices/system/cpu"
    files = {f"{cpu}/{name}": "0" for name in ("present", "possible", "online", "kernel_max")}
    files[f"{cpu}/cpu0/regs/identification/midr_el1"] = "0x00000000414fd0b1"
    facts = {
        "processor": 0,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x4",
        "CPU part": "0xd0b",
    }
    files["proc/cpuinfo"] = "".join(f"{name}\t: {value}\n" for name, value in facts.items())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    if not (folder / "lib").exists():
        (folder / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return folder


def tiny_exports(folder, names):
    for name in names:
        family, recipe = CASES[name]
        make = tiny.make_model if family in tiny.FAMILIES else tiny_architectures.make_model
        sizes = {"intermediate_size": 256, "num_hidden_layers": 1} if family in tiny.FAMILIES else {}
        study = wb.Study(tiny.save(make(family, **sizes), folder / "models" / family), store=folder / "store")
        yield name, study.add({name: recipe})[0].export("xnnpack", context=64, prefill=16).folder


def agreement(export, runner, libraries, processor):
    """In dB, the worst call of the best conversation, and of all. One flipped int8 rounding lowers those after it."""
    texts, here = tiny.random_tokens(CONVERSATIONS, sum(CALLS)), HostProgram(export)
    calls = [(sum(CALLS[:at]), each.tolist()) for text in texts for at, each in enumerate(text.split(CALLS))]
    want = torch.stack([here.feed(tokens, start).clone() for start, tokens in calls])
    command = ["qemu-aarch64", "-cpu", processor, "-L", system_root(runner.with_name("root"))]
    command += ["-E", f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}", runner, export / "model.pte"]
    command += [export / "model.ptd", *(" ".join(map(str, [start, *tokens])) for start, tokens in calls)]
    if (done := subprocess.run(command, capture_output=True, check=False)).returncode:
        sys.exit(f"{export} failed on {processor}: {done.stderr.decode()[-2000:]}")
    got = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(want.shape)
    worst = (20 * (want.norm(dim=1) / (got - want).norm(dim=1)).log10()).view(CONVERSATIONS, -1).amin(1)
    return float(worst.max()), float(worst.min())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--libstdcxx", type=Path, required=True)
    parser.add_argument("--export", type=Path, nargs="*")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--processors", nargs="+", default=PROCESSORS)
    given = parser.parse_args()
    runner, libraries = build_runner(given.folder)
    exports = {each.name: each for each in given.export or []} or dict(tiny_exports(given.folder, given.cases))
    found = {
        name: {each: agreement(export, runner, [*libraries, given.libstdcxx], each) for each in given.processors}
        for name, export in exports.items()
    }
    spelled = {name: {each: "{:.0f}, {:.0f}".format(*row[each]) for each in row} for name, row in found.items()}
    print(Table([{"Best and worst conversation, dB": name} | row for name, row in spelled.items()]).text())
    sys.exit(not all(best >= SAME_DB and worst >= CLOSE_DB for row in found.values() for best, worst in row.values()))


if __name__ == "__main__":
    main()
