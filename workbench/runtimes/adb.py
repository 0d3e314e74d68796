"""An Android device, reached through the user's own `adb`."""

import os
import select
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from workbench.base.arguments import checked
from workbench.base.errors import NativeError, UserError, WorkbenchError
from workbench.base.files import user_path
from workbench.base.progress import track

HOME = "/data/local/tmp/quant-workbench"
_QUICK_SECONDS = 30


@checked
@dataclass(frozen=True)
class Phone:
    """`runners` is a folder with ExecuTorch's runners, built for Android, and any libraries that they load.

    `serial` chooses among several devices, and `host` ("name" or "name:port") is another machine's adb server.
    `timeout` is the longest wait for any one step, in seconds.
    """

    runners: str | Path
    serial: str | None = None
    host: str | None = None
    timeout: float = 600

    def __post_init__(self) -> None:
        if not user_path(self.runners).is_dir():
            raise UserError(f"{self.runners} is not a folder. Name the one that holds ExecuTorch's Android runners.")
        if not self.timeout > 0:
            raise UserError("A phone's time-out must be a positive number of seconds.")

    def files_for(self, runner: str) -> dict[str, Path]:
        folder = user_path(self.runners)
        if not (folder / runner).is_file():
            raise UserError(
                f"There is no {runner} in {folder}. Build it for Android from ExecuTorch, and put it there."
            )
        return {file.name: file for file in [folder / runner, *sorted(folder.glob("*.so"))]}


class Connection:
    """Commands run in `HOME`. A lost or full phone is a `UserError`, and a command that fails is a `NativeError`."""

    def __init__(self, phone: Phone) -> None:
        if not (adb := shutil.which("adb")):
            raise UserError("There is no `adb` on the PATH. Install Android's platform tools.")
        host, _, port = (phone.host or "").partition(":")
        options = {"-H": host, "-P": port, "-s": phone.serial}
        self.adb = [adb, *(word for pair in options.items() if pair[1] for word in map(str, pair))]
        self.timeout = phone.timeout

    def _adb(self, *arguments: str | Path, timeout: float | None = None) -> subprocess.CompletedProcess[bytes]:
        seconds = min(timeout or self.timeout, self.timeout)
        try:
            return subprocess.run([*self.adb, *arguments], capture_output=True, timeout=seconds, input=b"")
        except subprocess.TimeoutExpired:
            raise self._too_slow(seconds) from None

    def _too_slow(self, seconds: float) -> UserError:
        return UserError(f"The phone did not answer in {seconds:g} s. Check it, or give Phone a longer `timeout`.")

    def _checked(self, *arguments: str | Path) -> subprocess.CompletedProcess[bytes]:
        if (done := self._adb(*arguments)).returncode:
            raise self._failure(done.returncode, done.stdout[-2000:] + done.stderr)
        return done

    def _failure(self, status: int, output: bytes) -> WorkbenchError:
        text = "\n".join(output.decode(errors="replace").strip().splitlines()[-12:])
        if "No space left on device" in text:
            return UserError(f"The phone's storage is full. Free some. Our own files there are in {HOME}.")
        if (state := self._adb("get-state", timeout=_QUICK_SECONDS)).stdout.strip() != b"device":
            reason = (state.stderr or state.stdout).decode(errors="replace").strip().partition("\n")[0]
            return UserError(f"Cannot reach the phone ({reason}). Check `adb devices`, and choose one by its serial.")
        return NativeError(f"The command on the phone stopped with status {status}. Its last output:\n{text}")

    def _in_home(self, script: str) -> list[str]:
        return [
            "shell",
            "-T",
            f"mkdir -p {HOME} && cd {HOME} && export LD_LIBRARY_PATH=. ADSP_LIBRARY_PATH=. && {script}",
        ]

    def shell(self, script: str) -> tuple[bytes, str]:
        """Its standard output, and its log."""
        done = self._checked(*self._in_home(script))
        return done.stdout, done.stderr.decode(errors="replace")

    def execute(self, runner: str, flags: Mapping[str, object]) -> tuple[bytes, str]:
        """The phone has its own time-out, since stopping adb would leave the runner going."""
        return self.shell(command(runner, flags, f"timeout {self.timeout + 5:.0f}"))

    @cached_property
    def properties(self) -> dict[str, str]:
        names = {"model": "ro.product.model", "soc": "ro.soc.model", "serial": "ro.serialno"}
        names["build"] = "ro.build.fingerprint"
        values = self.shell("; ".join(f"getprop {name}" for name in names.values()))[0].decode(errors="replace")
        return dict(zip(names, values.splitlines(), strict=False))

    def sync(self, files: Mapping[str, tuple[Path, str]]) -> None:
        """Push the files, given by name with their SHA-256, that the phone does not already hold whole."""
        listing = self.shell(f"sha256sum {shlex.join(f'./{name}' for name in files)} 2>/dev/null; true")[0]
        held = set(listing.decode(errors="replace").splitlines())
        changed = [name for name, (_, wanted) in files.items() if f"{wanted}  ./{name}" not in held]
        for name in track(changed, "Pushing to the phone", "file") if changed else ():
            self._checked("push", files[name][0].resolve(), f"{HOME}/{name}")
        self.shell("chmod -R u+rwx .")

    def write(self, name: str, data: bytes) -> None:
        """Users' text goes in files, and never into a command."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(data)
            self._checked("push", Path(scratch, name), f"{HOME}/{name}")

    def take(self, name: str) -> bytes:
        """A file's contents, which are then removed from the phone. A file that is not there is empty."""
        return self.shell(f"if [ -e {name} ]; then cat {name} && rm {name}; fi")[0]

    @contextmanager
    def converse(self, script: str) -> Iterator["Conversation"]:
        with tempfile.TemporaryFile() as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            with subprocess.Popen([*self.adb, *self._in_home(script)], bufsize=0, **pipes) as process:  # type: ignore[call-overload]
                try:
                    yield Conversation(self, process, log)
                finally:
                    process.kill()


@dataclass
class Conversation:
    """A running command that answers each line with bytes."""

    connection: Connection
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def ask(self, line: str, size: int) -> bytes:
        questions, answers, answer = self.process.stdin, self.process.stdout, bytearray()
        assert questions and answers
        try:
            questions.write(f"{line}\n".encode())
            while len(answer) < size:
                if not select.select([answers], [], [], self.connection.timeout)[0]:
                    raise self.connection._too_slow(self.connection.timeout)
                if not (more := os.read(answers.fileno(), size - len(answer))):
                    raise BrokenPipeError
                answer += more
        except BrokenPipeError:
            questions.close()
            status = self.process.wait(_QUICK_SECONDS)
            self.log.seek(0)
            raise self.connection._failure(status, self.log.read()) from None
        return bytes(answer)


def command(runner: str, flags: Mapping[str, object], prefix: str = "") -> str:
    """An Android build logs to logcat, so that process's lines are added to its standard error."""
    words = [f"./{runner}", *(f"--{name}={value}" for name, value in flags.items())]
    noted = shlex.join(["sh", "-c", 'echo $$ >pid; exec "$@"', "sh", *words])
    return f'({prefix} {noted}; status=$?; logcat -d -s ExecuTorch --pid="$(cat pid)" >&2 2>/dev/null; exit $status)'


def cut_short(what: str) -> UserError:
    """For a runner that does not check its own writes."""
    return UserError(f"The runner did not write all of {what}, so the phone's storage may be full. Free some.")
