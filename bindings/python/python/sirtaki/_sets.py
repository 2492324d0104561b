"""Process sets."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from sirtaki import _native, _state


class ProcessSet:
    """Some of the job's ranks, or the ranks of an mpi4py communicator. Pass it to init() or add_process_set()."""

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = ranks_or_comm if is_communicator(ranks_or_comm) else None
        self.ranks: list[int] = [] if self.mpi_comm is not None else sorted(map(operator.index, ranks_or_comm))

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position among the members, -1 if it is not one, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        own = _state.for_query().world.rank
        return self.ranks.index(own) if own in self.ranks else -1

    def included(self) -> bool | None:
        """Whether this process is a member, or None if the set is not registered."""
        return None if self.process_set_id is None else self.rank() != -1

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """The global set unpickles as itself."""
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessSet:
        """A copy of a model or an optimizer goes on using the registered set."""
        return self


def is_communicator(value: object) -> bool:
    return hasattr(value, "Get_rank")


global_process_set = ProcessSet([])


def register(job: _state.Job, process_set: ProcessSet) -> None:
    if process_set.mpi_comm is not None:
        process_set.ranks = sorted(process_set.mpi_comm.allgather(job.world.rank))
    ranks = process_set.ranks
    is_elastic = job.worker.is_elastic
    if is_elastic and ranks and ranks[-1] >= job.world.size:
        job.unfit_sets.append(process_set)
        return
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= job.world.size:
        raise ValueError(f"a process set takes different ranks from 0 to {job.world.size - 1}, not {ranks}")
    if any(known.ranks == ranks for known in job.sets if not (is_elastic and known is global_process_set)):
        raise ValueError(f"there is a process set of the ranks {ranks} already")
    process_set.process_set_id = job.free_set_ids.popleft() if job.free_set_ids else len(job.sets)
    members: Any = job.world.process_set(ranks)
    if process_set is not global_process_set and len(ranks) == job.world.size:
        members = _WithOwnNames(members)
    job.sets[process_set] = members


class _WithOwnNames:
    """A set that has all the ranks of this generation, and so would share the names of the global one."""

    def __init__(self, members: _native.ProcessSet) -> None:
        self.members, self.barrier = members, members.barrier

    def __getattr__(self, kind: str) -> Any:
        return lambda name, *rest: getattr(self.members, kind)(name and f"{name} (in a set)", *rest)


def unregister(job: _state.Job, process_set: ProcessSet) -> None:
    assert process_set.process_set_id is not None
    del job.sets[process_set]
    job.free_set_ids.append(process_set.process_set_id)
    process_set.process_set_id = None
