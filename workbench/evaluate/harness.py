"""lm-evaluation-harness on any stage. It words the prompts and marks the answers, and our engines do the scoring."""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any
from unittest.mock import patch

import numpy as np
from jinja2 import TemplateError

from workbench.base.errors import UserError, first_line, unknown
from workbench.base.keys import digest
from workbench.base.quiet import quiet_imports
from workbench.base.values import Row
from workbench.data.sources import silence
from workbench.data.tasks import Task
from workbench.data.templates import render_chat
from workbench.evaluate.engines import Engine
from workbench.evaluate.tasks import rolling, start_token
from workbench.measure.outcomes import Outcome
from workbench.measure.requests import Prompt, Request
from workbench.measure.statistics import Interval

try:
    from lm_eval import evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.tasks import TaskManager
except ModuleNotFoundError as error:
    raise UserError(f"lm-eval's tasks need it ({error}). Run: pip install 'quant-workbench[lm-eval]'") from None

_GROUP = re.compile(r"""^group: *["']?([\w.-]+)""", re.MULTILINE)
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' defaults
_NO_EFFECT = {"num_beams": 1, "repetition_penalty": 1.0}


class StageLM(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`."""

    def __init__(self, engine: Engine, seed: int = 0) -> None:
        super().__init__()
        self.engine, self.seed, self.tokenizer = engine, seed, engine.checkpoint.tokenizer
        self.truncated = 0

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return start_token(self.tokenizer)

    @property
    def tokenizer_name(self) -> str:
        return self.engine.checkpoint.tokenizer_key

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return render_chat(self.tokenizer, chat_history, **ending)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template has already written the start token
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer(string, add_special_tokens=add_special_tokens, verbose=False).input_ids)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        asked = [Request(context, continuation) for _, context, continuation in requests]
        self.truncated += sum(len(request.inputs) > self.engine.context for request in asked)
        found = self.engine.likelihoods(asked)
        return list(zip(found["logprob"].tolist(), found["greedy"].astype(bool).tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        runs = [list(rolling(self.prefix_token_id, self.tok_encode(r.args[0]), self.engine.context)) for r in requests]
        found = iter(self.engine.likelihoods([run for each in runs for run in each])["logprob"].tolist())
        return [sum(next(found) for _ in each) for each in runs]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._prompt(request.args[0], request.args[1], index) for index, request in enumerate(requests)]
        self.truncated += sum(len(prompt.tokens) + prompt.limit > self.engine.context for prompt in prompts)
        texts = []
        for prompt, tokens in zip(prompts, self.engine.generate(prompts), strict=True):
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            texts.append(text[: min((text.index(stop) for stop in prompt.stops if stop in text), default=None)])
        return texts

    def _prompt(self, text: str, settings: dict[str, Any], index: int) -> Prompt:
        options = dict(normalize_gen_kwargs(settings))
        limit, stops, samples = options.pop("max_gen_toks"), options.pop("until"), options.pop("do_sample")
        sampling: dict[str, Any] = {name: options.pop(name, default) for name, default in _SAMPLING.items()}
        for name, _ in options.items() - _NO_EFFECT.items():
            raise UserError(f"The task generates with {name}={options[name]!r}, which is not implemented. Remove it.")
        sampling = sampling | {"seed": int(digest(self.seed, index)[:8], 16)} if samples else {}
        ends = self.engine.checkpoint.special_tokens["eos_ids"]
        return Prompt(self.tok_encode(text), limit, ends, tuple(filter(None, stops)), **sampling)


class HarnessTask:
    def __init__(self, task: Task) -> None:
        name, file = task.parts()
        self.task, self.source = task, f"lm-eval's {file.name if file else name}"
        with quiet_imports(), silence(), _seeded(task.seed), _no_hub_metrics():
            manager = TaskManager(include_defaults=file is None)
            if file and (group := _GROUP.search(file.read_text(encoding="utf-8-sig", errors="replace"))):
                manager, name = TaskManager(include_path=file.parent), group[1]  # a group loads only by its name
            if name is not None and name not in manager.all_tasks:
                hint = str(unknown("lm-eval task", name, manager.all_tasks)).partition(" Choose from")[0]
                raise UserError(f"{hint} `lm-eval ls tasks` lists them.")
            try:
                self.loaded = manager.load(str(name or file))
            except Exception as error:  # whatever its YAML, the task's own code, datasets or the network raised
                raise UserError(
                    f"Cannot load {self.source}: {first_line(error)}. Check its metrics and its data."
                ) from None
        for each in self.loaded["tasks"].values():
            if len(each.eval_docs) < 2:
                raise UserError(f"{self.source} has {len(each.eval_docs)} items, and a task needs 2 or more.")
            if getattr(each, "UNSAFE_CODE", False):
                raise UserError(
                    f"{self.source} runs code that the model writes. To allow that, pass result.lm() to "
                    "lm_eval.simple_evaluate with confirm_run_unsafe_code=True."
                )
            own = each.get_config("num_fewshot")
            if own == 0 and task.shots:
                raise UserError(f"{self.source} is defined to take no worked examples. Leave out `shots`.")
            each.set_config("num_fewshot", (own or 0) if task.shots is None else task.shots)

    def score(self, engine: Engine) -> list[Outcome]:
        tasks, model = self.loaded["tasks"], StageLM(engine, self.task.seed)
        for each in tasks.values():
            each.set_fewshot_seed(self.task.seed)  # every stage sees the same worked examples
        samples = {name: self.task.sample(len(each.eval_docs)) for name, each in tasks.items()}
        with quiet_imports(), silence(), redirect_stdout(StringIO()), _seeded(self.task.seed), _no_hub_metrics():
            try:
                results = evaluate(model, self.loaded, samples=samples, bootstrap_iters=1000, log_samples=True)
            except (ValueError, AssertionError, KeyError, TypeError, TemplateError) as error:
                raise UserError(
                    f"Cannot run {self.source}: {first_line(error)}. Check its metrics, and `shots`."
                ) from error
        facts = {"source": self.source, "seed": self.task.seed, "context": engine.context, "truncated": model.truncated}
        outcomes = [
            outcome
            for name, each in tasks.items()
            for outcome in _outcomes(name, each, results["samples"][name], results["results"][name], facts)
        ]
        if not outcomes:
            raise UserError(f"{self.source} gave no figure. Check that its metrics suit its output_type.")
        for name, group in self.loaded["groups"].items():
            outcomes = _with_total(name, {each.task_name for each in group.get_all_tasks()}, outcomes)
        return outcomes


def _outcomes(name: str, task: Any, samples: list[Row], figures: Row, facts: Row) -> Iterator[Outcome]:
    """One for each of a task's filters and metrics."""
    for filter_name in dict.fromkeys(sample["filter"] for sample in samples):
        filtered = [sample for sample in samples if sample["filter"] == filter_name]
        for metric in dict.fromkeys(metric for sample in filtered for metric in sample["metrics"]):
            logged = [sample for sample in filtered if metric in sample["metrics"]]
            figure, error = (figures.get(f"{metric}{part},{filter_name}") for part in ("", "_stderr"))
            aggregation = getattr(task.aggregation().get(metric), "__name__", "")
            if isinstance(figure, int | float):
                yield Outcome(
                    name,
                    metric if filter_name == "none" else f"{metric},{filter_name}",
                    items=[_item(task, sample, metric) for sample in logged],
                    available=len(task.eval_docs),
                    higher_is_better=task.higher_is_better().get(metric) is not False,
                    facts=facts | {"items_hash": digest([sample["doc_hash"] for sample in logged])},
                    **_per_item([sample[metric] for sample in logged], aggregation, figure, error),
                )


@contextmanager
def _no_hub_metrics() -> Iterator[None]:
    """Some tasks, and any metric that lm-eval does not know, would download a script and run it."""
    with patch("evaluate.load", side_effect=PermissionError) as load:
        try:
            yield
        finally:  # lm-eval swallows the error, and fails later for another reason
            if load.called:
                name = next(iter([*load.call_args.args, *load.call_args.kwargs.values()]))
                raise UserError(
                    f"The metric {name!r} is not one of lm-eval's own, and would run code from the hub. "
                    "Check its name. To allow it, pass result.lm() to lm_eval.simple_evaluate."
                ) from None


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators, and every stage must see the same order."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def _with_total(group: str, members: set[str], outcomes: list[Outcome]) -> list[Outcome]:
    """Put first the accuracy over all of a group's items, for each metric that all its tasks have."""
    parts, totals = [each for each in outcomes if each.task in members], []
    for metric in dict.fromkeys(each.metric for each in parts):
        alike = [each for each in parts if each.metric == metric and each.kind == "share"]
        if len(alike) == len(members):
            values, items = np.concatenate([each.values for each in alike]), [i for each in alike for i in each.items]
            facts = alike[0].facts | {"group": None, "items_hash": digest([each.facts["items_hash"] for each in alike])}
            available = sum(each.available for each in alike)
            totals.append(replace(alike[0], task=group, values=values, items=items, available=available, facts=facts))
    return totals + [
        replace(o, facts=o.facts | {"group": group}) if totals and o.task in members else o for o in outcomes
    ]


def _item(task: Any, sample: dict[str, Any], metric: str) -> dict[str, Any]:
    answers, right = sample["filtered_resps"], sample["target"]
    item = {"item": sample["doc_id"], "question": str(sample["arguments"][0][0]), "right": str(right), "answer": ""}
    if task.OUTPUT_TYPE == "generate_until":
        return item | {"answer": str(answers[0])}
    item["loglikelihoods"] = [float(each[0] if isinstance(each, tuple | list) else each) for each in answers]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        scores, alone = np.split(np.array(item["loglikelihoods"]), [len(choices)])
        if metric in ("acc_norm", "acc_bytes"):
            scores = scores / [max(len(each if metric == "acc_norm" else each.encode()), 1) for each in choices]
        item["answer"] = choices[np.argmax(scores - alone if metric == "acc_mutual_info" else scores)]
        item["right"] = choices[int(right)] if str(right) in map(str, range(len(choices))) else str(right)
    return item


def _per_item(values: list[Any], aggregation: str, figure: float, error: Any) -> dict[str, Any]:
    """Intervals and pairing need to know how lm-eval made its figure from the items."""
    if aggregation in ("mean", "perplexity") and all(np.isscalar(each) for each in values):
        numbers = np.array(values, float)
        if aggregation == "perplexity":
            return {"kind": "perplexity", "values": -numbers}
        return {"kind": "share" if np.isin(numbers, (0, 1)).all() else "mean", "values": numbers}
    if aggregation in ("weighted_perplexity", "bits_per_byte"):
        logprobs, weights = np.array(values, float).T
        kind, unit = ("mean", np.log(2)) if aggregation == "bits_per_byte" else ("perplexity", 1)
        return {"kind": kind, "values": -logprobs / unit, "weights": weights}
    margin = 1.96 * error if isinstance(error, float) else np.nan
    return {"kind": "corpus", "values": np.empty(0), "figure": Interval(figure, figure - margin, figure + margin)}
