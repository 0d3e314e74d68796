"""Run us and each peer on the same work, and print the ratios: python benchmarks/peers.py

Peers are installed from PyPI into their own environments, under --work. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

import workbench as wb
from workbench.display.blocks import Table
from workbench.runtimes.launch import HOST_ENVIRONMENT

JOBS = Path(__file__).with_name("jobs.py")
PEERS = {"export_llm": ["executorch==1.7.0", "torchao==0.18.0"], "llm-compressor": ["llmcompressor==0.15.*"]}
PEERS |= {"auto-round": ["auto-round==0.17.*"]}
ROUNDINGS = ["no-refit", "default", "auto"]  # ours: `GPTQ(refit=0)`, `GPTQ()`, and that of the preset
OBSERVERS = ["memoryless_minmax", "imatrix_mse"]  # llm-compressor's default, and its search for scales
CONTEXT, PREFILL = 1024, 512


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float


def measure(command: list[object], folder: Path) -> Cost:
    """The CPU time of a process and its children, and the peak of their summed resident memory."""
    path = f"{Path(str(command[0])).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "log.txt").open("a") as log:
        began, peak = time.perf_counter(), 0
        child = psutil.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=folder, env=os.environ | {"PATH": path}
        )
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [child, *child.children(recursive=True)]))
            time.sleep(0.05)
    if ended[1]:
        sys.exit(f"{command} failed. See {folder / 'log.txt'}.")
    return Cost(ended[2].ru_utime + ended[2].ru_stime, time.perf_counter() - began, peak / 1e6)


def job(name: str, *arguments: object, environment: dict[str, str] | None = None) -> dict[str, float]:
    """Run an untimed job of jobs.py, and return what it prints last."""
    done = subprocess.run(
        [sys.executable, JOBS, name, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | (environment or {}),
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def peer_python(name: str, work: Path) -> Path:
    environment = work / "environments" / name
    python = environment / "bin" / "python"
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        torch = f"torch=={metadata.version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", torch, *PEERS[name]], check=True)
        (environment / "installed").touch()
    return python


def row(
    work: str, ours: float, peer: float, peaks: tuple[float, float], higher_is_better: bool = False
) -> dict[str, str]:
    ratio = ours / peer if higher_is_better else peer / ours
    figures = {"Ours": f"{ours:.1f}", "Peer": f"{peer:.1f}", "Ratio": f"{ratio:.2f}x"}
    return {"Work": work, **figures, "Our peak MB": f"{peaks[0]:.0f}", "Peer's peak MB": f"{peaks[1]:.0f}"}


def cost_row(work: str, ours: Cost, peer: Cost) -> dict[str, str]:
    return row(f"{work}, CPU-s", ours.cpu_s, peer.cpu_s, (ours.peak_mb, peer.peak_mb))


def export_rows(model: str, folder: Path, work: Path) -> list[dict[str, str]]:
    """The second checkpoint is the model's Instruct twin. export_llm keeps nothing, so it would cost the same again."""
    job("export_llm_inputs", model, folder, CONTEXT, PREFILL)
    python = peer_python("export_llm", work)
    peer = measure([python, JOBS, "export_llm"], folder)

    rows, lengths = [], ["--context", CONTEXT, "--prefill", PREFILL]
    for door in ("CLI", "API"):
        for order, checkpoint in {"First": model, "Later": f"{model}-Instruct"}.items():
            store, out = folder / f"store-{door}", folder / f"{order}-{door}"
            cli = [
                "-m",
                "workbench",
                "export",
                checkpoint,
                "--recipe",
                "int4-all",
                "--store",
                store,
                "--out",
                out,
                *lengths,
            ]
            api = [JOBS, "our_export", checkpoint, store, out, CONTEXT, PREFILL]
            rows.append(
                cost_row(
                    f"{order} export, {door}", measure([sys.executable, *(cli if door == "CLI" else api)], folder), peer
                )
            )

    programs = [folder / "First-CLI" / "model.pte", folder / "peer.pte"]
    rates = job("program_rates", *programs, environment=HOST_ENVIRONMENT)
    ours_mb, peer_mb = (job("program_memory", program)["peak_mb"] for program in programs)
    for phase in ("decode", "prefill"):
        rows.append(
            row(f"{phase.capitalize()}, tokens/s", rates[f"{phase}0"], rates[f"{phase}1"], (ours_mb, peer_mb), True)
        )
    return rows


def gptq_rows(model: str, folder: Path, work: Path, given: argparse.Namespace) -> list[dict[str, str]]:
    calibration = given.calibration
    job("calibration_tokens", model, folder, calibration)
    python = peer_python("llm-compressor", work)
    peers = {each: measure([python, JOBS, "peer_gptq", model, folder, each], folder) for each in OBSERVERS}
    if given.auto_round:
        python = peer_python("auto-round", work)
        peers["auto-round"] = measure([python, JOBS, "peer_auto_round", model, folder, given.blocks], folder)
    ours = {
        each: measure([sys.executable, JOBS, "our_gptq", model, folder, calibration, each], folder)
        for each in given.roundings
    }
    by_text = [job("gptq_quality", model, folder, calibration, text, given.blocks, *ours) for text in given.evaluation]
    kl, rows = {name: ", ".join(f"{each[name]:.4f}" for each in by_text) for name in ours | peers}, []
    for (rounding, cost), (other, peer) in product(ours.items(), peers.items()):
        label = f"GPTQ, {rounding} (KL {kl[rounding]}), against {other} ({kl[other]})"
        rows += [
            cost_row(label, cost, peer),
            row("The same, seconds", cost.wall_s, peer.wall_s, (cost.peak_mb, peer.peak_mb)),
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"])
    parser.add_argument("--only", choices=["export", "gptq"])
    parser.add_argument("--calibration", default="builtin", help="GPTQ's text: a name or an absolute path")
    parser.add_argument("--evaluation", nargs="+", default=["builtin"], help="the texts that it is scored on")
    parser.add_argument("--roundings", nargs="+", choices=ROUNDINGS, default=ROUNDINGS[:2], help="our GPTQ settings")
    parser.add_argument("--auto-round", action="store_true", help="run AutoRound too, which takes hours on a CPU")
    parser.add_argument("--blocks", type=int, default=1000, help="score only the first, and end AutoRound there")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    for model in arguments.models:
        folder = work / model.replace("/", "--")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for checkpoint in (model, f"{model}-Instruct"):
            wb.Study(checkpoint)  # downloads are not timed
        rows = [] if arguments.only == "gptq" else export_rows(model, folder, work)
        rows += [] if arguments.only == "export" else gptq_rows(model, folder, work, arguments)
        print(f"{model}\n{Table(rows).text()}\n", flush=True)


if __name__ == "__main__":
    main()
