"""The view of task scores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Cell, Lead, Note, Picture, Table, visible
from workbench.display.views import Rows, figure, frame, perplexity_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_LISTED_FLIPS, _QUESTION_CHARACTERS, _MOST_PICTURES = 5, 110, 4
_MERGED = ("value", "value_low", "value_high", "lost", "gained", "p_value", "verdict", "items_needed", "items")


@dataclass(repr=False)
class Accuracy(Rows):
    """A row for each task, metric, and `by`: "stage" or "recipe"."""

    item_rows: list[Row]
    sentences: list[str]
    by: str
    notes: list[str]

    @property
    def verdict(self) -> str:
        return "\n".join(self.sentences)

    def items(self) -> DataFrame:
        """Every item's answer, score and log-likelihoods."""
        return frame(self.item_rows)

    def flips(self) -> DataFrame:
        """The items that were lost or gained."""
        columns = list(self.item_rows[0] | dict.fromkeys(["answer_before", "flip"]))
        return frame([row for row in self.item_rows if row.get("flip")], columns)

    def plot(self, ax: Axes | None = None, task: str | None = None) -> Axes:
        """One task's first metric, with intervals."""
        return plots.scores(self._headline(task or self.rows[0]["task"]), self.by, ax)

    def _headline(self, task: str) -> list[Row]:
        rows = [row for row in self.rows if row["task"] == task]
        return [row for row in rows if row["metric"] == rows[0]["metric"]]

    def merged_into(self, rows: list[Row]) -> list[Row]:
        """Rows of the same recipes or stages, with columns such as "hellaswag_acc_norm" added."""
        added: dict[str, Row] = {row[self.by]: {} for row in rows}
        for row in self.rows:
            columns = {f"{row['task']}_{row['metric']}_{name}".replace("_value", ""): row[name] for name in _MERGED}
            added.get(row[self.by], {}).update(columns)
        return [row | added[row[self.by]] for row in rows]

    def blocks(self) -> list[Block]:
        tasks = list(dict.fromkeys(row["task"] for row in self.rows))
        table = [
            {"Task": row["task"], "Metric": row["metric"], self.by.capitalize(): row[self.by]}
            | {"Score": _score(row), "Change": _change(row)}
            | {"Lost, gained": "" if row["lost"] is None else f"{row['lost']}, {row['gained']}"}
            | {"p": "" if row["p_value"] is None else f"{row['p_value']:.2g}", "Verdict": _verdict(row)}
            for row in self.rows
        ]
        blocks: list[Block] = [*map(Lead, self.sentences), Table(table, left=3)]
        for task in tasks if len(tasks) <= _MOST_PICTURES else ():
            rows = self._headline(task)
            blocks.append(Picture(partial(self.plot, task=task), f"Scores on {task}", (7.5, 0.8 + 0.35 * len(rows))))
        headlines = {task: self._headline(task)[0]["metric"] for task in tasks}
        flips = [row for row in self.item_rows if row.get("flip") and row["metric"] == headlines[row["task"]]]
        if flips:
            flips.sort(key=lambda row: row["flip"] != "lost")
            blocks.append(Table([self._flip(row) for row in flips[:_LISTED_FLIPS]], left=4))
        return [*blocks, *map(Note, self.notes), self._method(tasks, len(flips))]

    def _flip(self, row: Row) -> dict[str, Cell]:
        question = row["question"]
        question = f"…{question[-_QUESTION_CHARACTERS:]}" if len(question) > _QUESTION_CHARACTERS else question
        return {
            "Flip": f"{row['flip']} at {row[self.by]}",
            "Question": visible(question),
            "Answer before": visible(row["answer_before"]),
            "Answer after": visible(row["answer"]),
        }

    def _method(self, tasks: list[str], flips: int) -> Note:
        sources: dict[str, str] = {}
        for row in (self._headline(task)[-1] for task in tasks):
            drawn = f", drawn with seed {row['seed']}" if row["items"] < row["of"] else ""
            cut = f", {row['truncated']:,} cut to a context of {row['context']}" if row["truncated"] else ""
            sources.setdefault(row["source"], f"{row['source']}: {row['items']:,} of {row['of']:,} items{drawn}{cut}. ")
        against = "the stage before" if self.by == "stage" else self.rows[0]["recipe"]
        return Note(
            f"{''.join(sources.values())}Ranges are 95% intervals. Changes are from {against}, paired by item; p is "
            "from McNemar's exact test for accuracy and a t-test otherwise, with no correction for several comparisons."
            + (f" flips() lists all {flips:,} flips." if flips > _LISTED_FLIPS else "")
        )


def _score(row: Row) -> Cell:
    show = perplexity_figure if row["kind"] == "perplexity" else figure
    return show(row, "value", ".1%" if row["kind"] == "share" else ".4g")


def _change(row: Row) -> Cell:
    if row["change"] is None or not math.isfinite(row["change"]):
        return ""
    if row["kind"] == "perplexity":
        return perplexity_figure(row, "change", "+.1%", offset=1)
    return figure(row, "change", "+.3g" if row["kind"] == "mean" else "+.1%")


def _verdict(row: Row) -> Cell:
    return (row["verdict"], f"needs about {row['items_needed']:,}") if row["items_needed"] else row["verdict"] or ""
