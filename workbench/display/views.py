"""Comparisons and parity checks: flat rows that draw themselves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Cell, Lead, Note, Paragraph, Picture, Table, View, inline, visible
from workbench.measure.statistics import LARGE_KL, SMALL_KL, TOO_FEW, is_too_wide

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_FLOWS = {
    "quantize_": "torchao's quantize_ flow",
    "pt2e": "the PT2E flow: prepare has the rounded weights, and convert adds the static ranges",
}


def figure(row: Row, name: str, spec: str) -> Cell:
    if row.get(name) is None:
        return ""
    value, low, high = (format(row[name + end], spec) for end in ("", "_low", "_high"))
    return (value, f"{low} to {high}") if row[f"{name}_low"] < row[f"{name}_high"] else value


def perplexity_figure(row: Row, name: str, spec: str, offset: float = 0) -> Cell:
    """`offset` is 1 for a relative change."""
    if row.get(name) is not None and is_too_wide(offset + row[f"{name}_low"], offset + row[f"{name}_high"]):
        return format(row[name], spec), TOO_FEW
    return figure(row, name, spec)


def _quality_cells(row: Row) -> dict[str, Cell]:
    return {
        "MB": "" if row["mb"] is None else f"{row['mb']:.1f}",
        "Bits/weight": "" if row["mb"] is None else f"{row['bits_per_weight']:.2f}",
        "KL": figure(row, "kl", ".4f"),
        "Perplexity": perplexity_figure(row, "perplexity", ".2f"),
        "Top-1": figure(row, "top1", ".1%"),
    }


def _evaluation(row: Row) -> str:
    return f"{row['evaluation']}: {row['windows']} windows of {row['window_tokens']} tokens"


def quality_facts(row: Row) -> dict[str, str]:
    return {name: inline(cell) for name, cell in _quality_cells(row).items() if cell} | {"Scored on": _evaluation(row)}


def beside_float(rows: list[Row]) -> list[Block]:
    """One result's figures, after the float model's if there are any, and what they mean."""
    row, table = rows[-1], Table([{"Model": each["recipe"], **_quality_cells(each)} for each in rows])
    if len(rows) == 1 or row["fine_tuned"] or not math.isfinite(row["kl"]):
        return [table, Note(f"Scored on {_evaluation(row)}.")]
    size = "small" if row["kl"] < SMALL_KL else "moderate" if row["kl"] < LARGE_KL else "large"
    words = (
        f"The loss is {size}. KL measures how far the predictions are from the float model's, and 0 would mean the "
        f"same. As a rule of thumb, under {SMALL_KL} is small and over {LARGE_KL} is large. Top-1 says that both "
        f"models would pick the same next token {row['top1']:.0%} of the time. Perplexity is how surprised a model is "
        f"by the text, so lower is better. Ranges are 95% intervals, on {_evaluation(row)}."
    )
    return [table, Paragraph(words)]


def _if_kl(rows: list[Row], picture: Picture) -> list[Block]:
    has_kl = any(row["kl"] is not None for row in rows)
    return [
        picture if has_kl else Note("KL and top-1 need the float model. Add this checkpoint to a study of its source.")
    ]


def _method_note(rows: list[Row], stage: str) -> Note:
    calibration = ", or on ".join(dict.fromkeys(row["calibration"] for row in rows if row["calibration"]))
    emulated = list(dict.fromkeys(row["recipe"] for row in rows if row["emulated"]))
    return Note(
        f"{rows[0]['model']}, {stage}. Scored on {_evaluation(rows[0])}. "
        + (f"Calibrated on {calibration}. " if calibration else "")
        + "KL is from the float model, in nats per token; perplexity is per token; top-1 is agreement with the float "
        "model. Ranges are 95% intervals over windows, and differences are paired."
        + (f" Activation arithmetic is emulated in {', '.join(emulated)}." if emulated else "")
    )


def frame(rows: list[Row], columns: list[str] | None = None) -> DataFrame:
    from pandas import DataFrame

    return DataFrame(rows, columns=columns)


@dataclass(repr=False)
class Rows(View):
    rows: list[Row]

    def to_frame(self) -> DataFrame:
        return frame(self.rows)


@dataclass(repr=False)
class Comparison(Rows):
    failures: dict[str, str]  # why each recipe that has no row failed

    def plot(self, ax: Axes | None = None) -> Axes:
        """Size against KL, with the Pareto front."""
        return plots.pareto(self.rows, ax)

    def blocks(self) -> list[Block]:
        table = []
        for row in sorted(self.rows, key=lambda row: row["rank"]):
            real = {None: "", True: "yes", False: "too few samples to tell"}[row["gap_is_real"]]
            real = "identical" if row["kl_gap_low"] == row["kl_gap_high"] == 0 else real
            gap = {"KL over row above": figure(row, "kl_gap", "+.4f"), "Real?": real}
            table.append({"Recipe": row["recipe"], **_quality_cells(row), **gap})
        stage = "convert stage"
        stage += ", and other tools' files in their runtimes" * any(row["stage"] == "device" for row in self.rows)
        picture = Picture(self.plot, "Size against KL for each recipe")
        notes = [Note(f"{row['recipe']}. {row['notes']}") for row in self.rows if row["notes"]]
        notes += [Note(f"{name} failed: {why}") for name, why in self.failures.items()]
        return [Table(table), *_if_kl(self.rows, picture), *notes, _method_note(self.rows, stage)]


@dataclass(repr=False)
class Parity(Rows):
    blamed: str | None
    verdict: str

    def plot(self, ax: Axes | None = None) -> Axes:
        """KL at each stage."""
        return plots.stages(self.rows, ax)

    def blocks(self) -> list[Block]:
        table = [
            {"Stage": row["stage"], **_quality_cells(row), "KL added": figure(row, "kl_added", "+.4f")}
            | ({"KL": "unavailable"} if row.get("unavailable") else {})
            for row in self.rows
        ]
        device = self.rows[-1]
        where = device.get("unavailable") or f"{device['runtime']} on {device['host']}, through {device['route']}."
        where += f" {device['caveat']}" if device.get("caveat") else ""
        picture = Picture(self.plot, "KL at each stage", (7.5, 2.2))
        method = _method_note(self.rows, f"{device['recipe']}, in {_FLOWS[self.rows[0]['flow']]}")
        notes = [Note(f"Device: {where}"), *_text_note(device), method]
        return [Lead(self.verdict), Table(table), *_if_kl(self.rows, picture), *notes]


def _text_note(device: Row) -> list[Note]:
    if "tokenizer_fault" not in device or device["tokenizer_fault"] or device["runner_fault"]:
        return []
    found = "Text: the export's tokenizer, chat templates and end tokens agree with the source's."
    if device["text"] is None:
        return [Note(found)]
    return [Note(f'{found} After "{device["prompt"]}", the stock runner begins: {visible(device["text"])}')]
