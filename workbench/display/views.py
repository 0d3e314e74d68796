"""Comparisons, parity checks and profiles: flat rows that draw themselves."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.display import plots
from workbench.display.blocks import Block, Cell, Facts, Lead, Note, Picture, Table, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Row = dict[str, Any]
_LISTED_OPERATORS = 8


def _figure(row: Row, name: str, spec: str) -> Cell:
    if row.get(name) is None:
        return ""
    value, low, high = (format(row[name + end], spec) for end in ("", "_low", "_high"))
    return value if row[f"{name}_low"] == row[f"{name}_high"] else (value, f"{low} to {high}")


def _inline(cell: Cell, unit: str = "") -> str:
    return cell + unit if isinstance(cell, str) else f"{cell[0]}{unit} ({cell[1]})"


def _quality_cells(row: Row) -> dict[str, Cell]:
    return {
        "MB": "" if row["mb"] is None else f"{row['mb']:.1f}",
        "Bits/weight": "" if row["mb"] is None else f"{row['bits_per_weight']:.2f}",
        "KL": _figure(row, "kl", ".4f"),
        "Perplexity": _figure(row, "perplexity", ".2f"),
        "Top-1": _figure(row, "top1", ".1%"),
    }


def _evaluation(row: Row) -> str:
    return f"{row['evaluation']}: {row['windows']} windows of {row['window_tokens']} tokens"


def quality_facts(row: Row) -> dict[str, str]:
    return {name: _inline(cell) for name, cell in _quality_cells(row).items() if cell} | {"Scored on": _evaluation(row)}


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


@dataclass(repr=False)
class Rows(View):
    rows: list[Row]

    def to_frame(self) -> DataFrame:
        from pandas import DataFrame

        return DataFrame(self.rows)


class Comparison(Rows):
    def plot(self, ax: Axes | None = None) -> Axes:
        """Size against KL, with the Pareto front."""
        return plots.pareto(self.rows, ax)

    def blocks(self) -> list[Block]:
        table = []
        for row in sorted(self.rows, key=lambda row: row["rank"]):
            real = {None: "", True: "yes", False: "too few samples to tell"}[row["gap_is_real"]]
            real = "identical" if row["kl_gap_low"] == row["kl_gap_high"] == 0 else real
            gap = {"KL over row above": _figure(row, "kl_gap", "+.4f"), "Real?": real}
            table.append({"Recipe": row["recipe"], **_quality_cells(row), **gap})
        picture = Picture(self.plot, "Size against KL for each recipe")
        notes = [Note(f"{row['recipe']}. {row['notes']}") for row in self.rows if row["notes"]]
        return [Table(table), *_if_kl(self.rows, picture), *notes, _method_note(self.rows, "convert stage")]


@dataclass(repr=False)
class Parity(Rows):
    blamed: str | None
    verdict: str

    def plot(self, ax: Axes | None = None) -> Axes:
        """KL at each stage."""
        return plots.stages(self.rows, ax)

    def blocks(self) -> list[Block]:
        table = [
            {"Stage": row["stage"], **_quality_cells(row), "KL added": _figure(row, "kl_added", "+.4f")}
            | ({"KL": "unavailable"} if row.get("unavailable") else {})
            for row in self.rows
        ]
        device = self.rows[-1]
        where = device.get("unavailable") or f"{device['runtime']} on {device['host']}, through prefill and decode."
        picture = Picture(self.plot, "KL at each stage", (7.5, 2.2))
        method = _method_note(self.rows, f"{device['recipe']}, in torchao's quantize_ flow")
        return [Lead(self.verdict), Table(table), *_if_kl(self.rows, picture), Note(f"Device: {where}"), method]


@dataclass(repr=False)
class Profile(Rows):
    events: list[Row]  # milliseconds by phase, layer and operator

    def by(self, *columns: str) -> DataFrame:
        """Milliseconds in prefill and per decoded token, by any of "operator", "layer" and "delegated"."""
        from pandas import DataFrame

        events = DataFrame(self.events)
        table = events.pivot_table("ms", list(columns), "phase", aggfunc="sum", fill_value=0.0, sort=False)
        return table.add_suffix("_ms").rename_axis(columns=None)

    def plot(self, ax: Axes | None = None, phase: str = "decode") -> Axes:
        """Time by layer, delegated against CPU."""
        return plots.layers([event for event in self.events if event["phase"] == phase], phase, ax)

    def blocks(self) -> list[Block]:
        (row,) = self.rows
        totals = {phase: sum(e["ms"] for e in self.events if e["phase"] == phase) for phase in ("prefill", "decode")}
        shares: dict[tuple[str, bool], dict[str, float]] = defaultdict(lambda: dict.fromkeys(totals, 0.0))
        for event in self.events:
            shares[event["operator"], event["delegated"]][event["phase"]] += event["ms"] / totals[event["phase"]]
        delegated = {phase: sum(share[phase] for key, share in shares.items() if key[1]) for phase in totals}
        facts = {
            "Prefill": _inline(_figure(row, "prefill_tok_s", ".0f"), " tokens/s"),
            "Decode": _inline(_figure(row, "decode_tok_s", ".0f"), " tokens/s"),
            "First token": _inline(_figure(row, "first_token_ms", ".0f"), " ms"),
            "Load": f"{row['load_s']:.2f} s",
            "Peak memory": f"{row['peak_mb']:.0f} MB",
            "Delegated": f"{delegated['prefill']:.0%} of prefill time and {delegated['decode']:.0%} of decode time",
        }

        ranked = sorted(shares, key=lambda key: -sum(shares[key].values()))
        lines = [(name, place, shares[name, place]) for name, place in ranked[:_LISTED_OPERATORS]]
        for place in (True, False):
            if rest := [key for key in ranked[_LISTED_OPERATORS:] if key[1] == place]:
                summed = {phase: sum(shares[key][phase] for key in rest) for phase in totals}
                lines.append((f"other: {', '.join(name for name, _ in rest)}", place, summed))
        table = [
            {"Operator": name, "Runs in": "delegate" if place else "CPU"}
            | {phase.capitalize(): f"{value:.1%}" for phase, value in share.items()}
            for name, place, share in lines
        ]
        note = Note(
            f"{row['model']}, {row['recipe']}: {row['runtime']} on {row['host']} with {row['threads']} threads, "
            f"which is not a phone. {row['rounds']} rounds of {row['prompt_tokens']} prompt and {row['new_tokens']} "
            f"new tokens, with 95% intervals, measured {row['measured']}. Peak memory is what the program adds to "
            "its process. Shares come from a separate run under ETDump."
        )
        return [Facts(facts), Table(table, left=2), Picture(self.plot, "Decode time by layer", (7.5, 2.8)), note]
