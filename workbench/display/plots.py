"""Plots of rows. Each takes and returns matplotlib axes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workbench.base.values import Row
from workbench.display.labels import label_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#2a78c2", "#e08214", "#8a8f98"
_WIDE_RANGE = 50  # from the least KL to the most
_PROJECTIONS = ["q", "k", "v", "o", "gate", "up", "down"]


def _styled(ax: Axes | None, grid: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis=grid, alpha=0.25)
    ax.set_axisbelow(True)
    return ax


def _margins(row: Row, name: str = "kl") -> list[list[float]]:
    return [[max(row[name] - row[f"{name}_low"], 0)], [max(row[f"{name}_high"] - row[name], 0)]]


def _label_rows(ax: Axes, labels: list[str]) -> None:
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def pareto(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "both")
    rows = [row for row in rows if row["kl"] is not None and math.isfinite(row["kl"])]
    front = sorted((row["mb"], row["kl"]) for row in rows if row["pareto"])
    if front:
        ax.step(*zip(*front, strict=True), where="post", color=BLUE, alpha=0.35, label="Pareto front")
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0, borderaxespad=0.2)
    for row in rows:
        ax.errorbar(row["mb"], row["kl"], _margins(row), fmt="o", color=BLUE if row["pareto"] else GREY, capsize=3)
    _scale_for_kl(ax.set_yscale, [row["kl"] for row in rows])
    ax.margins(x=0.12, y=0.12)
    (left, right), middle = ax.get_xlim(), sum(ax.get_xlim()) / 2
    ax.set_xlim(min(left, 0.98 * middle), max(right, 1.02 * middle))  # sizes that are nearly equal must look so
    ax.set(xlabel="Size (MB)", ylabel="KL from float (lower is better)")
    label_points(ax, [(row["recipe"], row["mb"], row["kl"]) for row in rows])
    return ax


def _scale_for_kl(set_scale: Callable[..., None], values: list[float]) -> bool:
    """Logarithmic if they are far apart, and then linear only between 0 and the least of the others."""
    positive = [each for each in values if 0 < each < math.inf]
    if is_wide := bool(positive) and max(positive) > _WIDE_RANGE * min(positive):
        least = 10 ** math.floor(math.log10(min(positive)))
        set_scale("symlog", linthresh=least, linscale=0.4) if 0 in values else set_scale("log")
    return is_wide


def lines(rows: list[Row], across: str, each: str, ax: Axes | None = None) -> Axes:
    """KL for the values of one field, evenly spaced, with a line for each value of another."""
    ax, places = _styled(ax, "y"), list(dict.fromkeys(str(row[across]) for row in rows))
    for value in dict.fromkeys(str(row[each]) for row in rows):
        own = [row for row in rows if str(row[each]) == value]
        margins = [[_margins(row)[side][0] for row in own] for side in range(2)]
        x = [places.index(str(row[across])) for row in own]
        ax.errorbar(x, [row["kl"] for row in own], margins, fmt="o-", capsize=3, label=f" {value}")
    _scale_for_kl(ax.set_yscale, [row["kl"] for row in rows])
    ax.set_xticks(range(len(places)), places, parse_math=False)
    ax.set(xlabel=across, ylabel="KL from float")
    ax.margins(x=0.15)
    for text in ax.legend(title=each, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)).get_texts():
        text.set_parse_math(False)
    return ax


def stages(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "x")
    for position, row in enumerate(rows):
        if row["kl"] is not None and math.isfinite(row["kl"]):
            ax.barh(position, row["kl"], 0.6, xerr=_margins(row), capsize=3, color=ORANGE if row["blamed"] else BLUE)
        if row["kl"] is None or not 0 < row["kl"] < math.inf:
            words = "not measured" if row["kl"] is None else "0" if row["kl"] == 0 else "not a number"
            ax.annotate(words, (0, position), (4, 0), textcoords="offset points", va="center", color=GREY)
    _label_rows(ax, [row["stage"] for row in rows])
    ax.set(xlabel="KL from float (orange: where quality went)")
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


def scores(rows: list[Row], by: str, ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "x")
    for position, row in enumerate(rows):
        color = ORANGE if row["verdict"] == "worse" else BLUE
        ax.errorbar(row["value"], position, xerr=_margins(row, "value"), fmt="o", color=color, capsize=3)
    _label_rows(ax, [row[by] for row in rows])
    if rows[0]["kind"] == "share":
        ax.xaxis.set_major_formatter("{x:.1%}")
    marked = " (orange: really worse)" if any(row["verdict"] == "worse" for row in rows) else ""
    ax.set_xlabel(f"{rows[0]['task']}, {rows[0]['metric']}{marked}", parse_math=False)
    return ax


def seeds(settings: list[Row], runs: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "x")
    for position, row in enumerate(settings):
        ax.errorbar(row["kl"], position, xerr=_margins(row), fmt="o", color=BLUE, capsize=3)
        if row["kl_seed_sd"] is not None:
            each = [run["kl"] for run in runs if run["setting"] == row["setting"] and not run["error"]]
            ax.plot(each, [position] * len(each), "|", color=ORANGE, markersize=14, zorder=3)
    _label_rows(ax, [row["setting"] for row in settings])
    has_seeds = any(row["kl_seed_sd"] is not None for row in settings)
    if not _scale_for_kl(ax.set_xscale, [row["kl"] for row in settings]):
        ax.set_xlim(0, None)
    ax.set_xlabel("KL from float" + " (orange: each seed)" * has_seeds)
    return ax


def operators(rows: list[Row], phase: str, ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "x")
    for side, color, offset in (("before", GREY, -0.2), ("after", BLUE, 0.2)):
        places = [position + offset for position in range(len(rows))]
        ax.barh(places, [row[f"{side}_ms"] for row in rows], 0.4, color=color, label=side)
    _label_rows(ax, [row["operator"] for row in rows])
    ax.set(xlabel="ms per decoded token" if phase == "decode" else "ms for the prompt")
    ax.legend(frameon=False, loc="lower right")
    return ax


def rates(rows: list[Row], phase: str, ax: Axes | None = None) -> Axes:
    ax, name = _styled(ax, "x"), f"{phase}_tok_s"
    rows = [row for row in rows if name in row]
    for position, row in enumerate(rows):
        ax.barh(position, row[name], 0.6, xerr=_margins(row, name), color=BLUE if position else GREY)
    _label_rows(ax, [row["log"] for row in rows])
    ax.set(xlabel=f"{phase.capitalize()}, tokens/s")
    return ax


def heat_map(rows: list[Row], column: str, label: str, ax: Axes | None = None) -> Axes:
    """Blocks across and projections down, on a log scale that spans at most a factor of 1,000."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    ax = _styled(ax, "y")
    ax.grid(visible=False)
    found: dict[tuple[int, str], float] = {}
    for row in rows:
        if named := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", row["layer"]):
            place = int(named[1]), re.sub(r"^(self_attn|mlp)\.(?=\w+_proj$)|\.\d+(?=\.)|_proj$", "", named[2])
            found[place] = max(row[column], found.get(place, 0))  # of a block's experts
    blocks, kinds = range(max(found)[0] + 1), {kind for _, kind in found}
    names = [name for name in _PROJECTIONS if name in kinds] + sorted(kinds - set(_PROJECTIONS))
    sizes = [value for value in found.values() if 0 < value < math.inf] or [1.0]
    top, bottom = max(sizes), min(max(min(sizes), max(sizes) / 1000), max(sizes) / 2)
    values = [[max(found.get((block, name), 0), bottom) for block in blocks] for name in names]
    colors = colormaps["YlOrRd"].with_extremes(bad="black")  # NaN
    image = ax.imshow(values, colors, LogNorm(bottom, top), aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, pad=0.015)
    _label_rows(ax, names)
    ax.set(xlabel="Block")
    ax.set_title(label, loc="left", fontsize=10)
    ax.locator_params(axis="x", integer=True)
    return ax


def drift(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "y")
    ax.plot([100 * row["error"] for row in rows], ".-", color=BLUE)
    ax.set(xlabel="Block", ylabel="Error after it (%)", ylim=(0, None))
    ax.locator_params(axis="x", integer=True)
    return ax


def positions(rows: list[Row], ax: Axes | None = None) -> Axes:
    ax = _styled(ax, "y")
    middles = [(row["start"] + row["stop"]) / 2 for row in rows]
    low, mean, high = ([row[name] for row in rows] for name in ("kl_low", "kl", "kl_high"))
    ax.fill_between(middles, low, high, color=BLUE, alpha=0.15, linewidth=0)
    ax.plot(middles, mean, "o-", color=BLUE)
    ax.set(xlabel="Position in the context", ylabel="KL", xlim=(0, rows[-1]["stop"]), ylim=(0, None))
    return ax


def by_load(rows: list[Row], varied: str, column: str, across: str, up: str, ax: Axes | None = None) -> Axes:
    """Loads are evenly spaced, since one can be infinite. Dotted lines are 99th percentiles."""
    ax, loads = _styled(ax, "y"), sorted({float(row[varied]) for row in rows})
    tail = column.replace("_ms", "_p99_ms")
    for model in dict.fromkeys(row["model"] for row in rows):
        own = sorted((row for row in rows if row["model"] == model), key=lambda row: float(row[varied]))
        places = [loads.index(float(row[varied])) for row in own]
        (line,) = ax.plot(places, [row[column] for row in own], "o-", label=f" {model}")  # "_" would hide a name
        if tail != column and all(tail in row for row in own):
            ax.plot(places, [row[tail] for row in own], ":", color=line.get_color())
            up = up.removesuffix("\n(dotted: 99th percentile)") + "\n(dotted: 99th percentile)"
    ax.set_xticks(range(len(loads)), ["all at once" if math.isinf(load) else f"{load:g}" for load in loads])
    ax.set(xlabel=across, ylabel=up, ylim=(0, None))
    for text in ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)).get_texts() if rows else ():
        text.set_parse_math(False)
    return ax
