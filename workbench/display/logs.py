"""The view of runner logs."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from workbench.base.values import Row
from workbench.display import plots
from workbench.display.blocks import Block, Lead, Note, Picture, Table
from workbench.display.profile import speed_change
from workbench.display.views import Rows, figure
from workbench.measure.statistics import Interval, mean_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PHASES = ("prefill", "decode")
_RUNS_SHOWN = 100  # of each log
_COLUMNS = {
    "Prefill tok/s": ("prefill_tok_s", ".2f"),
    "Decode tok/s": ("decode_tok_s", ".2f"),
    "First token, ms": ("first_token_ms", ".0f"),
    "Load, s": ("load_s", ".2f"),
    "Peak MB": ("peak_mb", ".0f"),
}


class Logs(Rows):
    """A row for each run, in order."""

    @property
    def by_log(self) -> list[Row]:
        """Each log's mean rates. One run has no interval, so its ends are the rate itself."""
        found = []
        for log in dict.fromkeys(row["log"] for row in self.rows):
            means: Row = {"log": log}
            for name in (f"{phase}_tok_s" for phase in _PHASES):
                if rates := [row[name] for row in self.rows if row["log"] == log and row[name]]:
                    interval = mean_interval(np.array(rates)) if rates[1:] else Interval(*rates * 3)
                    means |= interval.clipped(0).columns(name)
            found.append(means)
        return found

    def plot(self, ax: Axes | None = None, phase: str = "decode") -> Axes:
        """Each log's rate."""
        return plots.rates(self.by_log, phase, ax)

    def blocks(self) -> list[Block]:
        shown = [row for row in self.rows if row["run"] <= _RUNS_SHOWN]
        table = [
            {"Log": row["log"], "Run": str(row["run"]), "Tokens": f"{row['prompt_tokens']} + {row['new_tokens']}"}
            | {label: "" if row[name] is None else format(row[name], spec) for label, (name, spec) in _COLUMNS.items()}
            for row in shown
        ]
        logs = self.by_log
        phases = [phase for phase in _PHASES if logs[1:] and all(f"{phase}_tok_s" in log for log in logs)]
        change = " ".join(speed_change(logs[0], logs[-1], phase) for phase in phases)
        size = (7.5, 0.8 + 0.35 * len(logs))
        note = "As the runner reported them. Peak memory is its largest logged RSS. A single run has no interval."
        if len({row["prompt_tokens"] for row in self.rows}) > 1:
            note += " The prompts differ in length, which changes both rates."
        return [
            *([Lead(f"From {logs[0]['log']} to {logs[-1]['log']}: {change}")] if change else []),
            Table(table),
            *(self._summary(logs) if len(shown) < len(self.rows) else []),
            *(Picture(partial(self.plot, phase=phase), f"The {phase} rate of each log", size) for phase in phases),
            *(Note(f"{row['log']}, run {row['run']}: {row['flags']}") for row in shown if row["flags"]),
            Note(note),
        ]

    def _summary(self, logs: list[Row]) -> list[Block]:
        runs, flagged = (Counter(row["log"] for row in self.rows if row[name]) for name in ("run", "flags"))
        table = [
            {"Log": log["log"], "Runs": f"{runs[log['log']]:,}", "With an impossible time": f"{flagged[log['log']]:,}"}
            | {f"Mean {phase} tok/s": figure(log, f"{phase}_tok_s", ".2f") for phase in _PHASES}
            for log in logs
        ]
        return [Note(f"Those are each log's first {_RUNS_SHOWN} runs. `.rows` and --json have them all."), Table(table)]
