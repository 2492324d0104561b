"""Any tensor as the flat, plain memory that the library takes.

Like PyTorch's own back ends, this one compares the number of elements between ranks, and not their shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sirtaki.torch._submit import TYPE_NUMBERS, capsule, stream


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself if the library can take it. Otherwise a contiguous one, of bytes if need be."""
    if tensor.dtype in TYPE_NUMBERS and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    if tensor.layout is not torch.strided:
        raise ValueError("only all_reduce takes a sparse tensor")
    whole = flat(tensor.detach().resolve_conj().resolve_neg().contiguous())
    return whole if whole.dtype in TYPE_NUMBERS else whole.view(torch.uint8)


def numbers(tensor: Tensor) -> Tensor:
    """Like `plain`, for a reduction: complex numbers are pairs, and 8-bit floats are widened."""
    if tensor.dtype in TYPE_NUMBERS:
        return plain(tensor)
    return plain(tensor).view(tensor.dtype.to_real()) if tensor.is_complex() else plain(tensor.detach().float())


def flat(contiguous: Tensor) -> Tensor:
    return contiguous.detach().as_strided((contiguous.numel(),), (1,))


def put(target: Tensor, source: Tensor) -> None:
    """Gives `target` what has been written to `source`, its `plain` or `numbers` form."""
    if source is target:
        return
    source = flat(source)
    if source.numel() != target.numel() or not source.is_floating_point():
        source = source.view(target.dtype)
    if source.data_ptr() != target.data_ptr():
        # This mode may write any tensor. Through `data`, autograd does not count the write, as under gloo.
        with torch.inference_mode():
            target.data.copy_(source.view(target.shape))


def put_all(targets: Sequence[Tensor], source: Tensor, lengths: Sequence[int]) -> None:
    for target, part in zip(targets, source.split(list(lengths))):
        put(target, part)


def joined(parts: Sequence[Tensor]) -> Tensor:
    # With `out`, autocast leaves it alone.
    return torch.cat([part.detach().reshape(-1) for part in parts], out=parts[0].new_empty(0))


def require_alike(model: Tensor, others: Sequence[Tensor]) -> None:
    for other in others:
        if (other.dtype, other.device) != (model.dtype, model.device):
            raise ValueError(
                f"one tensor is {model.dtype} on {model.device}, and another {other.dtype} on {other.device}"
            )


def lend(tensor: Tensor) -> tuple[list[Any], int]:
    """The first arguments of a native call on a plain tensor."""
    if tensor.is_cpu:
        return [(tensor.untyped_storage(), tensor.data_ptr(), TYPE_NUMBERS[tensor.dtype], tensor.numel())], 0
    return [capsule(flat(tensor))], stream(tensor)


def lend_both(source: Tensor, target: Tensor) -> tuple[list[Any], int]:
    """The same for an input and an output. PyTorch lets one be a part of the other, so the input may be copied."""
    start, other = source.data_ptr(), target.data_ptr()
    if start < other + target.nbytes and other < start + source.nbytes:
        source = source.detach().clone()
    lent, on = lend(source)
    return lent + lend(target)[0], on
