"""Keep other libraries' import-time chatter out of notebooks, and their imports quick."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def collect_seldom() -> None:
    """For a process of our own. At Python's default, a quarter of importing torch is a search for garbage."""
    gc.set_threshold(50_000)


@contextmanager
def quick_exit() -> Iterator[None]:
    """For a process of our own. It ends after its exit handlers, since taking torch apart would take a second more."""
    statuses: list[int] = []

    @atexit.register  # those that are registered later run earlier
    def end() -> None:
        for status in statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        yield
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and tracing, which make millions of small objects that live to the end."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def quiet_imports() -> Iterator[None]:
    """torchao, for one, logs a warning for each CUDA library that a CPU machine cannot load."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), collector_paused():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
