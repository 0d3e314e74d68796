"""Does a quantized model still write as the float model does? Rows with intervals, a verdict, and the worst pairs."""

import numpy as np

from workbench.base.values import Row
from workbench.checks.diagnosis.findings import position_row, position_runs
from workbench.display.answers import Answers
from workbench.evaluate.answers import Interview, Written
from workbench.evaluate.engines import Engine
from workbench.measure.outcomes import Outcome, change
from workbench.measure.requests import Request
from workbench.measure.statistics import LARGE_KL, Interval, mean_interval

_LONG_WINDOWS, _SCORED_IN_A_RUN = 3, 48
_SHARES = ("stopped", "identical", "exact", "contains")
# What is compared with the float model, and how to say that it got worse. Length is neither good nor bad.
_LOSSES = {
    "stopped": "stops by itself less often",
    "repetition": "repeats itself more",
    "exact": "gives the expected answer less often",
    "contains": "includes the expected answer less often",
    "answer_tokens": None,
}


def _outcome(name: str, written: Written) -> Outcome | None:
    values = written.scores[name][~np.isnan(written.scores[name])] if name != "answer_kl" else written.scores[name]
    kind = "share" if name in _SHARES else "mean"
    return Outcome("", name, kind, values, [], len(values), name != "repetition") if len(values) > 1 else None  # type: ignore[arg-type]


def summarize(written: Written, of_float: Written) -> Row:
    """Each figure with its interval, its paired change from the float model, and the "losses" that are real."""
    row, losses = Row(), []
    for name in written.scores:
        outcome, before = _outcome(name, written), _outcome(name, of_float)
        most = 1 if name in (*_SHARES, "repetition") else np.inf
        row |= outcome.interval().clipped(0, most).columns(name) if outcome else _missing(name)
        if name in _LOSSES and outcome and before and written is not of_float:
            found = change(before, outcome)
            row |= found.interval.columns(f"{name}_change")
            losses += [_LOSSES[name]] if found.verdict == "worse" and _LOSSES[name] else []
        elif name in _LOSSES:
            row |= _missing(f"{name}_change")
    if not mean_interval(written.scores["answer_kl"]).low <= LARGE_KL:
        losses.append("is far from the float model's predictions")
    return row | {"flagged": bool(losses), "losses": "; ".join(map(str, losses)) or None}


def _missing(name: str) -> Row:
    return dict.fromkeys(Interval(0, 0, 0).columns(name))


def _pairs(interview: Interview, label: Row, written: Written, of_float: Written) -> list[Row]:
    """Worst first: by what it loses in stopping, repetition and the expected answer, and then by KL."""
    ours, theirs, rows = written.scores, of_float.scores, []
    lost = sum(np.nan_to_num(theirs[name] - ours[name]) / 2 for name in ("stopped", "contains"))
    lost = np.maximum(lost + ours["repetition"] - theirs["repetition"], 0) + ours["answer_kl"] / 10
    for index in np.argsort(-np.nan_to_num(lost, nan=np.inf), kind="stable"):
        question = interview.questions[index]
        scores = {name: None if np.isnan(each[index]) else float(each[index]) for name, each in ours.items()}
        rows.append(
            label
            | {"prompt": question.text, "expected": " or ".join(question.expected) or None}
            | {"float_answer": of_float.texts[index], "answer": written.texts[index]}
            | {"float_stopped": float(theirs["stopped"][index])}
            | scores
        )
    return rows


def _by_position(interview: Interview, engine: Engine) -> list[Row]:
    """Only the end of each run is scored, since a program needs a call for each token that is."""
    evaluator = interview.evaluator
    windows = evaluator.texts.long_evaluation(_LONG_WINDOWS, min(engine.context, interview.context)).tokens
    runs = [run[-_SCORED_IN_A_RUN:] for run in position_runs(windows.shape[1])]
    requests = [
        Request(tokens[: run.start + 1], tokens[run.start + 1 : run.stop + 1])
        for tokens in np.pad(windows, ((0, 0), (0, 1))).tolist()  # a continuation's last token is not read
        for run in runs
    ]
    kl = engine.divergences(requests, evaluator.stage(None, "float")).reshape(len(windows), len(runs))
    return list(map(position_row, runs, kl.T))


def compare_answers(
    interview: Interview, engines: dict[tuple[str, str], Engine], by: str, along: Engine | None = None
) -> Answers:
    """`engines` go by recipe and stage, and the first is the float model's. `along` also gets its KL by position."""
    written = {label: interview.ask(engine) for label, engine in engines.items()}
    of_float, rows, pairs = next(iter(written.values())), [], []
    for (recipe, stage), each in written.items():
        label = {"recipe": recipe, "stage": stage}
        rows.append(label | summarize(each, of_float) | {"prompts": len(interview.prompts)})
        pairs += [] if each is of_float else _pairs(interview, label, each, of_float)
    positions = _by_position(interview, along) if along else []
    method = f"{len(interview.prompts)} prompts from {interview.name}, answered greedily in up to "
    return Answers(rows, pairs, positions, by, [f"{method}{interview.max_tokens} tokens.", *interview.notes])
