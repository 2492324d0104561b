"""The operations that Horovod lacks. They are not differentiable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sirtaki import _state
from sirtaki._operations import Average, counted, finish_message, on_done, start_message, synchronize
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.torch import _submit

__all__ = [
    "allgather_into", "allgather_into_async", "alltoall_into", "alltoall_into_async", "gather", "gather_async",
    "on_done", "recv_", "recv_async_", "reduce_", "reduce_async_", "reducescatter_into", "reducescatter_into_async",
    "scatter", "scatter_async", "send", "send_async", "shared_tensor",
]  # fmt: skip

G = global_process_set


def shared_tensor(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Zeros in memory that the ranks of this host share, so that a collective of such tensors copies nothing.

    No other rank takes part. Making one is slower than `torch.zeros`, so keep it from step to step.
    """
    return _submit.shared_in(_state.for_operation().world.oversight, shape, dtype)


def allgather_into_async(
    tensor: Tensor,
    output: Tensor,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts an allgather into `output`, which must be contiguous and have as many elements as the result.

    `splits` are the rows of each rank, and the same on all. Without them, all ranks' inputs have one shape.
    """
    return _submit.into("allgather_into", tensor, output, name, process_set, splits)


def reducescatter_into_async(
    tensor: Tensor,
    output: Tensor,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts a reducescatter into `output`, which must be contiguous and have as many elements as this rank's rows."""
    return _submit.into(
        "reducescatter_into", tensor, output, name, process_set, (op, prescale_factor, postscale_factor, 0)
    )


def alltoall_into_async(
    tensor: Tensor,
    output: Tensor,
    splits: tuple[Sequence[int], Sequence[int]] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts an alltoall into `output`, which must be contiguous and have as many elements as the result.

    `splits` are the rows sent to each rank, and those received from each. Either all ranks give them, or none.
    """
    return _submit.into("alltoall_into", tensor, output, name, process_set, splits)


def reduce_async_(
    tensor: Tensor,
    root_rank: int,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = G,
) -> int:
    """Starts to replace the `tensor` of `root_rank` with the reduction of all ranks'. The others' stay as they are."""
    return _submit.in_place(
        "reduce", tensor, name, process_set, (root_rank, (op, prescale_factor, postscale_factor, 0))
    )


@counted
def gather_async(tensor: Tensor, root_rank: int, *, name: str | None = None, process_set: ProcessSet = G) -> int:
    """Starts an allgather whose rows only `root_rank` gets. The result of the other ranks has none."""
    return _submit.start_with(
        "gather", name, process_set, _submit.dense(tensor), lambda parts: _submit.adopted(parts[0][0]), root_rank
    )


@counted
def scatter_async(
    tensor: Tensor,
    root_rank: int,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = G,
) -> int:
    """Starts to give each rank `i` the next `splits[i]` rows of `root_rank`, or an equal part.

    Of the other ranks' arguments only the type and the shape of a row count, so they need have no rows.
    """
    return _submit.start_with(
        "scatter", name, process_set, _submit.dense(tensor), lambda parts: _submit.adopted(parts[0]), root_rank, splits
    )


def send_async(tensor: Tensor, to: int, tag: int = 0) -> int:
    """Starts to send `tensor` to the rank `to`. It is done once a `recv_` with the same `tag` there has it."""
    return start_message(
        "send", lambda _: None, _submit.capsule(_submit.dense(tensor)), _submit.stream(tensor), to, tag
    )


def recv_async_(output: Tensor, source: int | None = None, tag: int = 0) -> int:
    """Starts to fill `output`, which must be contiguous, from the rank `source` or any. The result is the sender."""
    return start_message("recv", int, _submit.capsule(_submit.as_output(output)), _submit.stream(output), source, tag)


def _result(handle: int) -> Tensor:
    result: Tensor = synchronize(handle)
    return result


def allgather_into(tensor: Tensor, output: Tensor, splits: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`allgather_into_async`, and its result."""
    return _result(allgather_into_async(tensor, output, splits, **options))


def reducescatter_into(tensor: Tensor, output: Tensor, **options: Any) -> Tensor:
    """`reducescatter_into_async`, and its result."""
    return _result(reducescatter_into_async(tensor, output, **options))


def alltoall_into(
    tensor: Tensor, output: Tensor, splits: tuple[Sequence[int], Sequence[int]] | None = None, **options: Any
) -> Tensor:
    """`alltoall_into_async`, and its result."""
    return _result(alltoall_into_async(tensor, output, splits, **options))


def reduce_(tensor: Tensor, root_rank: int, **options: Any) -> Tensor:
    """`reduce_async_`, and its result."""
    return _result(reduce_async_(tensor, root_rank, **options))


def gather(tensor: Tensor, root_rank: int, **options: Any) -> Tensor:
    """`gather_async`, and its result."""
    return _result(gather_async(tensor, root_rank, **options))


def scatter(tensor: Tensor, root_rank: int, splits: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`scatter_async`, and its result."""
    return _result(scatter_async(tensor, root_rank, splits, **options))


def send(tensor: Tensor, to: int, tag: int = 0) -> None:
    """`send_async`, and the wait for it."""
    finish_message(send_async(tensor, to, tag))


def recv_(output: Tensor, source: int | None = None, tag: int = 0) -> int:
    """`recv_async_`, and its result."""
    return int(finish_message(recv_async_(output, source, tag)))
