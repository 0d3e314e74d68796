"""Rank recipes, and say which differences are real."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.measure.statistics import difference, kl_difference
from workbench.store import Arrays

Row = dict[str, Any]


def _loss(row: Row, by_perplexity: bool = False) -> float:
    """KL, unless there is no float model."""
    return float(
        np.nan_to_num(row["perplexity" if by_perplexity or row["kl"] is None else "kl"], nan=np.inf, posinf=np.inf)
    )


def ranked(rows: list[Row], by_perplexity: bool = False) -> list[Row]:
    """Best first. A recipe that gave NaN comes last."""
    return sorted(rows, key=lambda row: (_loss(row, by_perplexity), row["mb"]))


def compare(rows: list[Row], scores: Mapping[str, Arrays]) -> list[Row]:
    """Add to each row its paired gap to the next better recipe, and whether it is on the Pareto front."""
    order = ranked(rows)
    added: dict[str, Row] = {}
    for rank, row in enumerate(order):
        name, better = row["recipe"], order[rank - 1]["recipe"] if rank else None
        beaten = any(o["mb"] <= row["mb"] and (_loss(o), o["mb"]) != (_loss(row), row["mb"]) for o in order[:rank])
        added[name] = {"rank": rank + 1, "pareto": bool(np.isfinite(_loss(row))) and not beaten, "next_better": better}
        added[name] |= dict.fromkeys(["kl_gap", "kl_gap_low", "kl_gap_high", "gap_is_real"])
        if better is not None and row["kl"] is None:
            added[name]["gap_is_real"] = difference(scores[name], scores[better], "nll").excludes_zero
        elif better is not None:
            gap = kl_difference(scores[name], scores[better])
            added[name] |= gap.columns("kl_gap") | {"gap_is_real": gap.excludes_zero}
    return [row | added[row["recipe"]] for row in rows]


def recommend(candidates: list[Row], scores: Mapping[str, Arrays], limits: str) -> tuple[str, str]:
    """The candidate with the least KL, and the evidence for it in words. Among fine-tunes, perplexity decides."""
    by_perplexity = any(row["fine_tuned"] or row["kl"] is None for row in candidates)
    best, *others = ranked(candidates, by_perplexity)
    name = best["recipe"]
    score, label, unit = ("nll", "perplexity", " nats") if by_perplexity else ("kl", "KL", "")
    claim = f"{name} keeps the most quality{limits}: {label} {_loss(best, by_perplexity):.3g} at {best['mb']:.1f} MB."
    if not others:
        return name, f"{claim} It is the only candidate."
    second = others[0]["recipe"]
    gap = difference(scores[second], scores[name], score)
    evidence = f"The runner-up, {second}, has {gap.mean:.3g}{unit} more (95% interval {gap.low:.3g} to {gap.high:.3g})"
    if gap.low == gap.high == 0:
        return name, f"{claim} {second} scores exactly the same."
    return name, f"{claim} {evidence}" + (
        ", so the lead is real." if gap.excludes_zero else ": too few samples to tell them apart."
    )
