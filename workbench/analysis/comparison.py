"""Rank recipes, and say which differences are real."""

from collections.abc import Callable, Mapping

import numpy as np

from workbench.base.errors import UserError
from workbench.base.store import Arrays
from workbench.base.values import Row
from workbench.measure.statistics import difference

PREFERENCES = ("quality", "size", "speed")
_LIMITS = {
    "kl": "KL of at most {:g}",
    "perplexity": "perplexity of at most {:g}",
    "prefill_tok_s": "prefill of at least {:g} tokens/s",
    "decode_tok_s": "decode of at least {:g} tokens/s",
    "answer_kl": "answer KL of at most {:g}",
    "stopped": "a share of at least {:g} of answers that stop",
    "repetition": "repetition of at most {:g}",
}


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
            gap = difference(scores[name], scores[better], "kl")
            added[name] |= gap.columns("kl_gap") | {"gap_is_real": gap.excludes_zero}
    return [row | added[row["recipe"]] for row in rows]


def within_limits(
    rows: list[Row], limits: Mapping[str, float | None], left_out: dict[str, str], fits: Callable[[Row], bool]
) -> tuple[list[Row], list[str]]:
    """The rows that keep to every limit, and each limit in words. `left_out` gains the others, each with the reason."""
    phrases: list[str] = []
    for name, limit in limits.items():
        if limit is None:
            continue
        if any(row[name] is None for row in rows):
            raise UserError("There is no KL without the float model. Set `max_perplexity` instead.")
        sign, phrase = -1 if "at least" in _LIMITS[name] else 1, _LIMITS[name].format(limit)
        if not any(sign * row[name] <= sign * limit for row in rows):
            for closest in filter(fits, sorted(rows, key=lambda row: np.nan_to_num(sign * row[name], nan=np.inf))):
                raise UserError(
                    f"No candidate has {phrase}. The closest, {closest['recipe']}, has {closest[name]:.4g}. "
                    "Loosen a limit, or add a recipe."
                )
            return [], phrases
        for row in (row for row in rows if not sign * row[name] <= sign * limit):
            left_out[row["recipe"]] = f"It needs {phrase}, and has {row[name]:.4g}."
        rows = [row for row in rows if row["recipe"] not in left_out]
        phrases.append(phrase)
    return rows, phrases


def by_quality(plain: list[Row], tuned: list[Row]) -> list[Row]:
    """Best first, from two ranked lists. Fine-tunes meet only the best of the others, and by perplexity."""
    return ranked([*plain[:1], *tuned], by_perplexity=True) if tuned else plain


def recommend(finalists: list[Row], scores: Mapping[str, Arrays], limits: str, prefer: str) -> str:
    """The evidence for the first of the finalists, in words."""
    best, *others = finalists
    name, size = best["recipe"], f"{best['mb']:.1f} MB" if np.isfinite(best["mb"]) else None
    if prefer == "size":
        return f"{name} is the smallest{limits}: {size}."
    if prefer == "speed":
        claim = f"{name} decodes fastest{limits}: {best['decode_tok_s']:.0f} tokens/s on this machine."
        close = [row["recipe"] for row in others if row["decode_tok_s_high"] >= best["decode_tok_s_low"]]
        return claim + (f" Its lead over {', '.join(close)} is within noise." if close else "")

    by_perplexity = any(row["fine_tuned"] or row["kl"] is None for row in finalists)
    score, label, unit = ("nll", "perplexity", " nats") if by_perplexity else ("kl", "KL", "")
    claim = f"{name} keeps the most quality{limits}: {label} {_loss(best, by_perplexity):.3g}"
    claim += f" at {size}." if size else "."
    if not others:
        return f"{claim} It is the only candidate."
    second = others[0]["recipe"]
    gap = difference(scores[second], scores[name], score)
    evidence = f"The runner-up, {second}, has {gap.spell(unit=f'{unit} more')}"
    if gap.low == gap.high == 0:
        return f"{claim} {second} scores exactly the same."
    return f"{claim} {evidence}" + (
        ", so the lead is real." if gap.excludes_zero else ": too few samples to tell them apart."
    )
