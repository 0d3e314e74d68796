"""Programs that run on a phone, and are fed from here."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.runtimes.adb import Conversation, command, cut_short
from workbench.runtimes.feeding import Program, WholeChunks, dequantize


class SteppedProgram(Program):
    """executor_runner in its server mode, which keeps the cache, and reads its input files again for each line."""

    def __init__(self, folder: Path, conversation: Conversation) -> None:
        super().__init__(folder)
        self.conversation, self.prefill = conversation, 1

    @staticmethod
    def script(program: str, weights: str) -> str:
        """The runner's output file leads to a pipe, so its logits arrive here when they are ready."""
        flags = {"model_path": program, "data_path": weights, "method_name": "forward", "inputs": "token,position"}
        runner = command("executor_runner", flags | {"output_file": "logits", "server_mode": "true"})
        feed = 'while read -r token position; do printf "$token" >token; printf "$position" >position; echo; done'
        # The loop would wait for ever on a runner that has died, so it leaves its process id to be stopped by.
        feed = f"read -r id rest </proc/self/stat; echo $id >feeder; {feed}"
        died = 'echo "executor_runner stopped with status $?" >&2; kill $(cat feeder)'
        piped = f"{{ {feed}; }} | {{ {runner} 3>&1 1>&2 || {{ {died}; }}; }} | cat"
        return f"rm -f feeder && ln -sf /proc/self/fd/3 logits-0.bin && {piped}; false"

    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        line = " ".join("".join(f"\\{byte:03o}" for byte in n.to_bytes(8, "little")) for n in (tokens[0], start))
        return torch.frombuffer(bytearray(self.conversation.ask(line, 4 * self.vocabulary)), dtype=torch.float32)[None]


class DumpedProgram(WholeChunks):
    """Qualcomm's runner keeps nothing between runs, and dumps the logits of a whole prompt."""

    def __init__(self, folder: Path, dump: Callable[[list[int]], bytes]) -> None:
        super().__init__(folder)
        self.dump, self.held = dump, list[int]()
        self.prefill = self.context = self.context - 1

    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        self.held[start:], encoding = tokens, self.manifest["output_encoding"]
        data, dtype = self.dump(self.held), np.dtype("<u2" if encoding else "<f4")
        if len(data) != len(self.held) * self.vocabulary * dtype.itemsize:
            raise cut_short("its logits")
        return dequantize(np.frombuffer(data, dtype).reshape(-1, self.vocabulary)[start:], encoding)

    def window(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        return self._calls(tokens, 0)
