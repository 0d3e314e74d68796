"""Per-token scores of any logits against the float model's."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from workbench.base.store import Arrays

_ROWS = 32  # of vocabulary-wide temporaries at a time, which then stay in the CPU's cache


def _in_runs(logits: Tensor, *others: Tensor) -> Iterable[tuple[Tensor, ...]]:
    return zip(*(each.split(_ROWS if logits.is_cpu else len(logits)) for each in (logits, *others)), strict=True)


def score_tokens(logits: Tensor, reference: Tensor, following: Tensor) -> Tensor:
    """KL, negative log-likelihood and each side's likeliest token, [4, T], from logits [T, V] and next tokens [T]."""
    scores = []
    for got, want, targets in _in_runs(logits, reference, following):
        got, want = got.log_softmax(-1), want.log_softmax(-1)
        nll = -got.gather(-1, targets[:, None])[:, 0]
        likeliest = got.max(-1).indices, want.max(-1).indices
        scores.append(torch.stack([torch.linalg.vecdot(want.exp(), want - got), nll, *likeliest]))
    return torch.cat(scores, 1)


def score_targets(logits: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each target [T], and 1 where it is the likeliest token: [2, T]."""
    scores = []
    for got, wanted in _in_runs(logits, targets):
        got = got.log_softmax(-1)
        chosen = got.gather(-1, wanted[:, None])[:, 0]
        scores.append(torch.stack([chosen, chosen == got.amax(-1)]))
    return torch.cat(scores, 1)


def divergences(slices: Iterable[Tensor], reference: Callable[[int, int], Tensor]) -> np.ndarray:
    """The KL of each row of some logits. `reference` gives its own for a run of the rows."""
    done, found = 0, []
    for logits in slices:
        wanted = reference(done, done := done + len(logits))
        unused = torch.zeros(len(logits), dtype=torch.long, device=wanted.device)
        found.append(score_tokens(logits.to(wanted.device), wanted, unused)[0])
    return torch.cat(found).clamp(min=0).cpu().double().numpy()


def score_windows(
    slices: Iterable[Tensor], reference: Callable[[int, int], Tensor] | None, tokens: np.ndarray
) -> Arrays:
    """Score logits that cover the windows [N, T] in order. `reference` gives its own for a run of the tokens.

    Without a reference there is only "nll".
    """
    following, done, scores = torch.from_numpy(tokens).roll(-1, 1).flatten(), 0, []
    for logits in slices:
        wanted = reference(done, done + len(logits)) if reference else logits
        targets = following[done : (done := done + len(logits))].to(wanted.device)
        scores.append(score_tokens(logits.to(wanted.device), wanted, targets))
        del logits, wanted  # or they would still be held while the next ones are computed
    kl, nll, predicted, expected = torch.cat(scores, 1).view(4, *tokens.shape).cpu().numpy()
    alone = {"nll": nll[:, :-1]}  # a window's last token has no successor
    if reference is None:
        return alone
    likeliest = {"predicted": predicted.astype(np.int32), "expected": expected.astype(np.int32)}
    return alone | {"kl": np.maximum(kl, 0), "top1": (predicted == expected).astype(np.float32)} | likeliest
