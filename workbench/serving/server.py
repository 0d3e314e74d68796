"""Other programs, started by us, reached on loopback only, and stopped with all that they started."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from workbench.base.errors import NativeError

LOOPBACK = "127.0.0.1"
# Its standard input closes when this process ends, however it ends, and then the whole group is killed.
_WITH_PARENT = ["sh", "-c", 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-', "sh"]
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": LOOPBACK}
_PRIVATE |= {"USE_HUB_KERNELS": "0"}  # or transformers would download code, and run it


@dataclass
class Started:
    process: subprocess.Popen[bytes]
    log: IO[bytes]
    port: int = 0

    def failure(self, what: str) -> NativeError:
        size = os.fstat(self.log.fileno()).st_size
        lines = os.pread(self.log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace").strip().splitlines()
        return NativeError(f"{what} Its last output: {' / '.join(lines[-3:]) or 'none'}")

    def check_alive(self, within: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            raise self.failure(f"The server stopped with status {self.process.wait(within)}.")


@contextmanager
def start(command: Sequence[str]) -> Iterator[Started]:
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        process = subprocess.Popen(
            [*_WITH_PARENT, *command], env=os.environ | _PRIVATE, start_new_session=True, **streams
        )  # type: ignore[call-overload]
        try:
            yield Started(process, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def run(command: Sequence[str], timeout: float) -> None:
    with start(command) as started:
        try:
            if status := started.process.wait(timeout):
                raise started.failure(f"The benchmark stopped with status {status}.")
        except subprocess.TimeoutExpired:
            raise started.failure(f"The benchmark did not finish in {timeout:g} s.") from None


@contextmanager
def serve(command: Sequence[str], timeout: float) -> Iterator[Started]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with start([*command, "--host", LOOPBACK, "--port", str(port)]) as server:
        server.port, deadline = port, time.monotonic() + timeout
        while not _is_healthy(port):
            server.check_alive()
            if time.monotonic() > deadline:
                raise server.failure(f"The server was not ready in {timeout:g} s.")
            time.sleep(0.2)
        yield server


def _is_healthy(port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(LOOPBACK, port, 2)) as link:
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False
