"""The view of a sweep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.display import plots
from workbench.display.blocks import Block, Note, Picture, Table
from workbench.display.views import Rows, figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(repr=False)
class Sweep(Rows):
    """A row for each run, with an "error" if it failed. `by_setting` has their seeds taken together."""

    by_setting: list[dict[str, Any]]
    fields: list[str]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each setting's KL, with a mark for each seed. With two fields, a line for each value of the second."""
        if len(self.fields) == 2:
            runs = {row["setting"]: row for row in self.rows}
            across, each = self.fields
            return plots.lines([runs[row["setting"]] | row for row in self.by_setting], across, each, ax)
        return plots.seeds(self.by_setting, self.rows, ax)

    def blocks(self) -> list[Block]:
        failures = [Note(f"{row['recipe']} failed: {row['error']}") for row in self.rows if row["error"]]
        if not self.by_setting:
            return [*failures]
        has_seeds, table = any(row["seed"] is not None for row in self.rows), []
        for row in self.by_setting:
            spread = row["kl_seed_sd"]
            seeds = "" if spread is None else (f"{spread:.4f}", f"{row['kl_min']:.4f} to {row['kl_max']:.4f}")
            table.append(
                {"Setting": row["setting"], "MB": f"{row['mb']:.1f}", "KL": figure(row, "kl", ".4f")}
                | ({"Runs": str(row["runs"]), "Spread between seeds": seeds or "none"} if has_seeds else {})
            )
        note = "Ranges of KL are 95% intervals over windows. compare() pairs the runs, which tells closer ones apart."
        note += " KL is the mean over seeds, and their spread is a standard deviation and a range." * has_seeds
        picture = Picture(
            self.plot, "KL for each setting", (7.5, 3.2 if len(self.fields) == 2 else 0.9 + 0.3 * len(table))
        )
        return [Table(table), picture, *failures, Note(note)]
