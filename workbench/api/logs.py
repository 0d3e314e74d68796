"""Saved or pasted runner output, as a profile table."""

from pathlib import Path

from workbench.base.arguments import checked
from workbench.base.errors import UserError
from workbench.base.files import MAX_SETTINGS_MB, check_size, user_path
from workbench.display.logs import Logs
from workbench.runtimes.logs import parse_log


@checked
def read_logs(*logs: str | Path) -> Logs:
    """Each log is a file, or the text itself. With two or more, the last is set against the first."""
    if not logs:
        raise UserError("Give each log as an argument of its own: a file's name, or the runner's output as text.")
    rows, names = [], [Path(log).name for log in logs]
    for number, (log, name) in enumerate(zip(logs, names, strict=True), 1):
        if isinstance(log, str) and ("\n" in log or "PyTorchObserver" in log):
            name, text = f"pasted log {number}", log
        else:
            name += f" ({number})" if names.count(name) > 1 else ""
            path = check_size(user_path(log), MAX_SETTINGS_MB)
            try:  # a model can stop in the middle of a character
                text = path.read_text(encoding="utf-8-sig", errors="replace")
            except OSError as error:
                raise UserError(f"Cannot read {log}: {error.strerror}. Check the path.") from None
        if not (runs := parse_log(text)):
            raise UserError(
                f"{name} has no PyTorchObserver line and no 'Prompt Tokens' statistics. "
                "Save the runner's output up to its end, as UTF-8."
            )
        rows += [{"log": name, "run": index} | run for index, run in enumerate(runs, 1)]
    return Logs(rows)
