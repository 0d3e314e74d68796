"""The files that hold a model's weights: check that they are whole, and read one tensor at a time."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from workbench.base.errors import UserError, first_line
from workbench.base.files import Stamp, check_link, stamp
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.base.values import read_json

if TYPE_CHECKING:
    from torch import Tensor

_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
SAFE_FILES = (_SAFE, "model*-of-*.safetensors", "model-*.safetensors", f"{_SAFE}.index.json")
PICKLED_FILES = (_PICKLED, "pytorch_model-*.bin", f"{_PICKLED}.index.json")
FLOAT_BITS = {"F32": 32, "F16": 16, "BF16": 16}


class Header(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class WeightFiles:
    """`name` is the model's, for messages."""

    def __init__(self, name: str, files: list[Path], store: Store | None) -> None:
        self.name, self.headers, self.stamps = name, dict[str, Header](), dict[Path, Stamp]()
        self.sources = files
        for file in [_unpickled(each, store) if store and each.suffix == ".bin" else each for each in files]:
            try:
                with safe_open(file, "numpy") as opened:
                    self.stamps[file] = stamp(file)
                    for stored in opened.keys():  # noqa: SIM118
                        header = opened.get_slice(stored)
                        self.headers[stored] = Header(file, tuple(header.get_shape()), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise _not_whole(file, error) from None

    def check_unchanged(self, *files: Path) -> None:
        for file in (each for each in files or self.stamps if self.stamps[each] != stamp(each)):
            raise UserError(f"{file} changed after this study opened it. Create the study again.")

    def read(self, name: str) -> Tensor:
        """In its stored type, and mapped from its file."""
        self.check_unchanged(file := self.headers[name].file)
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)

    def read_all(self) -> dict[str, Tensor]:
        """With one mapping of each file. One for each tensor would count megabytes of its header each time."""
        from safetensors.torch import load_file

        self.check_unchanged()
        return {name: tensor for file in self.stamps for name, tensor in load_file(file).items()}


def weights_in(folder: Path) -> list[Path]:
    """Those that transformers would choose. There are none in a folder of adapters."""
    for single in (folder / _SAFE, folder / _PICKLED):
        if check_link(single).exists():
            return [single]
        if check_link(index := single.with_name(f"{single.name}.index.json")).exists():
            if not (isinstance(shards := read_json(index).get("weight_map"), dict) and shards):
                raise UserError(f"{index} has no weight_map. Download it again.")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    return []


def mismatch(model: str, tensor: str, shape: object, wanted: object) -> UserError:
    return UserError(
        f"The weights of {model} do not match its config.json: {tensor} is {shape or 'missing'}, "
        f"and should be {wanted or 'absent'}. Use the files of one causal language model."
    )


def _not_whole(file: Path, error: Exception) -> UserError:
    return UserError(f"{file} is missing, cut short or a Git LFS pointer ({first_line(error)}). Download it again.")


def _unpickled(file: Path, store: Store) -> Path:
    """The same tensors as safetensors, in the store. `weights_only` runs none of the code that a pickle can hold."""

    def write(folder: Path) -> None:
        import pickle

        import torch
        from safetensors.torch import save_file

        with file.open("rb") as opened:
            if opened.read(1) == pickle.PROTO:  # later files are zip archives
                raise UserError(
                    f"{file} has the format from before PyTorch 1.6, which PyTorch cannot read without running its "
                    "code. Use the model's safetensors. If you trust the file, load it and save it again."
                )
        try:
            tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise UserError(
                f"{file} is damaged, a Git LFS pointer, or holds code beside its tensors, which is never run. "
                "Download it again, or use the model's safetensors."
            ) from None
        except Exception as error:  # a damaged archive fails in many ways
            raise _not_whole(file, error) from None
        if not (isinstance(tensors, dict) and all(isinstance(each, torch.Tensor) for each in tensors.values())):
            raise UserError(f"{file} is not a table of tensors. Use a folder from save_pretrained().")
        owners = {each.untyped_storage().data_ptr(): name for name, each in tensors.items()}.values()
        save_file(
            {
                name: each.contiguous() if name in owners else each.contiguous().clone()
                for name, each in tensors.items()
            },
            folder / _SAFE,
        )

    if not file.is_file():
        raise _not_whole(file, FileNotFoundError(file.name))
    return store.folder("translations", digest(store.file_hash(file), version_of(".model.weight_files")), write) / _SAFE
