"""An export for a user's own target, run by that target's `load`."""

from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.base.errors import UserError
from workbench.base.keys import digest
from workbench.runtimes import feeding
from workbench.runtimes.launch import Runtime, describe_host
from workbench.targets.custom import Target


class _Program(feeding.WholeChunks):
    """It has no cache, so every call reads the whole text."""

    def __init__(self, target: Target, folder: Path) -> None:
        super().__init__(folder)
        self.name, self.logits, self.read = target.name, target.load(folder), list[int]()

    @torch.no_grad()
    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        self.read = [*self.read[:start], *tokens]
        logits, wanted = self.logits(torch.tensor([self.read])), [1, len(self.read), self.vocabulary]
        if list(getattr(logits, "shape", ())) != wanted:
            raise UserError(f"The function that {self.name}'s `load` gives must return logits of shape {wanted}.")
        return torch.as_tensor(logits)[0, start:].float().cpu()


class CustomRuntime(Runtime):
    def missing(self) -> str | None:
        return self.target.missing() or self.target.why_not_run()

    def describe(self) -> dict[str, str]:
        return {"runtime": f"The `load` of {self.target.name}", "host": describe_host(), "route": "whole sequences"}

    @property
    def key(self) -> str:
        return digest(super().key, self.target.toolchain())

    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        target = self.target
        assert isinstance(target, Target)
        yield from getattr(feeding, function)(partial(_Program, target, self.folder), *arguments)

    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        raise UserError(self.target.why_not_timed)
