"""Score float, prepare, convert and device on the same tokens, and say which stage is at fault."""

from workbench.base.errors import NativeError
from workbench.base.store import Arrays
from workbench.checks.parity.text import check_text
from workbench.checks.parity.verdict import judge, stage_changes, with_text
from workbench.display.views import Parity
from workbench.evaluate.evaluator import Evaluator
from workbench.quantize.model import Quantized
from workbench.runtimes.launch import Runtime


def check_parity(
    evaluator: Evaluator, model: Quantized, shipped: tuple[Runtime, float] | str, context: int, tokens: int | None
) -> Parity:
    """`shipped` is the export with its size in MB, or why none can run here."""
    (runtime, mb), plan, failed = (None, None) if isinstance(shipped, str) else shipped, model.plan, False
    unavailable = runtime.missing() if runtime else str(shipped)
    if runtime and not unavailable:
        tokens = tokens or runtime.usual_tokens
    extent = evaluator.extent(context, tokens)

    evaluator.check_resources([model])
    on_device, text = None, {}
    if runtime and not unavailable:
        with runtime.started() as ready:  # first, so that it starts up during this process's imports
            try:
                on_device = evaluator.device_scores(model, ready, tokens)
            except NativeError as error:
                unavailable, failed = str(error), True
            text = check_text(model, ready, not failed)
    elif runtime:
        text = check_text(model, runtime, False)
    scores = {stage: _first_tokens(evaluator.scores(model, stage), *extent) for stage in evaluator.stages}
    rows = [evaluator.row(model, stage, scores[stage]) for stage in scores]
    if runtime and on_device:
        scores["device"], about = on_device, runtime.describe() | {"caveat": runtime.target.caveat(plan)}
        rows.append(evaluator.row(model, "device", on_device, mb) | about)
    if unavailable:
        rows.append(dict.fromkeys(rows[0]) | {"recipe": model.name, "stage": "device", "unavailable": unavailable})
    rows[-1] |= text

    may_improve = bool(runtime and runtime.target.rounds_fewer_activations(plan))
    verdict = judge(scores, failed, plan.is_tuned, bool(plan.static), may_improve)
    if verdict.blamed == "device" and runtime and "architecture" not in runtime.manifest:
        doubt = "This export does not record its config.json, so an edit of the model's since then looks the same."
        verdict = verdict._replace(sentence=f"{verdict.sentence} {doubt}")
    verdict = with_text(verdict, text.get("tokenizer_fault"), text.get("runner_fault"))
    changes = stage_changes(scores) if "float" in scores else {}
    for row in rows:
        row |= changes[row["stage"]].columns("kl_added") if row["stage"] in changes else {}
        row["blamed"] = row["stage"] == ("device" if verdict.blamed == "tokenizer" else verdict.blamed)
    return Parity(rows, *verdict)


def _first_tokens(scores: Arrays, windows: int, length: int) -> Arrays:
    """Attention is causal, so these are the scores that shorter windows would have had."""
    return {name: values[:windows, : length - 1 if name == "nll" else length] for name, values in scores.items()}
