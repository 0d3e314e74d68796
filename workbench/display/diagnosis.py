"""The view of a diagnosis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from workbench.base.errors import unknown
from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Heading, Lead, Marked, Note, Picture, Table, visible
from workbench.display.views import Rows, figure
from workbench.recipes.recipe import Recipe

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_LAYERS = 6
_HEAT_MAPS = {
    "kl": "KL of the layer alone",
    "kl_weights": "KL of its weights",
    "kl_activations": "KL of its activations",
    "error": "Relative error of its output",
    "input_error": "Relative error of its input",
    "outlier_ratio": "Largest channel over median",
}


@dataclass(repr=False)
class Diagnosis(Rows):
    """A row for each layer, faults first and then by cost. The other lists are rows too."""

    verdict: str
    by_block: list[Row]
    by_position: list[Row]
    worst_tokens: list[Row]
    generations: list[Row]
    suggestion: Recipe | None
    advice: str
    stages: tuple[str, str]  # the earlier one first
    method: str

    def plot(self, ax: Axes | None = None, column: str = "kl") -> Axes:
        """A heat map of blocks against projections, or "blocks" or "positions" for the error along those."""
        if column == "blocks":
            return plots.drift(self.by_block, ax)
        if column == "positions":
            return plots.positions(self.by_position, ax)
        if column not in _HEAT_MAPS:
            raise unknown("column", column, [*_HEAT_MAPS, "blocks", "positions"])
        return plots.heat_map(self.rows, column, _HEAT_MAPS[column], ax)

    def _picture(self, column: str, description: str | None = None) -> Picture:
        return Picture(partial(self.plot, column=column), description or _HEAT_MAPS[column], (7.5, 2.3))

    def blocks(self) -> list[Block]:
        before, after = (stage.capitalize() for stage in self.stages)
        layers = [
            {"Layer": (row["layer"].removeprefix("model."), row["weights"] + ", looks faulty" * row["faulty"])}
            | {"KL alone": figure(row, "kl", ".3g")}
            | {"From": "a run" if row["measured"] else "gradients", "Share": f"{row['share']:.0%}"}
            | {"Weights": f"{row['kl_weights']:.2g}", "Activations": f"{row['kl_activations']:.2g}"}
            | {"Error": f"{row['error']:.1%}", "Outlier": _outlier(row)}
            for row in self.rows[:_LISTED_LAYERS]
        ]
        has_activations = any(row["kl_activations"] for row in self.rows)
        maps = ["kl_weights", "kl_activations", "outlier_ratio"] if has_activations else ["kl"]
        tokens = [
            {"Text, with the next token marked": Marked(visible(row["context"]), visible(row["next"]), "")}
            | {f"{before} expects": visible(row["expected"]), f"{after} expects": visible(row["predicted"])}
            | {"Position": str(row["position"]), "KL": f"{row['kl']:.3g}"}
            for row in self.worst_tokens
        ]
        generations = [
            {"Prompt": visible(row["prompt"]), before: _side(row, "before"), after: _side(row, "after")}
            for row in self.generations
        ]
        written: list[Block] = [Heading("Greedy text, with the first difference marked"), Table(generations, left=3)]
        suggestion = (
            [Note("That recipe is .suggestion. On the command line, --suggest FILE saves it.")]
            if self.suggestion
            else []
        )
        return [
            Lead(self.verdict),
            Table(layers),
            *map(self._picture, maps),
            Heading("Along the model and along the text"),
            self._picture("blocks", "Error after each block"),
            self._picture("positions", "KL by position"),
            Table(tokens, left=3),
            *(written if generations else []),
            Note(self.method),
            Lead(self.advice),
            *suggestion,
        ]


def _outlier(row: Row) -> str | tuple[str, str]:
    return "" if row["outlier_ratio"] is None else (f"{row['outlier_ratio']:.0f}x", f"channel {row['outlier_channel']}")


def _side(row: Row, side: str) -> Marked:
    shared, first, rest = map(visible, row[side])
    return Marked(shared, first or ("" if row["diverges_at"] is None else "(ends)"), rest)
