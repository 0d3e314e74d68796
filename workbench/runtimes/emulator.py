"""A Qualcomm program on the x86 HTP emulator, fed as Qualcomm's runner feeds it. Runs in a child process."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.runtimes.feeding import WholeChunks, dequantize
from workbench.targets.executorch.decoder import visible
from workbench.targets.executorch.kernels import load_program
from workbench.targets.folder import PROGRAM

_MASK_VALUES = {"uint8": (0, 255), "uint16": (0, 65535), "float32": (-65535, 0)}  # hidden and seen


class EmulatedProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.program = load_program(folder / PROGRAM)
        self.method = cache(self.program.load_method)
        self.inputs: dict[str, str] = self.manifest["inputs"]
        self.caches: dict[str, np.ndarray] = {}  # each with its positions first
        decode = self.program.method_meta("kv_forward")
        for index, (name, dtype) in enumerate(self.inputs.items()):
            if " " in name:
                self.caches[name] = _by_position(name, np.zeros(decode.input_tensor_meta(index).sizes(), dtype))

    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        size = self.prefill if len(tokens) > 1 else 1
        past = self.context - size
        if start > past:  # prefill's cache is shorter than decode's
            return torch.cat([self._call([token], position) for position, token in enumerate(tokens, start)])
        positions = start + torch.arange(size)
        slots = torch.cat([torch.arange(past).where(torch.arange(past) < start, self.context), positions])
        named = {"tokens": np.pad(tokens, (0, size - len(tokens)))[None], "positions": positions.numpy()[None]}
        for name, window in (("mask", None), ("window_mask", self.manifest["window"])):
            hidden, seen = _MASK_VALUES[self.inputs["mask"]]
            named[name] = np.where(visible(positions, slots, window).numpy(), seen, hidden)[None, None]
        named |= {name: np.moveaxis(held[:past], 0, _axis(name)) for name, held in self.caches.items()}
        inputs = [torch.from_numpy(np.ascontiguousarray(named[name], dtype)) for name, dtype in self.inputs.items()]
        output, *new = self.method("prefill_forward" if size > 1 else "kv_forward")(inputs)
        for (name, held), tensor in zip(self.caches.items(), new, strict=True):
            room = held[start : start + len(tokens)]  # the last position is never read again, and has none
            room[:] = _by_position(name, tensor.numpy())[: len(room)]
        return dequantize(output.numpy()[0, : len(tokens)], self.manifest["output_encoding"])


def _axis(cache: str) -> int:
    return 3 if cache.startswith("keys") else 2


def _by_position(cache: str, tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, _axis(cache), 0)
