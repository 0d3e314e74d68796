"""The views of a profile, and of two side by side."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.base.errors import UserError
from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Facts, Lead, Note, Picture, Table, Words, inline
from workbench.display.views import Rows, figure, frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_LISTED_OPERATORS = 8


@dataclass(repr=False)
class Profile(Rows):
    events: list[Row]  # milliseconds by phase, layer and operator

    @property
    def _why_no_events(self) -> str:
        why = "The runner wrote no ETDump" if self.rows[0]["on_phone"] else "This runtime writes no trace"
        return f"{why}, so there are no times by operator."

    def by(self, *columns: str) -> DataFrame:
        """Milliseconds in prefill and per decoded token, by any of "operator", "layer" and "delegated"."""
        if not self.events:
            raise UserError(f"{self._why_no_events} Build ExecuTorch's llama_main with EXECUTORCH_ENABLE_EVENT_TRACER.")
        table = frame(self.events).pivot_table("ms", list(columns), "phase", aggfunc="sum", fill_value=0.0, sort=False)
        return table.add_suffix("_ms").rename_axis(columns=None)

    def plot(self, ax: Axes | None = None, phase: str = "decode") -> Axes:
        """Time by layer, delegated against CPU."""
        return plots.layers([event for event in self.events if event["phase"] == phase], phase, ax)

    def compare(self, before: Profile) -> ProfileChange:
        """This profile against an earlier one, operator by operator."""
        sides = {"before": before, "after": self}
        for name in ("prompt_tokens", "new_tokens"):
            if before.rows[0][name] != self.rows[0][name]:
                raise UserError(f"The two profiles differ in `{name}`. Profile both with the same.")
        times: dict[tuple[str, str, bool], Row] = defaultdict(lambda: {"before_ms": 0.0, "after_ms": 0.0})
        for side, profile in sides.items():
            for event in profile.events:
                times[event["phase"], event["operator"], event["delegated"]][f"{side}_ms"] += event["ms"]
        rows = [
            {"phase": phase, "operator": operator, "delegated": delegated, **ms}
            | {"change_ms": ms["after_ms"] - ms["before_ms"]}
            for (phase, operator, delegated), ms in times.items()
        ]
        return ProfileChange(sorted(rows, key=lambda row: -abs(row["change_ms"])), before.rows[0], self.rows[0])

    def summary(self) -> Words:
        """Its speed, in a sentence."""
        (row,) = self.rows
        return Words(
            f"The exported file reads a prompt at {row['prefill_tok_s']:.0f} tokens a second, and writes "
            f"{row['decode_tok_s']:.0f} tokens a second, in {row['peak_mb']:.0f} MB of memory, on {row['host']}."
        )

    def blocks(self) -> list[Block]:
        (row,) = self.rows
        facts = {
            "Prefill": inline(figure(row, "prefill_tok_s", ".0f"), " tokens/s"),
            "Decode": inline(figure(row, "decode_tok_s", ".0f" if row["decode_tok_s"] >= 100 else ".3g"), " tokens/s"),
            "First token": inline(figure(row, "first_token_ms", ".0f"), " ms"),
        }
        facts |= {} if row["load_s"] is None else {"Load": f"{row['load_s']:.2f} s"}
        facts |= {} if row["peak_mb"] is None else {"Peak memory": f"{row['peak_mb']:.0f} MB"}
        note = (
            f"{row['model']}, {row['recipe']}: {row['runtime']} on {_machine(row)}"
            f"{'' if row['on_phone'] else ', which is not a phone'}. {row['rounds']} rounds of {row['prompt_tokens']} "
            f"prompt and {row['new_tokens']} new tokens, with 95% intervals, measured {row['measured']}. "
        )
        if not self.events:
            return [Facts(facts), Note(note + self._why_no_events)]
        note += (
            "Peak memory is the runner's. Shares come from the last round's ETDump."
            if row["on_phone"]
            else "Peak memory is what the program adds to its process. Shares come from a separate run under ETDump."
        )
        totals = {phase: sum(e["ms"] for e in self.events if e["phase"] == phase) for phase in ("prefill", "decode")}
        shares: dict[tuple[str, bool], dict[str, float]] = defaultdict(lambda: dict.fromkeys(totals, 0.0))
        for event in self.events:
            shares[event["operator"], event["delegated"]][event["phase"]] += event["ms"] / totals[event["phase"]]
        delegated = {phase: sum(share[phase] for key, share in shares.items() if key[1]) for phase in totals}
        facts["Delegated"] = f"{delegated['prefill']:.0%} of prefill time and {delegated['decode']:.0%} of decode time"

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
        return [Facts(facts), Table(table, left=2), Picture(self.plot, "Decode time by layer", (7.5, 2.8)), Note(note)]


@dataclass(repr=False)
class ProfileChange(Rows):
    """A row for each phase and operator, the largest change first. `before` and `after` are the profiles' own rows."""

    before: Row
    after: Row

    def plot(self, ax: Axes | None = None, phase: str = "decode") -> Axes:
        """The operators that changed most, before and after."""
        return plots.operators([row for row in self.rows if row["phase"] == phase][:_LISTED_OPERATORS], phase, ax)

    def blocks(self) -> list[Block]:
        before, after, sentences, table = self.before, self.after, [], []
        for phase in ("prefill", "decode"):
            sentences.append(speed_change(before, after, phase))
            table += [
                {"Phase": phase, "Operator": row["operator"], "Runs in": "delegate" if row["delegated"] else "CPU"}
                | {"Before, ms": f"{row['before_ms']:.2f}", "After, ms": f"{row['after_ms']:.2f}"}
                | {"Change": f"{row['change_ms']:+.2f}"}
                for row in [row for row in self.rows if row["phase"] == phase][: _LISTED_OPERATORS // 2 + 1]
            ]
        sides = (f"{row['recipe']} on {_machine(row)}" for row in (before, after))
        note = (
            "Before: {}. After: {}. Operator times are from one run under ETDump, for the prompt and per decoded token."
        )
        if not self.rows:
            return [Lead(" ".join(sentences))]
        picture = Picture(self.plot, "Decode time by operator", (7.5, 3))
        return [Lead(" ".join(sentences)), Table(table, left=3), picture, Note(note.format(*sides))]


def _machine(row: Row) -> str:
    return row["host"] + (f" with {row['threads']} threads" if row["threads"] else "")


def speed_change(before: Row, after: Row, phase: str) -> str:
    name = f"{phase}_tok_s"
    overlap = after[f"{name}_low"] <= before[f"{name}_high"] and before[f"{name}_low"] <= after[f"{name}_high"]
    first, second = (inline(figure(row, name, ".0f" if row[name] >= 100 else ".3g")) for row in (before, after))
    has_intervals = any(row[f"{name}_low"] < row[f"{name}_high"] for row in (before, after))
    ratio = "within noise" if overlap and has_intervals else f"{after[name] / before[name]:.2f}x"
    return f"{phase.capitalize()} goes from {first} to {second} tokens/s: {ratio}."
