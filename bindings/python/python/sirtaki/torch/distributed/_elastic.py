"""Process groups and DDP in an elastic job, where each generation has new groups and each model a new reducer.

Before `elastic.run` there is nobody to exchange anything with, since the others may be far into their training when a
newcomer gets there. So DDP's constructor exchanges nothing, and what it would have done is done in each generation.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.rendezvous import _rendezvous_handlers
from torch.distributed.utils import _sync_module_states
from torch.nn.parallel import DistributedDataParallel

from sirtaki import _arrays, _basics, _state
from sirtaki.torch.distributed._group import Group
from sirtaki.torch.distributed._work import Work

# In the order in which they were made, which is the same on all ranks, with the parameters that were not frozen then.
_models: WeakKeyDictionary[DistributedDataParallel, set[Tensor]] = WeakKeyDictionary()
_backend = "sirtaki"
# Set if the program has made the default group before `elastic.run`, and so will not make it again.
_lasting_timeout: timedelta | None = None


class _NoStore(dist.Store):
    """No process of an elastic job is sure to outlive the others, so none can keep a store."""

    def _refuse(self, *_: object) -> NoReturn:
        raise dist.DistStoreError('an elastic job has no store, so the only back end that works in it is "sirtaki"')

    set = get = add = wait = check = compare_set = _refuse


_NO_STORE = _NoStore()


def install() -> None:
    _rendezvous_handlers["env"] = partial(_rendezvous, _rendezvous_handlers["env"])


def _rendezvous(usual: Any, url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any) -> Iterator[Any]:
    """Answers a plain `init_process_group()`, which would otherwise fail for want of a fixed rank."""
    if "RANK" in os.environ or "rank=" in url:
        yield from usual(url, timeout=timeout, **options)
        return
    global _lasting_timeout
    _basics.init()
    if _begin_generation not in _state.generation_hooks:
        _state.generation_hooks.append(_begin_generation)
        torch.nn.modules.module.register_module_module_registration_hook(_notice)
    if not _state.has_trained:
        _lasting_timeout = timeout
    yield _NO_STORE, _basics.rank(), _basics.size()


def _notice(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and not _state.has_trained:
        _models[parent] = {it for it in module.parameters() if it.requires_grad}


def is_elastic(store: dist.Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store is _NO_STORE


def join_group(name: str, rank: int, size: int, origins: Sequence[int], timeout: timedelta) -> Any:
    if not _state.has_trained:
        return _TooEarly.refuse() if origins else _TooEarly()
    world, ranks = _state.for_operation().world, list(origins or range(size))

    def exchange(own: bytes) -> list[bytes]:
        lent = [_arrays.capsule(np.frombuffer(bytearray(own), np.uint8))]
        [(blocks, _)] = world.process_set(ranks).allgather("(a process group)", lent, 0).wait()
        by_rank = dict(zip(sorted(ranks), np.asarray(blocks).reshape(size, -1)))
        return [by_rank[it].tobytes() for it in ranks]

    return Group(name, exchange, rank, size, ranks, timeout, world.oversight)


class _TooEarly:
    """Stands for the default group before `elastic.run`."""

    def __init__(self) -> None:
        self.oversight = _state.for_operation().world.oversight

    @staticmethod
    def refuse(*_: object) -> NoReturn:
        raise ValueError(
            "in an elastic job a worker may come when the others are long past this point, so move this call of "
            "torch.distributed into the function of elastic.run; only DDP's constructor may come before it"
        )

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse()

    def submit(self, title: str, _: object, __: object, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Work:
        if all(hasattr(model, "reducer") for model in _models):
            self.refuse()
        if title == "all_gather":
            for result in results:
                result.copy_(inputs[0])
        work = Work(results, self.oversight, lambda _: None)
        work.finish(None)
        return work

    def calls(self) -> int:
        return 0

    def close(self) -> None:
        pass

    call = submit


def _begin_generation() -> None:
    """It may fail, and be called again in the next generation."""
    global _backend
    if dist.is_initialized():
        _backend = dist.get_backend()
        dist.destroy_process_group()
    if _lasting_timeout is None:
        return
    # Each call adds a rank to the start of a traceback's lines.
    print_exception = sys.excepthook
    dist.init_process_group(_backend, timeout=_lasting_timeout)
    sys.excepthook = print_exception
    for model in list(_models):
        _renew(model)


def _renew(model: DistributedDataParallel) -> None:
    """A reducer that has been used has sorted its buckets, and a newcomer's has not, so all start afresh."""
    old, hooks = model.process_group, model._comm_hooks
    model._remove_autograd_hooks()
    # As unpickling does, this makes a reducer for the default group.
    model.process_group = dist.distributed_c10d._get_default_group()
    # A parameter that is frozen for now must be in it, and the same ones as in a newcomer's.
    flags = {it: it.requires_grad for it in model.module.parameters()}
    for parameter in flags:
        parameter.requires_grad = parameter in _models[model]
    model.__setstate__(model.__getstate__())
    for parameter, flag in flags.items():
        parameter.requires_grad = flag
    model.require_forward_param_sync = True
    model._comm_hooks, model._has_rebuilt_buckets = [], False
    model._static_graph_delay_allreduce_enqueued = False
    for hook, state in hooks:
        if getattr(state, "process_group", None) is old:
            state.process_group = model.process_group
        if isinstance(state, PowerSGDState):
            # What it remembers is of the old buckets, and a newcomer has none of it.
            state.error_dict, state.p_memory_dict, state.q_memory_dict, state.iter = {}, {}, {}, 0
            state.rng.seed(0)
        model.register_comm_hook(model.process_group if state is old else state, hook)
    _sync_module_states(model.module, model.process_group, model.broadcast_bucket_size, 0, model.parameters_to_ignore)
