import multiprocessing
import os
import time
from pathlib import Path

import psutil
import pytest

from workbench.base import isolation
from workbench.base.errors import NativeError
from workbench.base.isolation import stream, stream_warm


def chatty_then_abort():
    os.write(1, b"native chatter\n")
    yield "first"
    os.abort()


def endless():
    while True:
        yield os.getpid()


def whereabouts():
    yield os.getpid(), Path.cwd()


def warm_pid():
    ((pid, folder),) = stream_warm("tests.base.test_isolation:whereabouts")
    assert folder == Path.cwd()
    return pid


def test_a_warm_child_is_used_again_only_by_its_parent_and_only_if_it_ended_well(tmp_path, monkeypatch):
    first = warm_pid()
    monkeypatch.chdir(tmp_path)
    assert warm_pid() == first
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(warm_pid) != first

    items = stream_warm("tests.base.test_isolation:endless")
    assert next(items) == first
    second = warm_pid()
    assert second != first
    items.close()
    assert not psutil.pid_exists(first)

    psutil.Process(second).kill()
    os.waitid(os.P_PID, second, os.WEXITED | os.WNOWAIT)
    assert warm_pid() != second


@pytest.mark.parametrize("limit", ["_KEPT_SECONDS", "_KEPT_BYTES"])
def test_an_idle_or_a_large_child_ends(monkeypatch, limit):
    monkeypatch.setattr(isolation, limit, 0.01)
    pid, deadline = warm_pid(), time.monotonic() + 10
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not psutil.pid_exists(pid)


def test_an_abort_becomes_an_error_and_chatter_stays_out(capfd):
    items = stream("tests.base.test_isolation:chatty_then_abort")
    assert next(items) == "first"
    with pytest.raises(NativeError, match="native chatter"):
        next(items)
    assert capfd.readouterr() == ("", "")


def test_an_interrupt_leaves_no_process():
    items = stream("tests.base.test_isolation:endless")
    child = next(items)
    with pytest.raises(KeyboardInterrupt):
        items.throw(KeyboardInterrupt)
    assert not psutil.pid_exists(child)
