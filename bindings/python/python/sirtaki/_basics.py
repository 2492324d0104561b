"""What every framework's module offers alike: starting and ending the job, and questions about it."""

from __future__ import annotations

import atexit
import ctypes
import operator
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from sirtaki import _native, _sets, _settings, _state
from sirtaki._exchange import Exchange, settings_for
from sirtaki._objects import allgather_object, broadcast_object
from sirtaki._operations import Adasum, Average, Max, Min, Product, Sum, barrier, join
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.errors import CollectiveError, MismatchError, PeerLostError

__all__ = [
    "Adasum", "Average", "CollectiveError", "HorovodInternalError", "Max", "Min", "MismatchError", "PeerLostError",
    "ProcessSet", "Product", "Sum", "add_process_set", "allgather_object", "barrier", "broadcast_object", "ccl_built",
    "cross_rank", "cross_size", "cuda_built", "ddl_built", "global_process_set", "gloo_built", "gloo_enabled", "init",
    "is_homogeneous", "is_initialized", "join", "local_rank", "local_size", "mpi_built", "mpi_enabled",
    "mpi_threads_supported", "nccl_built", "rank", "remove_process_set", "rocm_built", "shutdown", "size",
    "start_timeline", "stop_timeline",
]  # fmt: skip

HorovodInternalError = CollectiveError

_MAX_CAUSE_CHARACTERS = 200

_noticed: set[str] = set()


def init(
    comm: Sequence[int] | Any = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
    *,
    through: Exchange | None = None,
    rank: int | None = None,
    size: int | None = None,
) -> None:
    """Joins the job that this process's launcher started; with no launcher, a job of one. A second call does nothing.

    All launched ranks must call it. With `comm`, a list of ranks or an mpi4py communicator, the job is then those ranks
    alone, and a rank that is not among them is a job of one. Sets can always be added later, so
    `process_sets="dynamic"` changes nothing.

    With `through`, the job is instead the `size` processes that give the same one, each with its `rank`. It is a store
    like `torch.distributed`'s, or a function that takes this rank's bytes and returns those of all ranks.

    In an elastic job it waits for the next generation, and raises `SystemExit(0)` if this worker is not needed.
    """
    if _state.job is not None:
        return
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list of ProcessSet or "dynamic", not {process_sets!r}')
        process_sets = None
    with settings_for(through, rank, size) as settings:
        if through is not None or not (_state.worker and _state.worker.is_elastic):
            _state.worker = _native.Worker(settings)
        worker = _state.worker
        if worker.is_elastic and comm:
            raise ValueError("an elastic job cannot be narrowed with comm, since its ranks change")
        world = worker.join()
    idle = [name for name in _settings.without_effect(os.environ) if name not in _noticed]
    if idle and world.rank == 0:
        print(f"sirtaki: these settings of Horovod have no effect here: {', '.join(idle)}", file=sys.stderr)
    _noticed.update(idle)

    open_job(_state.Job(worker, _narrowed(world, comm)), process_sets or [])


def open_job(job: _state.Job, process_sets: Sequence[ProcessSet]) -> None:
    global_process_set.ranks = list(range(job.world.size))
    try:
        for process_set in [global_process_set, *process_sets]:
            _sets.register(job, process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set))
    except BaseException:
        _end(job)
        raise
    _state.job = job


def _narrowed(world: _native.World, comm: Any) -> _native.World:
    if _state.is_communicator(comm):
        ranks = comm.allgather(world.rank)
        if ranks != sorted(ranks):
            raise ValueError(f"the communicator must keep the ranks in their order, and it has {ranks}")
    else:
        ranks = sorted(map(operator.index, comm or range(world.size)))
    if ranks == list(range(world.size)):
        return world
    if ranks[0] < 0 or ranks[-1] >= world.size:
        raise ValueError(f"comm takes ranks from 0 to {world.size - 1}, not {ranks}")
    ranks = ranks if world.rank in ranks else [world.rank]
    # Unlike what follows, this wait answers Ctrl-C.
    world.process_set(ranks).barrier().wait()
    subset = world.subset(ranks)
    assert subset is not None
    return subset


@atexit.register
def _leave_at_exit() -> None:
    if _state.job and not _state.is_elastic() and (cause := fatal_error()):
        _state.job.world.oversight.fail(cause)
    shutdown()


def fatal_error() -> str | None:
    """In one line, the exception that is ending the program, unless it has come from the other ranks."""
    # Python keeps the exception that has ended a program, and also one that its prompt has got over.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or isinstance(error, CollectiveError):
        return None
    # A SyntaxError has its place before its name.
    line = next(line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" "))
    return line.splitlines()[0][:_MAX_CAUSE_CHARACTERS].encode(errors="replace").decode()


def shutdown() -> None:
    """Leaves the job, as the end of the program does. `init` may then be called again."""
    job, _state.job = _state.job, None
    if job is not None:
        _end(job)


def _end(job: _state.Job) -> None:
    for process_set in list(job.sets):
        _sets.unregister(job, process_set)
    # A traceback may still hold the job, so emptying it is what lets go.
    job.in_flight.clear()
    job.unconfirmed.clear()
    job.copies_back.clear()
    del job.world


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Registers a set. Every rank calls this, member or not, in the same order."""
    job = _state.for_operation()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _agree_on("add_process_set", process_set)
    _sets.register(job, process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Forgets a set, on every rank as in `add_process_set`. False for the global set, or one that is not registered."""
    job = _state.for_operation()
    if process_set is global_process_set or process_set not in job.sets:
        return False
    _agree_on("remove_process_set", process_set)
    _sets.unregister(job, process_set)
    return True


def _agree_on(action: str, process_set: ProcessSet) -> None:
    # The others may have passed this point long before a newcomer.
    if _state.is_elastic():
        return
    # A communicator is another on each rank.
    all_ranks = allgather_object(process_set.ranks if process_set.mpi_comm is None else None, name=action)
    for other, ranks in enumerate(all_ranks):
        if ranks != all_ranks[0]:
            raise MismatchError(f"{action} was given {all_ranks[0]} on rank 0 and {ranks} on rank {other}")


def is_initialized() -> bool:
    """Whether this process is between `init` and `shutdown`."""
    return _state.job is not None


def rank() -> int:
    """This process's number, from 0."""
    return _state.for_query().world.rank


def size() -> int:
    """The number of ranks."""
    return _state.for_query().world.size


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return _state.for_query().world.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return _state.for_query().world.local_size


def cross_rank() -> int:
    """This process's number among the ranks that have its local rank."""
    return _state.for_query().world.cross_rank


def cross_size() -> int:
    """The number of ranks that have this process's local rank."""
    return _state.for_query().world.cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return _state.for_query().world.is_homogeneous


def mpi_built() -> bool:
    """Whether the package was built with the `mpi` feature."""
    return _native.HAS_MPI


def mpi_enabled() -> bool:
    """Whether data between hosts goes through MPI, which also takes mpirun."""
    return _state.for_query().world.uses_mpi


def mpi_threads_supported() -> bool:
    """Whether the program may call MPI, through mpi4py, while Sirtaki does."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi_enabled() and (mpi is None or bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE))


def gloo_built() -> bool:
    """True, since what programs mean by it is that a job needs no MPI."""
    return True


def gloo_enabled() -> bool:
    """Whether the job does without MPI."""
    return not mpi_enabled()


def cuda_built() -> bool:
    """Whether the package takes CUDA tensors."""
    return _native.HAS_CUDA


def nccl_built() -> int:
    """The version code of the NCCL that CUDA tensors would use, or 0 if there is none."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL(os.environ.get("SIRTAKI_NCCL_LIBRARY") or "libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value if cuda_built() else 0


def rocm_built() -> bool:
    """False."""
    return False


ccl_built = ddl_built = rocm_built


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts a trace of all ranks, in place of any that is on. Every rank calls this, and rank 0 writes the file.

    There are no cycles to mark.
    """
    stop_timeline()
    _state.for_query().world.start_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    """Ends the trace, as `shutdown` does. Every rank calls this."""
    _state.for_query().world.stop_timeline()
