"""Ctrl-C, as a terminal sends it: to the command and to all of its children."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from workbench.base.entries import UNFINISHED


def start(*arguments, folder=None):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # the tests may be a background job
    )


def check_ends_in_one_line(process):
    try:
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    *progress, last = errors.splitlines()
    assert (process.returncode, last.startswith("Interrupted.")) == (130, True), errors
    assert not [line for line in progress if line.strip() and "%" not in line]


@pytest.mark.parametrize(
    "work",
    [
        "try: interrupt()\nexcept KeyboardInterrupt: pass",
        "try: interrupt()\nexcept KeyboardInterrupt: raise ImportError from None",
        "type('Noisy', (), {'__del__': interrupt})()",
    ],
    ids=["swallowed", "turned into another error", "in a finalizer"],
)
def test_a_library_cannot_hide_it(work):
    script = f"""
import signal, time
from workbench.base.interrupts import stopping_on_interrupt
def interrupt(*_): signal.raise_signal(signal.SIGINT)
with stopping_on_interrupt():
    exec({work!r})
    time.sleep(100)
"""
    check_ends_in_one_line(start("-c", script))


def test_during_the_first_imports():
    script = """
import runpy, signal, sys
sys.addaudithook(lambda event, about: event == "import" and about[0] == "typer" and signal.raise_signal(signal.SIGINT))
runpy.run_module("workbench", run_name="__main__")
"""
    check_ends_in_one_line(start("-c", script, "store"))


@pytest.mark.parametrize(("command", "kind"), [("export", "exports"), ("report", "references")])
def test_while_a_child_process_works(one_block, tmp_path, command, kind):
    (tmp_path / "study.toml").write_text(f'model = "{one_block}"\nrecipes = ["int8"]')
    job = {"export": [one_block, "--recipe", "int8"], "report": ["study.toml"]}[command]
    process = start("-m", "workbench", command, *job, "--out", "out/new.html", "--store", "store", folder=tmp_path)
    while not (any(tmp_path.glob(f"store/v1/{kind}/*{UNFINISHED}")) and psutil.Process(process.pid).children()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    check_ends_in_one_line(process)
    assert not [*tmp_path.rglob(f"*{UNFINISHED}*"), *tmp_path.glob("out")]
    for child in children:
        with suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE  # in a container, nothing may collect an orphan
