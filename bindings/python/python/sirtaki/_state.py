"""All that belongs to the present job. Nothing else keeps a part of its world, so dropping this leaves the job."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, Callable, Protocol, SupportsIndex
from weakref import WeakKeyDictionary, WeakSet

from sirtaki import _native
from sirtaki.errors import CollectiveError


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
        own = for_query().world.rank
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


class Job:
    def __init__(self, worker: _native.Worker, world: _native.World) -> None:
        self.worker, self.world = worker, world
        self.sets: dict[ProcessSet, _native.ProcessSet] = {}
        # The sets of an elastic job that name a rank which this generation lacks.
        self.unfit_sets: list[ProcessSet] = []
        self.free_set_ids: deque[int] = deque()
        # By handle: the operation, its result or the function that makes that, and its set and name.
        self.in_flight: dict[int, tuple[_native.Pending[Any], Any, ProcessSet, str]] = {}
        # The rest of each operation that only a GPU's stream has waited for, by who uses its result.
        self.unconfirmed: WeakKeyDictionary[object, deque[_native.Pending[None]]] = WeakKeyDictionary()
        # The `CopyBack` of each result that is not in its tensor yet, oldest first, by the allocations of its targets.
        self.copies_back: dict[int, dict[Any, None]] = {}
        # The latest handle that the program has waited for.
        self.latest_seen = -1
        # How many optimizers' parameters have had each name in each set. Two models may both have an `fc.bias`.
        self.name_counts: Counter[tuple[tuple[int, ...], str]] = Counter()
        # By their set and kind. After Ctrl-C, the next call goes on with the same one.
        self.barriers_and_joins: dict[tuple[ProcessSet, str], int] = {}
        # A new one after each join, up to which the ranks may have taken different numbers of steps.
        self.era = object()


class Restartable(Protocol):
    def _restart(self) -> None:
        """Forgets the step that was under way, and becomes what it would be in a newcomer."""


job: Job | None = None
# That of an elastic job lasts through all its generations.
worker: _native.Worker | None = None
# Whether `elastic.run` has been called, and what it calls on all ranks at the start of each generation.
has_trained = False
generation_hooks: list[Callable[[], None]] = []
restartable: WeakSet[Restartable] = WeakSet()
# It outlives jobs, so that a handle of an earlier one names nothing.
handles = itertools.count()

NOT_STARTED = "Sirtaki is not initialized; call init() first, and no collective after shutdown()"


def is_elastic() -> bool:
    """Whether the ranks may change, so that nothing may rely on their present number."""
    return worker is not None and worker.is_elastic


def for_query() -> Job:
    if job is None:
        raise ValueError(NOT_STARTED)
    return job


def for_operation() -> Job:
    if job is None:
        raise CollectiveError(NOT_STARTED)
    return job
