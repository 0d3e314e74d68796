"""An exported checkpoint in plain transformers. Runs in a child process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from workbench.methods.codes import Codes
from workbench.methods.gpu import gpu_tensor
from workbench.recipes.formats import FP8
from workbench.recipes.recipe import Scheme
from workbench.runtimes.feeding import WholeChunks
from workbench.runtimes.launch import default_device


def load_model(source: str | Path, device: str, dtype: torch.dtype | str = "auto") -> Any:
    options = {"dtype": dtype, "device_map": device, "use_safetensors": True, "trust_remote_code": False}
    return AutoModelForCausalLM.from_pretrained(source, **options).eval()


def _load_in_fp32(folder: Path) -> Any:
    """As the other stages run, so that a difference is the file's."""
    model = load_model(folder, "cpu", torch.float32)
    for layer in model.modules():
        weight: Any = getattr(layer, "weight", None)
        if type(weight).__name__ == "Float8Tensor":  # it keeps its saved type
            widened = gpu_tensor(Codes(FP8(), weight.qdata, weight.scale, None), Scheme(FP8()), torch.float32)
            layer.weight = torch.nn.Parameter(widened, requires_grad=False)
    return model


class PretrainedProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # torchao's int8 kernel subtracts the activations' zero points in the saved type, and fp32 would hide that loss.
        as_saved = default_device() != "cpu" or self.manifest["scheme"][1]
        self.model = load_model(folder, default_device()) if as_saved else _load_in_fp32(folder)
        self.cache = DynamicCache()  # without a config it keeps every position, so it can be cut back

    @torch.no_grad()
    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        if start == 0:
            self.cache = DynamicCache()
        elif extra := self.cache.get_seq_length() - start:
            self.cache.crop(-extra)
        inputs = torch.tensor([tokens], device=self.model.device)
        return self.model(inputs, cache=self.cache).logits[0].float().cpu()
