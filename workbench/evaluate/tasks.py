"""A task, read and tokenized once, to be scored on any number of stages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from workbench.base.errors import UserError
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.data.questions import read_questions
from workbench.data.tasks import NAMED_TASKS, Task
from workbench.data.windows import opening_tokens
from workbench.evaluate.engines import Engine
from workbench.measure.outcomes import Outcome
from workbench.measure.requests import Request
from workbench.model.checkpoint import Checkpoint

_SHOWN_CHARACTERS = 80  # of a document


class TaskScorer(Protocol):
    def score(self, engine: Engine) -> list[Outcome]: ...


class ChoiceTask:
    def __init__(self, task: Task, checkpoint: Checkpoint, store: Store) -> None:
        name, file = task.parts()
        source = (file.suffix.lower(), store.file_hash(file)) if file else None
        code = version_of(".data", ".evaluate.tasks", "transformers", "tokenizers", "datasets")
        key = digest(name, source, task.limit, task.seed, checkpoint.tokenizer_key, code)
        self.questions = store.json("questions", key, lambda: _prepare(task, checkpoint))
        self.name = name or (file.stem if file and self.questions["layout"] == "own" else self.questions["layout"])
        where = file.name if file else NAMED_TASKS[self.name].hub.name("evaluation")
        where += f" ({'; '.join(notes)})" if (notes := self.questions["notes"]) else ""
        self.facts = {"source": where, "seed": task.seed, "items_hash": digest(self.questions["items"])}

    def score(self, engine: Engine) -> list[Outcome]:
        """The first outcome is the task's usual headline."""
        items, layout = self.questions["items"], self.questions["layout"]
        if layout == "wikitext":
            asked = [list(rolling(item["opening"][0], item["endings"][0], engine.context)) for item in items]
        else:
            asked = [[Request(item["opening"], ending) for ending in item["endings"]] for item in items]
        requests = [request for each in asked for request in each]
        found = engine.likelihoods(requests)
        ends = np.cumsum([len(each) for each in asked])[:-1]
        logprobs, greedy = np.split(found["logprob"], ends), np.split(found["greedy"], ends)
        cut = sum(any(len(request.inputs) > engine.context for request in each) for each in asked)
        facts = self.facts | {"context": engine.context, "truncated": cut}

        def outcome(metric: str, kind: Any, values: Any, answers: list[str], **more: Any) -> Outcome:
            described = [
                {"item": item["item"], "question": item["question"], "right": item["choices"][item["answer"]]}
                | {"answer": answer, "loglikelihoods": each.tolist()}
                for item, answer, each in zip(items, answers, logprobs, strict=True)
            ]
            scores, available = np.array(values, float), self.questions["available"]
            return Outcome(self.name, metric, kind, scores, described, available, kind == "share", facts=facts, **more)

        nats, blank = [-each.sum() for each in logprobs], [""] * len(items)
        if layout == "wikitext":
            words = np.array([item["words"] for item in items], float)
            return [outcome("word_perplexity", "perplexity", nats, blank, weights=words)]
        if layout == "lambada":
            said = [item["choices"][0] if hit[0] else "another word" for item, hit in zip(items, greedy, strict=True)]
            return [
                outcome("acc", "share", np.concatenate(greedy), said),
                outcome("perplexity", "perplexity", nats, blank),
            ]
        outcomes = []
        for metric in ("acc_norm", "acc"):
            right, answers = [], []
            for item, each in zip(items, logprobs, strict=True):
                lengths = [max(len(choice), 1) if metric == "acc_norm" else 1 for choice in item["choices"]]
                chosen = None if np.isnan(each).any() else int((each / lengths).argmax())
                right.append(chosen == item["answer"])
                answers.append("NaN" if chosen is None else item["choices"][chosen])
            outcomes.append(outcome(metric, "share", right, answers))
        return outcomes


def rolling(start: int, tokens: list[int], context: int) -> Iterator[Request]:
    """A document in runs of the context's length. A short last run reads as much before it as fits."""
    for first in range(0, len(tokens), context):
        run = tokens[first : first + context]
        yield Request([start, *tokens[max(0, first - context) : first]][len(run) - context - 1 :], run)


def start_token(tokenizer: Any) -> int:
    """What stands before a text that has no context."""
    return int(next((each for each in (tokenizer.bos_token_id, tokenizer.eos_token_id) if each is not None), 0))


def _prepare(task: Task, checkpoint: Checkpoint) -> dict[str, Any]:
    layout, questions, notes = read_questions(task)
    if len(questions) < 2:
        raise UserError(f"{task.source} has {len(questions)} items, and a task needs 2 or more. Check the file.")
    tokenizer, items = checkpoint.tokenizer, []
    opening = opening_tokens(tokenizer)
    for index in task.sample(len(questions)):
        context, choices, answer, words = questions[index]
        # A choice is tokenized with its context, as the model would meet it. Space at the joint goes with the choice.
        texts = [context.rstrip(), *(f"{context} {choice}" if context else choice for choice in choices)]
        first, *wholes = (opening + ids for ids in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids)
        if not context.strip():
            first, endings = [start_token(tokenizer)], wholes
        elif not all(endings := [whole[len(first) :] for whole in wholes]):
            raise UserError(f"Item {index + 1} of {task.source} has an empty choice. Write it, or remove it.")
        checkpoint.check_vocabulary(max(max(each) for each in (first, *endings)))
        shown = (choices[0].strip()[:_SHOWN_CHARACTERS], [""]) if layout == "wikitext" else (context, choices)
        items.append(
            dict(zip(("question", "choices"), shown, strict=True))
            | {"item": index, "answer": answer, "words": words, "opening": first, "endings": endings}
        )
    return {"layout": layout, "available": len(questions), "items": items, "notes": notes}


def score_tasks(scorers: list[TaskScorer], engine: Engine) -> list[Outcome]:
    """Tasks that would have the same name are numbered."""
    outcomes: list[Outcome] = []
    for number, scorer in enumerate(scorers, 1):
        taken = {outcome.task for outcome in outcomes}
        outcomes += [replace(o, task=f"{o.task} ({number})") if o.task in taken else o for o in scorer.score(engine)]
    return outcomes
