"""A study: one model, its text, and the recipes tried on it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from workbench.analysis.accuracy import Entry, tabulate
from workbench.analysis.comparison import PREFERENCES, compare
from workbench.analysis.sweep import as_cell, grid, summarize_seeds
from workbench.api.cluster import Ray
from workbench.api.result import Added, Result
from workbench.api.selection import Selection, answers_of
from workbench.api.servers import ServingPlan
from workbench.api.their_file import TheirFile
from workbench.api.timing import time_formats
from workbench.base.arguments import checked
from workbench.base.errors import UserError, describe_failure, unknown
from workbench.base.files import user_path
from workbench.base.store import Store
from workbench.data.prompts import PromptsLike, as_prompts
from workbench.data.tasks import Tasks, as_tasks
from workbench.data.text import DEFAULT, TextLike, as_text
from workbench.display.accuracy import Accuracy
from workbench.display.answers import Answers
from workbench.display.blocks import Block, Facts, Table, View
from workbench.display.estimate import Estimate
from workbench.display.provenance import Provenance
from workbench.display.serving import Serving
from workbench.display.sweep import Sweep
from workbench.display.views import Comparison
from workbench.evaluate.evaluator import Evaluator
from workbench.evaluate.provenance import provenance
from workbench.evaluate.tasks import score_tasks
from workbench.quantize.builder import round_together
from workbench.quantize.resources import estimate
from workbench.quantize.saved import read_record
from workbench.recipes.plan import Plan
from workbench.recipes.recipe import Recipe, RecipeLike, as_recipe
from workbench.runtimes.adb import Phone
from workbench.runtimes.launch import cannot_time
from workbench.targets import find_target
from workbench.targets.their_files import is_their_file

Recipes = Mapping[str, RecipeLike] | Iterable[str | Path | Recipe] | str | Path | Recipe


def check_names(recipes: Iterable[RecipeLike], target: str | None) -> None:
    """Catch a misspelt recipe or target before a model is downloaded."""
    for recipe in recipes:
        if not is_their_file(recipe):
            as_recipe(recipe)
    if target:
        find_target(target)


def by_name(recipes: Recipes) -> dict[str, RecipeLike]:
    if isinstance(recipes, Mapping):
        return {str(name): recipe for name, recipe in recipes.items()}
    listed = [recipes] if isinstance(recipes, str | Path | Recipe) else list(recipes)
    if any(isinstance(each, Recipe) for each in listed):
        raise UserError('A recipe needs a name. Pass {"name": recipe}.')
    return {str(each): each for each in listed}


def _is_float(result: Result) -> bool:
    return result._model.draft.is_source and not isinstance(result, TheirFile)


def _served_as(result: Result, engine: str) -> str:
    """transformers widens compressed-tensors' weights, so only torchao's kernels have a speed to show there."""
    if engine == "transformers" and not find_target("torchao").refusal(result._model.plan_so_far()):
        return "torchao"
    return result.check("compressed-tensors")[0].name


@checked
class Study(View):
    """`model` is a hub id or a folder. `calibration` and `evaluation` are names, hub data sets, files or `Text`s."""

    def __init__(
        self,
        model: str | Path,
        *,
        calibration: TextLike = DEFAULT,
        evaluation: TextLike = DEFAULT,
        store: str | Path | None = None,
        device: str = "cpu",
        cluster: Ray | None = None,
    ) -> None:
        self._cluster = cluster
        self._evaluator = Evaluator(model, as_text(calibration), as_text(evaluation), Store(store), device)
        self.name = self._evaluator.checkpoint.label
        self.results: dict[str, Result] = {}
        self.failures: dict[str, str] = {}  # why each recipe that has no result failed
        self._bases: dict[Recipe, int] = {}

    def add(self, recipes: Recipes) -> list[Result]:
        """Check recipes against the model and keep them, computing nothing yet. A known name is replaced.

        Only a speed limit without `timings` has its formats timed at once, since those decide whether it can be met.
        """
        return Added(self._keep(self._check(recipes)))

    def remove(self, *names: str) -> None:
        """Take recipes out of the study. What was computed for them stays in the store."""
        for name in (name for name in names if name not in self.results | self.failures):
            raise unknown("recipe in this study:", name, self.results)
        self.results = {name: each for name, each in self.results.items() if name not in names}
        self.failures = {name: each for name, each in self.failures.items() if name not in names}

    def _keep(self, results: list[Result]) -> list[Result]:
        self.results |= {result.name: result for result in results}
        self.failures = {name: why for name, why in self.failures.items() if name not in self.results}
        return results

    def _check(self, recipes: Recipes) -> list[Result]:
        added: list[Result] = []
        for name, recipe in by_name(recipes).items():
            try:
                if is_their_file(recipe):
                    added.append(TheirFile.open(name, str(recipe), self._evaluator))
                else:
                    added.append(self._open(name, as_recipe(recipe)))
            except UserError as error:
                raise UserError(str(error) if name in str(error) else f"Recipe {name!r}: {error}") from None
        return added

    def _open(self, name: str, recipe: Recipe) -> Result:
        if recipe.min_decode_tok_s and not recipe.timings:
            recipe = recipe.replace(timings=time_formats(self._evaluator, recipe, None))
        return Result(self._evaluator.open(name, recipe), self._evaluator)

    def time_formats(self, recipe: RecipeLike = "auto", phone: Phone | None = None) -> dict[str, float]:
        """A recipe's `timings`: tokens a second in decode with each format that it can mix, here or on a phone."""
        return time_formats(self._evaluator, as_recipe(recipe), phone)

    def load(self, folder: str | Path) -> Result:
        """Add a result that `Result.save` wrote, under the name that it had."""
        path = user_path(folder)
        return self.add({read_record(path)["name"]: Recipe(checkpoint=path.resolve())})[0]

    def run(self, recipes: Recipes) -> "Study":
        """Quantize and score recipes: a dict by name, or presets and recipe files. All are checked before any runs.

        Another tool's file can stand in a recipe's place: a .gguf, a .pte, or a checkpoint's folder or hub id.
        If one fails later on, the others still finish before its error is raised.
        """
        added = self._check(recipes)
        for result in added:
            result._model.check_text()
        if not (self._cluster and self._cluster.address):
            self._evaluator.check_resources([result._model for result in added])
        for error in self._score(added):
            raise error
        return self

    def _score(self, results: list[Result]) -> list[Exception]:
        """After an interrupt, the study is without the recipes that it was given and did not finish."""
        before = dict(self.results)
        try:
            return self._score_each(self._keep(results))
        except KeyboardInterrupt:
            unfinished = {each.name for each in results if not self._evaluator.is_scored(each._model)}
            kept = {name: each for name, each in self.results.items() if name not in unfinished}
            self.results = {name: each for name, each in before.items() if name in unfinished} | kept
            raise

    def _score_each(self, results: list[Result]) -> list[Exception]:
        errors: list[Exception] = []
        if self._cluster:
            pending = [result for result in results if not self._evaluator.is_scored(result._model)]
            for result, failure in zip(pending, self._farm_out([each.scores for each in pending]), strict=True):
                if failure:
                    errors.append(failure)
                    self._fail(result.name, failure)
            return errors
        with suppress(Exception):  # whichever recipe is at fault fails again by itself, below
            self._evaluator.check_resources([result._model for result in results])
            round_together(self._evaluator.unfinished([result._model for result in results]))
        for result in results:
            try:
                result.scores()
            except Exception as error:
                errors.append(error)
                self._fail(result.name, error)
        return errors

    def _farm_out(self, jobs: list[Callable[[], object]]) -> list[Exception | None]:
        if not (self._cluster and jobs):
            return []
        store, model, on_gpu = self._evaluator.store, self._evaluator.checkpoint.folder, self._evaluator.device != "cpu"
        return self._cluster.run(jobs, store, model, on_gpu, "Running on Ray")

    def estimate(self) -> Estimate:
        """The memory, disk and time that each recipe will take here. `add` the recipes first."""
        from workbench.stages.speed import operations_per_second

        rate, rows = operations_per_second(self._evaluator.device), []
        for result in self._all_results():
            memory, disk, operations = estimate(result._model.work)
            rows.append(
                {"recipe": result.name, "memory_gb": memory / 1e9, "disk_gb": disk / 1e9, "seconds": operations / rate}
            )
        return Estimate(rows)

    def serve_bench(self, **settings: Any) -> Serving:
        """Latency, throughput and serving, of the float model beside every recipe's checkpoint."""
        plan, results = ServingPlan(**settings), self._all_results()
        if not any(map(_is_float, results)) and not self._evaluator.checkpoint.released:
            results = self._check({"float model" if "float" in self.results else "float": "float"}) + results
        targets = [None if isinstance(result, TheirFile) else _served_as(result, plan.engine) for result in results]
        return plan.run({each.name: each.export(str(target)) for each, target in zip(results, targets, strict=True)})

    def _fail(self, name: str, error: Exception) -> None:
        self.results.pop(name, None)
        self.failures[name] = describe_failure(error)

    def sweep(self, base: RecipeLike, fields: Mapping[str, Iterable[Any]], seeds: Iterable[int] | None = None) -> Sweep:
        """Run `base` with every combination of these fields' values, once for each seed. Failures become rows."""
        base, added = as_recipe(base), []
        self._evaluator.texts.evaluation  # noqa: B018  # bad text is the study's mistake, and no recipe's
        number = self._bases.setdefault(base, len(self._bases) + 1)  # so that its names replace no other base's
        points = {point.name(number): point for point in grid(fields, seeds)}
        for name, point in points.items():
            try:
                opened = self._open(name, point.recipe(base))
                opened._model.check_text()
                added.append(opened)
            except UserError as error:
                self._fail(name, error)
        self._score(added)
        rows: list[dict[str, Any]] = []
        for name, point in points.items():
            row: dict[str, Any] = {"recipe": name, "setting": point.setting, "seed": point.seed}
            row |= {path: as_cell(value) for path, value in point.fields.items()}
            if result := self.results.get(name):
                row |= result.row() | {"seeded": bool(result.recipe.seeds)}
            rows.append(row | {"error": self.failures.get(name)})
        scores = {row["recipe"]: self[row["recipe"]].scores() for row in rows if not row["error"]}
        return Sweep(rows, summarize_seeds(rows, scores), list(fields))

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            raise unknown("recipe in this study:", name, self.results)
        return self.results[name]

    def compare(self) -> Comparison:
        """Every recipe at the convert stage, with paired intervals."""
        results = self._all_results()
        rows = compare([result.row() for result in results], {result.name: result.scores() for result in results})
        return Comparison(rows, dict(self.failures))

    def tasks(self, tasks: Tasks, *, limit: int | None = None, seed: int | None = None) -> Accuracy:
        """Score tasks on the float model and on every recipe's convert stage, on the same items."""
        evaluator, models = self._evaluator, {name: result._model for name, result in self.results.items()}
        if evaluator.checkpoint.released:
            self._all_results()
        scorers = evaluator.read_tasks(as_tasks(tasks, limit, seed), list(models.values()))
        last_stages = {name: result._last_stage() for name, result in self.results.items()}
        engines = {(name, stage): engine for name, (stage, engine) in last_stages.items()}
        if not evaluator.checkpoint.released:
            name = next((name for name, result in self.results.items() if _is_float(result)), None)
            label = name or ("float model" if "float" in models else "float")
            engines = {(label, "float"): evaluator.stage(None, "float")} | engines
            engines.pop((str(name), "convert"), None)
        # What the workers answer is in the store, and a failure of theirs shows again here.
        self._farm_out([partial(score_tasks, scorers, engine) for engine in engines.values()])
        entries = [
            Entry(name, {"recipe": name, "stage": stage}, score_tasks(scorers, engine))
            for (name, stage), engine in engines.items()
        ]
        return Accuracy(*tabulate(entries, in_sequence=False), "recipe", [])

    def answers(self, prompts: PromptsLike = "builtin") -> Answers:
        """What each recipe writes at the convert stage, against what the float model writes for the same prompts."""
        return answers_of(self._all_results(), as_prompts(prompts))

    def best(
        self,
        *,
        target: str | None = None,
        max_mb: float | None = None,
        soc: str | None = None,
        max_kl: float | None = None,
        max_perplexity: float | None = None,
        min_prefill_tok_s: float | None = None,
        min_decode_tok_s: float | None = None,
        max_answer_kl: float | None = None,
        min_stopped: float | None = None,
        max_repetition: float | None = None,
        prompts: PromptsLike = "builtin",
        prefer: Literal["quality", "size", "speed"] = "quality",
        context: int | None = None,
        prefill: int | None = None,
        **options: Any,
    ) -> Result:
        """The best, smallest or fastest candidate within the limits. Its `reason` says whether the lead is real.

        With a `target`, size and speed are those of the export that the last arguments would give.
        The limits on answers are checked on `prompts`, at the convert stage.
        """
        if prefer not in PREFERENCES:
            raise unknown("preference", prefer, PREFERENCES)
        speeds = {"prefill_tok_s": min_prefill_tok_s, "decode_tok_s": min_decode_tok_s}
        needs_speed = prefer == "speed" or any(limit is not None for limit in speeds.values())
        if needs_speed and not target:
            raise UserError("Speed is measured on an export. Name its target, as in target='xnnpack'.")
        if needs_speed and (why := cannot_time(find_target(str(target)))):
            raise UserError(why)
        selection = Selection(self._all_results(), target, max_mb, context=context, prefill=prefill, soc=soc, **options)
        answers = {"answer_kl": max_answer_kl, "stopped": min_stopped, "repetition": max_repetition}
        return selection.best(
            {"kl": max_kl, "perplexity": max_perplexity}, speeds, prefer, answers, as_prompts(prompts)
        )

    def provenance(self) -> Provenance:
        """The model's revision, data hashes, seeds, versions and hardware."""
        return Provenance(
            provenance(self._evaluator, {name: result._origin() for name, result in self.results.items()})
        )

    def _all_results(self) -> list[Result]:
        if not self.results:
            raise UserError("This study has no recipes yet. Call run() first.")
        return list(self.results.values())

    def blocks(self) -> list[Block]:
        evaluator, checkpoint = self._evaluator, self._evaluator.checkpoint
        plan, architecture = Plan(Recipe(), checkpoint.architecture), checkpoint.architecture
        texts = evaluator.texts
        seen = dict.fromkeys(filter(None, (result._model.calibrated_on()[0] for result in self.results.values())))
        facts = {
            "Model": checkpoint.label + (f", revision {checkpoint.revision[:12]}" if checkpoint.revision else ""),
            "Architecture": f"{architecture.family}, {plan.parameters / 1e6:,.1f}M parameters, "
            f"{len(architecture.blocks)} blocks of width {architecture.width}",
            "Calibration": "; ".join(seen) or texts.sources["calibration"].name("calibration"),
            "Evaluation": str(texts.evaluation),
        }
        recipes = [{"Recipe": name, "Settings": result.settings} for name, result in self.results.items()]
        return [Facts(facts), Table(recipes, left=2)] if recipes else [Facts(facts)]
