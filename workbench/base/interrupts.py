"""Ctrl-C on the command line: one line, an orderly stop, and status 130."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STATUS = 130
_RETRY_SECONDS = 0.02


@contextmanager
def stopping_on_interrupt() -> Iterator[None]:
    """Libraries swallow a KeyboardInterrupt or turn it into other errors, so it is raised until it gets through."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # a background job, or an outer block's
        yield
        return
    is_interrupted, has_timer = False, hasattr(signal, "setitimer")

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if is_interrupted:  # a second Ctrl-C waits for nothing
            raise KeyboardInterrupt
        is_interrupted = True
        _say_last("Interrupted. The store keeps what was finished, so the same command resumes from there.")
        if not has_timer:
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, _raise_if_safe)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
        _raise_if_safe(number, frame)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN if is_interrupted else signal.SIG_DFL)
        if is_interrupted:
            if has_timer:
                signal.setitimer(signal.ITIMER_REAL, 0)
            sys.exit(STATUS)


def _raise_if_safe(number: int, frame: FrameType | None) -> None:
    """Not while the last one is being cleaned up after, and not in an import, where torch's C++ would abort."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    is_importing = any(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))
    if not (error or is_importing):
        raise KeyboardInterrupt


def _say_last(line: str) -> None:
    """Standard error is closed off afterwards, since threads and libraries print tracebacks as they are stopped."""
    is_mid_line = os.isatty(2) or "tqdm" in sys.modules  # after the terminal's ^C, or a progress bar
    os.write(2, b"\n" * is_mid_line + f"{line}\n".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
