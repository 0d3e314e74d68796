"""Predict the KL that each layer would add in each format, to second order."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from workbench.formats import Format
from workbench.formats.rounding import round_weight
from workbench.methods.gptq import GPTQ
from workbench.methods.gptq.solver import Solver
from workbench.model.architecture import EMBEDDING, HEAD
from workbench.recipes.plan import Plan
from workbench.stages.layers import FloatLayers
from workbench.stages.speed import gpu_products
from workbench.toolkit.inputs import distrust, float_inputs, gram, token_factors

_MOST_WINDOWS = 32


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
    stride, read_by_gptq = -(-len(tokens) // _MOST_WINDOWS), tokens.numel()
    tokens = tokens[::stride]
    importance = {name: each[::stride] if name.endswith(".tokens") else each for name, each in importance.items()}

    def costs(layer: str, of_rows: Tensor, of_columns: Tensor) -> dict[str, float]:
        weight, found = source.weight(layer), {}
        for format in formats.get(layer, ()):
            errors = round_weight(weight, format).dequantize().sub_(weight).square_()
            found[str(format)] = float(of_rows @ errors @ of_columns) / (2 * tokens.numel())
        return found

    by_token = importance[f"{EMBEDDING}.tokens"].flatten()
    uses = by_token.new_zeros(plan.architecture.vocabulary).index_add_(0, tokens.flatten().to(source.device), by_token)
    result = {EMBEDDING: costs(EMBEDDING, uses, importance[f"{EMBEDDING}.channels"])}
    for layers, inputs, routed in float_inputs(source, tokens, description):
        if isinstance(options := plan.recipe.rounding, GPTQ) and not (layers == [HEAD] and plan.shares_head):
            # What is left of each input's error once the others have made up for it.
            factors = token_factors(importance, layers, routed)
            weighted = map(torch.mul, inputs, factors) if options.loss_aware else inputs
            hessian = gram(weighted)
            distrust(hessian, (), len(routed.tokens) if routed else read_by_gptq, bool(routed))
            solver = Solver(hessian, None, options)
            spread = solver.spread[solver.restore][:, solver.restore]
            inputs = [x @ spread.T for x in inputs]
        energies = torch.cat(inputs).flatten(0, 1).square_()
        for layer in layers:
            of_columns = importance[f"{layer}.tokens"].flatten()[routed.tokens if routed else slice(None)] @ energies
            result[layer] = costs(layer, importance[f"{layer}.channels"], of_columns)
    return {layer: found for layer, found in result.items() if found}
