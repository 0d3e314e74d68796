"""Predict the KL that each layer would add in each format, to second order."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from workbench.formats import Blocks, Format
from workbench.formats.rounding import round_weight
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.calibration import table_solver
from workbench.methods.gptq.solver import Solver
from workbench.methods.nearest import Nearest
from workbench.model.architecture import EMBEDDING, HEAD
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
        if solver:  # what is left of each input's error once the others have made up for it
            spread = _spread(solver)
            inputs = [x @ spread.T for x in inputs]
        energies = torch.cat(inputs).flatten(0, 1).square_()
        for layer in layers:
            of_columns = importance[f"{layer}.tokens"].flatten()[routed.tokens if routed else slice(None)] @ energies
            result[layer] = costs(layer, importance[f"{layer}.channels"], of_columns)
    return {layer: found for layer, found in result.items() if found}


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
