"""Checkpoints side by side, by latency, throughput and serving."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from workbench.api.export import Export
from workbench.base.arguments import checked
from workbench.base.errors import UserError, WorkbenchError, unknown
from workbench.base.files import user_path
from workbench.base.progress import track
from workbench.base.values import Row, read_json
from workbench.display.serving import Serving
from workbench.runtimes.launch import default_device, describe_host, release_gpu
from workbench.serving import in_transformers, in_vllm
from workbench.serving.definitions import Test, read_tests, standard_tests
from workbench.serving.figures import of_vllm
from workbench.targets.folder import model_files

Source = Export | str | Path
Files = Iterable[str | Path] | str | Path
ENGINES = ("auto", "vllm", "transformers")


def _listed(files: Files) -> list[str | Path]:
    return [files] if isinstance(files, str | Path) else list(files)


@checked
class ServingPlan:
    """Creating one checks the settings. `timeout` is how long a server may take to start, or stay silent."""

    def __init__(
        self,
        *,
        batch_sizes: Sequence[int] = (1, 8),
        rates: Sequence[float] = (1, inf),
        input_tokens: int = 128,
        output_tokens: int = 32,
        prompts: int = 16,
        rounds: int = 5,
        tests: Files = (),
        only: str = "*",
        engine: str = "auto",
        timeout: float = 600,
    ) -> None:
        if engine not in ENGINES:
            raise unknown("engine", engine, ENGINES)
        if engine == "vllm" and not shutil.which("vllm"):
            raise UserError("There is no `vllm` on the PATH. Install it on a machine with a GPU, or use transformers.")
        self.engine = ("vllm" if shutil.which("vllm") else "transformers") if engine == "auto" else engine
        files, sizes = _listed(tests), (batch_sizes, rates, input_tokens, output_tokens, prompts, rounds)
        if only != "*" and not files:
            raise UserError("`only` chooses among the tests of definition files. Give those as `tests`.")
        self.tests, self.timeout = read_tests(files, only) if files else standard_tests(*sizes), timeout
        if self.engine == "transformers" and any(test.rates for test in self.tests):
            in_transformers.check_server()

    def run(self, models: Mapping[str, Source] | None) -> Serving:
        if models is None and not all(test.model for test in self.tests):
            raise UserError("Name the models, or give test files that do.")
        by_model = {name: (source, self.tests) for name, source in (models or {}).items()}
        if models is None:
            by_model = {m: (m, [t for t in self.tests if t.model == m]) for m in (str(t.model) for t in self.tests)}
        if not by_model:
            raise UserError("Give at least one model.")
        place = {"engine": self.engine, "device": (device := default_device()), "host": describe_host(device)}
        rows = []
        release_gpu()
        for name, (source, tests) in by_model.items():
            total = sum(len(test.rates) or 1 for test in tests)
            with closing(self._rows(source, tests, device)) as found:
                rows += [{"model": name} | row | place for row in track(found, f"{name}: timing", "test", total)]
        return Serving(rows)

    def _rows(self, source: Source, tests: list[Test], device: str) -> Any:
        if isinstance(source, Export) and (why := _cannot_serve(source)):
            yield from (point | _failed(why) for test in tests for point in _points(test))
            return
        path, points, works = (
            str(model_files(source.folder)[0].parent if isinstance(source, Export) else source),
            [],
            [],
        )
        for test in tests:
            if self.engine == "vllm":
                yield from _measured(_points(test), partial(in_vllm.measure, path, test, self.timeout))
            elif test.rates:
                yield from _measured(_points(test), partial(in_transformers.online, path, device, test, self.timeout))
            else:
                try:
                    works.append(in_transformers.work_of(test))
                    points.append(_points(test)[0] | {"batch_size": works[-1].batch_size})
                except UserError as error:
                    yield _points(test)[0] | _failed(str(error))
        yield from _measured(points, partial(in_transformers.offline, path, device, works))


def _cannot_serve(export: Export) -> str | None:
    if (target := export.manifest["target"]) not in ("compressed-tensors", "torchao"):
        return f"Servers load exports for compressed-tensors or torchao, and this one is for {target}."
    return export._runtime.missing()


def _failed(why: str) -> Row:
    return {"status": "failed", "detail": why}


def _points(test: Test) -> list[Row]:
    size = test.options.get("batch_size", 8) if test.kind == "latency" else test.options.get("max_num_seqs")
    return [
        {"test": test.name, "kind": test.kind, "batch_size": size, "request_rate": rate}
        for rate in test.rates or [None]
    ]


def _measured(points: list[Row], measure: Callable[[], Any]) -> Iterator[Row]:
    """A row for each point. After a failure, the rest of them carry its reason."""
    with closing(measure()) as figures:
        failure = None
        for point in points:
            try:
                found = failure or next(figures)
            except WorkbenchError as error:
                found = failure = _failed(str(error))
            yield point | {"status": "ok", "detail": None} | found


@checked
def serve_bench(models: Mapping[str, Source] | None = None, **settings: Any) -> Serving:
    """Time exports, folders or hub models, by name. Without `models`, each test runs the one that its file names."""
    return ServingPlan(**settings).run(models)


@checked
def read_vllm(files: Files) -> Serving:
    """The result files of `vllm bench latency`, `throughput` and `serve`."""
    rows = []
    for path in (user_path(file) for file in _listed(files)):
        result = read_json(path, "Use a file from --output-json or --save-result")
        try:
            row = {"model": str(result.get("model_id") or path.stem), "test": path.stem, "status": "ok"} | of_vllm(
                result
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not a result of `vllm bench`: a figure is missing or wrong ({error})."
            ) from None
        rows.append(
            dict.fromkeys(["detail", "batch_size", "request_rate", "device", "host"]) | row | {"engine": "vllm"}
        )
    if not rows:
        raise UserError("Give at least one result file.")
    return Serving(rows)
