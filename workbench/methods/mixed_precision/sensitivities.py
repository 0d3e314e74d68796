"""Predict the KL that each layer would add in each format, to second order."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from workbench.formats import Blocks, Format
from workbench.formats.codes import round_activations
from workbench.formats.rounding import round_weight
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.calibration import table_solver
from workbench.methods.gptq.solver import Solver
from workbench.methods.nearest import Nearest
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.model.walk import Routed
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers
from workbench.stages.speed import gpu_products
from workbench.toolkit.inputs import distrust, float_inputs, gram, sampled, token_factors

_MOST_WINDOWS = 32
_MOST_ROWS, _MOST_ROWS_OF_AN_EXPERT = 512, 32


@torch.no_grad()
@gpu_products("tf32")
def measure_sensitivity(
    source: FloatLayers,
    plan: Plan,
    formats: Mapping[str, Sequence[Format]],
    tokens: Tensor,
    importance: Mapping[str, Tensor],
    description: str,
) -> dict[str, dict[str, float]]:
    """KL by layer and format."""
    windows, read_by_gptq, options = sampled(tokens, _MOST_WINDOWS), tokens.numel(), plan.recipe.rounding
    of_table, tokens = table_solver(plan, importance, read_by_gptq), tokens[windows]
    importance = {name: each[windows] if name.endswith(".tokens") else each for name, each in importance.items()}

    def costs(layer: str, of_rows: Tensor, of_columns: Tensor) -> dict[str, float]:
        most = _MOST_ROWS_OF_AN_EXPERT if plan.architecture.is_expert(layer) else _MOST_ROWS
        (weight, of_rows), found = _sample_rows(source.weight(layer), of_rows, most), {}
        for format in formats.get(layer, ()):
            searches = isinstance(format, Blocks) and options != Nearest()  # which gains more in some types
            errors = round_weight(weight, format, int(searches)).dequantize().sub_(weight).square_()
            found[str(format)] = float(of_rows @ errors @ of_columns) / (2 * tokens.numel())
        return found

    by_token = importance[f"{EMBEDDING}.tokens"].flatten()
    uses = by_token.new_zeros(plan.architecture.vocabulary).index_add_(0, tokens.flatten().to(source.device), by_token)
    channels = importance[f"{EMBEDDING}.channels"]
    result = {EMBEDDING: costs(EMBEDDING, uses, _spread(of_table).square() @ channels if of_table else channels)}
    for layers, inputs, routed in float_inputs(source, tokens, description):
        solver = of_table
        if not (layers == [HEAD] and plan.shares_head):
            solver = None
            if isinstance(options, GPTQ):
                factors = token_factors(importance, layers, routed)
                hessian = gram(map(torch.mul, inputs, factors) if options.loss_aware else inputs)
                distrust(hessian, (), len(routed.tokens) if routed else read_by_gptq, bool(routed))
                solver = Solver(hessian, None, options)
        of_inputs = _input_costs(source, plan, formats, importance, layers, inputs, routed)
        if solver:  # what is left of each input's error once the others have made up for it
            spread = _spread(solver)
            inputs = [x @ spread.T for x in inputs]
        energies = torch.cat(inputs).flatten(0, 1).square_()
        for layer in layers:
            of_columns = importance[f"{layer}.tokens"].flatten()[routed.tokens if routed else slice(None)] @ energies
            found = costs(layer, importance[f"{layer}.channels"], of_columns)
            result[layer] = {name: each + of_inputs[layer, name] / (2 * tokens.numel()) for name, each in found.items()}
    return {layer: found for layer, found in result.items() if found}


def _input_costs(
    source: FloatLayers,
    plan: Plan,
    formats: Mapping[str, Sequence[Format]],
    importance: Mapping[str, Tensor],
    layers: list[str],
    inputs: list[Tensor],
    routed: Routed | None,
) -> dict[tuple[str, str], float]:
    """By layer and format, of the rounding of inputs that a format brings along. Any other is the same for all."""

    @cache
    def errors(rounding: Format) -> Tensor:
        return torch.cat([round_activations(x, rounding).sub_(x).square_() for x in inputs]).flatten(0, 1)

    @cache
    def cost(layer: str, rounding: Format) -> float:
        of_tokens = importance[f"{layer}.tokens"].flatten()[routed.tokens if routed else slice(None)]
        return float(of_tokens @ errors(rounding) @ (importance[f"{layer}.channels"] @ source.weight(layer).square()))

    found = {}
    for layer in layers:
        for format in formats.get(layer, ()):
            rounding = plan.schemes[layer].with_weights(format).activations
            found[layer, str(format)] = cost(layer, rounding) if isinstance(rounding, Blocks) else 0.0
    errors.cache_clear()
    return found


def _spread(solver: Solver) -> Tensor:
    return solver.spread[solver.restore][:, solver.restore]


def _sample_rows(weight: Tensor, of_rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Rows that stand for all, drawn by their likely share of the cost, each with what its error then counts for."""
    if len(weight) <= most:
        return weight, of_rows
    energies = torch.linalg.vecdot(weight, weight).clamp_(min=1e-30)
    cumulative = (of_rows * energies).cumsum(0)
    marks = (torch.arange(most, device=weight.device) + 0.5) * (step := cumulative[-1] / most)
    rows = torch.searchsorted(cumulative, marks).clamp_(max=len(weight) - 1)
    return weight[rows], step / energies[rows]
