"""Choose among a study's results: which can ship within the limits, why the others cannot, and which is best."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from workbench.analysis.comparison import by_quality, ranked, recommend, within_limits
from workbench.api.result import Result
from workbench.api.their_file import TheirFile
from workbench.base.errors import UserError
from workbench.base.values import Row
from workbench.checks.answers import compare_answers
from workbench.data.prompts import Prompts
from workbench.data.text import BUILTIN, NAMED_SETS
from workbench.display.answers import Answers
from workbench.evaluate.answers import Interview
from workbench.targets import find_target
from workbench.targets.target import Size

Limits = dict[str, float | None]


def interview(results: list[Result], prompts: Prompts) -> Interview:
    """Reads and checks the prompts, and computes nothing."""
    contexts = [each._files._runtime.context for each in results if isinstance(each, TheirFile)]
    return Interview(results[0]._evaluator, prompts, [each._model for each in results], min(contexts, default=None))


def answers_of(results: list[Result], prompts: Prompts) -> Answers:
    asked, engines, name = interview(results, prompts), {}, "float"
    for result in results:
        result._model.check_text()
        stage, engine = result._last_stage()
        if stage == "device" or not result._model.draft.is_source:
            engines[result.name, stage] = engine
        else:
            name = result.name
    name = "float model" if (name, "convert") in engines else name
    return compare_answers(asked, {(name, "float"): asked.evaluator.stage(None, "float")} | engines, "recipe")


class Selection:
    """With a target, a size is that of the exported files. A recipe is exported only when its size has to be known.

    `settings` are the arguments of `Result.export`. Creating a selection computes nothing.
    """

    def __init__(
        self, results: list[Result], target: str | None = None, max_mb: float | None = None, **settings: Any
    ) -> None:
        self.target, self.max_mb, self.settings = target, max_mb, settings
        options = {name: each for name, each in settings.items() if name not in ("context", "prefill")}
        for name in (name for name, each in settings.items() if each is not None and not target):
            raise UserError(
                f"`{name}` is not a limit that best knows. If it is a setting of an export, name the target too, "
                "as in target='xnnpack'."
            )
        self.backend = find_target(target).with_options(**options) if target else None
        self.results = {result.name: result for result in results}
        self.left_out: dict[str, str] = {}
        self._leave_out_refused()

    @property
    def candidates(self) -> list[Result]:
        return [result for name, result in self.results.items() if name not in self.left_out]

    def _leave_out_refused(self) -> None:
        for result in self.candidates:
            plan = result._model.plan_so_far()
            if isinstance(result, TheirFile):
                self.left_out[result.name] = "It is another tool's file."
            elif not plan.is_quantized:
                self.left_out[result.name] = "It is not quantized."
            elif self.backend and (refusal := self.backend.refusal(plan)):
                self.left_out[result.name] = refusal.partition(". ")[0].removesuffix(".") + "."  # without the remedy
        if not self.candidates:
            where = f" that {self.target} can run" if self.target else ""
            raise UserError(f"This study has no quantized recipe{where}. Run one, such as 'int4-gptq'.{self._why()}")

    def check_some_could_fit(self) -> None:
        """Before any compute. A mix has no size yet."""
        least = min(0 if each.recipe.mixes else self._bounds(each).least for each in self.candidates)
        if self.max_mb is not None and least > self.max_mb:
            raise self._none_fits(f"The smallest takes {least:.4g} MB or more.")

    def _nothing_left(self, quantized: list[Result], phrases: list[str]) -> UserError:
        if phrases or self.max_mb is None:
            return UserError(f"No recipe keeps to all the limits. Loosen one, or add a recipe.{self._why()}")
        smallest = next(self._smallest_first([{"recipe": result.name} for result in quantized]))
        return self._none_fits(f"The smallest, {smallest['recipe']}, takes {_rounded_up(smallest['mb'])} MB.")

    def _none_fits(self, smallest: str) -> UserError:
        return UserError(f"No recipe fits in {self.max_mb:g} MB. {smallest} Raise the limit, or add a smaller recipe.")

    def _bounds(self, result: Result) -> Size:
        return self.backend.size(result.plan) if self.backend else Size(result.mb, result.mb)

    def _mb(self, result: Result) -> float:
        """Where nothing can be exported, the most that the files can take, which may be infinite."""
        if self.backend and not self.backend.missing():
            return result._stored_export(self.backend.name, **self.settings).mb
        return self._bounds(result).most

    def _known_mb(self, result: Result) -> float:
        if (mb := self._mb(result)) == math.inf and self.backend:
            raise UserError(f"Only an export tells the size on {self.target}. {self.backend.missing()}")
        return mb

    def _limit(self, result: Result) -> float:
        return min((each for each in (self.max_mb, result.recipe.max_mb) if each is not None), default=math.inf)

    def _could_fit(self, result: Result) -> bool:
        if self._bounds(result).least > (limit := self._limit(result)):
            self.left_out[result.name] = f"Its weights alone take more than {limit:g} MB."
        return result.name not in self.left_out

    def _fits(self, row: Row) -> bool:
        limit = self._limit(result := self.results[row["recipe"]])
        if self._bounds(result).most > limit and (mb := self._known_mb(result)) > limit:
            self.left_out[result.name] = f"Its files take {_rounded_up(mb)} MB, and the limit is {limit:g}."
        return result.name not in self.left_out

    def _smallest_first(self, rows: list[Row]) -> Iterator[Row]:
        """With their sizes. Equals keep their order."""
        waiting = {row["recipe"]: (self._bounds(self.results[row["recipe"]]).least, False, row) for row in rows}
        while waiting:
            name = min(waiting, key=lambda each: waiting[each][0])
            mb, is_measured, row = waiting[name]
            if is_measured:
                del waiting[name]
                yield row | {"mb": mb}
            else:
                waiting[name] = self._known_mb(self.results[name]), True, row

    def best(self, quality: Limits, speed: Limits, prefer: str, answers: Limits, prompts: Prompts) -> Result:
        """`quality`, `speed` and `answers` are limits, by the names of their columns."""
        if needs_answers := any(each is not None for each in answers.values()):
            interview(self.candidates, prompts)
        for result in self.candidates:
            result.plan  # noqa: B018  # a size budget chooses the formats, which the target must take too
        self._leave_out_refused()
        quantized = self.candidates
        rows = [result.row() for result in quantized if self._could_fit(result)]
        rows, phrases = within_limits(rows, quality, self.left_out, self._fits) if rows else ([], [])
        if needs_answers and (rows := [*filter(self._fits, rows)]):
            written = answers_of([self.results[row["recipe"]] for row in rows], prompts).merged_into(rows)
            rows, more = within_limits(written, answers, self.left_out, self._fits)
            phrases += more
        needs_speed = prefer == "speed" or any(each is not None for each in speed.values())
        if needs_speed and (rows := [self._speed(row["recipe"]) | row for row in rows if self._fits(row)]):
            rows, more = within_limits(rows, speed, self.left_out, self._fits)
            phrases += more

        if prefer == "size":
            finalists = [*islice(filter(self._fits, self._smallest_first(ranked(rows))), 1)]
        elif prefer == "speed":
            finalists = sorted(rows, key=lambda row: -row["decode_tok_s"])
        else:
            finalists = self._of_most_quality(rows)
        if not finalists:
            raise self._nothing_left(quantized, phrases)

        winner = self.results[finalists[0]["recipe"]]
        finalists[0] = finalists[0] | {"mb": (mb := self._mb(winner))}
        limits = f" on {self.target}" if self.target else ""
        limits += "" if self.max_mb is None else f" within {self.max_mb:g} MB"
        limits += f" with {' and '.join(phrases)}" if phrases else ""
        scores = {row["recipe"]: self.results[row["recipe"]].scores() for row in finalists}
        reason = recommend(finalists, scores, limits, prefer) + self._why()
        return replace(winner, reason=reason, left_out=self.left_out, _shipped_mb=mb if mb < math.inf else None)

    def _speed(self, name: str) -> Row:
        return self.results[name].export(str(self.target), **self.settings).profile().rows[0]

    def _of_most_quality(self, rows: list[Row]) -> list[Row]:
        """The best and the runner-up. KL ranks the recipes that imitate the float model, whatever else is there."""
        plain, tuned = ([row for row in rows if row["fine_tuned"] == kind] for kind in (False, True))
        finalists = [*islice(filter(self._fits, ranked(plain)), 2)]
        if finalists and self.candidates[0]._evaluator.texts.sources["evaluation"].source in (BUILTIN, *NAMED_SETS):
            why = "It is fine-tuned, so only evaluation text from its own task can show what it gained."
            self.left_out |= {row["recipe"]: why for row in tuned}
            return finalists
        return by_quality(finalists, [*islice(filter(self._fits, ranked(tuned, by_perplexity=True)), 2)])

    def _why(self) -> str:
        names = (name for name in self.results if name in self.left_out)
        return "".join(f"\nLeft out: {name}. {self.left_out[name]}" for name in names)


def _rounded_up(mb: float) -> str:
    """To four digits, so that it works as a limit."""
    step = 10 ** (math.floor(math.log10(mb)) - 3)
    return f"{math.ceil(mb / step) * step:g}"
