"""The class that PyTorch calls. Its methods have PyTorch's names and arguments."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sirtaki import _native
from sirtaki._exchange import exchange_in
from sirtaki.errors import CollectiveError
from sirtaki.torch._submit import shared_in
from sirtaki.torch.distributed import _collectives as ops
from sirtaki.torch.distributed import _elastic
from sirtaki.torch.distributed._group import Collective, Group
from sirtaki.torch.distributed._monitored_barrier import monitored_barrier
from sirtaki.torch.distributed._work import Work

T = TypeVar("T")
Tensors = Sequence[Tensor]

_TAGS = 1 << 32


def create(name: str, options: Any) -> Backend | dist.ProcessGroup:
    """`name` is the one that the program has asked for."""
    rank, size, origins = options.group_rank, options.group_size, options.global_ranks_in_group
    backend = Backend(name, rank, size, options.store, options.timeout)
    if options.enable_reconfigure:
        return _Reconfigurable(backend, options.store, rank, size)
    backend.connect(options.store, rank, size, origins)
    # Only then does DDP ask for its buckets' memory. It would ask NCCL too, which PyTorch leaves off.
    if not torch.cuda.device_count():
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    if name != "sirtaki" and not Backend.has_said_so and (dist.get_rank() if origins else rank) == 0:
        print(f"sirtaki: taking the place of {name} (SIRTAKI_REPLACE)", file=sys.stderr, flush=True)
        Backend.has_said_so = True
    return backend


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"a call takes one tensor or list from each process, not {len(items)}")
    return items[0]


def _flattened(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


class Backend(dist.BackendBase):
    # The job of the default group, if that is Sirtaki's.
    whole: ClassVar[_native.Oversight | None] = None
    has_said_so: ClassVar[bool] = False

    group: Group
    supports_splitting = supports_reconfigure = True

    def __init__(self, name: str, rank: int, size: int, store: dist.Store, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._name, self._store, self._timeout, self._handle = name, store, timeout, f"sirtaki:{uuid.uuid4()}"
        self._coalesced: list[Work] | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "group":
            raise dist.DistBackendError("the process group has no ranks until it is reconfigured")
        raise AttributeError(name)

    @property
    def is_connected(self) -> bool:
        return "group" in vars(self)

    def connect(self, store: dist.Store, rank: int, size: int, origins: Sequence[int]) -> None:
        """`origins` are the ranks' numbers in the default group, unless this is that."""
        if _elastic.is_elastic(store):
            self.group = _elastic.join_group(self._name, rank, size, origins, self._timeout)
            return
        whole = Backend.whole if origins else None
        exchange = exchange_in(store, rank, size, self._timeout, whole.check if whole else lambda: None)
        self.group = Group(self._name, exchange, rank, size, origins, self._timeout, whole)
        if not origins:
            Backend.whole = self.group.oversight

    def _start(
        self,
        options: Any,
        title: str,
        collective: Collective,
        arguments: tuple[Any, ...],
        inputs: Tensors,
        results: Tensors,
    ) -> Work | None:
        group = self.group
        # Unset, it is negative.
        if options.timeout.days >= 0:
            collective, arguments = _within, (group, options.timeout, collective, arguments)
        if options.asyncOp or self._coalesced is not None:
            return self._noted(group.submit(title, collective, arguments, inputs, results))
        group.call(title, collective, arguments, inputs, results)
        return None

    def _start_each(
        self,
        options: Any,
        title: str,
        collective: Collective,
        each: Sequence[tuple[Any, ...]],
        inputs: Tensors,
        results: Tensors,
    ) -> Work | None:
        return self._start(options, title, _one_by_one, (self.group, title, collective, each), inputs, results)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def barrier(self, opts: Any = None) -> Work | None:
        return self._start(opts or dist.BarrierOptions(), "barrier", ops.barrier, (), (), ())

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        timeout = opts if isinstance(opts, timedelta) else opts.timeout
        monitored_barrier(self.group, self._timeout if timeout.days < 0 else timeout, wait_all_ranks)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._start(opts, "broadcast", ops.broadcast, (_only(tensors), opts.rootRank), tensors, tensors)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        title = "sparse_all_reduce" if _only(tensors).is_sparse else "all_reduce"
        return self._start(opts, title, ops.all_reduce, (tensors[0], opts.reduceOp), tensors, tensors)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._start(opts, "all_reduce", ops.all_reduce_coalesced, (tensors, opts.reduceOp), tensors, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._start(opts, "reduce", ops.reduce, (_only(tensors), opts.rootRank, opts.reduceOp), tensors, tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        return self._start(opts, "all_gather", ops.all_gather, (_only(outputs), _only(inputs)), inputs, outputs[0])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._start(opts, "all_gather", ops.all_gather_single, (output, tensor), (tensor,), (output,))

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        arguments = (outputs, inputs)
        return self._start(opts, "all_gather", ops.all_gather_coalesced, arguments, inputs, _flattened(outputs))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._start_each(opts, "all_gather", ops.all_gather_single, list(zip(outputs, inputs)), inputs, outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        results = _flattened(outputs)
        return self._start(opts, "gather", ops.gather, (results, _only(inputs), opts.rootRank), inputs, results)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._start(opts, "gather", ops.gather_single, (output, tensor, opts.rootRank), (tensor,), (output,))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work | None:
        tensors = _flattened(inputs)
        return self._start(opts, "scatter", ops.scatter, (_only(outputs), tensors, opts.rootRank), tensors, outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work | None:
        arguments = (_only(outputs), _only(inputs), opts.reduceOp)
        return self._start(opts, "reduce_scatter", ops.reduce_scatter, arguments, inputs[0], outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        arguments = (output, tensor, opts.reduceOp)
        return self._start(opts, "reduce_scatter", ops.reduce_scatter_single, arguments, (tensor,), (output,))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        each = [(output, tensor, opts.reduceOp) for output, tensor in zip(outputs, inputs)]
        return self._start_each(opts, "reduce_scatter", ops.reduce_scatter_single, each, inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any
    ) -> Work | None:
        arguments = (output, tensor, output_rows, input_rows)
        return self._start(opts, "all_to_all", ops.all_to_all_single, arguments, (tensor,), (output,))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._start(opts, "all_to_all", ops.all_to_all, (outputs, inputs), inputs, outputs)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return self._noted(self.group.send(_only(tensors), to, tag % _TAGS))

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        return self._noted(self.group.recv(_only(tensors), source, tag % _TAGS))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return self.group.after(works)

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> Backend | None:
        parent = self.group
        if parent.rank not in ranks:
            return None
        rank, size, origins = ranks.index(parent.rank), len(ranks), [parent.origins[it] for it in ranks]
        child = Backend(self._name, rank, size, store, opts._timeout)
        child.connect(store, rank, size, origins)
        return child

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A group's members need nothing from the other ranks."""

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if handles.count(self._handle) != 1 or len(set(handles)) != len(handles):
            raise ValueError("the handles must differ from each other, and include this process's own")
        self.abort()
        vars(self).pop("group", None)
        rank, size = handles.index(self._handle), len(handles)
        store = dist.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        exchange = exchange_in(store, rank, size, opts.timeout or self._timeout)
        self.group = Group(self._name, exchange, rank, size, (), self._timeout)
        return self.group.after([])

    def abort(self) -> None:
        if self.is_connected:
            self.group.abort("an abort of its process group")

    def shutdown(self) -> None:
        if self.is_connected:
            self.group.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self.is_connected:
            self.group.set_timeout(timeout)

    def supports_tensor_alloc(self, device: int | torch.device) -> bool:
        """DDP asks by a device's index, and keeps its buckets. FSDP asks by the device, and would make new buffers all
        the time, which takes longer than sharing them saves."""
        return device == -1 and self.is_connected

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with contextlib.suppress(MemoryError):
            if torch.device(device).type == "cpu":
                return shared_in(self.group.oversight, size, dtype)
        return torch.empty(size, dtype=dtype, device=device)

    def get_error(self) -> Any:
        try:
            self.group.oversight.check()
        except CollectiveError:
            return torch._C._distributed_c10d.ErrorType.COMM_ERROR
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    @property
    def options(self) -> Any:
        return dist.BackendBase.Options(self._name, self._timeout)

    def getBackendName(self) -> str:
        return self._name

    def _get_sequence_number_for_group(self) -> int:
        return self.group.calls()

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""


def _within(
    link: _native.Communicator, group: Group, timeout: timedelta, collective: Collective, arguments: tuple[Any, ...]
) -> None:
    group.oversight.set_timeout(timeout)
    try:
        collective(link, *arguments)
    finally:
        group.oversight.set_timeout(group.timeout)


def _one_by_one(
    _: _native.Communicator, group: Group, title: str, collective: Collective, each: Sequence[tuple[Any, ...]]
) -> None:
    for arguments in each:
        group.run(title, collective, arguments)


class _Reconfigurable(dist.ProcessGroup):
    """A back end that is written in Python cannot change the rank and size that PyTorch sees, but its group can."""

    def __init__(self, backend: Backend, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(store, rank, size)
        self._backend = backend
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in "cpu", "cuda":
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

    def getRank(self) -> int:
        return self._backend.group.rank if self._backend.is_connected else self._backend.rank()

    def getSize(self) -> int:
        return self._backend.group.size if self._backend.is_connected else self._backend.size()
