"""A Qualcomm program on the x86 HTP emulator, fed as Qualcomm's runner feeds it. Runs in a child process."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.model.caches import visible
from workbench.runtimes.feeding import Program
from workbench.runtimes.host import start_runtime
from workbench.runtimes.launch import DECODED_ON_EMULATOR
from workbench.targets.folder import PROGRAM

_MASK_VALUES = {"uint8": (0, 255), "uint16": (0, 65535), "float32": (-65535, 0)}  # hidden and seen


def dequantize(codes: np.ndarray, encoding: Sequence[float] | None) -> Tensor:
    values = torch.from_numpy(codes.astype(np.float32))
    return values.sub_(encoding[1]).mul_(encoding[0]) if encoding else values


class EmulatedProgram(Program):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.program = start_runtime().load_program(folder / PROGRAM)
        self.inputs: dict[str, str] = self.manifest["inputs"]
        self.caches: dict[str, np.ndarray] = {}  # each with its positions first
        decode = self.program.metadata("kv_forward")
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
        named |= {name: np.moveaxis(cache[:past], 0, _axis(name)) for name, cache in self.caches.items()}
        inputs = [torch.from_numpy(np.ascontiguousarray(named[name], dtype)) for name, dtype in self.inputs.items()]
        output, *new = self.program.load_method("prefill_forward" if size > 1 else "kv_forward").execute(inputs)
        for (name, cache), tensor in zip(self.caches.items(), new, strict=True):
            room = cache[start : start + len(tokens)]  # the last position is never read again, and has none
            room[:] = _by_position(name, tensor.numpy())[: len(room)]
        return dequantize(output.numpy()[0, : len(tokens)], self.manifest["output_encoding"])

    def each(self, tokens: Sequence[int], start: int) -> Iterator[Tensor]:
        return (row for logits in self._calls(tokens, start) for row in logits)

    def window(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """A decode step takes the emulator about as long as a whole prefill, so only the last few tokens get one."""
        split = len(tokens) - DECODED_ON_EMULATOR
        yield from self._calls(tokens[:split], 0)
        for position in range(split, len(tokens)):
            yield self._call(tokens[position : position + 1], position)


def _axis(cache: str) -> int:
    return 3 if cache.startswith("keys") else 2


def _by_position(cache: str, tensor: np.ndarray) -> np.ndarray:
    return np.moveaxis(tensor, _axis(cache), 0)
