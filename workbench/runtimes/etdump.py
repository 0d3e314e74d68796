"""ETDump's events, by call."""

import json
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from workbench.base.errors import NativeError


class TraceEvent(NamedTuple):
    name: str
    instruction: int
    in_delegate: bool
    start_ns: int
    end_ns: int


def read_etdump(path: Path) -> Iterator[list[TraceEvent]]:
    """The events of each call. A JSON file is left beside the dump.

    ExecuTorch's own reader runs the same flatc and schema, but importing it takes longer than most profiles.
    """
    installed = metadata.distribution("executorch").locate_file
    flatc, schema = installed("executorch/data/bin/flatc"), "executorch/devtools/etdump/etdump_schema_flatcc.fbs"
    flags = ["--size-prefixed", "--json", "--defaults-json", "--strict-json", "-o", path.parent]
    done = subprocess.run([*map(str, [flatc, *flags, installed(schema), "--", path])], capture_output=True, text=True)
    if done.returncode:
        raise NativeError(f"Cannot read the runtime's ETDump: {done.stderr.strip()[-300:] or 'flatc crashed'}.")
    for run in json.loads(path.with_suffix(".json").read_bytes()).get("run_data", []):
        events = [event["profile_event"] for event in run.get("events", []) if "profile_event" in event]
        if run.get("name") == "Execute":
            yield [
                TraceEvent(
                    event.get("name") or event.get("delegate_debug_id_str", ""),
                    event["instruction_id"],
                    not event.get("name"),
                    event["start_time"],
                    event["end_time"],
                )
                for event in events
            ]
