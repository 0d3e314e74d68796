"""Run a study's recipes as Ray tasks. They meet only in the store."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workbench.base.arguments import checked
from workbench.base.errors import UserError, WorkbenchError, describe_failure, first_line
from workbench.base.keys import version_of
from workbench.base.progress import STYLE, track
from workbench.base.snapshots import SNAPSHOTS
from workbench.base.store import Store

# The second keeps Ray's own servers on loopback, where it would otherwise listen on the machine's address.
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@checked
@dataclass(frozen=True)
class Ray:
    """`address` is an existing cluster's, or "auto". Without one, a local cluster of `workers` lasts for each call.

    Each task has `threads`: by default the machine's cores shared out, or 4 on an existing cluster.
    """

    address: str | None = None
    workers: int = 2
    threads: int | None = None

    def __post_init__(self) -> None:
        if not find_spec("ray"):
            raise UserError("Ray is not installed. Run: pip install 'quant-workbench[ray]'")
        if self.workers < 1 or (self.threads is not None and self.threads < 1):
            raise UserError("Ray needs at least one worker, with at least one thread.")

    @contextmanager
    def _connected(self, threads: int) -> Iterator[Any]:
        with patch.dict(os.environ, {} if self.address else _PRIVATE), ExitStack() as private:
            import ray

            if ray.is_initialized():  # the user's own connection, which stays theirs
                yield ray
                return
            if not self.address:  # Ray read the variable when it was imported, which may have been before now
                private.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            local = {"num_cpus": self.workers * threads, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            try:
                ray.init(
                    self.address or "local",
                    logging_level="error",
                    log_to_driver=False,
                    **({} if self.address else local),
                )
            except (ConnectionError, ValueError) as error:
                raise UserError(f"Cannot reach Ray at {self.address}: {first_line(error)}.") from None
            try:
                yield ray
            finally:
                ray.shutdown()

    def run(
        self, jobs: Sequence[Callable[[], object]], store: Store, model: Path, on_gpu: bool, description: str
    ) -> list[Exception | None]:
        """Each job's error. Ray runs a job again if its worker dies, and it resumes from the store."""
        threads = self.threads or (4 if self.address else max(1, (os.process_cpu_count() or 1) // self.workers))
        with store.writing():
            (marker := store.root / f"cluster-{uuid.uuid4().hex}").touch()
        try:
            with self._connected(threads) as ray:
                offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                if not any(each.get("CPU", 0) >= threads and each.get("GPU", 0) >= on_gpu for each in offers):
                    wanted = f"{threads} cores{' and a GPU' if on_gpu else ''}"
                    raise UserError(f"No machine in the cluster has {wanted}. Add one, or lower `threads`.")
                task = ray.remote(num_cpus=threads, num_gpus=int(on_gpu), max_retries=3)(_work)
                functions = ray.put(SNAPSHOTS)  # recipes hold only their fingerprints
                pending = [task.remote(job, [marker, model], _code(), threads, functions) for job in jobs]
                return [_outcome(ray, each) for each in track(pending, description, "recipe")]
        finally:
            marker.unlink()


def _code() -> str:
    return version_of(".", "torch", "torchao", "transformers")


def _outcome(ray: Any, pending: Any) -> Exception | None:
    try:
        return ray.get(pending)
    except ray.exceptions.RayError as error:
        return WorkbenchError(f"Ray could not finish it: {str(error).strip().splitlines()[-1]}")


def _work(
    job: Callable[[], object], shared: list[Path], code: str, threads: int, functions: dict[str, bytes]
) -> Exception | None:
    import torch

    for path in (each for each in shared if not each.exists()):
        return UserError(f"A worker cannot see {path}. Put the store and the model on a disk that all machines share.")
    if _code() != code:
        return UserError("A worker has another version of the workbench or its libraries. Install the same on all.")
    os.environ[STYLE] = "log"
    SNAPSHOTS.update(functions)
    torch.set_num_threads(threads)
    try:
        job()
    except Exception as error:
        return error if isinstance(error, WorkbenchError) else WorkbenchError(describe_failure(error))
    return None
