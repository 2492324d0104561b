"""Calls a training function in one generation after another, each from the last commit."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any, Callable, TypeVar

from sirtaki import _basics, _state
from sirtaki.elastic import _children, _outline, _shards
from sirtaki.elastic._states import State, any_rank
from sirtaki.errors import CollectiveError, HostsUpdatedInterrupt

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Makes `func(state, ...)` go on from the last `state.commit()` whenever the job's workers change.

    It starts with the state of the last checkpoint, or else of rank 0. `func` must take all that it needs to go on from
    `state`, and may be called again after it has returned. An exception that no lost worker has caused ends the whole
    job, unless this worker is to leave anyway. A worker that leaves raises `SystemExit(0)`.
    """

    @functools.wraps(func)
    def train(state: State, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, State):
            raise ValueError(f"the first argument must be an elastic State, not {type(state).__name__}")
        outer, _shards.training_thread = _shards.training_thread, threading.get_native_id()
        try:
            return _Training(state).run(lambda: func(state, *args, **kwargs))
        finally:
            _shards.training_thread = outer
            state._commits.release()

    return train


def report(subject: object, text: object) -> None:
    """Prints `subject: text` once for the whole job, in the master's output or else in rank 0's.

    Call it on all ranks, before the commit that makes it past. It then appears whichever rank is lost, and a step that
    is done again does not repeat it. The subject must be new each time, such as `step 50`.
    """
    _state.for_query().worker.report(str(subject), str(text))


def leave() -> None:
    """Has this worker leave at the next commit, as SIGTERM does unless the program handles that itself.

    Outside an elastic job it does nothing.
    """
    if _state.worker is not None:
        _state.worker.leave()


class _Training:
    def __init__(self, state: State) -> None:
        job = _state.for_operation()
        self.state, self.commits, self.worker = state, state._commits, job.worker
        # A newcomer has done all that comes before the function and nothing in it, so each generation starts from here.
        self.sets, self.name_counts = [*job.sets, *job.unfit_sets], job.name_counts.copy()

    def run(self, function: Callable[[], T]) -> T:
        self.worker.start_training()
        is_first = _state.has_trained = True
        while True:
            try:
                if is_first:
                    self._start()
                for hook in _state.generation_hooks:
                    hook()
                if not is_first:
                    self._go_back()
                self._sync()
                try:
                    result = function()
                except HostsUpdatedInterrupt:
                    # It may come from `check_host_updates` alone.
                    self.state._save_commit()
                else:
                    if self._finish():
                        return result
            except Exception as error:
                _children.forgive_deaths()
                if not self.worker.should_rejoin():
                    if not self.worker.is_leaving():
                        self._fail(error)
                        raise
                    print(f"sirtaki: leaving from the last commit, after this error: {error!r}", file=sys.stderr)
            is_first = False
            self._rejoin()

    def _start(self) -> None:
        if not self.commits.has_checkpoints():
            self.state.use_checkpoints()
        # The program may have loaded weights since it made the state.
        self.state.save()

    def _go_back(self) -> None:
        for it in list(_state.restartable):
            it._restart()
        self.state.restore()
        self.state.on_reset()

    def _sync(self) -> None:
        """What is saved changes only once all of rank 0's state has arrived."""
        state, number, is_new = self.state, None, False
        if _basics.rank() == 0:
            number, stored = self.commits.lead(self.worker)
            is_new = number is None
            if stored is not None:
                state._load(_outline.decode(*stored))
                self._go_back()
        number = _basics.broadcast_object(number or 0, name="(the state's commits)")
        state._is_syncing = True
        try:
            state.sync()
        finally:
            state._is_syncing = False
        state.save()
        self.commits.adopt(self.worker, number)
        if is_new:
            self._write_now()

    def _write_now(self) -> None:
        """Returns once the disk has the last commit."""
        if not self.commits.settle(self.worker):
            self.state._write_commit()
            self.commits.settle(self.worker)

    def _finish(self) -> bool:
        """Whether all ranks have finished."""
        any_rank(True, "(the end of training)")
        if _basics.rank() == 0:
            self._write_now()
        return self.worker.finish_training()

    def _fail(self, error: Exception) -> None:
        self.worker.fail(f"{type(error).__name__}: {error}")

    def _hand_over(self) -> None:
        """Keeps the state from being lost with a worker that leaves."""
        try:
            if self.worker.is_last():
                self._write_now()
        except Exception as error:
            self._fail(error)
            raise

    def _rejoin(self) -> None:
        if not self.worker.is_elastic:
            return
        stale = [pending for pending, *_ in _state.job.in_flight.values()] if _state.job else []
        _basics.shutdown()
        try:
            job = _state.Job(self.worker, self.worker.join())
        except SystemExit:
            # After an error, the others may be waiting for this worker for as long as it holds an operation.
            stale.clear()
            self._hand_over()
            raise
        # Their generation is over, but until they have noticed they may write to gradients and weights.
        for pending in stale:
            with contextlib.suppress(CollectiveError, ValueError):
                pending.wait()
        job.name_counts = self.name_counts.copy()
        _basics.open_job(job, [it for it in self.sets if it is not _state.global_process_set])
