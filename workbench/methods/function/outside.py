"""Notice when a user's function reads what its fingerprint cannot cover: the environment, files or the clock.

It is watched as it runs, and only in its own thread, so it may start no other. Reading its code instead would also
condemn the parts of a user's module that the function never calls.
"""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from workbench.base.errors import UserError
from workbench.base.snapshots import is_installed

_CLOCKS = ["time", "monotonic", "perf_counter", "process_time"]
_CLOCKS += [f"{name}_ns" for name in _CLOCKS] + ["localtime", "gmtime", "ctime", "strftime"]
_READS = {  # by qualified name. safetensors opens files without Python's knowledge.
    **dict.fromkeys(["_Environ.__getitem__", "_Environ.__iter__", "getcwd"], "the environment"),
    **dict.fromkeys([*_CLOCKS, "datetime.now", "datetime.today", "datetime.utcnow", "date.today"], "the clock"),
    **dict.fromkeys(["stat", "safe_open.get_tensor", "safe_open.get_tensors", "safe_open.get_slice"], "a file"),
}
_STARTS = {"start_new_thread", "start_joinable_thread", "fork", "fork_exec"}
_OTHER_SOURCES = {"subprocess.Popen": "the output of", "os.system": "the output of", "socket.connect": "from"}
_EVENTS = {"open": "the file", "os.listdir": "the folder", "os.scandir": "the folder"} | _OTHER_SOURCES
_GO_BETWEENS = {"os", "posixpath", "ntpath", "genericpath", "pathlib", "collections", "safetensors"}
_GO_BETWEENS |= {"threading", "concurrent", "multiprocessing", "joblib"}
_LOADING_CODE = ("importlib", "linecache", "torch._", "triton", "numba")  # imports, warnings and compilers
_SYSTEM_FILES = ("/proc", "/sys", "/dev")
_watched = threading.local()


def call_watched(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """The refusal comes after the call, where the function cannot catch it."""
    _listen_for_files()
    here, found, started, profiler = sys._getframe(), list[str](), list[str](), sys.getprofile()

    def on_call(frame: FrameType, event: str, builtin: Any) -> None:
        if event == "c_call" or (event == "call" and frame.f_globals is vars(os)):
            called = builtin.__qualname__ if builtin else frame.f_code.co_qualname
            if called in _READS and _is_asked_by_user(frame, here):
                found.append(_READS[called])
            if called in _STARTS and _is_asked_by_user(frame, here):
                started.append(called)

    _watched.call = here, found
    sys.setprofile(on_call)
    try:
        result = function(*arguments, **keywords)
    finally:
        getattr(profiler, "enable", functools.partial(sys.setprofile, profiler))()  # cProfile's is no function
        _watched.call = None
    if started:
        raise UserError(
            f"{name} starts a thread or a process, and what that reads cannot be seen, so a stored result could go "
            "out of date unnoticed. Do the work in the function itself: torch already uses every core."
        )
    if found:
        raise UserError(
            f"{name} reads {found[0]} as it runs, so a stored result could go out of date unnoticed. "
            "Read that into a variable above the function, and use the variable."
        )
    return result


def _is_asked_by_user(frame: FrameType, caller: FrameType) -> bool:
    """Libraries read their own settings and time themselves, which changes no result."""
    for each, _ in traceback.walk_stack(frame):
        is_go_between = each.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS
        if not is_go_between:
            return each.f_back is caller or not is_installed(each.f_code.co_filename)
        if each.f_code.co_name in ("mkdir", "makedirs"):  # for files that it writes
            break
    return False


@functools.cache
def _listen_for_files() -> None:
    """Python has no way to remove such a hook, so there is one for the process."""
    sys.addaudithook(_on_event)


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not getattr(_watched, "call", None):
        return
    caller, found = _watched.call
    subject = details[1] if event == "socket.connect" else details[0]
    if event == "open" and (isinstance(subject, int) or details[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame is caller:
            break
        if frame.f_globals.get("__name__", "").startswith(_LOADING_CODE):
            return
    path = Path(os.fsdecode(subject) if isinstance(subject, bytes) else str(subject))
    if event in _OTHER_SOURCES or not (is_installed(str(path)) or any(map(path.is_relative_to, _SYSTEM_FILES))):
        found.append(f"{_EVENTS[event]} {path}")
