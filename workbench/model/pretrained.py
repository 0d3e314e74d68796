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
from workbench.model.architecture import BLOCKS, EMBEDDING, HEAD, Architecture
from workbench.model.configs import parse_config
from workbench.model.skeleton import model_class
from workbench.model.weight_files import WeightFiles, mismatch


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    before = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Pretrained:
    """The tensors are mapped from the files, unless transformers has to rearrange them, as it does for some experts."""

    def __init__(self, files: WeightFiles, settings: dict[str, Any], found: Architecture) -> None:
        self.found, stored = found, files.read_all()
        dtype = max(filter(Tensor.is_floating_point, stored.values()), key=Tensor.numel).dtype
        for name, codes in stored.items():  # those of a released checkpoint, which transformers would widen
            if name.endswith(".weight") and not codes.is_floating_point():
                stored[name] = torch.zeros((), dtype=dtype).expand(codes.shape)
        options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False}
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
        beyond = f"{found.paths[BLOCKS]}.{len(model.get_submodule(found.paths[BLOCKS]))}."
        for name in sorted(each for each in report["unexpected_keys"] if each.startswith(beyond)):
            raise mismatch(files.name, name, "there", None)
        self.linear_modules = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
        self._restore_precision({name: each for name, each in stored.items() if each.itemsize > dtype.itemsize})
        self.origins = {_layout(tensor): name for name, tensor in stored.items()}
        self._stored = stored  # kept, so that no other tensor can come to lie where one of these did

    def describe(self) -> dict[str, Any]:
        embedding, head = (self.tensors[self.found.locate(f"{name}.weight").name] for name in (EMBEDDING, HEAD))
        is_released = 0 in embedding.stride()
        unchanged = {name: self.origins.get(_layout(tensor)) for name, tensor in self.tensors.items()}
        return {
            "tied": embedding.equal(head) and not is_released,
            "bits": 8 * (min(self.tensors.values(), key=Tensor.numel) if is_released else embedding).itemsize,
            "shapes": {name: list(tensor.shape) for name, tensor in self.tensors.items()},
            "linear_modules": self.linear_modules,
            "stored_as": {name: stored for name, stored in unchanged.items() if stored},
        }

    def _restore_precision(self, wider: dict[str, Tensor]) -> None:
        """Some checkpoints keep their small tensors in fp32, and transformers rounded those to the others' type."""
        by_role = defaultdict(list)  # the names can differ in their other parts
        for name, tensor in wider.items():
            by_role[name.rpartition(".")[2]].append(tensor)
        for name, loaded in self.tensors.items():
            candidates = [wider[name]] if name in wider else by_role[name.rpartition(".")[2]]
            alike = (each for each in candidates if each.shape == loaded.shape and each.to(loaded.dtype).equal(loaded))
            self.tensors[name] = next(alike, loaded)
