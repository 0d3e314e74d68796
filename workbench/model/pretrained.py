"""A checkpoint's tensors under the names, and in the layout, that transformers' model has for them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from workbench.base.errors import UserError, first_line
from workbench.base.quiet import quiet_imports
from workbench.model.architecture import Discovered
from workbench.model.families import parse_config
from workbench.model.skeleton import model_class
from workbench.model.weight_files import WeightFiles, mismatch


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    before = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


class Pretrained:
    """The tensors are mapped from the files, unless transformers has to rearrange them, as it does for some experts."""

    def __init__(self, files: WeightFiles, settings: dict[str, Any], found: Discovered) -> None:
        stored = {name: files.read(name) for name in files.headers}
        dtype = max(stored.values(), key=Tensor.numel).dtype
        options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            with quiet_imports(), _no_progress_bar(), torch.random.fork_rng(devices=[]):
                config = parse_config(settings)
                model, report = model_class(config).from_pretrained(
                    None, config=config, state_dict=dict(stored), **options
                )
        except Exception as error:  # each conversion has its own kinds
            raise UserError(f"transformers cannot load the weights of {files.name}: {first_line(error)}.") from None

        self.tensors: dict[str, Tensor] = model.state_dict()
        for name, shape, wanted in sorted(report["mismatched_keys"]):
            raise mismatch(files.name, name, tuple(shape), tuple(wanted))
        for name in sorted(report["missing_keys"]):
            raise mismatch(files.name, name, None, tuple(self.tensors[name].shape))
        beyond = f"{found.blocks_path}.{len(model.get_submodule(found.blocks_path))}."
        for name in sorted(each for each in report["unexpected_keys"] if each.startswith(beyond)):
            raise mismatch(files.name, name, "there", None)
        self.linear_layers = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
        self._restore_precision({name: each for name, each in stored.items() if each.itemsize > dtype.itemsize})

    def _restore_precision(self, wider: dict[str, Tensor]) -> None:
        """Some checkpoints keep their small tensors in fp32, and transformers rounded those to the others' type."""
        by_role = defaultdict(list)  # the names can differ in their other parts
        for name, tensor in wider.items():
            by_role[name.rpartition(".")[2]].append(tensor)
        for name, loaded in self.tensors.items():
            candidates = [wider[name]] if name in wider else by_role[name.rpartition(".")[2]]
            alike = (each for each in candidates if each.shape == loaded.shape and each.to(loaded.dtype).equal(loaded))
            self.tensors[name] = next(alike, loaded)
