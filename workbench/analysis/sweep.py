"""Grids of recipes, and how much their figures depend on the seed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from workbench.base.errors import UserError, unknown
from workbench.base.store import Arrays
from workbench.base.values import Row, Value
from workbench.measure.statistics import by_window, mean_interval
from workbench.recipes.recipe import Recipe

_MOST_RUNS = 10_000


class Point(NamedTuple):
    """One run of a grid. Those that differ only in their seed share a `setting`."""

    setting: str
    fields: Row
    seed: int | None

    def name(self, sweep: int) -> str:
        seed = "" if self.seed is None else f", seed {self.seed}"
        return self.setting + seed + (f" (sweep {sweep})" if sweep > 1 else "")

    def recipe(self, base: Recipe) -> Recipe:
        recipe = base
        for path, value in sorted(self.fields.items(), key=lambda field: field[0].count(".")):
            recipe = _with(recipe, path, value)
        for step in recipe.seeds if self.seed is not None else ():
            recipe = _with(recipe, f"{step}.seed", self.seed)
        return recipe


def _with(owner: Any, path: str, value: Any) -> Any:
    name, _, rest = path.partition(".")
    if not isinstance(owner, Value):
        raise UserError(f"There is no setting {name!r} to vary, since what would hold it is not in the recipe.")
    return owner.replace(**{name: _with(getattr(owner, name, None), rest, value) if rest else value})


def spell(value: Any) -> str:
    if isinstance(value, Value) and hasattr(value, "method"):
        own = value.model_dump(exclude_defaults=True, exclude={"name", "fingerprint", "asks_for"})
        options = ", ".join(f"{name}={each}" for name, each in own.items())
        return getattr(value, "name", value.method) + (f"({options})" if options else "")
    return "none" if value is None else str(getattr(value, "__name__", value))


def as_cell(value: Any) -> Any:
    """Numbers stay numbers, so that a column can be sorted and plotted."""
    return value if value is None or isinstance(value, int | float | str) else spell(value)


def grid(fields: Mapping[str, Iterable[Any]], seeds: Iterable[int] | None) -> Iterator[Point]:
    """A field is a recipe's, or with a dot, one of its own: "weights.group"."""
    axes: dict[str, list[tuple[str, Any]]] = {}
    every: dict[str, Any] = {**fields, **({} if seeds is None else {"seeds": seeds})}
    for path, values in every.items():
        if path != "seeds" and path.partition(".")[0] not in Recipe.model_fields:
            raise unknown("Recipe option", path.partition(".")[0], Recipe.model_fields)
        if (
            isinstance(values, str | Value | Mapping)
            or not isinstance(values, Iterable)
            or not (values := list(values))
        ):
            raise UserError(f"Give a list of the values to try for {path!r}.")
        labels = [spell(value) for value in values]
        # Two functions can have one name.
        labels = [f"{each} #{at}" if labels.count(each) > 1 else each for at, each in enumerate(labels, 1)]
        axes[path] = list(zip(labels, values, strict=True))
    every_seed = list(dict.fromkeys(seed for _, seed in axes.pop("seeds", [("", None)])))
    if (runs := math.prod(map(len, axes.values())) * len(every_seed)) > _MOST_RUNS:
        raise UserError(f"This sweep has {runs:,} runs, and the limit is {_MOST_RUNS:,}. Try fewer values.")
    for choice in product(*axes.values()):
        setting = ", ".join(f"{path}={label}" for path, (label, _) in zip(axes, choice, strict=True)) or "base"
        chosen = {path: value for path, (_, value) in zip(axes, choice, strict=True)}
        yield from (Point(setting, chosen, seed) for seed in every_seed)


def summarize_seeds(runs: list[Row], scores: Mapping[str, Arrays]) -> list[Row]:
    """A row for each setting. Its interval is over windows, of the mean over seeds."""
    rows = []
    for setting in dict.fromkeys(run["setting"] for run in runs):
        done = [run for run in runs if run["setting"] == setting and not run["error"]]
        if done and "kl" in scores[done[0]["recipe"]]:
            windows = np.array([by_window(scores[run["recipe"]]["kl"]) for run in done])
            by_seed, is_seeded = windows.mean(1), len(done) > 1 and done[0]["seeded"]
            rows.append(
                {"setting": setting, "mb": float(np.mean([run["mb"] for run in done])), "runs": len(done)}
                | mean_interval(windows.mean(0)).clipped(0).columns("kl")
                | {"kl_min": float(by_seed.min()), "kl_max": float(by_seed.max())}
                | {"kl_seed_sd": float(by_seed.std(ddof=1)) if is_seeded else None}
            )
    return rows
