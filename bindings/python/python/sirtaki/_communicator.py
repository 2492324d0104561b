"""Blocking collectives that all ranks call in one order, for tensors of any framework."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Callable, Generic, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from sirtaki import _arrays, _native
from sirtaki._callbacks import call_when_done
from sirtaki._exchange import Exchange, settings_for
from sirtaki._operations import Average, checked_tag

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def _in_order(method: F) -> F:
    """A call that is refused on this rank still takes its place, or the others' would meet this rank's next one."""

    @functools.wraps(method)
    def call(self: InOrder[Any], *arguments: Any, **options: Any) -> Any:
        before = self._native.calls()
        try:
            return method(self, *arguments, **options)
        except Exception as error:
            if self._native.calls() == before:
                self._native.refuse(method.__name__, str(error))
            raise

    return cast("F", call)


class Messages(deque[Any]):
    """Unfinished sends and receives, which keep their claims to their memory even if the program drops them."""

    def keep(self, pending: _native.Pending[Any]) -> None:
        self.append(pending)
        # Looking at two for each new one keeps the finished ones few.
        with contextlib.suppress(IndexError):
            for _ in range(2):
                if not (oldest := self.popleft()).is_done():
                    self.append(oldest)


class Request(Generic[T]):
    """A send or a receive that goes on in the background. Its tensor is not the program's until it is done."""

    def __init__(self, pending: _native.Pending[T]) -> None:
        self._pending = pending

    def wait(self) -> T:
        """Blocks until it is done. A receive returns its sender. Call it once."""
        return self._pending.wait()

    def poll(self) -> bool:
        """Whether `wait` would return at once."""
        return self._pending.poll(0.0)

    def on_done(self, callback: Callable[[Request[T]], object]) -> None:
        """Calls `callback(self)` on the callbacks' thread, once `wait` would return at once."""
        call_when_done(self._pending, lambda: callback(self))


class InOrder(abc.ABC, Generic[T]):
    """A job whose ranks make the same blocking calls in the same order, which needs no negotiation and no `init`.

    All ranks make their communicators in the same order. `through`, `rank` and `size` are as for `init`. The methods do
    what the functions of their names do, but a tensor that is written must be contiguous, and none is differentiable.
    Ctrl-C in a blocking call ends the job on all ranks.
    """

    def __init__(self, *, through: Exchange | None = None, rank: int | None = None, size: int | None = None) -> None:
        with settings_for(through, rank, size) as settings:
            self._open(_native.Communicator(settings))

    def _open(self, native: _native.Communicator) -> Self:
        self._native = native
        self._messages = Messages()
        self.rank, self.size, self.local_rank, self.local_size = native.place
        return self

    @abc.abstractmethod
    def _lend(self, inputs: Sequence[T], outputs: Sequence[T] = ()) -> tuple[list[Any], int]:
        """Their capsules, and their stream."""

    @abc.abstractmethod
    def _adopt(self, array: _native.Array) -> T: ...

    def close(self) -> None:
        """Leaves the job, as the end of a `with` block or of the program does."""
        self._native.close()
        self._messages.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_in_order
    def subset(self, ranks: Iterable[int]) -> Self | None:
        """A communicator of `ranks` alone, numbered from 0. All ranks call this, and the others get None."""
        native = self._native.subset(list(ranks))
        return native and object.__new__(type(self))._open(native)

    @_in_order
    def barrier(self) -> None:
        self._native.barrier()

    @_in_order
    def allreduce_(self, tensor: T, *, op: int = Average, prescale_factor: float = 1, postscale_factor: float = 1) -> T:
        self._native.allreduce(*self._lend((), (tensor,)), (op, prescale_factor, postscale_factor, 0))
        return tensor

    @_in_order
    def broadcast_(self, tensor: T, root_rank: int) -> T:
        self._native.broadcast(*self._lend((), (tensor,)), root_rank)
        return tensor

    @_in_order
    def reduce_(
        self, tensor: T, root_rank: int, *, op: int = Average, prescale_factor: float = 1, postscale_factor: float = 1
    ) -> T:
        self._native.reduce(*self._lend((), (tensor,)), root_rank, (op, prescale_factor, postscale_factor, 0))
        return tensor

    @_in_order
    def allgather(self, tensor: T) -> T:
        return self._adopt(self._native.allgather(*self._lend((tensor,)))[0][0])

    @_in_order
    def reducescatter(
        self, tensor: T, *, op: int = Average, prescale_factor: float = 1, postscale_factor: float = 1
    ) -> T:
        options = (op, prescale_factor, postscale_factor, 0)
        return self._adopt(self._native.reducescatter(*self._lend((tensor,)), options)[0])

    @_in_order
    def alltoall(self, tensor: T, splits: Sequence[int] | None = None) -> tuple[T, list[int]]:
        [(array, rows)] = self._native.alltoall(*self._lend((tensor,)), None if splits is None else list(splits))
        return self._adopt(array), rows

    @_in_order
    def gather(self, tensor: T, root_rank: int) -> T:
        return self._adopt(self._native.gather(*self._lend((tensor,)), root_rank)[0][0])

    @_in_order
    def scatter(self, tensor: T, root_rank: int, splits: Sequence[int] | None = None) -> T:
        return self._adopt(self._native.scatter(*self._lend((tensor,)), root_rank, splits)[0])

    @_in_order
    def allgather_into(self, tensor: T, output: T, splits: Sequence[int] | None = None) -> T:
        self._native.allgather_into(*self._lend((tensor,), (output,)), splits)
        return output

    @_in_order
    def reducescatter_into(
        self, tensor: T, output: T, *, op: int = Average, prescale_factor: float = 1, postscale_factor: float = 1
    ) -> T:
        self._native.reducescatter_into(*self._lend((tensor,), (output,)), (op, prescale_factor, postscale_factor, 0))
        return output

    @_in_order
    def alltoall_into(self, tensor: T, output: T, splits: tuple[Sequence[int], Sequence[int]] | None = None) -> T:
        self._native.alltoall_into(*self._lend((tensor,), (output,)), splits)
        return output

    def _request(self, pending: _native.Pending[R]) -> Request[R]:
        self._messages.keep(pending)
        return Request(pending)

    def send_async(self, tensor: T, to: int, tag: int = 0) -> Request[None]:
        return self._request(self._native.send(*self._lend((tensor,)), to, checked_tag(tag)))

    def recv_async_(self, output: T, source: int | None = None, tag: int = 0) -> Request[int]:
        return self._request(self._native.recv(*self._lend((), (output,)), source, checked_tag(tag)))

    def send(self, tensor: T, to: int, tag: int = 0) -> None:
        self._native.send(*self._lend((tensor,)), to, checked_tag(tag)).wait_or_end_job()

    def recv_(self, output: T, source: int | None = None, tag: int = 0) -> int:
        return self._native.recv(*self._lend((), (output,)), source, checked_tag(tag)).wait_or_end_job()


class Communicator(InOrder[_arrays.Array]):
    __doc__ = InOrder.__doc__

    def shared_array(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> _arrays.Array:
        """Like the module's, for this communicator's calls."""
        return _arrays.shared_in(self._native.oversight, shape, dtype)

    def _lend(self, inputs: Sequence[_arrays.Array], outputs: Sequence[_arrays.Array] = ()) -> tuple[list[Any], int]:
        return [*map(_arrays.capsule, inputs), *map(_arrays.output_capsule, outputs)], 0

    def _adopt(self, array: _native.Array) -> _arrays.Array:
        return np.asarray(array)
