"""Views of what a method did: training runs, activation outliers and the choice of formats."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import TYPE_CHECKING, Any

from workbench.display import plots
from workbench.display.blocks import Block, Lead, Note, Picture, Table
from workbench.display.views import Rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_LAYERS = 10


@dataclass(repr=False)
class Training(Rows):
    """One row per step. `runs` has each run's "unit", "best_step", "diverged" and "summary", by what it trained."""

    runs: dict[str, dict[str, Any]]

    def plot(self, ax: Axes | None = None, trained: str | None = None) -> Axes:
        """The learning curve of one run, by default the last."""
        trained = trained or list(self.runs)[-1]
        run = self.runs[trained]
        return plots.learning(
            [row for row in self.rows if row["trained"] == trained], run["unit"], ax, run["best_step"]
        )

    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for trained, run in self.runs.items():
            blocks += [Lead(run["summary"]), Picture(partial(self.plot, trained=trained), "Loss by step", (7.5, 2.8))]
        return blocks


class Outliers(Rows):
    def plot(self, ax: Axes | None = None) -> Axes:
        """Each block's inputs, before and after."""
        return plots.outliers(self.rows, ax)

    def blocks(self) -> list[Block]:
        table = []
        for kind in dict.fromkeys(row["input"] for row in self.rows):
            before, after = ([row[side] for row in self.rows if row["input"] == kind] for side in ("before", "after"))
            cells = {"Before": before, "After": after}
            table.append(
                {"Input of": kind} | {k: (f"{mean(v):.1f}", f"at most {max(v):.1f}") for k, v in cells.items()}
            )
        note = Note(
            "Each token's largest activation over its root mean square, averaged over tokens and then over blocks, in "
            "the float model before and after the recipe's rotations and scaling. Normal noise gives 3 to 4."
        )
        return [Table(table), Picture(self.plot, "Activation outliers by layer", (7.5, 2.8)), note]


class Sensitivity(Rows):
    def plot(self, ax: Axes | None = None) -> Axes:
        """Each layer's predicted KL per MB in the base format, coloured by the format that it got."""
        return plots.sensitivity(self.rows, ax)

    def blocks(self) -> list[Block]:
        ranked = sorted(self.rows, key=lambda row: -row["kl_at_base"] / row["mb_at_base"])[:_LISTED_LAYERS]
        table = [
            {"Most sensitive layers": row["layer"], "Chosen": row["format"]}
            | {f"KL in {row['base']}": f"{row['kl_at_base']:.5f}", "KL as chosen": f"{row['kl']:.5f}"}
            for row in ranked
        ]
        note = Note("KL here is predicted, to second order, from the calibration text. compare() measures it.")
        return [Table(table, left=2), Picture(self.plot, "Sensitivity by layer", (7.5, 2.8)), note]
