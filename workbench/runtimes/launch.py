"""Start work in the host runtime, and say what that runtime is."""

import platform
from collections.abc import Generator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from workbench.isolation import stream
from workbench.store import digest, version_of

# Attention calls torch's BLAS from the runtime's own threads. If that starts threads too, prefill slows down.
HOST_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def on_host(function: str, *arguments: Any) -> Generator[Any, None, None]:
    """Run a generator of `host` in a child process."""
    return stream(f"workbench.runtimes.host:{function}", *arguments, environment=HOST_ENVIRONMENT)


@cache
def describe_host() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{processor or platform.processor()} ({platform.system()} {platform.machine()})".strip()


def describe_runtime() -> str:
    return f"ExecuTorch {metadata.version('executorch')} with XNNPACK"


def runtime_key() -> str:
    return digest(describe_runtime(), describe_host(), version_of(".runtimes", ".measure"))
