"""Runs a Python function as every rank of a job."""

from __future__ import annotations

import base64
import contextlib
import pickle
import re
import secrets
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

import cloudpickle
import numpy as np

from sirtaki import _basics, _native, _settings

T = TypeVar("T")

_LINE_BYTES = 3 << 16


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    flags: Sequence[str],
    executable: str | None = None,
) -> list[T]:
    """Calls `func` on every rank of `sirtaki run FLAGS`, such as `flags=["-np", "4"]`, and returns the results by rank.

    The function reaches rank 0 on its standard input, and the results come back among the lines of its output, so
    hosts need no files in common. `executable` is the hosts' Python.
    """
    mark = secrets.token_hex(16)
    rank = [executable or sys.executable, "-u", "-c", f"import sirtaki._run as it; it.serve({mark!r})"]
    launcher = [sys.executable, "-m", "sirtaki", "run", *flags, "--", *rank]
    call = pickle.dumps((sys.path, cloudpickle.dumps((func, args, kwargs or {}))))
    results = bytearray()
    with subprocess.Popen(launcher, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(call)
            for line in process.stdout:
                before, found, after = line.decode(errors="replace").partition(mark)
                results += base64.b64decode(after)
                # Before the mark is the launcher's prefix, and perhaps a line that the function did not end.
                if not found or not re.fullmatch(r"(\S+ )?(\[0\]( |<stdout>:))?", before):
                    print(before, end="\n" if found else "", flush=True)
        except BaseException:
            process.terminate()
            raise
    if process.returncode != 0:
        raise RuntimeError(f"the job failed with status {process.returncode}")
    return [pickle.loads(result) for result in pickle.loads(results)]


def serve(mark: str) -> None:
    """One rank's part. It has a job of its own, beside any that the function starts."""
    with _settings.translated():
        world = _native.World()
    members = world.process_set(range(world.size))

    def capsule(data: bytes) -> list[Any]:
        return [np.frombuffer(bytearray(data), np.uint8).__dlpack__()]

    [(received, _)] = members.allgather("", capsule(sys.stdin.buffer.read() if world.rank == 0 else b""), 0).wait()
    path, call = pickle.loads(np.asarray(received).data)
    sys.path.extend(folder for folder in path if folder not in sys.path)
    func, args, kwargs = pickle.loads(call)
    result = cloudpickle.dumps(func(*args, **kwargs))
    _basics.shutdown()

    [(received, sizes)] = members.alltoall("", capsule(result), 0, [len(result)] + [0] * (world.size - 1)).wait()
    if world.rank == 0:
        data = pickle.dumps([part.tobytes() for part in np.split(np.asarray(received), np.cumsum(sizes)[:-1])])
        for start in range(0, len(data), _LINE_BYTES):
            print(mark + base64.b64encode(data[start : start + _LINE_BYTES]).decode())
