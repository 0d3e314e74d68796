"""Plots of rows. Each takes and returns matplotlib axes."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]
BLUE, ORANGE, GREY = "#2a78c2", "#e08214", "#8a8f98"
_LABEL_SPACING = 0.055  # of the axes' height


def _styled(ax: Axes | None, grid: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def _margins(row: Row) -> list[list[float]]:
    return [[row["kl"] - row["kl_low"]], [row["kl_high"] - row["kl"]]]


def pareto(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "both")
    rows = [row for row in rows if row["kl"] is not None and math.isfinite(row["kl"])]
    front = sorted((row["mb"], row["kl"]) for row in rows if row["pareto"])
    if front:
        ax.step(*zip(*front, strict=True), where="post", color=BLUE, alpha=0.35, label="Pareto front")
        ax.legend(frameon=False, loc="upper right")
    for row in rows:
        ax.errorbar(row["mb"], row["kl"], _margins(row), fmt="o", color=BLUE if row["pareto"] else GREY, capsize=3)
    ax.margins(x=0.15, y=0.08)
    ax.set(xlabel="Size (MB)", ylabel="KL from float (lower is better)")

    # Lift each label clear of those already placed near it.
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    placed: list[tuple[float, float]] = []
    for row in sorted(rows, key=lambda row: row["kl"]):
        x, y = (row["mb"] - left) / (right - left) + 0.015, (row["kl"] - bottom) / (top - bottom) + 0.022
        y = max([y] + [other_y + _LABEL_SPACING for other_x, other_y in placed if abs(other_x - x) < 0.14])
        placed.append((x, y))
        ax.text(x, y, row["recipe"], transform=ax.transAxes, va="center", fontsize=9, parse_math=False)
    return ax


def stages(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "x")
    for position, row in enumerate(rows):
        if row["kl"] is not None and math.isfinite(row["kl"]):
            ax.barh(position, row["kl"], 0.6, xerr=_margins(row), capsize=3, color=ORANGE if row["blamed"] else BLUE)
    ax.set_yticks(range(len(rows)), [row["stage"] for row in rows])
    ax.set(xlabel="KL from float (orange: where quality went)", ylim=(len(rows) - 0.5, -0.5))
    return ax


def layers(events: list[Row], phase: str, ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "y")
    times: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for event in events:
        times[event["layer"]][not event["delegated"]] += event["ms"]
    delegated, on_cpu = zip(*times.values(), strict=True)
    ax.bar(range(len(times)), delegated, color=BLUE, label="delegate")
    ax.bar(range(len(times)), on_cpu, bottom=delegated, color=ORANGE, label="CPU kernels")
    blocks = len(times) - 2
    step = math.ceil(blocks / 8)
    shown = [
        index for index in range(blocks) if step == 1 or (index % step == 0 and step <= index <= blocks - step / 2)
    ]
    ax.set_xticks([0, *(index + 1 for index in shown), blocks + 1], ["embedding", *map(str, shown), "head"])
    ax.set(xlabel="Layer", ylabel="ms per decoded token" if phase == "decode" else "ms for the prompt")
    ax.legend(frameon=False, loc="upper left")
    return ax


def learning(rows: list[Row], unit: str, ax: Axes | None = None, best_step: int | None = None) -> Axes:
    ax = _styled(ax, "y")
    styles: dict[str, Row] = {"training": {"color": GREY, "alpha": 0.6}, "validation": {"color": BLUE, "marker": "o"}}
    for name, style in styles.items():
        known = [row for row in rows if row[name] is not None and math.isfinite(row[name])]
        ax.plot([row["step"] for row in known], [row[name] for row in known], label=name, **style)
    if best_step is not None:
        ax.plot(best_step, rows[best_step]["validation"], "o", color=ORANGE, label="kept")
    ax.set(xlabel="Step", ylabel=f"{unit[0].upper()}{unit[1:]} per token")
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False, loc="upper right", ncols=3)
    return ax


def outliers(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "y")
    kinds = list(dict.fromkeys(row["input"] for row in rows))
    for position, kind in enumerate(kinds):
        group = [row for row in rows if row["input"] == kind]
        places = [position - 0.4 + 0.8 * (index + 0.5) / len(group) for index in range(len(group))]
        for side, color in (("before", ORANGE), ("after", BLUE)):
            ax.plot(places, [row[side] for row in group], ".-", color=color, label=None if position else side)
    ax.set_xticks(range(len(kinds)), kinds)
    ax.set(xlabel="Input, from the first block to the last", ylabel="Peak over RMS", ylim=(0, 1.15 * ax.get_ylim()[1]))
    ax.legend(frameon=False, loc="upper right", ncols=2)
    return ax


def sensitivity(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "y")
    for format in sorted({row["format"] for row in rows}):
        points = [(at, row["kl_at_base"] / row["mb_at_base"]) for at, row in enumerate(rows) if row["format"] == format]
        ax.plot(*zip(*points, strict=True), ".", label=format)
    ax.set(xlabel="Layer, in order", ylabel="Predicted KL per MB", yscale="log")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
