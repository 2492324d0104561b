"""The in-order collectives on PyTorch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sirtaki import _native, _state
from sirtaki._communicator import InOrder
from sirtaki._operations import Average
from sirtaki.torch import _submit
from sirtaki.torch._submit import TYPE_NUMBERS


class Communicator(InOrder[Tensor]):
    __doc__ = InOrder.__doc__

    def shared_tensor(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Like the module's, for this communicator's calls."""
        return _submit.shared_in(self._native.oversight, shape, dtype)

    @functools.wraps(InOrder.allreduce_)
    def allreduce_(self, tensor: Any = None, /, *more: Any, op: int = Average, **options: Any) -> Any:
        # A short cut for a plain tensor on the CPU, where DLPack and the layers of calls would take most of the
        # time. All else goes the long way, so that even a call with wrong arguments takes its place in the order.
        job = _state.job
        if type(tensor) is Tensor and not (more or options or job and job.copies_back):
            try:
                is_plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
                parts = tensor.untyped_storage(), tensor.data_ptr(), TYPE_NUMBERS[tensor.dtype], tensor.shape
            except (LookupError, RuntimeError):
                is_plain = False
            if is_plain and self._native.allreduce_at(*parts, (op, 1.0, 1.0, 0)):
                return tensor
        return InOrder.allreduce_(self, *(() if tensor is None else (tensor,)), *more, op=op, **options)

    def _lend(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> tuple[list[Any], int]:
        tensors = [*map(_submit.dense, inputs), *map(_submit.as_output, outputs)]
        if inputs and outputs and tensors[0].device != tensors[-1].device:
            raise ValueError("the input and the output must be on one device")
        return [_submit.capsule(it) for it in tensors], _submit.stream(tensors[0])

    def _adopt(self, array: _native.Array) -> Tensor:
        return _submit.adopted(array)
