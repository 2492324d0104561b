"""One process group: a job of its own. A blocking call runs on its caller's thread, and the others join its line."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import _profiler_enabled

from sirtaki import _basics, _native
from sirtaki._communicator import Messages
from sirtaki._exchange import settings_for
from sirtaki.errors import CollectiveError
from sirtaki.torch.distributed import _memory
from sirtaki.torch.distributed._line import Line, Task
from sirtaki.torch.distributed._work import Message, Work, as_pytorch_error

Exchange = Callable[[bytes], Sequence[bytes]]
# It takes the communicator, and then its arguments.
Collective = Callable[..., object]
# PyTorch 2.1, on which the DDP hook runs, has only one error.
_DistError, _StoreError, _NetworkError = (
    getattr(dist, name, dist.DistBackendError) for name in ["DistError", "DistStoreError", "DistNetworkError"]
)


class Group:
    def __init__(
        self,
        name: str,
        exchange: Exchange,
        rank: int,
        size: int,
        origins: Sequence[int],
        timeout: timedelta = dist.default_pg_timeout,
        whole: _native.Oversight | None = None,
    ) -> None:
        """`name` is the back end's. `origins` are the ranks' numbers in the job `whole`, unless this is that job."""
        try:
            with settings_for(exchange, rank, size) as settings:
                self._link = _native.Communicator(settings | _settings_like(name), origins)
        except TimeoutError as error:
            raise _StoreError(f"the process group could not start: {error}") from None
        except CollectiveError as error:
            raise _NetworkError(str(error)) from None
        self.name, self.rank, self.size, self.origins = name, rank, size, list(origins or range(size))
        self.oversight = self._link.oversight
        self.set_timeout(timeout)
        if whole is not None:
            whole.include(self.oversight)
        self._line = Line(self.oversight)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._messages = Messages()
        # Unlike `atexit`, it also works in a process that `multiprocessing` has forked, and only in this process.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=0)
        _outlast_threads(os.getpid())

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.oversight.set_timeout(timeout)

    def calls(self) -> int:
        return self._link.calls()

    def call(
        self,
        title: str,
        collective: Collective,
        arguments: tuple[Any, ...],
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> None:
        """Like `submit`, and waits."""
        line = self._line
        if line.waiting or _profiler_enabled() or not line.turn.acquire(False):
            self.submit(title, collective, arguments, inputs, results).wait()
            return
        try:
            self.run(title, collective, arguments)
        except CollectiveError as error:
            raise as_pytorch_error(error) from None
        finally:
            line.turn.release()

    def submit(
        self,
        title: str,
        collective: Collective,
        arguments: tuple[Any, ...],
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> Work:
        work, task = Work(results, self.oversight, self._line.help_out), partial(self.run, title, collective, arguments)
        if _profiler_enabled():
            work.profile(f"{self.name}:{title}", inputs)
        if (tensors := inputs or results) and tensors[0].is_cuda:
            device = tensors[0].device
            task = partial(self._on_stream, task, device, torch.cuda.current_stream(device).record_event())
        return self._enqueue(task, work)

    def _enqueue(self, task: Task, work: Work) -> Work:
        if not self.close.still_active() or not self._line.thread.is_alive():
            raise ValueError("the process group has been destroyed, or belongs to this process's parent")
        self._line.add(task, work)
        return work

    def after(self, works: Sequence[Work]) -> Work:
        """One that is done when these are."""
        return self._enqueue(lambda: [work.wait() for work in works], Work((), self.oversight, self._line.help_out))

    def run(self, title: str, collective: Collective, arguments: tuple[Any, ...]) -> None:
        """The caller has the turn."""
        link = self._link
        before = link.calls()
        try:
            collective(link, *arguments)
        except Exception as error:
            # A call that is refused here still takes its place, or the others' would meet this rank's next one.
            if link.calls() == before:
                link.refuse(title, str(error))
            raise

    def _on_stream(self, task: Task, device: torch.device, ready: torch.cuda.Event) -> None:
        """On its caller's stream, it would also wait for all that was queued there after the call."""
        stream = self._streams.get(device) or self._streams.setdefault(device, torch.cuda.Stream(device))
        stream.wait_event(ready)
        with torch.cuda.stream(stream):
            task()
        stream.synchronize()

    def send(self, tensor: Tensor, to: int, tag: int) -> Message:
        start = partial(self._link.send, *_memory.lend(_memory.plain(tensor)), to, tag)
        return self._post("send", start, tensor, f"a send to rank {to} of its group")

    def recv(self, tensor: Tensor, source: int | None, tag: int) -> Message:
        plain = _memory.plain(tensor)
        start = partial(self._link.recv, *_memory.lend(plain), source, tag)
        title, sender = ("recvAnySource", "any rank") if source is None else ("recv", f"rank {source}")
        return self._post(
            title, start, tensor, f"a recv from {sender} of its group", partial(_memory.put, tensor, plain)
        )

    def _post(
        self,
        title: str,
        start: Callable[[], _native.Pending[Any]],
        tensor: Tensor,
        description: str,
        deliver: Callable[[], None] = lambda: None,
    ) -> Message:
        try:
            message = Message(start(), tensor, self.oversight, self.timeout, description)
        except CollectiveError as error:
            raise as_pytorch_error(error) from None
        message.deliver_by(deliver)
        if _profiler_enabled():
            message.profile(f"{self.name}:{title}", [tensor])
        self._messages.keep(message.pending)
        return message

    def abort(self, cause: str) -> None:
        """Ends what is under way, on all ranks. No operation touches a tensor once this returns."""
        self.oversight.fail(cause)
        self.close()

    def _close(self) -> None:
        if not isinstance(getattr(sys, "last_value", None), _DistError) and (cause := _basics.fatal_error()):
            self.oversight.fail(cause)
        elif (self._line.waiting or self._line.turn.locked()) and (ending := _failure()):
            self.oversight.fail(repr(ending))
        self._line.close()
        self._link.close()
        self._messages.clear()


def _failure() -> BaseException | None:
    """The exception that is ending the program, or that it is handling."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    # That is how `mp.spawn` ends a process whose function has raised.
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    return error


@cache
def _outlast_threads(process: int) -> None:
    """`multiprocessing` finalizes before it joins a process's threads, which may be saving a checkpoint."""
    join_all: Callable[[], object] = threading._shutdown
    multiprocessing.util.Finalize(None, lambda: _failure() or join_all(), exitpriority=1)


def _settings_like(name: str) -> dict[str, str]:
    """In gloo's place, it uses gloo's interface, and like gloo leaves NCCL to PyTorch."""
    if name != "gloo":
        return {}
    settings = {"SIRTAKI_INTERFACE": os.environ.get("GLOO_SOCKET_IFNAME", ""), "SIRTAKI_GPU_TRANSPORT": "host"}
    return {variable: value for variable, value in settings.items() if not os.environ.get(variable)}
