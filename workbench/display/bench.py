"""The view of a benchmark matrix."""

from collections import Counter
from dataclasses import dataclass

from workbench.display.blocks import Block, Lead, Note, Table
from workbench.display.views import Rows, figure


@dataclass(repr=False)
class Bench(Rows):
    """A row's "status" is "ok", "new" (not in the baseline), "regressed" or "failed"."""

    unmatched: list[str]  # the baseline's rows that nothing was set against

    @property
    def passed(self) -> bool:
        """A baseline that matches no row has checked nothing, and does not pass."""
        statuses = {row["status"] for row in self.rows}
        return "ok" in statuses and statuses <= {"ok", "new"}

    def blocks(self) -> list[Block]:
        counts = Counter(row["status"] for row in self.rows)
        lead = f"{'Passed' if self.passed else 'Failed'}: {', '.join(f'{n} {status}' for status, n in counts.items())}."
        if set(counts) == {"new"}:
            lead += " The baseline has none of these models, recipes, targets and lengths, so nothing was checked."
        elif self.unmatched:
            lead += f" In the baseline, and not checked: {'; '.join(self.unmatched)}."
        table = [
            {name.capitalize(): row[name] for name in ("model", "recipe", "target", "status")}
            | {"Context": str(row["context"] or ""), "Prefill": str(row["prefill"] or "")}
            | {"MB": f"{row['mb']:.1f}" if "mb" in row else "", "KL": figure(row, "kl", ".4f")}
            | {f"{phase.capitalize()} tok/s": figure(row, f"{phase}_tok_s", ".0f") for phase in ("prefill", "decode")}
            for row in self.rows
        ]
        details = [Note(f"{r['model']}, {r['recipe']}, {r['target']}: {r['detail']}") for r in self.rows if r["detail"]]
        first = next((row for row in self.rows if row["status"] != "failed"), self.rows[0])
        host = first["host"] + ("" if first.get("on_phone") else ", which is not a phone")
        method = Note(f"The exported programs, on {host}. Ranges are 95% intervals.")
        return [Lead(lead), Table(table, left=4), *details, method]
