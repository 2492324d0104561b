"""The order in which a group's collectives run, which must be the same on all ranks.

That is the order of the calls. But a future's callback may start collectives too, as PowerSGD's do, and it runs when it
is attached on a rank where the future is done by then, and later on the others. So its collectives get the place in
the line at which it was attached. Only PyTorch's class of futures sees that moment, and so its methods are wrapped.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from queue import SimpleQueue
from typing import Any, Callable

import torch

from sirtaki import _native
from sirtaki.torch.distributed._work import Work

Task = Callable[[], object]

_places = itertools.count()


class _Running(threading.local):
    """The line whose turn this thread has, and the place of the callback that it is in."""

    line: Line | None = None
    place = -1


_running = _Running()


class Line:
    """Tasks wait here for the line's thread, or for a caller who needs their result."""

    def __init__(self, oversight: _native.Oversight) -> None:
        _wrap_futures()
        self._oversight = oversight
        self.waiting: deque[tuple[int, Task, Work]] = deque()
        # Held by the thread that runs collectives.
        self.turn = threading.Lock()
        # Finished, with callbacks that have yet to run.
        self._untold: deque[Work] = deque()
        self._last_callback = -1
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="sirtaki-group", daemon=True)
        self.thread.start()

    def add(self, task: Task, work: Work) -> None:
        if _running.line is not self:
            self.waiting.append((next(_places), task, work))
            self._bell.put(True)
            return
        if _running.place < self._last_callback:
            self._oversight.fail("callbacks that start collectives, and were attached out of their futures' order")
        self._last_callback = _running.place
        while self.waiting and self.waiting[0][0] < _running.place:
            self._run(*self.waiting.popleft()[1:])
        self._run(task, work)
        self._untold.pop().tell_listeners()

    def help_out(self, is_done: Callable[[], bool]) -> None:
        """Runs tasks on a thread that would otherwise only wait for them."""
        if _running.line is self:
            while (self._untold or self.waiting) and not is_done():
                self._step()
        elif self.turn.acquire(False):
            try:
                while self.waiting and not is_done():
                    self._take_turn()
            finally:
                self.turn.release()

    def close(self) -> None:
        """Returns when all tasks have run."""
        self._bell.put(False)
        if _running.line is not self:
            self._oversight.while_awaited(self.thread.join)

    def _serve(self) -> None:
        while self._bell.get():
            with self.turn:
                if self.waiting:
                    self._take_turn()

    def _take_turn(self) -> None:
        outer, _running.line = _running.line, self
        try:
            self._step()
        finally:
            while self._untold:
                self._step()
            _running.line = outer

    def _step(self) -> None:
        if self._untold:
            self._untold.popleft().tell_listeners()
        else:
            self._run(*self.waiting.popleft()[1:])

    def _run(self, task: Task, work: Work) -> None:
        try:
            task()
        except BaseException as error:
            work.finish(error)
            if not isinstance(error, Exception):
                raise
        else:
            work.finish(None)
        finally:
            self._untold.append(work)


@functools.cache
def _wrap_futures() -> None:
    futures: Any = torch._C.Future
    futures.then, futures.add_done_callback = _placing(futures.then), _placing(futures.add_done_callback)
    wait = futures.wait

    def wait_in_callback(future: Any) -> Any:
        if _running.line is not None:
            _running.line.help_out(future.done)
        return wait(future)

    futures.wait = wait_in_callback


def _placing(attach: Callable[..., Any]) -> Callable[..., Any]:
    def attach_with_place(future: Any, callback: Callable[[Any], Any]) -> Any:
        return attach(future, callback if future.done() else functools.partial(_call_at, next(_places), callback))

    return attach_with_place


def _call_at(place: int, callback: Callable[[Any], Any], future: Any) -> Any:
    outer, _running.place = _running.place, place
    try:
        return callback(future)
    finally:
        _running.place = outer
