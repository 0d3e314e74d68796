"""A folder in mlx-lm. Runs in a child process."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.utils import load_model
from torch import Tensor

from workbench.runtimes.feeding import WholeChunks
from workbench.targets.folder import model_files


class MLXProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model, _ = load_model(model_files(folder)[0].parent)
        self.model.set_dtype(mx.float32)  # as the other stages run, so that a difference is the file's
        self.cache, self.read = make_prompt_cache(self.model), list[int]()

    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        unread, extra = list(tokens), len(self.read) - start
        self.read = self.read[:start] + unread
        if extra and start and can_trim_prompt_cache(self.cache):
            trim_prompt_cache(self.cache, extra)
        elif extra:
            unread, self.cache = self.read, make_prompt_cache(self.model)
        return torch.from_numpy(np.array(self.model(mx.array([unread]), cache=self.cache)[0, -len(tokens) :]))
