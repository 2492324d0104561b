"""The in-order collectives on PyTorch's tensors."""

from __future__ import annotations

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

    def allreduce_(
        self, tensor: Tensor, *, op: int = Average, prescale_factor: float = 1.0, postscale_factor: float = 1.0
    ) -> Tensor:
        """With a short cut for plain tensors on the CPU, where DLPack and the layers of calls would take most of the time."""
        job, options = _state.job, (op, prescale_factor, postscale_factor, 0)
        try:
            is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
            parts = is_plain and (tensor.untyped_storage(), tensor.data_ptr(), TYPE_NUMBERS[tensor.dtype], tensor.shape)
        except (LookupError, RuntimeError):
            parts = False  # The long way either copes or says what is wrong.
        if parts and not (job and job.copies_back) and self._native.allreduce_at(*parts, options):
            return tensor
        return super().allreduce_(tensor, op=op, prescale_factor=prescale_factor, postscale_factor=postscale_factor)

    def _lend(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> tuple[list[Any], int]:
        tensors = [*map(_submit.dense, inputs), *map(_submit.as_output, outputs)]
        if inputs and outputs and tensors[0].device != tensors[-1].device:
            raise ValueError("the input and the output must be on one device")
        return [_submit.capsule(it) for it in tensors], _submit.stream(tensors[0])

    def _adopt(self, array: _native.Array) -> Tensor:
        return _submit.adopted(array)
