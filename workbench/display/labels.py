"""Name the points of a plot, so that no label covers another label or a point, at any size of figure."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DISTANCES, _ANGLES = (8, 14, 24, 36, 50), (45, 135, -45, -135, 0, 180, 90, -90)  # in points and degrees
_LEADER = {"arrowstyle": "-", "color": "#8a8f98", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 3}
_ALIGNMENTS = {1: ("left", "bottom"), 0: ("center", "center"), -1: ("right", "top")}


def label_points(ax: Axes, points: list[tuple[str, float, float]]) -> None:
    """Each is a name, x and y. Where the names do not fit, the points get numbers, and a key goes under the plot."""
    if _place(ax, points):
        return
    key = "\n".join(f"{number}  {name}" for number, (name, _, _) in enumerate(points, 1))
    ax.annotate(
        key, (0, 0), (0, -4), ("axes fraction", ax.xaxis.label), "offset points", va="top", size=8, parse_math=False
    )
    _place(ax, [(str(number), x, y) for number, (_, x, y) in enumerate(points, 1)], must_fit=False)


def _place(ax: Axes, points: list[tuple[str, float, float]], must_fit: bool = True) -> bool:
    from matplotlib.text import Text
    from matplotlib.transforms import Bbox

    figure: Any = ax.get_figure(root=True)
    figure.draw_without_rendering()  # so that the axes have their final size
    places, unit = [ax.transData.transform(each[1:]) for each in points], figure.dpi / 72
    taken, labels = [Bbox([each - 4 * unit, each + 4 * unit]) for each in places], []
    frame = ax.get_window_extent()

    def gap(box: Bbox, place: Any) -> float:
        return math.dist(place, place.clip(box.min, box.max))

    for (name, *point), place in zip(points, places, strict=True):
        label = ax.annotate(name, (point[0], point[1]), (0, 0), textcoords="offset points", size=9, parse_math=False)
        labels.append(label)
        label.set_in_layout(False)
        for distance, angle in ((distance, math.radians(angle)) for distance in _DISTANCES for angle in _ANGLES):
            across, up = math.cos(angle), math.sin(angle)
            label.set(position=(distance * across, distance * up))
            label.set(ha=_ALIGNMENTS[round(across)][0], va=_ALIGNMENTS[round(up)][1])
            box = label.get_window_extent().padded(unit)
            is_nearest = gap(box, place) <= min(gap(box, each) for each in places) + 1e-6
            is_free = frame.contains(*box.min) and frame.contains(*box.max) and not any(map(box.overlaps, taken))
            if is_free and (is_nearest or distance > _DISTANCES[0]):
                break
        else:
            if must_fit:
                for each in labels:
                    each.remove()
                return False
        taken.append(Text.get_window_extent(label))
        if distance > _DISTANCES[0]:
            line = ax.annotate("", label.xy, label.get_position(), textcoords="offset points", arrowprops=_LEADER)
            labels.append(line)
    return True
