"""A study: one model, its text, and the recipes tried on it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from workbench.analysis.comparison import compare, recommend
from workbench.data.text import BUILTIN, TextLike, as_text
from workbench.display.blocks import Block, Facts, Table, View
from workbench.display.views import Comparison
from workbench.errors import UserError, unknown
from workbench.model.plan import Plan
from workbench.pipeline import Pipeline
from workbench.recipe import Recipe, RecipeLike, as_recipe
from workbench.result import Result
from workbench.store import Store
from workbench.targets import find_target

Recipes = Mapping[str, RecipeLike] | Iterable[str | Path] | str | Path


def check_names(recipes: Iterable[RecipeLike], target: str | None) -> None:
    """Catch a misspelt recipe or target before a model is downloaded."""
    for recipe in recipes:
        as_recipe(recipe)
    if target:
        find_target(target)


class Study(View):
    """`model` is a hub id or a folder. `calibration` and `evaluation` are names, hub data sets, files or `Text`s."""

    def __init__(
        self,
        model: str | Path,
        *,
        calibration: TextLike = BUILTIN,
        evaluation: TextLike = BUILTIN,
        store: str | Path | None = None,
        device: str = "cpu",
    ) -> None:
        self._pipeline = Pipeline(model, as_text(calibration), as_text(evaluation), Store(store), device)
        self.name = self._pipeline.checkpoint.label
        self.results: dict[str, Result] = {}

    def add(self, recipes: Recipes) -> list[Result]:
        """Check recipes against the model and keep them, computing nothing yet. A known name is replaced."""
        return self._keep(self._check(recipes))

    def _keep(self, results: list[Result]) -> list[Result]:
        self.results |= {result.name: result for result in results}
        return results

    def _check(self, recipes: Recipes) -> list[Result]:
        if isinstance(recipes, Recipe):
            raise UserError('A recipe needs a name. Pass {"name": recipe}.')
        if not isinstance(recipes, Mapping):
            recipes = {str(each): each for each in ([recipes] if isinstance(recipes, str | Path) else recipes)}
        added = []
        for name, recipe in recipes.items():
            try:
                model = self._pipeline.builder(str(name), as_recipe(recipe))
            except UserError as error:
                raise UserError(str(error) if str(name) in str(error) else f"Recipe {name!r}: {error}") from None
            added.append(Result(model, self._pipeline))
        return added

    def run(self, recipes: Recipes) -> "Study":
        """Quantize and score recipes: a dict by name, or presets and recipe files. All are checked before any runs."""
        added = self._check(recipes)
        for result in added:
            result._check_text()
        self._keep(added)
        self._pipeline.calibrate_together([result._model for result in added])
        for result in added:
            result.scores()
        return self

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            raise unknown("recipe in this study:", name, self.results)
        return self.results[name]

    def compare(self) -> Comparison:
        """Every recipe at the convert stage, with paired intervals."""
        results = self._all_results()
        rows = compare([result.row() for result in results], {result.name: result.scores() for result in results})
        return Comparison(rows)

    def best(self, *, target: str | None = None, max_mb: float | None = None) -> Result:
        """The candidate with the least KL. Its `reason` says whether the lead is real."""
        fitting = self.candidates(target=target, max_mb=max_mb)
        limits = (f" on {target}" if target else "") + ("" if max_mb is None else f" within {max_mb:g} MB")
        name, reason = recommend([r.row() for r in fitting], {r.name: r.scores() for r in fitting}, limits)
        return replace(self.results[name], reason=reason)

    def candidates(self, *, target: str | None = None, max_mb: float | None = None) -> list[Result]:
        """The quantized recipes that `target` can run, in files of at most `max_mb`."""
        backend = find_target(target) if target else None
        drafts = {result: result._model.draft for result in self._all_results()}
        runnable = [r for r, plan in drafts.items() if plan.is_quantized and not (backend and backend.refusal(plan))]
        if not runnable:
            where = f" that {target} can run" if target else ""
            raise UserError(f"This study has no quantized recipe{where}. Run one, such as 'int4-gptq'.")
        if max_mb is None:
            return runnable

        def size(result: Result) -> float:
            if (budget := result.recipe.max_mb) and budget <= max_mb:  # known before its formats are chosen
                return budget
            return backend.megabytes(result.plan) if backend else result.mb

        sizes = {result.name: size(result) for result in runnable}
        fitting = [result for result in runnable if sizes[result.name] <= max_mb]
        if not fitting:
            smallest = min(sizes, key=sizes.__getitem__)
            raise UserError(
                f"No recipe fits in {max_mb:g} MB. The smallest, {smallest}, takes {sizes[smallest]:.1f} MB. "
                "Raise the limit, or add a smaller recipe."
            )
        return fitting

    def _all_results(self) -> list[Result]:
        if not self.results:
            raise UserError("This study has no recipes yet. Call run() first.")
        return list(self.results.values())

    def blocks(self) -> list[Block]:
        pipeline, checkpoint = self._pipeline, self._pipeline.checkpoint
        plan, architecture = Plan(Recipe(), checkpoint.architecture), checkpoint.architecture
        texts = pipeline.texts
        seen = [windows for result in self.results.values() for windows in texts.seen_by(result._model.draft)]
        facts = {
            "Model": checkpoint.label + (f", revision {checkpoint.revision[:12]}" if checkpoint.revision else ""),
            "Architecture": f"{architecture.family}, {plan.parameters / 1e6:,.1f}M parameters, "
            f"{len(architecture.blocks)} blocks of width {architecture.width}",
            "Calibration": str(max(seen, key=lambda windows: len(windows.tokens)))
            if seen
            else texts.sources["calibration"].name("calibration"),
            "Evaluation": str(texts.evaluation),
        }
        recipes = [{"Recipe": name, "Settings": str(result.recipe)} for name, result in self.results.items()]
        return [Facts(facts), Table(recipes, left=2)] if recipes else [Facts(facts)]
