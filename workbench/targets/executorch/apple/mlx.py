"""Write an MLX program."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.keys import version_of
from workbench.base.store import Store
from workbench.targets.executorch.whole import WeightOnlyLayers, WholeModel, write_whole
from workbench.targets.job import Job
from workbench.targets.target import Target


def load_backend(store: Store) -> None:
    """The Linux wheel leaves out the backend's generated serializer, so it is generated in a copy."""
    from executorch import backends

    shipped = Path(str(resources.files("executorch") / "backends" / "mlx"))

    def generate(folder: Path) -> None:
        shutil.copytree(shipped, folder / "mlx", ignore=shutil.ignore_patterns("third-party", "examples", "test"))
        (folder / "mlx/runtime").mkdir(exist_ok=True)
        for unneeded in ("MLXLoader.h.tmpl", "MLXLoader.cpp.tmpl"):  # of the C++ side, which the generator also writes
            (folder / "mlx/serialization" / unneeded).touch()
        flatc = resources.files("executorch") / "data" / "bin" / "flatc"
        subprocess.run([sys.executable, folder / "mlx/serialization/generate.py", f"--flatc={flatc}"], check=True)

    if not (shipped / "serialization" / "_generated_serializers.py").exists():
        backends.__path__ = [str(store.folder("mlx", version_of("executorch"), generate)), *backends.__path__]
    import executorch.backends.mlx.custom_ops  # noqa: F401


class MLXAttention(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        _, context, heads, size = shape
        self.keys, self.values = (nn.Buffer(torch.zeros(1, heads, context, size)) for _ in range(2))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, start: int, mask: Any, scale: float) -> Tensor:
        mlx, end = torch.ops.mlx, start + queries.shape[1]
        mlx.kv_cache_update(self.keys, keys.transpose(1, 2), start)
        mlx.kv_cache_update(self.values, values.transpose(1, 2), start)
        mask = None if mask is None else torch.where(mask.narrow(1, 0, end), 0.0, -torch.inf)
        held = self.keys[:, :, :, :], self.values[:, :, :, :]
        return mlx.custom_sdpa(queries.transpose(1, 2), *held, start, mask, 0.0, mask is None, scale).transpose(1, 2)


def write_program(job: Job, target: Target, folder: Path) -> Iterator[dict[str, Any]]:
    load_backend(job.store)
    from executorch.backends.mlx import MLXPartitioner
    from executorch.backends.mlx.passes import get_default_passes

    model = WholeModel(job, WeightOnlyLayers, MLXAttention)
    yield write_whole(model, job, MLXPartitioner(), folder, get_default_passes())
