"""A barrier at which rank 0 names those who do not come. Programs match its errors, which begin as PyTorch documents."""

from __future__ import annotations

import time
from datetime import timedelta

import torch
from torch.distributed import DistBackendError

from sirtaki.errors import CollectiveError
from sirtaki.torch.distributed._group import Group

# Above those of programs, which have 32 bits.
_TAG = 1 << 32
_MOMENT = timedelta(milliseconds=1)


def monitored_barrier(group: Group, timeout: timedelta, names_all: bool) -> None:
    nothing = torch.empty(0, device="cpu")
    if group.rank != 0:
        try:
            group.send(nothing, 0, _TAG).wait()
            group.recv(nothing, 0, _TAG).wait()
        except DistBackendError as error:
            raise DistBackendError(
                f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while waiting for "
                f"send/recv from rank 0: {error}"
            ) from None
        return

    if problem := _wait_for_all(group, timeout, names_all):
        group.oversight.fail(f"the error: {problem}")
        raise DistBackendError(problem)
    for answer in [group.send(nothing, rank, _TAG) for rank in range(1, group.size)]:
        answer.wait()


def _wait_for_all(group: Group, timeout: timedelta, names_all: bool) -> str | None:
    if timeout < _MOMENT:
        return f"Rank 0 timed out in monitoredBarrier, whose timeout is {timeout}"
    deadline, missing = time.monotonic() + timeout.total_seconds(), []
    for rank, arrival in [(it, group.recv(torch.empty(0, device="cpu"), it, _TAG)) for it in range(1, group.size)]:
        try:
            arrival.wait(max(_MOMENT, timedelta(seconds=deadline - time.monotonic())))
        except DistBackendError:
            missing.append(str(rank))
    try:
        group.oversight.check()
    except CollectiveError as error:
        return f"monitoredBarrier failed: {error}" if missing else None
    if not missing:
        return None
    who = f"Ranks {', '.join(missing)}" if names_all else f"Rank {missing[0]}"
    return f"{who} failed to pass monitoredBarrier in {timeout // _MOMENT} ms"
