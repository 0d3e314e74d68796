"""The one training loop: it validates, keeps the best checkpoint, stops on divergence, and resumes."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.base.progress import progress_bar
from workbench.base.store import Store
from workbench.base.values import Row
from workbench.model.resident import resident
from workbench.stages.layers import FloatLayers
from workbench.stages.speed import gpu_products
from workbench.stages.storage import load_tensors, save_tensors
from workbench.toolkit.ranks import place, summed

Loss = Callable[[int], tuple[Tensor, float]]  # for a step: what to minimize, and the figure to report
_VALIDATIONS = 4  # in a run, besides the one at its start
_FEWEST_STEPS_BETWEEN, _MOST_STEPS_BETWEEN = 8, 100  # validations, at each of which the run is saved
_ROWS = 16  # of vocabulary-wide temporaries at a time, which then stay in the CPU's cache
_COPIES = 4  # of the parameters, still to be made: gradients, two moments, and the next best values
_DIVERGED = 5.0  # times the validation loss at the start


class Batch(NamedTuple):
    tokens: Tensor  # [B, T]
    counted: Tensor  # [B, T]: the positions whose prediction is in the loss
    teacher: Tensor | None  # [B, T, D]: what the float model's head reads


class Objective:
    """KL from the float model where batches have a teacher, and otherwise the loss on the next token."""

    def __init__(self, source: FloatLayers, training: list[Batch], validation: list[Batch]) -> None:
        self.training, self.validation, self.device = training, validation, source.device
        self.tokens_per_batch = _counted(training) / max(1, len(training))
        self.head = source.network.head() if validation[0].teacher is not None else None

    @classmethod
    @torch.no_grad()
    @gpu_products("tf32")
    def distillation(
        cls, source: FloatLayers, validation: Tensor, training: Sequence[Tensor], name: str
    ) -> "Objective":
        """From batches of windows, [B, T]."""
        tokens = torch.cat([validation, *training]).to(source.device)
        hidden = source.network.hidden(tokens, f"{name}: running the teacher")
        sizes = [len(each) for each in (validation, *training)]
        first, *others = map(Batch, *(each.split(sizes) for each in (tokens, torch.ones_like(tokens).bool(), hidden)))
        return cls(source, others, [first])

    @classmethod
    def examples(
        cls, source: FloatLayers, training: list[Row], validation: list[Row], batch_tokens: int
    ) -> "Objective":
        """Each example has "tokens", and "answer" to say which of them are predicted. Similar lengths share a batch."""

        def batches(examples: list[Row]) -> list[Batch]:
            groups: list[list[Row]] = [[]]
            for example in sorted(examples, key=lambda each: len(each["tokens"])):
                if groups[-1] and (len(groups[-1]) + 1) * len(example["tokens"]) > batch_tokens:
                    groups.append([])
                groups[-1].append(example)
            return [Batch(padded(group, "tokens"), padded(group, "answer").roll(-1, 1), None) for group in groups]

        def padded(group: list[Row], field: str) -> Tensor:
            rows = [torch.tensor(example[field], device=source.device) for example in group]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        return cls(source, batches(training), batches(validation))

    @property
    def unit(self) -> str:
        return "KL" if self.head else "loss"

    def total(self, layers: FloatLayers, batch: Batch, checkpointing: bool = False) -> Tensor:
        network = layers.network
        logits = network.head()(network.hidden_with_gradients(batch.tokens, checkpointing)[batch.counted])
        if self.head is None or batch.teacher is None:
            return F.cross_entropy(logits, batch.tokens.roll(-1, 1)[batch.counted], reduction="sum")
        with torch.no_grad():
            wanted = self.head(batch.teacher[batch.counted])
        return _KL.apply(logits, wanted)

    @torch.no_grad()
    def validate(self, layers: FloatLayers) -> float:
        return sum(float(self.total(layers, batch)) for batch in self.validation) / _counted(self.validation)


class _KL(torch.autograd.Function):
    """Summed KL from `wanted` logits to ours. It overwrites `wanted` with its gradient, a few rows at a time."""

    @staticmethod
    def forward(context: Any, logits: Tensor, wanted: Tensor) -> Tensor:
        total, size = logits.new_zeros(()), _ROWS if logits.is_cpu else len(logits)
        for ours, theirs in zip(logits.split(size), wanted.split(size), strict=True):
            got, want = ours.log_softmax(-1), theirs.log_softmax(-1)
            target = want.exp()
            total += torch.linalg.vecdot(target, want.sub_(got)).sum()
            torch.sub(got.exp_(), target, out=theirs)
        context.gradient = wanted
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.gradient.mul_(gradient), None


def _counted(batches: list[Batch]) -> int:
    return sum(int(batch.counted.sum()) for batch in batches)


@dataclass
class Run:
    """One training run. Its state is saved under `key`. `watch` sees the history after each step."""

    objective: Objective
    steps: int
    seed: int
    checkpointing: bool
    store: Store
    key: str
    description: str
    watch: Callable[[list[Row]], None]

    def train(
        self,
        parameters: Mapping[str, Tensor],
        rates: Mapping[str, float],
        model: Callable[[], FloatLayers],
        step_loss: Loss | None = None,
    ) -> Row:
        """Leave the best values in `parameters`, and return what happened. `model` builds layers from them.

        Without `step_loss`, each step takes one of the objective's batches, which torchrun's processes share out.
        """
        is_shared, step_loss = step_loss is None, step_loss or partial(self._batch_loss, model)
        groups = [{"params": [each.requires_grad_()], "lr": rates[name]} for name, each in parameters.items()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, fused=True)
        best = {name: each.detach().clone() for name, each in parameters.items()}
        interval = min(max(math.ceil(self.steps / _VALIDATIONS), _FEWEST_STEPS_BETWEEN), _MOST_STEPS_BETWEEN)
        diverged = False

        with (
            gpu_products("tf32"),
            resident(self.objective.device, reserved=_COPIES * sum(each.nbytes for each in best.values())),
            progress_bar(self.description, "step", self.steps) as bar,
        ):
            history = self._resume(parameters, best, optimizer) or [self._row(0, None, self._validate(model))]
            bar.update(len(history) - 1)
            for step in range(len(history), self.steps + 1):
                for group, rate in zip(optimizer.param_groups, (rates[name] for name in parameters), strict=True):
                    group["lr"] = rate * _schedule(step, self.steps)
                loss = self._step(step, step_loss, optimizer, list(parameters.values()), is_shared)
                is_due = step % interval == 0 or step == self.steps
                validation = self._validate(model) if is_due and math.isfinite(loss) else None
                if validation is not None and validation < _best(history)["validation"]:
                    best = {name: each.detach().clone() for name, each in parameters.items()}
                history.append(self._row(step, loss, validation))
                bar.set_postfix({self.objective.unit: f"{loss:.4g}"}, refresh=False)
                bar.update()
                self.watch(history)
                ceiling = _DIVERGED * history[0]["validation"]
                if diverged := not (math.isfinite(loss) and (validation is None or validation <= ceiling)):
                    break
                if is_due and step < self.steps:
                    self._save(parameters, best, optimizer, history)

        for name, each in parameters.items():
            each.requires_grad_(False).copy_(best[name]).grad = None
        return {"unit": self.objective.unit, "rows": history, "best_step": _best(history)["step"], "diverged": diverged}

    @staticmethod
    def _row(step: int, training: float | None, validation: float | None) -> Row:
        return {"step": step, "training": training, "validation": validation}

    @torch.no_grad()
    def _validate(self, model: Callable[[], FloatLayers]) -> float:
        return self.objective.validate(model())

    def _batch_loss(self, model: Callable[[], FloatLayers], step: int) -> tuple[Tensor, float]:
        batches = self.objective.training
        epoch, position = divmod(step - 1, len(batches))
        order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(self.seed + epoch))
        batch = batches[int(order[position])]
        rank, size = place()
        share = Batch(*(None if each is None else each[rank::size] for each in batch))  # type: ignore[arg-type]
        nothing = torch.zeros((), device=batch.tokens.device, requires_grad=True)
        total = self.objective.total(model(), share, self.checkpointing) if len(share.tokens) else nothing
        # Every token weighs the same, whatever its batch.
        return total / self.objective.tokens_per_batch, summed(total.detach().clone()).item() / _counted([batch])

    @torch.enable_grad()
    def _step(
        self, step: int, loss: Loss, optimizer: torch.optim.Adam, parameters: list[Tensor], is_shared: bool
    ) -> float:
        for each in parameters:
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad.zero_()
        to_minimize, to_report = loss(step)
        to_minimize.backward()
        for each in parameters if is_shared else ():
            assert each.grad is not None
            summed(each.grad)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return to_report

    def _save(
        self, parameters: Mapping[str, Tensor], best: dict[str, Tensor], optimizer: torch.optim.Adam, history: list[Row]
    ) -> None:
        tensors = {"history": torch.tensor(list(json.dumps(history).encode()), dtype=torch.uint8)}  # one file is atomic
        for name, each in parameters.items():
            state = {"now": each, "best": best[name], **optimizer.state[each]}
            tensors |= {f"{name}/{field}": tensor for field, tensor in state.items()}

        self.store.folder("training", self.key, partial(save_tensors, tensors), again=True)

    @torch.no_grad()
    def _resume(
        self, parameters: Mapping[str, Tensor], best: dict[str, Tensor], optimizer: torch.optim.Adam
    ) -> list[Row]:
        if not self.store.has("training", self.key):
            return []
        tensors = load_tensors(self.store.path("training", self.key), self.objective.device)
        for name, each in parameters.items():
            each.copy_(tensors[f"{name}/now"])
            best[name] = tensors[f"{name}/best"]
            optimizer.state[each] = {field: tensors[f"{name}/{field}"] for field in ("step", "exp_avg", "exp_avg_sq")}
        return list(json.loads(bytes(tensors["history"].tolist())))


def _best(history: list[Row]) -> Row:
    scored = [row for row in history[1:] if row["validation"] is not None and math.isfinite(row["validation"])]
    return min([history[0], *scored], key=lambda row: row["validation"])


def _schedule(step: int, steps: int) -> float:
    """A short rise, and then a straight line down to nothing."""
    return min(step / max(1, steps // 16), (steps + 1 - step) / steps)
