"""Task scores of several stages or recipes, each set against another on the same items."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.base.values import Row
from workbench.measure.outcomes import Change, Outcome, change
from workbench.measure.statistics import TOO_FEW, Interval, is_too_wide

_UNPAIRED = ["against", "change", "change_low", "change_high", "lost", "gained", "p_value", "verdict", "items_needed"]


class Entry(NamedTuple):
    """What one stage of one recipe scored. `label` tells it from the other entries."""

    label: str
    identity: Row
    outcomes: list[Outcome]


def tabulate(entries: list[Entry], in_sequence: bool) -> tuple[list[Row], list[Row], list[str]]:
    """A row for each task, metric and entry; a row for each of their items; and a sentence for each task.

    In sequence, each entry is set against the one before it, and otherwise against the first.
    """
    rows: list[Row] = []
    items: list[Row] = []
    sentences: dict[str, str] = {}
    for outcomes in zip(*(entry.outcomes for entry in entries), strict=True):
        changes: list[tuple[str, str, Change]] = []
        can_pair = all(each.kind != "corpus" for each in outcomes)
        for index, (entry, outcome) in enumerate(zip(entries, outcomes, strict=True)):
            names = {"task": outcome.task, "metric": outcome.metric, **entry.identity}
            row = names | outcome.interval().columns("value") | dict.fromkeys(_UNPAIRED)
            other = None if index == 0 or not can_pair else index - 1 if in_sequence else 0
            if other is not None:
                found = _change(outcomes[other], outcome)
                changes.append((entries[other].label, entry.label, found))
                row |= {"against": entries[other].label, "lost": found.lost, "gained": found.gained}
                row |= {"p_value": found.p_value, "verdict": found.verdict, "items_needed": found.needed}
                row |= found.interval.columns("change")
            rows.append(
                row | {"kind": outcome.kind, "items": len(outcome.items), "of": outcome.available} | outcome.facts
            )
            items += [names | item for item in _items(outcome, None if other is None else outcomes[other])]
        if in_sequence and len(changes) > 1:  # small steps can add up
            changes.append((entries[0].label, entries[-1].label, _change(outcomes[0], outcomes[-1])))
        if changes and not outcomes[0].facts.get("group"):  # among many parts, some would differ by chance
            sentences.setdefault(outcomes[0].task, _sentence(outcomes[0], changes, in_sequence))
    return rows, items, list(sentences.values())


def _change(before: Outcome, after: Outcome) -> Change:
    """Equal answers prove little, but equal likelihoods mean the same model."""
    found = change(before, after)
    is_identical = before.items == after.items and "loglikelihoods" in after.items[0]
    return found._replace(interval=Interval(0, 0, 0), verdict="identical", needed=None) if is_identical else found


def _items(outcome: Outcome, before: Outcome | None) -> Iterator[Row]:
    for index, item in enumerate(outcome.items):
        row = item | {"score": float(outcome.values[index]) if len(outcome.values) else None}
        if before and before.kind == outcome.kind == "share":
            flip = {-1: "lost", 0: None, 1: "gained"}[int(outcome.values[index] - before.values[index])]
            row |= {"answer_before": before.items[index]["answer"], "flip": flip}
        yield row


def spell_change(interval: Interval, kind: str) -> tuple[str, str, str]:
    """Points for a share, and per cent for a perplexity."""
    mean, low, high = (
        f"{100 * value:+.1f}" if kind == "share" else f"{value:+.1%}" if kind == "perplexity" else f"{value:+.3g}"
        for value in interval
    )
    return mean, low, high


def _sentence(outcome: Outcome, changes: list[tuple[str, str, Change]], in_sequence: bool) -> str:
    unit = " points" if outcome.kind == "share" else ""

    def spell(before: str, after: str, found: Change) -> str:
        mean, low, high = spell_change(found.interval, outcome.kind)
        is_vague = outcome.kind == "perplexity" and is_too_wide(1 + found.interval.low, 1 + found.interval.high)
        interval = f"{TOO_FEW} its size" if is_vague else f"95% interval {low} to {high}"
        return f"from {before} to {after}, {outcome.metric} changes by {mean}{unit} ({interval})"

    opening = f"{outcome.task}, {len(outcome.items):,} items:"
    real = [each for each in changes if each[2].verdict in ("worse", "better")]
    if in_sequence and len(real) > 1 and real[-1] is changes[-1]:
        real.pop()
    if real:
        found = "; ".join(f"{spell(*each)}, so {each[1]} is really {each[2].verdict}" for each in real)
        return f"{opening} {found}."
    unsure = [each for each in changes if each[2].verdict == TOO_FEW]
    if not unsure:
        return f"{opening} no change of over {'a point' if outcome.kind == 'share' else '1%'}."
    before, after, largest = max(reversed(unsure), key=lambda each: abs(each[2].interval.mean))
    assert largest.needed is not None
    size = spell_change(Interval(largest.resolved, 0, 0), outcome.kind)[0].lstrip("+")
    remedy = "" if largest.needed <= outcome.available else f" The task has {outcome.available:,}, so go by KL."
    return (
        f"{opening} {TOO_FEW}; {spell(before, after, largest)}. "
        f"About {largest.needed:,} items would show a change of {size}{unit}.{remedy}"
    )
