"""Runs a job of sirtaki-bench and watches its ranks' TCP connections through /proc.

    network/hosts 16 unshaped python3 connections.py RANKS COMMAND...

Prints "connections<TAB>N", the most that any rank had established at once. It counts every sirtaki-bench that it can
see, so it belongs in the private process namespace that `hosts` makes.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

ESTABLISHED = "01"


def connections(process: Path) -> int:
    files = {os.readlink(file) for file in (process / "fd").iterdir()}
    sockets = [line.split() for table in (process / "net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return len(files & {f"socket:[{fields[9]}]" for fields in sockets if fields[3] == ESTABLISHED})


def main() -> None:
    ranks, job = int(sys.argv[1]), subprocess.Popen(sys.argv[2:], stdout=sys.stderr)
    most: dict[Path, int] = {}
    while job.poll() is None:
        for process in Path("/proc").glob("[0-9]*"):
            # Processes end, and files close, while they are being read.
            with contextlib.suppress(OSError):
                if (process / "comm").read_text() == "sirtaki-bench\n":
                    most[process] = max(most.get(process, 0), connections(process))
        time.sleep(0.02)
    if job.returncode != 0 or len(most) != ranks:
        sys.exit(f"the job ended with status {job.returncode}, and {len(most)} of its {ranks} ranks were seen")
    print(f"connections\t{max(most.values())}")


if __name__ == "__main__":
    main()
