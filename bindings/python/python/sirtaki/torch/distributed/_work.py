"""The handles of operations that go on in the background."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from sirtaki import _native
from sirtaki._callbacks import call_when_done
from sirtaki.errors import CollectiveError

# How long a signal may have to wait for its handler.
_SLICE_SECONDS = 0.1
# It may do operations on the calling thread, until its argument says that the right one is done.
HelpOut = Callable[[Callable[[], bool]], None]


def as_pytorch_error(error: BaseException) -> BaseException:
    return dist.DistBackendError(str(error)) if isinstance(error, CollectiveError) else error


class Work(dist.Work):
    """Whoever does the operation calls `finish`, once, and then `tell_listeners`."""

    _error: BaseException | None = None
    _is_done = False
    _future: Future[Any] | None = None

    def __init__(self, results: Sequence[Tensor], oversight: _native.Oversight, help_out: HelpOut) -> None:
        super().__init__()
        self._results, self._oversight, self._help_out = results, oversight, help_out
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._listeners: deque[Callable[[], object]] = deque()
        self.profiled: Tensor | None = None

    def profile(self, title: str, inputs: Sequence[Tensor]) -> None:
        """Shows it in the profiler from now until it is finished."""
        self.profiled = torch.autograd._record_function_with_args_enter(title, *inputs)

    def finish(self, error: BaseException | None) -> None:
        if self.profiled is not None:
            torch.autograd._record_function_with_args_exit(self.profiled)
        self._error, self._is_done = error and as_pytorch_error(error), True
        self._unfinished.release()

    def tell_listeners(self) -> None:
        # Two threads may be here, and each listener goes to one.
        with contextlib.suppress(IndexError):
            while self._listeners:
                self._listeners.popleft()()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Running out of `timeout` is an error that leaves the operation as it is. Zero is no limit."""
        if not self._is_done and not self._block(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"the operation has not finished within the timeout of {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def _block(self, seconds: float | None) -> bool:
        if seconds is None and self.profiled is None:
            self._help_out(self.is_completed)
        if not self._is_done and self._oversight.while_awaited(partial(self._unfinished.acquire, True, seconds or -1)):
            self._unfinished.release()
        return self._is_done

    def is_completed(self) -> bool:
        return self._is_done

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._results)

    def get_future(self) -> Future[Any]:
        if self._future is None:
            devices = {tensor.device for tensor in self._results if tensor.is_cuda}
            source: Future[Any] = Future(devices=list(devices))
            # Only an exception from a callback is one to C++ as well, where DDP waits.
            self._future = source.then(lambda _: self.result())
            self._listeners.append(partial(source.set_result, None))
            self._watch()
            if self._is_done:
                self.tell_listeners()
        return self._future

    def get_future_result(self) -> Future[Any]:
        results: Any = torch._C._distributed_c10d.WorkResult
        return self.get_future().then(lambda _: int(results.COMM_ERROR if self._error else results.SUCCESS))

    def _watch(self) -> None:
        """Sees to it that `finish` is called even if nobody waits."""


class Message(Work):
    """A send or a receive. It is finished by the first thread that finds it done."""

    _sender = -1

    def __init__(
        self,
        pending: _native.Pending[Any],
        tensor: Tensor,
        oversight: _native.Oversight,
        timeout: timedelta,
        description: str,
    ) -> None:
        super().__init__([tensor], oversight, lambda _: None)
        self.pending, self._timeout, self._description = pending, timeout, description
        self._untaken = threading.Lock()
        self._deliver: Callable[[], None] = lambda: None

    def deliver_by(self, deliver: Callable[[], None]) -> None:
        """`deliver` is the last part of the operation."""
        self._deliver = deliver

    def profile(self, title: str, inputs: Sequence[Tensor]) -> None:
        super().profile(title, inputs)
        self._watch()

    def _watch(self) -> None:
        call_when_done(self.pending, self._take)

    def _take(self) -> None:
        if not self._untaken.acquire(blocking=False):
            return
        try:
            self._sender = self.pending.wait()
            self._deliver()
        except Exception as error:  # noqa: BLE001 - it is for whoever waits.
            self.finish(error)
        else:
            self.finish(None)
        self.tell_listeners()

    def _block(self, seconds: float | None) -> bool:
        deadline = time.monotonic() + (seconds or self._timeout.total_seconds())
        while not self.pending.poll(max(0.0, min(_SLICE_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                if seconds is not None:
                    return False
                self._oversight.fail(f"the timeout of {self._timeout} in {self._description}")
                deadline = float("inf")
        # The profiler takes an operation that ends on the thread where it began to have blocked that thread.
        if self.profiled is None:
            self._take()
        return super()._block(None)

    def is_completed(self) -> bool:
        return self.pending.poll(0.0) and self._block(None)

    def source_rank(self) -> int:
        self.wait()
        return self._sender
