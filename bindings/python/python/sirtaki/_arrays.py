"""The collectives on NumPy arrays. Those whose names end in `_` work in place, and `_async` ones return a handle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sirtaki import _copies, _native, _state
from sirtaki._operations import Average, counted, finish_message, start, start_message, synchronize
from sirtaki._state import ProcessSet, global_process_set

__all__ = [
    "allgather", "allgather_async", "allgather_into", "allgather_into_async", "allreduce", "allreduce_",
    "allreduce_async", "allreduce_async_", "alltoall", "alltoall_async", "alltoall_into", "alltoall_into_async",
    "broadcast", "broadcast_", "broadcast_async", "broadcast_async_", "gather", "gather_async", "recv_",
    "recv_async_", "reduce_", "reduce_async_", "reducescatter", "reducescatter_async", "reducescatter_into",
    "reducescatter_into_async", "scatter", "scatter_async", "send", "send_async", "shared_array",
]  # fmt: skip

Array = NDArray[Any]
G = global_process_set
T = TypeVar("T")


def _checked(array: Array) -> Array:
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8 or not array.dtype.isnative:
        raise ValueError(f"an array must hold bool, integers or floats of up to 64 bits, not {array.dtype}")
    return array


def _memory(array: Array) -> _copies.Memory:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return _copies.Memory(whole.ctypes.data, array)


def _settled(array: T, *, is_written: bool = False) -> T:
    """Waits for the operations that are in the way of a copy from the array, or into it."""
    if _copies.is_any_in_flight() and isinstance(array, np.ndarray) and array.size:
        _copies.wait_for(_memory(array), is_written)
    return array


def _dense(array: ArrayLike) -> Array:
    # NumPy exports no read-only array in this version of DLPack.
    if not isinstance(array, np.ndarray) or not (array.flags.c_contiguous and array.flags.writeable):
        return _checked(np.require(_settled(array), requirements=["C", "W"]))
    if _copies.is_any_due():
        _copies.catch_up(_memory(array))
    return _checked(array)


def capsule(array: ArrayLike) -> Any:
    return _dense(array).__dlpack__()


def shared_in(job: _native.Oversight, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    # It checks the shape, and has no memory of its own.
    like = np.broadcast_to(_checked(np.zeros((), dtype)), shape)
    return np.asarray(job.shared_bytes(like.nbytes)).view(like.dtype).reshape(like.shape)


def shared_array(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Zeros in memory that the ranks of this host share, so that a collective of such arrays copies nothing.

    No other rank takes part. Making one is slower than `np.zeros`, so keep it from step to step.
    """
    return shared_in(_state.for_operation().world.oversight, shape, dtype)


def output_capsule(output: Array) -> Any:
    if not isinstance(output, np.ndarray) or _dense(output) is not output:
        raise ValueError("the output must be a NumPy array that is contiguous and writeable")
    return output.__dlpack__()


@counted
def _in_place(kind: str, name: str | None, process_set: ProcessSet, array: Array, option: Any) -> int:
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise ValueError("an operation in place needs a NumPy array that is writeable")
    dense = _dense(array)
    if dense is array:
        return start(kind, name, process_set, lambda _: array, [dense.__dlpack__()], 0, option)
    copy_back = _copies.CopyBack([_memory(array)], lambda: np.copyto(_settled(array, is_written=True), dense))

    def finish(_: None) -> Array:
        copy_back()
        return array

    return copy_back.expect(start(kind, name, process_set, finish, [dense.__dlpack__()], 0, option))


def allreduce_async_(
    array: Array,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts to replace `array` with `postscale_factor * op(prescale_factor * array)` over all ranks."""
    return _in_place("allreduce", name, process_set, array, (op, prescale_factor, postscale_factor, 0))


def broadcast_async_(array: Array, root_rank: int, *, name: str | None = None, process_set: ProcessSet = G) -> int:
    """Starts to replace `array` with that of `root_rank`, a rank of the whole job."""
    return _in_place("broadcast", name, process_set, array, root_rank)


@counted
def allgather_async(array: ArrayLike, *, name: str | None = None, process_set: ProcessSet = G) -> int:
    """Starts to join all ranks' arrays along the first dimension, the only one in which they may differ."""
    return start("allgather", name, process_set, lambda parts: np.asarray(parts[0][0]), [capsule(array)], 0)


@counted
def reducescatter_async(
    array: ArrayLike,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts to reduce all ranks' arrays and give each rank its rows. The first ranks get one more if need be."""
    options = (op, prescale_factor, postscale_factor, 0)
    return start("reducescatter", name, process_set, lambda parts: np.asarray(parts[0]), [capsule(array)], 0, options)


@counted
def alltoall_async(
    array: ArrayLike,
    splits: Sequence[int] | Array | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts to send the next `splits[i]` rows, or an equal part, to each rank `i`.

    The result is the rows received, and how many came from each rank.
    """
    counts = None if splits is None else list(splits)
    return start(
        "alltoall", name, process_set, lambda it: (np.asarray(it[0][0]), it[0][1]), [capsule(array)], 0, counts
    )


@counted
def _into(kind: str, array: ArrayLike, output: Array, name: str | None, process_set: ProcessSet, option: Any) -> int:
    return start(kind, name, process_set, lambda _: output, [capsule(array), output_capsule(output)], 0, option)


def allgather_into_async(
    array: ArrayLike,
    output: Array,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts an allgather into `output`, which must be contiguous and have as many elements as the result.

    `splits` are the rows of each rank, and the same on all. Without them, all ranks' inputs have one shape.
    """
    return _into("allgather_into", array, output, name, process_set, splits)


def reducescatter_into_async(
    array: ArrayLike,
    output: Array,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts a reducescatter into `output`, which must be contiguous and have as many elements as this rank's rows."""
    return _into("reducescatter_into", array, output, name, process_set, (op, prescale_factor, postscale_factor, 0))


def alltoall_into_async(
    array: ArrayLike,
    output: Array,
    splits: tuple[Sequence[int], Sequence[int]] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts an alltoall into `output`, which must be contiguous and have as many elements as the result.

    `splits` are the rows sent to each rank, and those received from each. Either all ranks give them, or none.
    """
    return _into("alltoall_into", array, output, name, process_set, splits)


def reduce_async_(
    array: Array,
    root_rank: int,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts to replace the `array` of `root_rank` with the reduction of all ranks'. The others' stay as they are."""
    return _in_place("reduce", name, process_set, array, (root_rank, (op, prescale_factor, postscale_factor, 0)))


@counted
def gather_async(array: ArrayLike, root_rank: int, *, name: str | None = None, process_set: ProcessSet = G) -> int:
    """Starts an allgather whose rows only `root_rank` gets. The result of the other ranks has none."""
    return start("gather", name, process_set, lambda parts: np.asarray(parts[0][0]), [capsule(array)], 0, root_rank)


@counted
def scatter_async(
    array: ArrayLike,
    root_rank: int,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts to give each rank `i` the next `splits[i]` rows of `root_rank`, or an equal part.

    Of the other ranks' arguments only the type and the shape of a row count, so they need have no rows.
    """
    return start(
        "scatter", name, process_set, lambda parts: np.asarray(parts[0]), [capsule(array)], 0, root_rank, splits
    )


def send_async(array: ArrayLike, to: int, tag: int = 0) -> int:
    """Starts to send `array` to the rank `to`. It is done once a `recv_` with the same `tag` there has it."""
    return start_message("send", lambda _: None, capsule(array), 0, to, tag)


def recv_async_(output: Array, source: int | None = None, tag: int = 0) -> int:
    """Starts to fill `output`, which must be contiguous, from the rank `source` or any. The result is the sender."""
    return start_message("recv", int, output_capsule(output), 0, source, tag)


@counted
def allreduce_async(array: ArrayLike, **options: Any) -> int:
    """`allreduce_async_` on a copy."""
    return allreduce_async_(np.array(_settled(array), order="C"), **options)


@counted
def broadcast_async(array: ArrayLike, root_rank: int, **options: Any) -> int:
    """`broadcast_async_` on a copy."""
    return broadcast_async_(np.array(_settled(array), order="C"), root_rank, **options)


def _result(handle: int) -> Array:
    result: Array = synchronize(handle)
    return result


def allreduce(array: ArrayLike, **options: Any) -> Array:
    """`allreduce_async`, and its result."""
    return _result(allreduce_async(array, **options))


def allreduce_(array: Array, **options: Any) -> Array:
    """`allreduce_async_`, and its result."""
    return _result(allreduce_async_(array, **options))


def broadcast(array: ArrayLike, root_rank: int, **options: Any) -> Array:
    """`broadcast_async`, and its result."""
    return _result(broadcast_async(array, root_rank, **options))


def broadcast_(array: Array, root_rank: int, **options: Any) -> Array:
    """`broadcast_async_`, and its result."""
    return _result(broadcast_async_(array, root_rank, **options))


def allgather(array: ArrayLike, **options: Any) -> Array:
    """`allgather_async`, and its result."""
    return _result(allgather_async(array, **options))


def reducescatter(array: ArrayLike, **options: Any) -> Array:
    """`reducescatter_async`, and its result."""
    return _result(reducescatter_async(array, **options))


def alltoall(array: ArrayLike, splits: Sequence[int] | Array | None = None, **options: Any) -> tuple[Array, list[int]]:
    """`alltoall_async`, and its result."""
    rows, counts = synchronize(alltoall_async(array, splits, **options))
    return rows, counts


def allgather_into(array: ArrayLike, output: Array, splits: Sequence[int] | None = None, **options: Any) -> Array:
    """`allgather_into_async`, and its result."""
    return _result(allgather_into_async(array, output, splits, **options))


def reducescatter_into(array: ArrayLike, output: Array, **options: Any) -> Array:
    """`reducescatter_into_async`, and its result."""
    return _result(reducescatter_into_async(array, output, **options))


def alltoall_into(
    array: ArrayLike, output: Array, splits: tuple[Sequence[int], Sequence[int]] | None = None, **options: Any
) -> Array:
    """`alltoall_into_async`, and its result."""
    return _result(alltoall_into_async(array, output, splits, **options))


def reduce_(array: Array, root_rank: int, **options: Any) -> Array:
    """`reduce_async_`, and its result."""
    return _result(reduce_async_(array, root_rank, **options))


def gather(array: ArrayLike, root_rank: int, **options: Any) -> Array:
    """`gather_async`, and its result."""
    return _result(gather_async(array, root_rank, **options))


def scatter(array: ArrayLike, root_rank: int, splits: Sequence[int] | None = None, **options: Any) -> Array:
    """`scatter_async`, and its result."""
    return _result(scatter_async(array, root_rank, splits, **options))


def send(array: ArrayLike, to: int, tag: int = 0) -> None:
    """`send_async`, and the wait for it."""
    finish_message(send_async(array, to, tag))


def recv_(output: Array, source: int | None = None, tag: int = 0) -> int:
    """`recv_async_`, and its result."""
    return int(finish_message(recv_async_(output, source, tag)))
