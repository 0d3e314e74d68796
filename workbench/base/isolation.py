"""Run native code in a child process, so that an abort or its chatter cannot reach a notebook."""

import atexit
import gc
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from workbench.base.errors import NativeError, UserError
from workbench.base.quiet import collect_seldom, collector_paused

Stream = Callable[..., Generator[Any, None, None]]
_KEPT_SECONDS, _KEPT_BYTES = 300, 1e9


class _Child:
    expiry: threading.Timer  # while it is idle

    def __init__(self, environment: Mapping[str, str], preload: str = "gc") -> None:
        script = f"from workbench.base.isolation import serve; serve({os.getpid()}, {preload!r})"
        command = [sys.executable, "-P", "-c", script]
        environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self.log, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
        self.process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, env=environment)

    def call(self, function: str, arguments: tuple[Any, ...]) -> Generator[Any, None, None]:
        request = pickle.dumps((Path.cwd(), function, pickle.dumps(arguments)))
        self.log.seek(0)
        self.log.truncate()
        try:
            self.process.stdin.write(request)
            self.process.stdin.flush()
            while (message := pickle.load(self.process.stdout))[0] == "item":
                yield message[1]
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            tail = "\n".join(self.log.read().decode(errors="replace").strip().splitlines()[-12:])
            raise NativeError(f"The child process stopped with status {status}. Its last output:\n{tail}") from None
        if message[0] == "refused":
            raise UserError(message[1])

    def close(self) -> None:
        with suppress(BrokenPipeError), self.log, self.process:
            self.process.kill()


_idle: list[_Child] = []  # whoever takes a child out owns it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def stream(function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Generator[Any, None, None]:
    """Yield what the generator "module:name" yields in a fresh process, which dies with this iterator.

    It goes by name so that this process never imports it.
    """
    with closing(_Child(environment or {})) as child:
        yield from child.call(function, arguments)


@contextmanager
def one_process(module: str, environment: Mapping[str, str]) -> Iterator[Stream]:
    """A `stream` whose calls share a process, as long as they end well. It starts to import `module` at once."""
    spare = [_Child(environment, module)]

    def shared(function: str, *arguments: Any) -> Generator[Any, None, None]:
        child = spare.pop() if spare else _Child(environment)
        with ExitStack() as unless_kept:
            unless_kept.callback(child.close)
            yield from child.call(function, arguments)
            unless_kept.pop_all()
            spare.append(child)

    try:
        yield shared
    finally:
        for child in spare:
            child.close()


def stream_warm(function: str, *arguments: Any) -> Generator[Any, None, None]:
    """The same, for work that is slow to import and leaves no state. A process that ends well is kept for the next."""
    child = _take_idle() or _Child({})
    with ExitStack() as unless_kept:
        unless_kept.callback(child.close)
        yield from child.call(function, arguments)
        if psutil.Process(child.process.pid).memory_info().rss < _KEPT_BYTES:
            unless_kept.pop_all()
            _keep(child)


def warm_up(module: str) -> None:
    """Let the process for the next `stream_warm` import its module meanwhile."""
    _keep(_take_idle() or _Child({}, module))


def _keep(child: _Child) -> None:
    child.expiry = threading.Timer(_KEPT_SECONDS, _expire, [child])
    child.expiry.daemon = True
    _idle.append(child)  # from here, another thread may take it
    child.expiry.start()


def _take_idle() -> _Child | None:
    with suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:  # an interrupt reaches idle children too
            child.close()
        child.expiry.cancel()
        return child
    return None


def _expire(child: _Child) -> None:
    with suppress(ValueError):
        _idle.remove(child)
        child.close()


@atexit.register
def _end_idle() -> None:
    for child in list(_idle):
        _expire(child)


def serve(parent: int, preload: str) -> None:
    """The child's side. Messages keep the real standard output; whatever libraries print goes to the log."""
    collect_seldom()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)

        def send(kind: str, value: object = None) -> None:
            pickle.dump((kind, value), replies, protocol=pickle.HIGHEST_PROTOCOL)
            replies.flush()

        with collector_paused():
            pkgutil.resolve_name(preload)
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            folder, function, arguments = pickle.load(sys.stdin.buffer)
            os.chdir(folder)
            with collector_paused():
                generator = pkgutil.resolve_name(function)
                gc.freeze()  # modules never become garbage
            try:
                for item in generator(*pickle.loads(arguments)):
                    send("item", item)
                send("done")
            except UserError as error:
                send("refused", str(error))
            gc.collect()  # so that an idle process holds no file open
    os._exit(0)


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
