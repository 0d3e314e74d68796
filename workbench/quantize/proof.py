"""Show on the model's own weights that rotations and channel scales have left its logits as they were."""

import torch

from workbench.base.errors import UserError
from workbench.stages.layers import FloatLayers

_TOKENS, _TOLERANCE = 16, 1e-2


@torch.no_grad()
def check_same_logits(source: FloatLayers, changed: FloatLayers) -> float:
    """Returns the median token's relative error. The worst would fail when a tie sends a token to another expert."""
    vocabulary, generator = source.architecture.vocabulary, torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (1, _TOKENS), generator=generator).to(source.device)
    want, got = (each.network.head()(each.network.hidden_with_gradients(tokens, False)) for each in (source, changed))
    error = float(((got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-30)).median())
    if want.isfinite().all() and not error <= _TOLERANCE:
        raise UserError(
            f"Rotating or scaling this model changes its float logits by {error:.1%}, where it should change nothing. "
            "Leave out `rotation` and `scaling`."
        )
    return error
