"""ETDump's events, by call."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class TraceEvent(NamedTuple):
    name: str
    instruction: int
    in_delegate: bool
    start_ns: int
    end_ns: int


def read_etdump(path: Path) -> Iterator[list[TraceEvent]]:
    """The events of each call. ExecuTorch's Inspector does not say which instruction an event belongs to."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    for run in deserialize_from_etdump_flatcc(path.read_bytes()).run_data:
        events = [event.profile_event for event in run.events or [] if event.profile_event]
        if run.name == "Execute":
            yield [
                TraceEvent(e.name or e.delegate_debug_id_str, e.instruction_id, not e.name, e.start_time, e.end_time)
                for e in events
            ]
