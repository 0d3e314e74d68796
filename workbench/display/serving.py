"""The view of latency, throughput and serving benchmarks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from workbench.base.errors import unknown
from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Cell, Heading, Note, Picture, Table
from workbench.display.views import Rows, figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "ttft_ms": "First token, ms",
    "ttft_p99_ms": "First, p99",
    "tpot_ms": "Each later token, ms",
    "tpot_p99_ms": "Later, p99",
    "latency_ms": "Whole answer, ms",
    "requests_s": "Requests/s",
    "output_tok_s": "Output tokens/s",
    "total_tok_s": "All tokens/s",
}
_SECTIONS = {  # the heading, what varies, and the columns, of which the first two are drawn
    "latency": ("Latency of one batch", "batch_size", ["ttft_ms", "tpot_ms", "latency_ms"]),
    "throughput": ("Throughput", "batch_size", ["total_tok_s", "output_tok_s", "requests_s"]),
    "serve": ("Serving", "request_rate", ["ttft_ms", "tpot_ms", "ttft_p99_ms", "tpot_p99_ms", "output_tok_s"]),
}
_AXES = {"batch_size": "Batch size", "request_rate": "Requests/s sent"}


@dataclass(repr=False)
class Serving(Rows):
    @property
    def passed(self) -> bool:
        return all(row["status"] == "ok" for row in self.rows)

    def plot(self, ax: Axes | None = None, kind: str = "serve", column: str | None = None) -> Axes:
        """A figure against batch size or request rate, with a line for each model."""
        if kind not in _SECTIONS:
            raise unknown("benchmark", kind, _SECTIONS)
        _, varied, columns = _SECTIONS[kind]
        column = column or columns[0]
        rows = [row for row in self.rows if row["kind"] == kind and row[varied] and row.get(column) is not None]
        return plots.by_load(rows, varied, column, _AXES[varied], _LABELS.get(column, column), ax)

    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for kind, (heading, varied, columns) in _SECTIONS.items():
            if not (rows := [row for row in self.rows if row["kind"] == kind and row["status"] == "ok"]):
                continue
            shown = [column for column in columns if any(column in row for row in rows)]
            named = len({row["test"] for row in rows}) > 1
            table = [
                {"Model": row["model"], **({"Test": row["test"]} if named else {})}
                | {_AXES[varied]: "" if row[varied] is None else f"{float(row[varied]):g}"}
                | {_LABELS[column]: _cell(row, column) for column in shown}
                for row in rows
            ]
            blocks += [Heading(heading), Table(table, left=1 + named)]
            if len({row[varied] for row in rows} - {None}) > 1:
                drawn = shown[: 1 if kind == "throughput" else 2]
                blocks += [Picture(partial(self.plot, kind=kind, column=c), _LABELS[c], (7.5, 2.6)) for c in drawn]
        failures = dict.fromkeys((row["model"], row["detail"]) for row in self.rows if row["status"] != "ok")
        for model, detail in failures:
            tests = dict.fromkeys(row["test"] for row in self.rows if (row["model"], row["detail"]) == (model, detail))
            blocks.append(Note(f"{model} failed in {', '.join(tests)}: {detail}"))
        first = self.rows[0]
        method = f"{first['engine']} on {first['host']}" if first["host"] else "From vLLM's result files"
        if first["engine"] == "transformers":
            method += ", whose server answers one request at a time. Prompts are random tokens"
        if first["device"] == "cpu":
            method += ". These are torchao's CPU kernels, and say nothing about a GPU's"
        return [*blocks, Note(f"{method}. Times are means, with 95% intervals where there are samples.")]


def _cell(row: Row, column: str) -> Cell:
    if (value := row.get(column)) is None:
        return ""
    spec = ",.0f" if value >= 100 else ".3g"
    return figure(row, column, spec) if f"{column}_low" in row else format(value, spec)
