import os

import psutil
import pytest

from workbench.base.errors import NativeError
from workbench.base.isolation import stream


def chatty_then_abort():
    os.write(1, b"native chatter\n")
    yield "first"
    os.abort()


def endless():
    while True:
        yield os.getpid()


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
