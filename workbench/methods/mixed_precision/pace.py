"""Some runtimes have slow kernels for the formats that a mix would like best. This keeps it from leaning on them."""

from collections.abc import Mapping

import numpy as np

from workbench.formats import Format
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.plan import Plan

Sets = Mapping[tuple[str, ...], Mapping[Format, float]]  # layers that get one format, and each choice's added MB
_SLOWER_BY = 1.07


def pace_limit(
    plan: Plan, sets: Sets, paces: Mapping[str, float], shares: Mapping[str, float], room_mb: float
) -> tuple[np.ndarray, float]:
    """Each option's time, and the time allowed for all, in millionths.

    That is a little more than a plain file of this size takes, with one format in its blocks and the usual head.
    Between such files, it is the largest that fits, blended with whichever larger one adds the least time.
    """

    def time_of(layers: tuple[str, ...], format: Format) -> float:
        return 1e6 * sum(shares[layer] for layer in layers) * paces[str(format)]

    def plain(layers: tuple[str, ...], bits: float) -> Format:
        own = plan.schemes[layers[0]].weights
        if own and layers[0] in (EMBEDDING, HEAD) and own in sets[layers]:
            return own
        by_size = sorted(sets[layers], key=sets[layers].__getitem__)
        return [by_size[0], *(each for each in by_size if _bits(plan, layers, each) <= bits)][-1]

    widths = sorted({_bits(plan, layers, format) for layers, formats in sets.items() for format in formats})
    files = [{layers: plain(layers, bits) for layers in sets} for bits in widths]
    sizes = np.array([sum(sets[layers][each] for layers, each in file.items()) for file in files])
    times = np.array([sum(time_of(layers, each) for layers, each in file.items()) for file in files])
    fitting = max(0, int((sizes <= room_mb).sum()) - 1)
    blends = (
        np.interp(room_mb, sizes[[fitting, each]], times[[fitting, each]]) for each in range(fitting + 1, len(sizes))
    )
    allowed = max(_SLOWER_BY * min(blends, default=times[fitting]), times[fitting])  # so that some mix always passes
    return np.array([time_of(layers, each) for layers in sets for each in sets[layers]]), float(allowed)


def _bits(plan: Plan, layers: tuple[str, ...], format: Format) -> float:
    rows, columns = plan.shapes[layers[0]]
    return format.stored_bits(rows, columns) / (rows * columns)
