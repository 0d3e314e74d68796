"""Score a task's file with us and with lm-eval's Hugging Face backend: python benchmarks/tasks.py NAME FILE

Both take the same items, in fp32, from the checkpoint on disk to the scores. Run nothing else meanwhile.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import workbench as wb
import workbench.evaluate.inference  # imports are timed on neither side


def peer(model: str, task: wb.Task, batch_size: int, scratch: Path) -> tuple[float, np.ndarray]:
    """The peer's own definition of the task, pointed at the file."""
    name, file = task.parts()
    name = "lambada_openai" if name == "lambada" else name
    definition = {
        "include": str(next((Path(lm_eval.__file__).parent / "tasks").glob(f"{name.partition('_')[0]}/{name}.yaml"))),
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(scratch)},
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
    }
    (scratch / "task.yaml").write_text(json.dumps(definition))
    began = time.perf_counter()
    tasks = TaskManager(include_defaults=False).load(str(scratch / "task.yaml"))
    samples = {name: task.sample(len(tasks["tasks"][name].eval_docs))}
    backend = HFLM(model, dtype="float32", device="cpu", batch_size=batch_size)
    found = lm_eval.evaluate(backend, tasks, samples=samples, bootstrap_iters=0)["samples"][name]
    answers = [np.ravel(each)[0] for sample in found for each in sample["filtered_resps"]]
    return time.perf_counter() - began, np.array(answers)


def ours(model: str, task: wb.Task, scratch: Path) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    found = wb.Study(model, store=scratch / "store").tasks(task)
    elapsed = time.perf_counter() - began
    answers = found.items().query(f"metric == {found.rows[0]['metric']!r}").loglikelihoods
    return elapsed, np.concatenate([[sum(each)] if task.parts()[0] == "wikitext" else each for each in answers])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="hellaswag, arc_easy, piqa, lambada or wikitext")
    parser.add_argument("file", help="its items in their original fields, as JSON lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64])
    arguments = parser.parse_args()
    task = wb.Task(f"{arguments.name}={arguments.file}", limit=arguments.limit)
    with tempfile.TemporaryDirectory() as scratch:
        peers = {size: peer(arguments.model, task, size, Path(scratch)) for size in arguments.batch_sizes}
        seconds, answers = ours(arguments.model, task, Path(scratch))
    print(f"{arguments.name}, {arguments.limit} items: ours {seconds:.1f} s")
    for size, (theirs, wanted) in peers.items():
        gap = np.abs(answers - wanted).max()
        print(f"lm-eval, batch size {size}: {theirs:.1f} s, {theirs / seconds:.2f}x. Largest difference: {gap:.1e}")


if __name__ == "__main__":
    main()
