"""An exported checkpoint in plain transformers. Runs in a child process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from workbench.formats import FP8
from workbench.methods.codes import Codes
from workbench.methods.gpu import gpu_tensor
from workbench.recipe import Scheme
from workbench.runtimes.feeding import WholeChunks


def load_model(source: str | Path, device: str) -> Any:
    """A CPU runs it in fp32, which is its quickest, and a GPU in the type that it was saved in."""
    dtype = torch.float32 if device == "cpu" else "auto"
    options = {"dtype": dtype, "device_map": device, "use_safetensors": True, "trust_remote_code": False}
    model = AutoModelForCausalLM.from_pretrained(source, **options)
    for layer in model.modules() if device == "cpu" else ():
        weight: Any = getattr(layer, "weight", None)
        if type(weight).__name__ == "Float8Tensor" and not weight.act_quant_kwargs:  # it keeps its saved type
            widened = gpu_tensor(Codes(FP8(), weight.qdata, weight.scale, None), Scheme(FP8()), torch.float32)
            layer.weight = torch.nn.Parameter(widened, False)
    return model.eval()


class PretrainedProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model = load_model(folder, "cuda" if torch.cuda.is_available() else "cpu")
        self.cache = DynamicCache()  # without a config it keeps every position, so it can be cut back

    @torch.no_grad()
    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        if start == 0:
            self.cache = DynamicCache()
        elif extra := self.cache.get_seq_length() - start:
            self.cache.crop(-extra)
        inputs = torch.tensor([tokens], device=self.model.device)
        return self.model(inputs, past_key_values=self.cache).logits[0].float().cpu()

    def window(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        yield from self._calls(tokens[:-2], 0)
        yield from (self._call([tokens[position]], position) for position in range(len(tokens) - 2, len(tokens)))
