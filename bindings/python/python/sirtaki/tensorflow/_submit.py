"""Hands TensorFlow's tensors to the coordinator and waits, eagerly or in a graph. Each function takes a group.

The last of a function's results is the operation's *ticket*. The gradient of an unnamed operation is named after that,
so that ranks which differentiate in different orders get an error, and no gradient of another operation.

Tensors travel through host memory, since TensorFlow does not tell Python on which CUDA stream they become ready.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Callable, Union

import numpy as np
import tensorflow as tf

from sirtaki import _native, _state
from sirtaki._operations import counted, start, synchronize
from sirtaki._state import ProcessSet
from sirtaki.tensorflow._graph import HOST, run_in_order

Tensors = list[tf.Tensor]
Options = tuple[int, float, float, int]
# The user's, or for a gradient the ticket of its operation.
Name = Union[str, None, tf.Tensor]

# Tickets come round again, so as not to crowd other names out of the table in which the library keeps them.
_TICKETS = 1024

# TensorFlow adopts memory at any address, but its kernels abort the process unless it is a multiple of this.
_ALIGNMENT_BYTES = 64


def dense(value: Any) -> tf.Tensor:
    """A tensor that can be sent, from a tensor, a variable, slices, an array or numbers."""
    if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
        raise ValueError(f"a {type(value).__name__} cannot be sent; make it dense, or send its parts")
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_floating and tensor.dtype.size > 1 or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise ValueError(f"a tensor must hold bool, integers, or real floats of 16 to 64 bits, not {tensor.dtype.name}")
    return tensor


def _exportable(tensor: tf.Tensor) -> Any:
    """The tensor, or a copy in NumPy if it holds bool, which in TensorFlow 2.15's DLPack is uint8."""
    return np.array(tensor) if isinstance(tensor, tf.Tensor) and tensor.dtype.is_bool else tensor


@counted
def _run(kind: str, name: str | None, members: ProcessSet, tensors: Sequence[Any], *options: Any) -> Any:
    export = tf.experimental.dlpack.to_dlpack
    capsules = [it.__dlpack__() if isinstance(it, np.ndarray) else export(it) for it in map(_exportable, tensors)]
    return synchronize(start(kind, name, members, lambda result: result, capsules, 0, *options))


@functools.lru_cache(maxsize=1)
def _unnamed_counts(era: object) -> Counter[tuple[int, ...]]:
    """Those that have succeeded in each set, which are the same on all its ranks."""
    return Counter()


def _ticketed(
    function: Callable[..., Tensors], name: Name, members: ProcessSet, inputs: Tensors, outputs: list[tf.TensorSpec]
) -> Tensors:
    """`function` gets the operation's name, and then `inputs`."""

    def as_gradient(ticket: tf.Tensor, *given: tf.Tensor) -> Tensors:
        order, number = divmod(int(ticket), _TICKETS)
        return [*function(f"gradient {order + 1} of unnamed operation {number}", *given), ticket + _TICKETS]

    def as_operation(*given: tf.Tensor) -> Tensors:
        results, counts = function(name, *given), _unnamed_counts(_state.for_operation().era)
        counts[tuple(members.ranks)] += not name
        return [*results, tf.constant(counts[tuple(members.ranks)] % _TICKETS, tf.int64)]

    outputs = [*outputs, tf.TensorSpec([], tf.int64)]
    return (
        run_in_order(as_gradient, [name, *inputs], outputs)
        if tf.is_tensor(name)
        else run_in_order(as_operation, inputs, outputs)
    )


def on_host(tensors: Sequence[tf.Tensor]) -> Tensors:
    with tf.device(HOST):
        return [tf.identity(tensor) for tensor in tensors]


def adopted(array: _native.Array, dtype: tf.DType) -> tf.Tensor:
    view = np.asarray(array)
    if view.size and view.ctypes.data % _ALIGNMENT_BYTES == 0 and not dtype.is_bool:
        return tf.experimental.dlpack.from_dlpack(array.capsule())
    return tf.constant(view.view(dtype.as_numpy_dtype))


def _with_rows(tensor: tf.Tensor, rows: int | None) -> tf.TensorSpec:
    if tensor.shape.rank == 0:
        raise ValueError("the tensor must have at least one dimension, and is a scalar")
    return tf.TensorSpec(tf.TensorShape([rows]).concatenate(tensor.shape[1:]), tensor.dtype)


def _counts(members: ProcessSet) -> tf.TensorSpec:
    return tf.TensorSpec([None if _state.is_elastic() else members.size()], tf.int64)


def on_copies(kind: str, tensors: Tensors, name: Name, members: ProcessSet, option: Options | int) -> Tensors:
    """An allreduce or a broadcast."""

    def run(name: str | None, *copies: tf.Tensor) -> Tensors:
        sent = list(map(_exportable, copies))
        _run(kind, name, members, sent, option)
        return [tf.constant(it) if isinstance(it, np.ndarray) else it for it in sent]

    # In a graph, DeepCopy takes over the memory of a tensor that nothing else uses, such as a gradient.
    with tf.device(HOST):
        copies = [tf.raw_ops.DeepCopy(x=tensor) for tensor in tensors]
    return _ticketed(run, name, members, copies, [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors])


def _received(kind: str, name: str | None, members: ProcessSet, tensors: Sequence[tf.Tensor], *options: Any) -> Tensors:
    parts = _run(kind, name, members, tensors, *options)
    results = [adopted(array, tensor.dtype) for (array, _), tensor in zip(parts, tensors)]
    return results + [tf.constant(rows, tf.int64) for _, rows in parts]


def allgather(tensors: Tensors, name: Name, members: ProcessSet) -> Tensors:
    """The results, and then for each the number of its rows that came from each rank."""
    outputs = [_with_rows(tensor, None) for tensor in tensors] + [_counts(members)] * len(tensors)
    return _ticketed(
        lambda name, *given: _received("allgather", name, members, given), name, members, on_host(tensors), outputs
    )


def alltoall(tensor: tf.Tensor, splits: tf.Tensor | None, name: Name, members: ProcessSet) -> Tensors:
    """The result, and the number of its rows that came from each rank."""

    def run(name: str | None, rows: tf.Tensor, counts: tf.Tensor | None = None) -> Tensors:
        return _received("alltoall", name, members, [rows], None if counts is None else counts.numpy().tolist())

    inputs = on_host([tensor] if splits is None else [tensor, splits])
    return _ticketed(run, name, members, inputs, [_with_rows(tensor, None), _counts(members)])


def reducescatter(tensors: Tensors, name: Name, members: ProcessSet, options: Options) -> Tensors:
    def run(name: str | None, *given: tf.Tensor) -> Tensors:
        shares = _run("reducescatter", name, members, given, options)
        return [adopted(share, tensor.dtype) for share, tensor in zip(shares, given)]

    def own_rows(tensor: tf.Tensor) -> int | None:
        rows = tensor.shape[0] if tensor.shape.rank and not _state.is_elastic() else None
        return len(range(members.rank() or 0, rows, len(members.ranks))) if rows and members.included() else None

    return _ticketed(run, name, members, on_host(tensors), [_with_rows(tensor, own_rows(tensor)) for tensor in tensors])
