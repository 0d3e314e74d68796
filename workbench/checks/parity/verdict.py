"""Follow KL from stage to stage, and name the stage that lost the quality."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from workbench.base.store import Arrays
from workbench.measure.statistics import TOO_FEW, Interval, difference

# Later stages reorder float sums, which flips some int8 roundings. A change below this is that noise.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.05, 1e-5
_LOSS_TOLERANCE = 0.01  # nats per token, which is 1% of perplexity
_SUSPECTS = {
    "convert": "the converted tensors do not match the prepared model",
    "device": "the exported file does not match the converted model",
}


class Verdict(NamedTuple):
    blamed: str | None  # the stage that lost the quality, or "tokenizer", or None when none was lost
    sentence: str


def stage_changes(scores: Mapping[str, Arrays], score: str = "kl") -> dict[str, Interval]:
    """What each stage adds to the one before it."""
    return {later: difference(scores[later], scores[earlier], score) for earlier, later in pairwise(scores)}


def judge(
    scores: Mapping[str, Arrays],
    device_failed: bool = False,
    is_tuned: bool = False,
    is_static: bool = False,
    may_improve: bool = False,
) -> Verdict:
    """By KL, or by the loss where the float model is missing or is not what the stages aim at.

    Static ranges are applied at convert, so there that stage is part of quantization, and no sign of a fault.
    Nor is a lower KL on the device, if the runtime `may_improve` on convert by rounding less.
    """
    suspects = _SUSPECTS | (
        {"convert": "the static activation ranges are too coarse or too narrow"} if is_static else {}
    )
    by_loss = is_tuned or "float" not in scores
    changes = stage_changes(scores, "nll" if by_loss else "kl")
    for stage, change in changes.items():
        if not math.isfinite(change.mean):
            return Verdict(stage, f"Quality was lost at the {stage} stage, which gives NaN or infinite logits.")
    if device_failed:
        return Verdict("device", "The device stage is at fault: the exported file does not run.")

    if by_loss:
        return _judge_by_loss(changes, suspects)

    cost = changes.pop("prepare")
    whole = cost.mean + (max(changes["convert"].mean, 0) if is_static else 0)
    tolerance = max(RELATIVE_TOLERANCE * whole, ABSOLUTE_TOLERANCE)
    improved = ""
    if may_improve and "device" in changes and changes["device"].high <= tolerance < -changes["device"].low:
        improved = f" The runtime rounds activations less, and changes it by {_spell(changes.pop('device'))}."
    large = {stage: change for stage, change in changes.items() if abs(change.mean) > tolerance}
    # Damage can hit a few windows so hard that the interval spans zero. Doubling the KL is never noise.
    real = [stage for stage, change in large.items() if change.excludes_zero or change.mean > cost.mean]
    if real:
        stage = max(real, key=lambda name: abs(large[name].mean))
        opening = "Quality was lost" if large[stage].mean > 0 else "The model changed"
        return Verdict(
            stage,
            f"{opening} at the {stage} stage: {suspects[stage]}. It changes KL by {_spell(large[stage])}, "
            f"where {'rounding the weights' if is_static else 'quantization itself'} costs {cost.mean:.3g}.",
        )

    later, unchecked = " and ".join(changes), improved if "device" in scores else " The device stage did not run."
    unsure = _unsure(changes, tolerance, f"{RELATIVE_TOLERANCE:.0%}")
    if cost.mean <= ABSOLUTE_TOLERANCE and not unsure:
        return Verdict(None, f"No quality was lost: prepare, {later} match the float model.{unchecked}")
    rest = unsure or f"{later} {'keep' if len(changes) > 1 else 'keeps'} it within {RELATIVE_TOLERANCE:.0%}"
    return Verdict(
        "prepare",
        f"Quality went to quantization itself: the prepare stage has KL {cost.mean:.3g}, and {rest}.{unchecked}",
    )


def _unsure(changes: Mapping[str, Interval], tolerance: float, in_words: str) -> str | None:
    """A stage keeps a figure only if the whole interval of its change is within the tolerance."""
    for stage, change in changes.items():
        if not -tolerance <= change.low <= change.high <= tolerance:
            return (
                f"the {stage} stage changes it by {_spell(change)}. The windows are {TOO_FEW} whether that stays "
                f"within {in_words}, so score more of them"
            )
    return None


def _judge_by_loss(changes: dict[str, Interval], suspects: dict[str, str]) -> Verdict:
    tuning = changes.pop("prepare", None)
    for stage, change in changes.items():
        if abs(change.mean) > _LOSS_TOLERANCE and (change.excludes_zero or change.mean > 1):
            found = f"The model changed at the {stage} stage: {suspects[stage]}."
            return Verdict(stage, f"{found} Its loss per token changes by {_spell(change)}.")
    kept = f"Perplexity stays within {_LOSS_TOLERANCE:.0%} at {' and '.join(changes)}."
    if unsure := _unsure(changes, _LOSS_TOLERANCE, f"{_LOSS_TOLERANCE:.0%} of perplexity"):
        kept = f"As for the loss per token, {unsure}."
    if tuning is None:
        return Verdict(None, f"{kept} There is no float model, so what quantization itself cost is unknown.")
    opening = f"Against the float model, the fine-tuned one changes the loss per token by {_spell(tuning)}."
    return Verdict("prepare" if tuning.low > 0 else None, f"{opening} {kept}")


def with_text(by_logits: Verdict, tokenizer_fault: str | None, runner_fault: str | None) -> Verdict:
    """Right logits are no use to an app that gets the wrong text."""
    if not (fault := tokenizer_fault or runner_fault):
        return by_logits
    blamed, culprit = ("tokenizer", "The tokenizer") if tokenizer_fault else ("device", "The device stage")
    if by_logits.blamed in _SUSPECTS:
        return Verdict(by_logits.blamed, f"{by_logits.sentence} {fault}")
    return Verdict(blamed, f"{culprit} is at fault: an app would get the wrong text. {fault} Export it again.")


def _spell(change: Interval) -> str:
    return change.spell("+.3g")
