"""Hands PyTorch's tensors to the coordinator. Each function returns a handle, and takes one tensor or a list."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Callable, Union

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from sirtaki import _copies, _native, _state
from sirtaki._operations import counted, start
from sirtaki._state import ProcessSet
from sirtaki.errors import CollectiveError

Tensors = Union[Tensor, list[Tensor]]
Options = tuple[int, float, float, int]
_STRIDED = torch.strided
_TYPE_NAMES = "float32 float16 float64 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
# As the compiled module numbers them. Some are newer than PyTorch 2.1.
TYPE_NUMBERS = {getattr(torch, name): number for number, name in enumerate(_TYPE_NAMES.split()) if hasattr(torch, name)}


def capsule(tensor: Tensor) -> Any:
    try:
        # The capsule holds a tensor and not its memory, which assigning to `tensor.data` would free.
        return to_dlpack(tensor.detach())
    except (RuntimeError, BufferError) as error:
        # PyTorch 2.1 has no bool in DLPack, either way.
        if tensor.dtype is torch.bool and tensor.is_cpu:
            return tensor.numpy().__dlpack__()
        raise ValueError(f"a {tensor.dtype} tensor on {tensor.device} cannot be sent: {error}") from None


def stream(tensor: Tensor) -> int:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0


def _memory(tensor: Tensor) -> _copies.Memory:
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or size, False),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    outline = np.asarray(SimpleNamespace(__array_interface__=interface))
    return _copies.Memory(tensor.untyped_storage().data_ptr(), outline)


def settled(tensor: Tensor, *, is_written: bool = False) -> Tensor:
    """Waits for the operations that are in the way of a copy from the tensor, or into it."""
    if _copies.is_any_in_flight() and tensor.layout is _STRIDED and tensor.numel():
        _copies.wait_for(_memory(tensor), is_written)
    return tensor


def dense(tensor: Tensor) -> Tensor:
    """Ranks may have a tensor in different layouts, so its elements always travel in row-major order."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise ValueError("the tensor is sparse; use sparse_allreduce_async, or to_dense()")
    if not tensor.is_contiguous() or tensor.is_neg():
        return settled(tensor).detach().resolve_neg().contiguous()
    if _copies.is_any_due():
        _copies.catch_up(_memory(tensor))
    return tensor


def as_output(tensor: Tensor) -> Tensor:
    if dense(tensor) is not tensor:
        raise ValueError("the output must be contiguous")
    return tensor


def start_with(
    kind: str, name: str | None, members: ProcessSet, given: Tensors, finish: Callable[[Any], Any], *options: Any
) -> int:
    """`given` is dense."""
    if isinstance(given, Tensor):
        return start(kind, name, members, finish, (capsule(given),), stream(given), *options)
    if any(tensor.device != given[0].device for tensor in given):
        raise CollectiveError("the tensors of a group must be on one device")
    capsules = [capsule(tensor) for tensor in given]
    return start(f"grouped_{kind}", name, members, finish, capsules, stream(given[0]) if given else 0, *options)


def _each(function: Callable[[Tensor], Tensor], given: Tensors) -> Tensors:
    return [function(tensor) for tensor in given] if isinstance(given, list) else function(given)


@counted
def in_place(kind: str, given: Tensors, name: str | None, members: ProcessSet, option: Any) -> int:
    """An allreduce, a reduce or a broadcast, whose result is `given` itself."""
    sent = _each(dense, given)
    pairs = [] if sent is given else [it for it in zip(_listed(given), _listed(sent)) if it[0] is not it[1]]
    if not pairs:
        return start_with(kind, name, members, sent, lambda _: given, option)

    def copy() -> None:
        for target, source in pairs:
            settled(target, is_written=True).detach().copy_(source)

    copy_back = _copies.CopyBack([_memory(target) for target, _ in pairs], copy)

    def finish(_: None) -> Tensors:
        copy_back()
        return given

    return copy_back.expect(start_with(kind, name, members, sent, finish, option))


def allreduce_(tensor: Tensor, name: str | None, members: ProcessSet, options: Options) -> int:
    """`in_place` with a short cut for plain tensors on the CPU.

    A step submits hundreds of these, and DLPack and the layers of calls would cost more than the submission itself.
    """
    job = _state.job
    if (
        job
        and not job.copies_back
        and type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        key = name or ""
        try:
            pending = job.sets[members].allreduce_at(
                key, tensor.untyped_storage(), tensor.data_ptr(), TYPE_NUMBERS[tensor.dtype], tensor.shape, options
            )
        except (LookupError, RuntimeError, TypeError, OverflowError):
            pass  # The long way either copes or says what is wrong.
        except ValueError:
            # Without a name, the call has had its place in the order.
            if not key:
                raise
        else:
            handle = next(_state.handles)
            job.in_flight[handle] = (pending, tensor, members, key)
            return handle
    return in_place("allreduce", tensor, name, members, options)


@counted
def on_copy(kind: str, given: Tensors, name: str | None, members: ProcessSet, option: Options | int) -> int:
    """The same, with a new result in the layout of `given`."""
    return in_place(kind, _each(_checked_copy, given), name, members, option)


def _checked_copy(tensor: Tensor) -> Tensor:
    return settled(tensor).detach().clone() if isinstance(tensor, Tensor) else dense(tensor)


def _listed(given: Tensors) -> list[Tensor]:
    return given if isinstance(given, list) else [given]


def adopted(array: _native.Array) -> Tensor:
    tensor = torch.from_numpy(np.asarray(array)) if array.is_bool_on_host else from_dlpack(array.capsule())
    if not tensor.is_cuda:
        return tensor
    # Sirtaki frees its memory in the order of the default stream, and PyTorch's allocator knows every stream.
    own = tensor.clone()
    torch.cuda.default_stream(tensor.device).wait_stream(torch.cuda.current_stream(tensor.device))
    return own


def shared_in(job: _native.Oversight, shape: int | Sequence[int], dtype: torch.dtype | None) -> Tensor:
    like = torch.empty(shape if isinstance(shape, Sequence) else [shape], dtype=dtype, device="meta")
    storage = from_dlpack(job.shared_bytes(like.nbytes).capsule()).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride())


def _shaped_like(given: Tensors, results: list[Any]) -> Any:
    return results if isinstance(given, list) else results[0]


@counted
def allgather(given: Tensors, name: str | None, members: ProcessSet, *, with_rows: bool = False) -> int:
    """`with_rows` pairs each result with the number of rows from each rank."""

    def finish(parts: list[tuple[_native.Array, list[int]]]) -> Any:
        return _shaped_like(given, [(adopted(it), rows) if with_rows else adopted(it) for it, rows in parts])

    return start_with("allgather", name, members, _each(dense, given), finish)


@counted
def into(kind: str, given: Tensors, outputs: Tensors, name: str | None, members: ProcessSet, option: Any) -> int:
    """One of the forms that write into the caller's memory, whose result is `outputs` itself."""
    tensors = [it for pair in zip(map(dense, _listed(given)), map(as_output, _listed(outputs))) for it in pair]
    if any(tensor.device != tensors[0].device for tensor in tensors):
        raise CollectiveError("the tensors of an operation must be on one device")
    capsules = [capsule(tensor) for tensor in tensors]
    kind = f"grouped_{kind}" if isinstance(given, list) else kind
    return start(kind, name, members, lambda _: outputs, capsules, stream(tensors[0]) if tensors else 0, option)


@counted
def reducescatter(given: Tensors, name: str | None, members: ProcessSet, options: Options) -> int:
    # What is wrong with the set or with a scalar is for the operation to say.
    rank, size = (members.rank() or 0, len(members.ranks) or 1) if isinstance(members, ProcessSet) else (0, 1)

    def share(tensor: Tensor) -> Tensor:
        rows, *row_shape = tensor.shape or [0]
        return tensor.new_empty((rows // size + (rank < rows % size), *row_shape))

    inputs = _each(dense, given)
    return into("reducescatter_into", inputs, _each(share, inputs), name, members, options)


@counted
def alltoall(tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, members: ProcessSet) -> int:
    counts = None if splits is None else torch.as_tensor(splits)
    if counts is not None and (counts.dim() != 1 or counts.is_floating_point()):
        raise ValueError("splits must be a list or a one-dimensional tensor of integers")

    def finish(parts: list[tuple[_native.Array, list[int]]]) -> tuple[Tensor, Tensor]:
        [(array, rows)] = parts
        dtype = torch.int32 if max(rows) < 2**31 else torch.int64
        return adopted(array), torch.tensor(rows, dtype=dtype, device="cpu" if counts is None else counts.device)

    return start_with("alltoall", name, members, dense(tensor), finish, None if counts is None else counts.tolist())
