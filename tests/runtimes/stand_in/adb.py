"""adb for one phone, whose storage is the folder $PHONE and whose shell is this machine's.

The file $PHONE/fault makes it misbehave, and $PHONE/pushed lists what it was sent.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

root = Path(os.environ["PHONE"])
parser = argparse.ArgumentParser()
for option, default in (("-H", "localhost"), ("-P", "5037"), ("-s", "A1")):
    parser.add_argument(option, default=default)
parser.add_argument("command", choices=["shell", "push", "get-state"])
parser.add_argument("rest", nargs=argparse.REMAINDER)
given = parser.parse_args()
rest = [word.replace("/data/local/tmp", str(root)) for word in given.rest]
fault = (root / "fault").read_text() if (root / "fault").exists() else None

if f"{given.H}:{given.P}" not in ("localhost:5037", "lab:5038"):
    sys.exit(f"adb: failed to check server version: cannot connect to daemon at tcp:{given.H}:{given.P}")
if given.s != "A1" or fault == "unplugged":
    sys.exit(f"adb: device '{given.s}' not found")
if given.command == "get-state":
    print("device")
elif given.command == "shell":
    assert rest[0] == "-T", "a terminal would change binary output"
    os.execvp("sh", ["sh", "-c", " ".join(rest[1:])])
elif fault in ("full", "loose cable") and rest[1].endswith(".ptd"):
    Path(rest[1]).write_bytes(Path(rest[0]).read_bytes()[:1000])
    if fault == "full":
        print(f"adb: error: failed to copy '{rest[0]}' to '{rest[1]}': remote write failed: No space left on device")
        sys.exit(1)
    (root / "fault").write_text("unplugged")
    sys.exit("adb: error: failed to read copy response: EOF")
else:
    shutil.copyfile(*rest)
    with (root / "pushed").open("a") as file:
        print(Path(rest[1]).name, file=file)
