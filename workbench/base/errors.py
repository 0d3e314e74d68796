"""The errors that users see."""

import difflib
from collections.abc import Iterable


class WorkbenchError(Exception):
    """A failure whose message says all that there is to say."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of our call stack."""
        return [f"{type(self).__name__}: {self}"]


class UserError(WorkbenchError):
    """Bad input. The message names the cause and the remedy."""


class NativeError(WorkbenchError):
    """A compiler or runtime failed in its child process."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    choices = list(choices)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    return UserError(f"Unknown {kind} {name!r}.{hint} {listing}")


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of our messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def describe_failure(error: Exception) -> str:
    """For a record of something that failed while the rest went on."""
    return str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {first_line(error)}"
