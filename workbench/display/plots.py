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
    rows = [row for row in rows if math.isfinite(row["kl"])]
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
