"""How fast a model decodes in each format that a recipe can mix, from exports that are rounded to nearest."""

from workbench.api.result import Result
from workbench.base.errors import UserError
from workbench.evaluate.evaluator import Evaluator
from workbench.formats import Format
from workbench.methods.mixed_precision import choices, mixed_for, shares_of_time
from workbench.methods.nearest import Nearest
from workbench.recipes.method import Training
from workbench.recipes.recipe import Recipe
from workbench.runtimes.adb import Phone
from workbench.runtimes.launch import cannot_time

_CONTEXT = 256


def time_formats(evaluator: Evaluator, recipe: Recipe, phone: Phone | None) -> dict[str, float]:
    """Tokens a second if every layer that has a choice were in that format, even one that only some of them fit."""
    plan = evaluator.open("timing", recipe.replace(min_decode_tok_s=1, timings=())).draft
    target, offered, shares, recipe = mixed_for(plan), choices(plan), shares_of_time(plan), plan.recipe
    if why := not phone and cannot_time(target):
        raise UserError(f"A speed limit needs timings. {why}")
    if plan.adapters:
        raise UserError("A speed limit leaves out the time of adapters. Set `merge=True`, or leave out the limit.")
    rotation = recipe.rotation.replace(steps=0) if isinstance(recipe.rotation, Training) else recipe.rotation
    quick = recipe.replace(rounding=Nearest(), rotation=rotation, scaling=None, adapter=None)
    quick = quick.replace(max_mb=None, min_decode_tok_s=None)

    def seconds(format: Format) -> float:
        """A layer that does not fit it has the last of its choices."""
        overrides = [(layer, format if format in own else own[-1]) for layer, own in offered.items()]
        model = evaluator.open(f"timing {format}", quick.replace(overrides=(*quick.overrides, *overrides)))
        export = Result(model, evaluator).export(target.name, context=min(_CONTEXT, plan.architecture.max_context))
        return 1 / float(export.on(phone).profile().rows[0]["fastest_decode_tok_s"])

    covered = {each: 0.0 for own in offered.values() for each in own}
    for layer, own in offered.items():
        covered |= {each: covered[each] + shares[layer] for each in own}
    rest = seconds(next(iter(offered.values()))[-1])
    whole = {each: rest + (seconds(each) - rest) / share if share else rest for each, share in covered.items()}
    return {str(each): round(1 / max(time, rest / 8), 2) for each, time in whole.items()}  # noise could go below 0
