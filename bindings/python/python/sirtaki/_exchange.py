"""Ranks that find each other through a store or a function, and not through their launcher."""

from __future__ import annotations

import contextlib
import operator
import os
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Callable, Protocol, Union

from sirtaki import _native, _settings

# For a store that has none.
_TIMEOUT = timedelta(minutes=5)
_LONGEST_PAUSE_SECONDS = 0.05
_MARK_BYTES = 16


class Store(Protocol):
    """What every `torch.distributed.Store` has."""

    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...
    def add(self, key: str, amount: int, /) -> int: ...


Exchange = Union[Store, Callable[[bytes], Sequence[bytes]]]


@contextlib.contextmanager
def settings_for(through: Exchange | None, rank: int | None, size: int | None) -> Iterator[dict[str, str]]:
    """The settings with which to join. The job must be joined within the block."""
    settings = _settings.translate(os.environ)
    if through is None and rank is None and size is None:
        yield settings
        return
    if through is None or rank is None or size is None:
        raise ValueError("give through, rank and size together")
    if not 0 <= operator.index(rank) < operator.index(size):
        raise ValueError(f"there is no rank {rank} in a job of {size}")
    exchange = through if callable(through) else exchange_in(through, rank, size, getattr(through, "timeout", _TIMEOUT))
    rendezvous = _native.Rendezvous(settings, rank, size, exchange)
    yield settings | rendezvous.settings


def exchange_in(
    store: Store, rank: int, size: int, timeout: timedelta, check: Callable[[], None] = lambda: None
) -> Callable[[bytes], list[bytes]]:
    """The store may hold anything that earlier jobs have left, as after a restart by torchrun.

    So rank 0 makes a roll call with a new number, the others answer whichever is the latest, and a rank takes a result
    only if that has its own random mark. The waits answer Ctrl-C, and end if `check` raises.
    """

    def has(key: str) -> bool:
        return store.add(f"sirtaki/{key}", 0) > 0

    def answer(call: int, own: bytes) -> None:
        store.set(f"sirtaki/{call}/{rank}", own)
        store.add(f"sirtaki/{call}/{rank}/came", 1)

    def attempts(missing: Callable[[], list[int]]) -> Iterator[None]:
        start = time.monotonic()
        while True:
            yield
            check()
            if (waited := time.monotonic() - start) >= timeout.total_seconds():
                raise TimeoutError(f"the ranks {missing()} have not come within the timeout of {timeout}")
            time.sleep(min(waited / 8, _LONGEST_PAUSE_SECONDS))

    def absent(call: int) -> list[int]:
        return [it for it in range(size) if not has(f"{call}/{it}/came")]

    def lead(own: bytes) -> bytes:
        call = store.add("sirtaki/calls", 1)
        answer(call, own)
        tries = attempts(lambda: absent(call))
        for other in range(1, size):
            while not has(f"{call}/{other}/came"):
                next(tries)
        result = b"".join(store.get(f"sirtaki/{call}/{it}") for it in range(size))
        store.set(f"sirtaki/{call}/result", result)
        store.add(f"sirtaki/{call}/done", 1)
        return result

    def follow(own: bytes) -> bytes:
        call, is_stale = 0, True
        tries = attempts(lambda: [0] if is_stale else absent(call) or [0])
        while True:
            # Read first, since rank 0 may finish this call and begin the next at any moment.
            latest = store.add("sirtaki/calls", 0)
            if not is_stale and has(f"{call}/done"):
                if own in (result := store.get(f"sirtaki/{call}/result")):
                    return result
                is_stale = True
            elif latest != call:
                call, is_stale = latest, False
                answer(call, own)
            else:
                next(tries)

    def exchange(own: bytes) -> list[bytes]:
        """All ranks' messages have one length."""
        marked = os.urandom(_MARK_BYTES) + own
        result = follow(marked) if rank else lead(marked)
        return [result[start : start + len(marked)][_MARK_BYTES:] for start in range(0, len(result), len(marked))]

    return exchange
