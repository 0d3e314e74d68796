"""Time each feature through the command line, the API and a notebook: python benchmarks/features.py MODEL

Each way in has its own store, and takes the features in order, so a later one reuses what earlier ones computed.
A command or a script is a new process each time, and a notebook keeps its kernel. Run nothing else meanwhile.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from jupyter_client.manager import run_kernel
from peers import measure

from workbench.display.blocks import Table

QUESTIONS = Path(__file__).parents[1] / "data/tasks/everyday.csv"
OPEN = """
import workbench as wb
study = wb.Study({model!r}, evaluation=wb.Text(windows=2))
(result,) = study.add("int4-rtn")
"""
STUDY = """
model = {model}
recipes = ["int4-rtn"]
evaluation = {{windows = 2}}
export = {{target = "xnnpack"}}
"""
LOG = (
    'PyTorchObserver {"prompt_tokens":14,"generated_tokens":113,"model_load_start_ms":1000,"model_load_end_ms":2000,'
    '"inference_start_ms":2000,"inference_end_ms":14000,"prompt_eval_end_ms":2500,"first_token_ms":2500,'
    '"aggregate_sampling_time_ms":60,"SCALING_FACTOR_UNITS_PER_SECOND":1000}\n'
)


class Feature(NamedTuple):
    command: str | None
    expression: str | None


JOB, SERVED = "{model} --recipe int4-rtn", "input_tokens=16, output_tokens=4, prompts=2"
FEATURES = {
    "compare": Feature(f"compare {JOB} --windows 2", "study.compare()"),
    "tasks": Feature(f"compare {JOB} --windows 2 --task {{task}} --limit 20", "study.tasks({task!r}, limit=20)"),
    "export": Feature(f"export {JOB} --out out", "result.export('xnnpack', 'out')"),
    "parity": Feature(f"parity {JOB} --windows 2", "result.parity('xnnpack')"),
    "profile": Feature(f"profile {JOB}", "result.export('xnnpack').profile(again=True)"),
    "diagnose": Feature(f"diagnose {JOB}", "result.diagnose()"),
    "bench": Feature(f"bench {JOB} --windows 2", "wb.bench({model!r}, 'int4-rtn', evaluation=wb.Text(windows=2))"),
    "report": Feature("report study.toml", None),
    "serve-bench": Feature(
        "serve-bench {model} --batch-size 1 --rate inf --input-tokens 16 --output-tokens 4 --prompts 2",
        f"wb.serve_bench({{{{'float': {{model!r}}}}}}, batch_sizes=[1], rates=[float('inf')], {SERVED})",
    ),
    "logs": Feature("logs runs.log", "wb.read_logs('runs.log')"),
    "store": Feature("store", "wb.list_store()"),
}
Runner = Callable[[Feature], tuple[float, float | None] | None]  # seconds, and the peak MB of a new process


def cost(command: list[str], folder: Path) -> tuple[float, float]:
    measured = measure(command, folder)
    return measured.wall_s, measured.peak_mb


@contextmanager
def command_line(folder: Path, names: dict[str, str]) -> Iterator[Runner]:
    def run(feature: Feature) -> tuple[float, float]:
        arguments = [each.format(**names) for each in shlex.split(str(feature.command))]
        return cost([sys.executable, "-m", "workbench", *arguments], folder)

    yield run


@contextmanager
def script(folder: Path, names: dict[str, str]) -> Iterator[Runner]:
    def run(feature: Feature) -> tuple[float, float] | None:
        code = f"{OPEN}print({feature.expression})".format(**names)
        return cost([sys.executable, "-c", code], folder) if feature.expression else None

    yield run


@contextmanager
def notebook(folder: Path, names: dict[str, str]) -> Iterator[Runner]:
    def run(feature: Feature) -> tuple[float, None] | None:
        began = perf_counter()
        reply = kernel.execute_interactive(f"{OPEN}{feature.expression}".format(**names), output_hook=lambda _: None)
        if reply["content"]["status"] != "ok":
            sys.exit("\n".join(reply["content"]["traceback"]))
        return (perf_counter() - began, None) if feature.expression else None

    with run_kernel(cwd=folder) as kernel:
        yield run


def main() -> None:
    ways = {"CLI": command_line, "API": script, "Notebook": notebook}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a folder's absolute path")
    parser.add_argument("--runs", type=int, default=1000, help="how many runs the log holds")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--ways", nargs="+", choices=ways, default=list(ways))
    arguments = parser.parse_args()
    rows = {name: {"Seconds: first, again": name} for name in arguments.only}
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["WORKBENCH_STORE"] = str((folder := Path(scratch)) / "store")
            (folder / "study.toml").write_text(STUDY.format(model=json.dumps(arguments.model)))
            (folder / "runs.log").write_text(LOG * arguments.runs)
            with ways[way](folder, {"model": arguments.model, "task": str(QUESTIONS)}) as run:
                for name, row in rows.items():
                    first, again = run(FEATURES[name]), run(FEATURES[name])
                    row[way] = f"{first[0]:.1f}, {again[0]:.1f}" if first and again else ""
                    row[way] += f" ({first[1]:,.0f} MB)" if first and first[1] else ""
                    print(way, name, row[way], file=sys.stderr)
    print(Table(list(rows.values())).text())


if __name__ == "__main__":
    main()
