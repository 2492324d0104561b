"""The collectives of `horovod.tensorflow`, for eager mode and `tf.function` alike.

Each waits for its result, so all ranks must call them in the same order. `device_dense`, `device_sparse` and
`ignore_name_scope` have no effect: tensors travel through host memory, and a name never takes on a scope.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable

import tensorflow as tf

from sirtaki import _basics, _state
from sirtaki._basics import (
    Adasum,
    Average,
    CollectiveError,
    HorovodInternalError,
    Max,
    Min,
    MismatchError,
    PeerLostError,
    ProcessSet,
    Product,
    Sum,
    add_process_set,
    barrier,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    remove_process_set,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)  # fmt: skip
from sirtaki._operations import choose_op, counted
from sirtaki.tensorflow import _autograd
from sirtaki.tensorflow._graph import current, times, unconverted, when_run
from sirtaki.tensorflow._submit import Tensors, dense
from sirtaki.tensorflow.compression import _BUILT_IN, Compression

__all__ = [
    "Adasum", "Average", "CollectiveError", "HorovodInternalError", "Max", "Min", "MismatchError", "PeerLostError",
    "ProcessSet", "Product", "Sum", "add_process_set", "allgather", "allreduce", "alltoall", "barrier", "broadcast",
    "broadcast_", "ccl_built", "cross_rank", "cross_size", "cuda_built", "ddl_built", "global_process_set",
    "gloo_built", "gloo_enabled", "grouped_allgather", "grouped_allreduce", "grouped_reducescatter", "init",
    "is_homogeneous", "is_initialized", "join", "local_rank", "local_rank_op", "local_size", "local_size_op",
    "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "process_set_included_op", "rank", "rank_op",
    "reducescatter", "remove_process_set", "rocm_built", "shutdown", "size", "size_op", "start_timeline",
    "stop_timeline",
]  # fmt: skip


def _compressed(compression: Any, values: Iterable[Any], run: Callable[[Tensors, int], Tensors]) -> Tensors:
    """`run` takes the tensors and the number of a built-in compression."""
    tensors = [dense(value) for value in values]
    if compression in _BUILT_IN:
        return run(tensors, _BUILT_IN[compression])
    pairs = [compression.compress(tensor) for tensor in tensors]
    return [compression.decompress(it, ctx) for it, (_, ctx) in zip(run([tensor for tensor, _ in pairs], 0), pairs)]


def _allreduce_slices(
    slices: list[tf.IndexedSlices], name: str | None, members: ProcessSet, op: int, factor: float
) -> list[tf.IndexedSlices]:
    """Slices with the same index add up, so all ranks' slices together are the sum."""
    if slices and op not in (Average, Sum):
        raise NotImplementedError(
            "IndexedSlices take only op=Average or op=Sum; make them dense, as sparse_as_dense does"
        )
    parts = grouped_allgather([it.values for it in slices] + [it.indices for it in slices], name, process_set=members)
    size = current(lambda: len(members.ranks)) if slices and op == Average else 1
    scale = factor * (1 / size)
    is_scaled = tf.is_tensor(scale) or scale != 1

    def scaled(values: tf.Tensor) -> tf.Tensor:
        if not is_scaled:
            return values
        if values.dtype.is_floating:
            return times(values, scale)
        if factor != 1:
            return tf.cast(times(tf.cast(values, tf.float64), scale), values.dtype)
        return tf.cast(tf.truncatediv(tf.cast(values, tf.int64), tf.cast(size, tf.int64)), values.dtype)

    triples = zip(parts, parts[len(slices) :], slices)
    return [tf.IndexedSlices(scaled(values), indices, it.dense_shape) for values, indices, it in triples]


@unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> tf.Tensor | tf.IndexedSlices:
    """`postscale_factor * op(prescale_factor * tensor)` over all ranks, by default the average. Slices stay slices."""
    options = (compression, choose_op(average, op), prescale_factor, postscale_factor)
    return grouped_allreduce([tensor], None, "", "", *options, process_set, name=name)[0]


@unconverted
@counted
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[tf.Tensor | tf.IndexedSlices]:
    """`allreduce` of several tensors as one operation, and of the slices among them as a second."""
    op, tensors = choose_op(average, op), list(tensors)

    def run(group: Tensors, wire: int) -> Tensors:
        return _autograd.allreduce(group, name, process_set, (op, prescale_factor, postscale_factor, wire))

    slices = [it for it in tensors if isinstance(it, tf.IndexedSlices)]
    of_slices = iter(_allreduce_slices(slices, name, process_set, op, prescale_factor * postscale_factor))
    of_others = iter(_compressed(compression, (it for it in tensors if not isinstance(it, tf.IndexedSlices)), run))
    return [next(of_slices if isinstance(it, tf.IndexedSlices) else of_others) for it in tensors]


@unconverted
def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: ProcessSet = global_process_set
) -> tf.Tensor:
    """All ranks' tensors, joined along the first dimension, the only one in which they may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@unconverted
@counted
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """`allgather` of several tensors as one operation."""
    return _autograd.allgather([dense(tensor) for tensor in tensors], name, process_set)


@unconverted
@counted
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """The tensor of `root_rank`, a rank of the whole job."""
    return _autograd.broadcast([dense(tensor)], root_rank, name, process_set)[0]


@unconverted
@counted
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Gives variables of TensorFlow or Keras the values that they have on `root_rank`, and returns them."""
    if hasattr(variables, "assign") or not isinstance(variables, Iterable):
        raise ValueError(f"expected a list of variables, not {type(variables).__name__}")
    variables = list(variables)
    if others := [type(it).__name__ for it in variables if not hasattr(it, "assign")]:
        raise ValueError(f"only variables can be broadcast in place, not {others[0]}")
    values = _autograd.broadcast([dense(variable) for variable in variables], root_rank, name, process_set)
    for variable, value in zip(variables, values):
        variable.assign(value)
    return variables


@unconverted
@counted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Sends the next `splits[i]` rows, or an equal part, to each rank `i`.

    The result is the rows received, and if `splits` was given, also how many came from each rank, in its dtype.
    """
    if splits is None:
        return _autograd.alltoall(dense(tensor), None, name, process_set)[0]
    splits = tf.convert_to_tensor(splits)
    if splits.shape.rank not in (None, 1) or not splits.dtype.is_integer:
        raise ValueError("splits must be a list or a one-dimensional tensor of integers")
    rows, counts = _autograd.alltoall(dense(tensor), splits, name, process_set)
    return rows, tf.cast(counts, splits.dtype)


@unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's rows of what `allreduce` would give. The first ranks get one more if need be."""
    return grouped_reducescatter([tensor], "", compression, op, process_set, prescale_factor, postscale_factor, name)[0]


@unconverted
@counted
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> Tensors:
    """`reducescatter` of several tensors as one operation."""

    def run(group: Tensors, wire: int) -> Tensors:
        return _autograd.reducescatter(group, name, process_set, (op, prescale_factor, postscale_factor, wire))

    return _compressed(compression, tensors, run)


@unconverted
def join() -> tf.Tensor:
    """Says that this rank has run out of data, waits until all have, and gives the last one to do so.

    Meanwhile this rank adds nothing to the others' allreduces, and their other collectives fail.
    """
    return when_run(_basics.join)


def _set_with_id(process_set_id: int) -> ProcessSet:
    for process_set in _state.for_query().sets:
        if process_set.process_set_id == process_set_id:
            return process_set
    raise ValueError(f"no process set has the id {process_set_id}")


@unconverted
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The size that a process set has when the graph runs, rather than when it is traced."""
    return when_run(lambda: len(_set_with_id(process_set_id).ranks), name)


@unconverted
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if this rank is in a process set when the graph runs, else 0."""
    return when_run(lambda: 1 if _set_with_id(process_set_id).included() else 0, name)


@unconverted
def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()` when the graph runs."""
    return when_run(rank, name)


@unconverted
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()` when the graph runs."""
    return when_run(local_rank, name)


@unconverted
def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()` when the graph runs."""
    return when_run(local_size, name)
