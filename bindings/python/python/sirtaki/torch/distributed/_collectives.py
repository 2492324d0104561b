"""PyTorch's collectives in terms of a communicator's. Each has written its results when it returns."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from sirtaki._native import Communicator
from sirtaki._operations import Average, Max, Min, Product, Sum
from sirtaki.errors import MismatchError
from sirtaki.torch._submit import Options, adopted, capsule, stream
from sirtaki.torch.distributed._memory import flat, joined, lend, lend_both, numbers, plain, put, put_all, require_alike

_OPS = {ReduceOp.SUM: Sum, ReduceOp.AVG: Average, ReduceOp.PRODUCT: Product, ReduceOp.MIN: Min, ReduceOp.MAX: Max}
_OPTIONS: dict[int, Options] = {op.value: (ours, 1.0, 1.0, 0) for op, ours in _OPS.items()}
_BITWISE: dict[object, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_SUM = _OPTIONS[ReduceOp.SUM.value]


def _operand(tensor: Tensor, op: ReduceOp) -> tuple[Tensor, Options | None]:
    """What to reduce, and how, unless the op is bitwise."""
    kind = op.op
    options = _OPTIONS.get(kind.value)
    if options is _SUM:
        return numbers(tensor), options
    if kind == ReduceOp.PREMUL_SUM:
        # Each rank may have a factor of its own.
        return numbers((tensor.detach() * op.factor).to(tensor.dtype)), _SUM
    if (
        options is None
        and (kind not in _BITWISE or tensor.is_floating_point())
        or (tensor.is_complex() and kind != ReduceOp.AVG)
    ):
        raise ValueError(f"ReduceOp.{kind.name} cannot be used with {tensor.dtype}")
    return numbers(tensor), options


def _bitwise(link: Communicator, own: Tensor, op: ReduceOp) -> Tensor:
    """The library has no such ops, so each rank gathers all tensors."""
    kinds = _gathered(link, torch.tensor([op.op.value], device="cpu")).tolist()
    if len(set(kinds)) > 1:
        raise MismatchError(f"the ranks' ops differ: {[ReduceOp.RedOpType(it).name for it in kinds]}")
    size = link.place[1]
    return functools.reduce(_BITWISE[op.op], _gathered(link, own).view(size, own.numel()).unbind())


def _gathered(link: Communicator, own: Tensor) -> Tensor:
    whole = own.new_empty(link.place[1] * own.numel())
    link.allgather_into(*lend_both(own, whole), None)
    return whole


def _require_one_each(link: Communicator, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != link.place[1]:
        raise ValueError(f"the list has {len(tensors)} tensors, and the group {link.place[1]} ranks")
    require_alike(like, tensors)


def _lengths(tensors: Sequence[Tensor], width: int) -> list[int]:
    """In elements of `width` bytes."""
    return [tensor.nbytes // width for tensor in tensors]


def barrier(link: Communicator) -> None:
    link.barrier()


def broadcast(link: Communicator, tensor: Tensor, root: int) -> None:
    own = plain(tensor)
    link.broadcast(*lend(own), root)
    if own is not tensor and link.place[0] != root:
        put(tensor, own)


def all_reduce(link: Communicator, tensor: Tensor, op: ReduceOp) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(link, tensor, op)
    own, options = _operand(tensor, op)
    if options is None:
        own = _bitwise(link, own, op)
    else:
        link.allreduce(*lend(own), options)
    if own is not tensor:
        put(tensor, own)


def _all_reduce_sparse(link: Communicator, tensor: Tensor, op: ReduceOp) -> None:
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"ReduceOp.{op.op.name} cannot be used with a sparse tensor")

    def rows(own: Tensor) -> Tensor:
        return adopted(link.allgather([capsule(own.contiguous())], stream(own))[0][0])

    own = tensor.detach().coalesce()
    # A tensor without rows has the ranks compare their shapes.
    rows(torch.empty(0, *own.shape, device="cpu"))
    indices, values = rows(own.indices().t()).t(), rows(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, device=own.device, check_invariants=False).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total / link.place[1] if op.op == ReduceOp.AVG else total)


def all_reduce_coalesced(link: Communicator, tensors: Sequence[Tensor], op: ReduceOp) -> None:
    if tensors:
        require_alike(tensors[0], tensors)
        whole = joined(tensors)
        all_reduce(link, whole, op)
        put_all(tensors, whole, [tensor.numel() for tensor in tensors])


def reduce(link: Communicator, tensor: Tensor, root: int, op: ReduceOp) -> None:
    own, options = _operand(tensor, op)
    if options is None:
        own = _bitwise(link, own, op)
    else:
        link.reduce(*lend(own), root, options)
    if link.place[0] == root:
        put(tensor, own)


def all_gather_single(link: Communicator, output: Tensor, tensor: Tensor) -> None:
    if output.dtype is not tensor.dtype:
        require_alike(tensor, [output])
    whole = plain(output)
    link.allgather_into(*lend_both(plain(tensor), whole), None)
    if whole is not output:
        put(output, whole)


def all_gather(link: Communicator, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    _require_one_each(link, outputs, tensor)
    own = plain(tensor)
    lengths = _lengths(outputs, own.element_size())
    whole = own.new_empty(sum(lengths))
    link.allgather_into(*lend_both(own, whole), None if set(lengths) == {own.numel()} else lengths)
    put_all(outputs, whole, lengths)


def all_gather_coalesced(link: Communicator, outputs: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor]) -> None:
    """`outputs` has a list like `tensors` for each rank."""
    wanted = [tensor.numel() for tensor in tensors]
    if (lengths := [[it.numel() for it in each] for each in outputs]) != [wanted] * link.place[1]:
        raise ValueError(f"each rank's outputs must have {wanted} elements, as the inputs do, and they have {lengths}")
    targets = [it for each in outputs for it in each]
    require_alike(tensors[0], [*tensors, *targets])
    own = joined([plain(it) for it in tensors])
    put_all(targets, _gathered(link, own), _lengths(targets, own.element_size()))


def reduce_scatter_single(link: Communicator, output: Tensor, tensor: Tensor, op: ReduceOp) -> None:
    rank, size, _, _ = link.place
    if output.dtype is not tensor.dtype:
        require_alike(tensor, [output])
    if tensor.numel() != size * output.numel():
        raise ValueError(f"the input has {tensor.numel()} elements, and {size} outputs have {size * output.numel()}")
    own, options = _operand(tensor, op)
    if options is None:
        share = _bitwise(link, own, op).view(size, output.numel())[rank]
    else:
        share = numbers(output)
        link.reducescatter_into(*lend_both(own, share), options)
    if share is not output:
        put(output, share)


def reduce_scatter(link: Communicator, output: Tensor, tensors: Sequence[Tensor], op: ReduceOp) -> None:
    _require_one_each(link, tensors, output)
    rank, lengths = link.place[0], [tensor.numel() for tensor in tensors]
    if lengths[rank] != output.numel():
        raise ValueError(f"the output has {output.numel()} elements, and this rank's input {lengths[rank]}")
    if len(set(lengths)) == 1:
        return reduce_scatter_single(link, output, joined(tensors), op)
    for root, tensor in enumerate(tensors):
        share = tensor.detach().clone(memory_format=torch.contiguous_format)
        reduce(link, share, root, op)
        if root == rank:
            result = share
    put(output, result)


def gather(link: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    is_root, own = link.place[0] == root, plain(tensor)
    if is_root:
        _require_one_each(link, outputs, tensor)
    [(whole, lengths)] = link.gather(*lend(own), root)
    if is_root:
        if lengths != (wanted := _lengths(outputs, own.element_size())):
            raise MismatchError(f"gather failed: the ranks have sent {lengths} elements, and the outputs have {wanted}")
        put_all(outputs, adopted(whole), lengths)


def gather_single(link: Communicator, output: Tensor, tensor: Tensor, root: int) -> None:
    rank, size, _, _ = link.place
    if rank != root:
        return gather(link, [], tensor, root)
    if output.numel() != size * tensor.numel():
        raise ValueError(f"the output has {output.numel()} elements, and {size} inputs have {size * tensor.numel()}")
    whole = output if output.is_contiguous() else output.detach().contiguous()
    gather(link, flat(whole).view(size, tensor.numel()).unbind(), tensor, root)
    put(output, whole)


def scatter(link: Communicator, output: Tensor, tensors: Sequence[Tensor], root: int) -> None:
    own = flat(plain(output))
    whole, lengths = own[:0], None
    if link.place[0] == root:
        _require_one_each(link, tensors, output)
        whole, lengths = joined([plain(it) for it in tensors]), _lengths(tensors, own.element_size())
    share = adopted(link.scatter(*lend(whole), root, lengths)[0])
    if share.numel() != own.numel():
        raise MismatchError(
            f"scatter failed: the root has sent {share.numel()} elements, and the output has {own.numel()}"
        )
    put(output, share)


def all_to_all_single(
    link: Communicator, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    require_alike(tensor, [output])
    own, whole, size = plain(tensor), plain(output), link.place[1]

    def lengths(of: Tensor, rows: Sequence[int]) -> list[int]:
        total = of.shape[0] if of.dim() else 1
        if not rows and total % size:
            raise ValueError(f"{total} rows do not divide among {size} ranks")
        if rows and sum(rows) != total:
            raise ValueError(f"the split sizes {list(rows)} do not add up to the tensor's {total} rows")
        row_length = math.prod(of.shape[1:]) * of.element_size() // own.element_size()
        return [count * row_length for count in rows or [total // size] * size]

    link.alltoall_into(*lend_both(own, whole), [lengths(tensor, input_rows), lengths(output, output_rows)])
    put(output, whole)


def all_to_all(link: Communicator, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    _require_one_each(link, tensors, tensors[0])
    _require_one_each(link, outputs, tensors[0])
    own = joined([plain(it) for it in tensors])
    sent, received = _lengths(tensors, own.element_size()), _lengths(outputs, own.element_size())
    whole = own.new_empty(sum(received))
    link.alltoall_into(*lend_both(own, whole), [sent, received])
    put_all(outputs, whole, received)
