"""An exported checkpoint in plain transformers. Runs in a child process."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from workbench.formats import FP8, Scheme
from workbench.formats.codes import Codes
from workbench.model.configs import parse_config
from workbench.model.skeleton import model_class
from workbench.runtimes.feeding import WholeChunks
from workbench.runtimes.launch import default_device
from workbench.stages.gpu import gpu_tensor
from workbench.targets.folder import model_files


def load_model(source: str | Path, device: str, dtype: torch.dtype | str = "auto") -> Any:
    options = {"dtype": dtype, "device_map": device, "use_safetensors": True, "trust_remote_code": False}
    found = AutoConfig.from_pretrained(source, trust_remote_code=False)
    options |= {"experts_implementation": "eager"} if found._experts_implementation == "eager" else {}
    config = parse_config(json.loads(found.to_json_string()))  # a stranger's could name kernels on the hub
    loader = model_class(config) or AutoModelForCausalLM
    return loader.from_pretrained(source, config=config, use_kernels=False, **options).eval()


def _load_in_fp32(folder: Path) -> Any:
    """As the other stages run, so that a difference is the file's."""
    model = load_model(folder, "cpu", torch.float32)
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):  # it widens FP4 to bf16
        compressor.decompress_model(model)
        torch.nn.Module.float(model)
    for layer in model.modules():
        weights: dict[str, Any] = dict(layer.named_parameters(recurse=False))
        for name, weight in weights.items():
            if type(weight).__name__ == "Float8Tensor":  # it keeps its saved type
                widened = gpu_tensor(Codes(FP8(), weight.qdata, weight.scale, None), Scheme(FP8()), torch.float32)
                setattr(layer, name, torch.nn.Parameter(widened, requires_grad=False))
    return model


class PretrainedProgram(WholeChunks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # torchao's int8 kernel subtracts the activations' zero points in the saved type, and fp32 would hide that loss.
        as_saved = default_device() != "cpu" or self.manifest.get("scheme", [None, None])[1]
        source = model_files(folder)[0].parent
        self.model = load_model(source, default_device()) if as_saved else _load_in_fp32(source)
        self.cache: Any = None
        self.read: list[int] = []

    @torch.no_grad()
    def _call(self, tokens: Sequence[int], start: int) -> Tensor:
        unread, extra = list(tokens), len(self.read) - start
        self.read = self.read[:start] + unread
        if not self.manifest.get("rewinds", True):  # a recurrent state cannot be cut back, so the text is read again
            is_now_long = start == self.manifest.get("long_from")  # which changes every rotary frequency
            if extra or len(tokens) > 1 or not start or is_now_long or self.cache is None:
                unread, self.cache = self.read, None
        elif start == 0:
            self.cache = DynamicCache()  # without a config it keeps every position, so it can be cut back
        elif extra:
            self.cache.crop(-extra)
        inputs = torch.tensor([unread], device=self.model.device)
        output = self.model(input_ids=inputs, cache=self.cache, use_cache=True, logits_to_keep=len(tokens))
        self.cache = getattr(output, "cache", None)
        return output.logits[0, -len(tokens) :].float().cpu()
