"""A device that computes on the CPU and, like a GPU, refuses to mix its tensors with the CPU's.

Registering it changes torch for good, so it is for a process of its own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
COPIES = aten._to_copy, aten.copy_, aten.to, aten._has_compatible_shallow_copy_type
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_  # a GPU takes indices from the CPU


class Backend(_DummyBackendModule):
    _initialized = False  # it has no random state for checkpointing to keep

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        placed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=f"{NAME}:0", **layout)
        placed.inner = inner
        return placed

    def __repr__(self):
        return f"Placed({self.inner!r})"

    def __getitem__(self, index):
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)  # as in `from_data`

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {}) if all(each is cls for each in types) else NotImplemented


def run(func, args, kwargs):
    operands = (args[:1], args[2:]) if func.overloadpacket in INDEXING else (args, kwargs)
    tensors = [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor)]
    if func.overloadpacket not in COPIES and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"{func} was given tensors on two devices")
    on_cpu = kwargs | {"device": "cpu"} if is_ours(kwargs.get("device")) else kwargs
    inner_args, inner_kwargs = tree_map_only(Placed, lambda each: each.inner, (args, on_cpu))
    output = func(*inner_args, **inner_kwargs)
    if output is None or (kwargs.get("device") and not is_ours(kwargs["device"])):
        return output
    if func._schema.is_mutable and not any(isinstance(each, Placed) for each in tree_leaves((args[:1], kwargs))):
        return output  # a copy into a tensor of the CPU
    output = tree_map(lambda each: Placed(each) if isinstance(each, torch.Tensor) else each, output)
    return return_and_correct_aliasing(func, args, kwargs, output)


def is_ours(device):
    return device is not None and torch.device(device).type == NAME


def register():
    """After this, `device=NAME` works."""
    _setup_privateuseone_for_python_backend(NAME, Backend())

    def create(func, *args, **kwargs):
        return run(func, args, kwargs)

    def from_data(data, *args, device=None, **kwargs):
        """torch's own copies to the device with Python's dispatch turned off."""
        if is_ours(device):
            return make_tensor(data, *args, **kwargs).to(device)
        return make_tensor(data, *args, device=device, **kwargs)

    make_tensor, torch.tensor = torch.tensor, from_data
    library = torch.library.Library("_", "IMPL")
    library.fallback(create, "PrivateUse1")
    return library
