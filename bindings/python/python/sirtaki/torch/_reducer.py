"""Reduces an optimizer's gradients while the backward pass is still making others."""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sirtaki import _state
from sirtaki._operations import Max, start, synchronize
from sirtaki._sets import ProcessSet, global_process_set
from sirtaki.torch import _submit
from sirtaki.torch._submit import Options
from sirtaki.torch.compression import _BUILT_IN
from sirtaki.torch.mpi_ops import sparse_allreduce_async

# How a rank has a gradient. A sparse one adds its number of sparse dimensions.
_ABSENT, _DENSE = 0, 1

# Gradients leave in bursts of this size, and when the backward pass ends. Each burst wakes the coordinator's thread,
# which takes longer than sending a small gradient does.
_BURST_BYTES = 1 << 20

# Orders the launches and steps of all optimizers.
_clock = itertools.count()


class _Slot:
    """What all optimizers of one parameter share. A reference to the parameter would keep that alive for ever."""

    all: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]

    def __init__(self) -> None:
        # The reducer that was last made or had its gradients zeroed.
        self.owner: Callable[[], Reducer | None] = lambda: None
        self.has_hook = False
        self.passes = 0
        # What the passes so far have added to.
        self.gradient: Callable[[], Tensor | None] = lambda: None

    def on_gradient(self, parameter: Tensor) -> None:
        owner = self.owner()
        if owner is not None:
            owner.on_gradient(parameter, self)


class _Unit:
    """The parameters that are reduced as one operation: a group, or one alone."""

    def __init__(self, name: str, parameters: list[Tensor], slots: list[_Slot]) -> None:
        self.name, self.parameters, self.slots = name, parameters, slots
        self.bytes = sum(it.numel() * it.element_size() for it in parameters)
        self.ready = 0
        self.waits: list[Callable[[], object]] = []
        # Each parameter with the gradient that is in flight, and a mark of its contents.
        self.sent: list[tuple[Tensor, Tensor, tuple[int, int]]] = []
        self.launched_at = -1


# Old builds without CUDA lack the function. In them, the count follows the pointer to the virtual table.
_use_count = getattr(torch._C, "_storage_Use_Count", lambda address: ctypes.c_uint32.from_address(address + 8).value)


def _mark(gradient: Tensor) -> tuple[int, int]:
    return gradient._version, 0 if gradient.is_sparse else gradient.data_ptr()


def _is_shared(gradient: Tensor | None) -> bool:
    """Autograd may make `.grad` a view of memory that the rest of the backward pass has yet to read."""
    if gradient is None or gradient.is_sparse:
        return False
    storage = gradient.untyped_storage()
    # The tensor holds one reference, and `storage` another.
    return bool(_use_count(storage._cdata) > 2)


class Reducer:
    last_step_at = -1

    def __init__(
        self, options: Options, compression: Any, passes: int, is_dense: bool, process_set: ProcessSet
    ) -> None:
        self.compression = None if compression in _BUILT_IN else compression
        self.options = (*options[:3], _BUILT_IN.get(compression, 0))
        self.passes, self.sparse_as_dense, self.process_set = passes, is_dense, process_set
        self.slots: dict[Tensor, _Slot] = {}
        self.names: dict[Tensor, str] = {}
        self.unit_of: dict[_Slot, _Unit] = {}
        self.units: list[_Unit] = []
        # Units that are ready and wait for a burst.
        self.held: list[_Unit] = []
        self.held_bytes = 0
        self.is_synchronized = False
        # A rank of an elastic job may be outside the set in one generation, and in it in the next.
        self.is_outside = process_set.included() is False
        _state.restartable.add(self)

    def _restart(self) -> None:
        """Forgets the step that was under way, and its gradients, which may be half reduced."""
        for unit in self.units:
            unit.waits, unit.sent, unit.ready = [], [], 0
        for parameter, slot in self.slots.items():
            parameter.grad, slot.passes = None, 0
        self.is_synchronized, self.held, self.held_bytes = False, [], 0
        self.is_outside = self.process_set.included() is False

    def add(self, names: dict[Tensor, str], groups: Sequence[Sequence[Tensor]] = ()) -> None:
        counts = _state.for_operation().name_counts
        for parameter, name in names.items():
            key = (() if self.process_set is global_process_set else tuple(self.process_set.ranks), name)
            counts[key] += 1
            self.names[parameter] = f"{name} #{counts[key]}" if counts[key] > 1 else name
            self.slots[parameter] = _Slot.all.setdefault(parameter, _Slot())
        grouped = {parameter for group in groups for parameter in group}
        for group in [*filter(None, groups), *([parameter] for parameter in names if parameter not in grouped)]:
            unit = _Unit(self.names[group[0]], list(group), [self.slots[parameter] for parameter in group])
            self.units.append(unit)
            self.unit_of.update(dict.fromkeys(unit.slots, unit))
        # How each parameter has a gradient. Going through NumPy in every step would cost more than sending them.
        self.kinds = bytearray(len(self.slots))
        self.kinds_capsules = [np.frombuffer(self.kinds, np.uint8).__dlpack__()]
        self.claim()

    def claim(self) -> None:
        """Starts a step. Parameters that have been unfrozen since the last one get their hooks."""
        own = weakref.ref(self)
        for parameter, slot in self.slots.items():
            slot.owner, slot.passes = own, 0
            if not slot.has_hook and parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(slot.on_gradient)  # type: ignore[no-untyped-call, unused-ignore]
                slot.has_hook = True
        for unit in self.units:
            unit.ready = 0
        self.is_synchronized, self.held, self.held_bytes = False, [], 0

    def on_gradient(self, parameter: Tensor, slot: _Slot) -> None:
        if self.is_outside:
            return
        unit = self.unit_of[slot]
        if slot.passes >= self.passes:
            # A GAN's discriminator also gets gradients in the generator's step, which the program then throws away.
            if not self._is_by_product(unit) or any(parameter.grad is sent for _, sent, _ in unit.sent):
                raise AssertionError(
                    f"{self.names[parameter]} got more than backward_passes_per_step={self.passes} "
                    "gradients before step(); raise that number to accumulate them"
                )
            self.discard()
        elif slot.passes and parameter.grad is not slot.gradient():
            slot.passes = 0
        if self.passes > 1:
            slot.gradient = weakref.ref(parameter.grad)  # type: ignore[arg-type, unused-ignore]
        slot.passes += 1
        self.is_synchronized = False
        if slot.passes == self.passes:
            unit.ready += 1
            if unit.ready == len(unit.parameters):
                self._hold(unit)

    def _hold(self, unit: _Unit) -> None:
        if not self.held:
            torch.autograd.Variable._execution_engine.queue_callback(self._launch_held)
        self.held.append(unit)
        self.held_bytes += unit.bytes
        if self.held_bytes >= _BURST_BYTES:
            # Memory that is shared now is mostly free by the next hook, which saves the copy.
            last = [self.held.pop()] if any(_is_shared(parameter.grad) for parameter in unit.parameters) else []
            self._launch_held()
            self.held, self.held_bytes = last, unit.bytes * len(last)

    def _launch_held(self) -> None:
        units, self.held, self.held_bytes = self.held, [], 0
        for unit in units:
            parameter = unit.parameters[0]
            gradient: Any = parameter.grad
            is_single = len(unit.parameters) == 1 and self.compression is None
            if is_single and not gradient.is_sparse and gradient.is_contiguous() and not _is_shared(gradient):
                # What `_launch` comes to for most gradients.
                unit.launched_at = next(_clock)
                unit.sent.append((parameter, gradient, _mark(gradient)))
                handle = _submit.allreduce_(gradient, unit.name, self.process_set, self.options)
                unit.waits.append(partial(synchronize, handle))
            else:
                self._launch(unit, unit.parameters)

    def _is_by_product(self, unit: _Unit) -> bool:
        return unit.launched_at < Reducer.last_step_at

    def before_zero_grad(self) -> None:
        if any(unit.waits and not self._is_by_product(unit) for unit in self.units):
            raise AssertionError("zero_grad() was called after backward(), but before step() or synchronize()")
        for reducer in self._other_owners() | {self}:
            reducer.discard()
        self.claim()

    def is_in_flight(self) -> bool:
        return any(unit.waits for unit in self.units)

    def discard(self, *, everything: bool = False) -> None:
        """Waits for the by-products, and leaves the parameters as if those had never been made."""
        for unit in self.units:
            if unit.waits and (everything or self._is_by_product(unit)):
                gradients = [parameter.grad for parameter in unit.parameters]
                self._finish(unit)
                for parameter, gradient in zip(unit.parameters, gradients):
                    parameter.grad = gradient

    def _other_owners(self) -> set[Reducer]:
        owners = {slot.owner() for slot in self.slots.values()}
        return {owner for owner in owners if owner is not None and owner is not self}

    def synchronize(self) -> None:
        """Completes the reduction of every gradient that any rank has."""
        if self.is_outside:
            return
        self._launch_held()
        # Another optimizer of the same parameters may have got their hooks.
        others = [other for other in self._other_owners() if other.is_in_flight()]
        for other in others:
            other.synchronize()
        done = {slot for other in others for slot in other.unit_of}

        self.kinds[:] = [self._kind(parameter.grad) for parameter in self.slots]
        name = f"which gradients go with {self.units[0].name}"
        handle = start("allreduce", name, self.process_set, bool, self.kinds_capsules, 0, (Max, 1.0, 1.0, 0))
        late = [unit for unit in self.units if not unit.waits]
        if late:
            synchronize(handle)
            # A parameter that no rank has used keeps its None, and the optimizer leaves it alone.
            kind_of = dict(zip(self.slots, self.kinds))
            for unit in late:
                used = [it for it in unit.parameters if kind_of[it] != _ABSENT and self.slots[it] not in done]
                for parameter in used:
                    self._complete(parameter, kind_of[parameter])
                self._launch(unit, used)
        sent = [entry for unit in self.units for entry in unit.sent]
        changed = [it for it, gradient, mark in sent if it.grad is not gradient or _mark(gradient) != mark]
        try:
            for unit in self.units:
                self._finish(unit)
        finally:
            synchronize(handle)
        if changed:
            raise AssertionError(
                f"the gradient of {self.names[changed[0]]} was changed while it was being reduced; call "
                "optimizer.synchronize() before clipping or unscaling, and step() within optimizer.skip_synchronize()"
            )
        # A GradScaler may skip the step itself.
        Reducer.last_step_at, self.is_synchronized = next(_clock), True

    def _kind(self, gradient: Tensor | None) -> int:
        if gradient is None:
            return _ABSENT
        return _DENSE + gradient.sparse_dim() if gradient.is_sparse and not self.sparse_as_dense else _DENSE

    def _complete(self, parameter: Tensor, kind: int) -> None:
        if parameter.grad is None and kind == _DENSE:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad is None:
            dims = kind - _DENSE
            indices, values = (
                parameter.new_empty(dims, 0, dtype=torch.long),
                parameter.new_empty(0, *parameter.shape[dims:]),
            )
            parameter.grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)

    def _launch(self, unit: _Unit, parameters: list[Tensor]) -> None:
        unit.launched_at, dense = next(_clock), []
        for parameter in parameters:
            gradient = parameter.grad
            assert gradient is not None
            if gradient.is_sparse and self.sparse_as_dense:
                gradient = parameter.grad = gradient.to_dense()
            unit.sent.append((parameter, gradient, _mark(gradient)))
            if gradient.is_sparse:
                unit.waits.append(self._start_sparse(parameter, gradient))
            else:
                dense.append(gradient)
        if dense:
            unit.waits.append(self._start_dense(unit.name, dense))

    def _start_sparse(self, parameter: Tensor, gradient: Tensor) -> Callable[[], None]:
        wait = sparse_allreduce_async(gradient, self.names[parameter], self.options[0], self.process_set)
        return lambda: setattr(parameter, "grad", wait())

    def _start_dense(self, name: str, gradients: list[Tensor]) -> Callable[[], object]:
        begin = self._start_in_place if self.compression is None else self._start_compressed
        if not any(map(_is_shared, gradients)):
            return begin(name, gradients)
        copies = [gradient.clone() for gradient in gradients]
        wait = begin(name, copies)

        def wait_and_copy() -> None:
            wait()
            for gradient, reduced in zip(gradients, copies):
                gradient.detach().copy_(reduced)

        return wait_and_copy

    def _start_in_place(self, name: str, gradients: list[Tensor]) -> Callable[[], object]:
        given = gradients[0] if len(gradients) == 1 else gradients
        if not all(map(Tensor.is_contiguous, gradients)):
            # A gradient has its parameter's layout, such as channels_last, and can travel in it without a copy. With
            # the layout in the name, ranks that differ in it get an error and not a wrong sum.
            orders = [() if it.is_contiguous() else it.dim_order() for it in gradients]
            given = [it.permute(order) if order else it for it, order in zip(gradients, orders)]
            name = f"{name} in layout {zlib.crc32(repr(orders).encode()):08x}"
        handle = _submit.in_place("allreduce", given, name, self.process_set, self.options)
        return lambda: synchronize(handle)

    def _start_compressed(self, name: str, gradients: list[Tensor]) -> Callable[[], None]:
        compression: Any = self.compression
        pairs = [compression.compress(gradient) for gradient in gradients]
        handle = _submit.in_place("allreduce", [tensor for tensor, _ in pairs], name, self.process_set, self.options)

        def wait() -> None:
            for gradient, reduced, (_, ctx) in zip(gradients, synchronize(handle), pairs):
                gradient.detach().copy_(compression.decompress(reduced, ctx))

        return wait

    def _finish(self, unit: _Unit) -> None:
        waits, unit.waits, unit.sent, unit.ready = unit.waits, [], [], 0
        for slot in unit.slots:
            slot.passes = 0
        for wait in waits:
            wait()
