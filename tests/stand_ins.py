"""Fixtures that put stand-ins for adb and vLLM on the PATH."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import workbench as wb

STAND_IN = Path(__file__).parent / "runtimes/stand_in"
REAL_RUNNERS = os.environ.get("WORKBENCH_TEST_RUNNERS")  # a folder of ExecuTorch's own, built for this machine


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def phone(tmp_path, monkeypatch):
    (storage := tmp_path / "phone").mkdir()
    python = f"exec {shlex.quote(sys.executable)}"
    script(tmp_path / "bin/adb", f'{python} -S {shlex.quote(str(STAND_IN / "adb.py"))} "$@"')
    script(
        tmp_path / "bin/getprop",
        f'case $1 in ro.soc.model) echo SM8650;; *model) echo Pixel;; *) echo "{storage}";; esac',
    )
    script(tmp_path / "bin/logcat", 'cat "$PHONE/log of ${4#--pid=}"')
    for name in ("llama_main", "executor_runner", "qnn_llama_runner"):
        libraries = f'export LD_LIBRARY_PATH="$QUALCOMM"; {python} {shlex.quote(str(STAND_IN / "runners.py"))} {name}'
        script(tmp_path / "my runners" / name, f'{libraries} "$@"')
    if REAL_RUNNERS:
        shutil.copytree(REAL_RUNNERS, tmp_path / "my runners", dirs_exist_ok=True)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("PHONE", str(storage))
    return wb.Phone(tmp_path / "my runners", serial="A1", host="lab:5038")


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """Gives a function that lists the calls so far, each with its parsed flags."""
    calls = tmp_path / "vllm calls"
    command = shlex.join(map(str, [sys.executable, "-S", STAND_IN / "vllm_cli.py", calls]))
    script(tmp_path / "bin/vllm", f'exec {command} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda: [json.loads(line) for line in calls.read_text().splitlines()]
