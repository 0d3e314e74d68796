"""Run native code in a child process, so that an abort or its chatter cannot reach a notebook."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import psutil

from workbench.base.errors import NativeError, UserError


def stream(function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Generator[Any, None, None]:
    """Yield what the generator "module:name" yields in a fresh process, which dies with this iterator.

    It goes by name so that this process never imports it.
    """
    command = [sys.executable, "-P", "-c", "from workbench.base.isolation import serve; serve()"]
    environment = {**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump((os.getpid(), function, arguments), request)
        request.seek(0)
        with subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment) as child:
            assert child.stdout is not None
            try:
                while (message := pickle.load(child.stdout))[0] == "item":
                    yield message[1]
            except (EOFError, pickle.UnpicklingError):
                status = child.wait()
                log.seek(0)
                tail = "\n".join(log.read().decode(errors="replace").strip().splitlines()[-12:])
                raise NativeError(f"The child process stopped with status {status}. Its last output:\n{tail}") from None
            finally:
                child.kill()
    if message[0] == "refused":
        raise UserError(message[1])


def serve() -> None:
    """The child's side. Messages keep the real standard output; whatever libraries print goes to the log."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)

        def send(kind: str, value: object = None) -> None:
            pickle.dump((kind, value), replies, protocol=pickle.HIGHEST_PROTOCOL)
            replies.flush()

        parent, function, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        try:
            for item in pkgutil.resolve_name(function)(*arguments):
                send("item", item)
            send("done")
        except UserError as error:
            send("refused", str(error))


def _exit_with(parent: int) -> None:
    """An orphan would go on writing where the next run writes."""
    while psutil.pid_exists(parent):
        time.sleep(0.5)
    os._exit(1)


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would report the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
