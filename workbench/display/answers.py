"""The views of what models write: a comparison over many prompts, and one prompt's answers side by side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.base.errors import UserError
from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Heading, Lead, Marked, Note, Passages, Picture, Table, View
from workbench.display.views import Rows, figure
from workbench.measure.requests import split_at_difference

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_PAIRS, _LONGEST_PROMPT = 3, 400
_COLUMNS = {
    "Answer KL": ("answer_kl", ".3f"),
    "Stops by itself": ("stopped", ".0%"),
    "Repetition": ("repetition", ".1%"),
    "Tokens": ("answer_tokens", ".0f"),
    "Same answer": ("identical", ".0%"),
    "First different token": ("departs_at", ".0f"),
    "Equals expected": ("exact", ".0%"),
    "Contains expected": ("contains", ".0%"),
}
_CHANGES = {title: (f"{name}_change", f"+{spec}") for title, (name, spec) in _COLUMNS.items()}
_MEANINGS = (
    "Answer KL is how far the predictions are from the float model's, along the float model's own answers. "
    "Repetition is the share of an answer's runs of four tokens that have come before in it. "
    "Columns on the expected answer count only the prompts that have one. "
    "Ranges are 95% intervals over prompts. Where one is wide, it takes more prompts to rule a loss out."
)


def _beside_each_other(prompt: str, answers: dict[str, str], are_cut: list[bool]) -> Passages:
    """The first answer is the float model's. Each of the others is marked where it departs from that."""
    first, *others = answers.values()
    pieces = [(first, "", ""), *(split_at_difference(first, each)[1] for each in others)]
    cells = [Marked(a, b, c + " […]" * is_cut) for (a, b, c), is_cut in zip(pieces, are_cut, strict=True)]
    shown = prompt if len(prompt) <= _LONGEST_PROMPT else f"{prompt[:_LONGEST_PROMPT]} […]"
    return Passages(shown, dict(zip(answers, cells, strict=True)))


@dataclass(repr=False)
class Answers(Rows):
    """A row for the float model, and one for each recipe or stage. `pairs` has every answer, each row's worst first."""

    pairs: list[Row]
    by_position: list[Row]
    by: str
    notes: list[str]

    def plot(self, ax: Axes | None = None) -> Axes:
        """KL by position in the context, on the study's evaluation text."""
        if not self.by_position:
            raise UserError("Only one result's answers have KL by position. Call `answers` on a result.")
        return plots.positions(self.by_position, ax)

    def merged_into(self, rows: list[Row]) -> list[Row]:
        """Rows of the same recipes or stages, with these columns added."""
        own = {row[self.by]: row for row in self.rows}
        return [
            row | {name: each for name, each in own.get(row[self.by], {}).items() if name not in row} for row in rows
        ]

    def _title(self, row: Row) -> str:
        return str(row["recipe"] if self.by == "recipe" else f"{row['recipe']} ({row['stage']})")

    @property
    def verdict(self) -> str:
        flagged = [
            f"{self._title(row)} {row['losses'].replace('; ', ', and ')}." for row in self.rows if row["flagged"]
        ]
        if passed := [self._title(row) for row in self.rows[1:] if not row["flagged"]]:
            flagged.append(
                f"These {self.rows[0]['prompts']} prompts show no loss beyond the intervals in: {'; '.join(passed)}."
            )
        return " ".join(flagged) or "There is only the float model."

    def _table(self, rows: list[Row], columns: dict[str, tuple[str, str]]) -> Table:
        known = {title: each for title, each in columns.items() if any(row.get(each[0]) is not None for row in rows)}
        return Table(
            [
                {self.by.capitalize(): row[self.by]} | {title: figure(row, *each) for title, each in known.items()}
                for row in rows
            ]
        )

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Lead(self.verdict), self._table(self.rows, _COLUMNS)]
        if others := self.rows[1:]:
            blocks += [Heading("Change from the float model, prompt by prompt"), self._table(others, _CHANGES)]
        for row in others if self.by == "recipe" else others[-1:]:
            own = [each for each in self.pairs if each[self.by] == row[self.by]]
            worst = own[: _SHOWN_PAIRS if self.by == "stage" or len(others) == 1 else 1]
            blocks.append(Heading(f"The worst answer{'s' * (len(worst) > 1)} of {self._title(row)}"))
            for pair in worst:
                answers = {"Float": pair["float_answer"], f"{self._title(row)} ": pair["answer"]}
                blocks.append(
                    _beside_each_other(pair["prompt"], answers, [not pair["float_stopped"], not pair["stopped"]])
                )
        if self.by_position:
            blocks.append(Picture(self.plot, "KL by position in the context", (7.5, 2.3)))
            blocks.append(
                Note("KL by position is on the study's evaluation text. It should not grow along the context.")
            )
        marks = "The first word that differs from the float model's is marked, and […] shows where a text was cut off."
        return [*blocks, Note(" ".join([*self.notes, _MEANINGS, marks]))]


@dataclass(repr=False)
class SideBySide(View):
    prompt: str
    answers: dict[str, str]  # the float model's first

    def blocks(self) -> list[Block]:
        are_cut = [getattr(each, "reason", None) != "end_token" for each in self.answers.values()]
        return [_beside_each_other(self.prompt, self.answers, are_cut)]
