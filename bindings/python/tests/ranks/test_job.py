"""Starting and ending, handles, process sets, join and failures."""

import gc
import json
import multiprocessing
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import horovod.torch as hvd
import sirtaki
from horovod.common.exceptions import HorovodInternalError
from sirtaki._settings import translate


def ones(*shape):
    return torch.ones(*shape or (2,))


def test_a_timeline_has_all_ranks(tmp_path):
    hvd.start_timeline(tmp_path / "timeline.json", mark_cycles=True)
    hvd.allreduce(ones(), name="seen")
    hvd.stop_timeline()
    if hvd.rank() == 0:
        events = json.loads((tmp_path / "timeline.json").read_text())
        assert sum(event["name"] == "transfer" for event in events) >= hvd.size()
        assert sum(event.get("args") == {"name": 'allreduce "seen"'} for event in events) == hvd.size()


def test_horovods_variable_names_the_timeline_unless_it_is_a_mode():
    assert translate({"HOROVOD_TIMELINE": "Trace.json"}) == {"SIRTAKI_TIMELINE": "Trace.json"}
    assert translate({"HOROVOD_TIMELINE": "DYNAMIC"}) == {}


def test_init_and_shutdown_may_be_repeated():
    rank, size = hvd.rank(), hvd.size()
    hvd.init()
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (rank, size, 0, 1)
    assert hvd.is_homogeneous() and hvd.gloo_enabled() and not (hvd.mpi_enabled() or hvd.mpi_threads_supported())
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized() and hvd.global_process_set.size() is None
    assert hvd.gloo_built() and not (hvd.ccl_built() or hvd.ddl_built() or hvd.rocm_built()) and hvd.nccl_built() >= 0
    with pytest.raises(ValueError, match="init"):
        hvd.rank()
    with pytest.raises(HorovodInternalError, match="init"):
        hvd.allreduce(ones())
    hvd.init()
    assert hvd.allreduce(ones(), op=hvd.Sum)[0] == size


def test_a_job_of_some_ranks():
    rank, size = hvd.rank(), hvd.size()
    hvd.shutdown()
    hvd.init(comm=list(range(1, size)))
    assert (hvd.rank(), hvd.size()) == ((rank - 1, size - 1) if rank else (0, 1))
    assert hvd.allgather_object(rank) == (list(range(1, size)) if rank else [0])


def test_operations_meet_by_name_and_kind_in_any_order():
    starts = [
        lambda: hvd.allreduce_async(ones(), name="a", op=hvd.Sum),
        lambda: hvd.allreduce_async(2 * ones(), name="b", op=hvd.Sum),
        lambda: hvd.broadcast_async(ones() * hvd.rank(), 1, name="a"),
    ]
    handles = {i: starts[i]() for i in np.roll(range(3), hvd.rank())}
    assert [hvd.synchronize(handles[i])[0] for i in range(3)] == [hvd.size(), 2 * hvd.size(), 1]
    assert hvd.synchronize(handles[0]) is None
    with pytest.raises(ValueError, match="handle"):
        hvd.poll(handles[0])


def test_a_name_is_taken_until_it_could_have_been_seen_done():
    first = hvd.allreduce_async(ones(), name="a")
    time.sleep(0.05)
    with pytest.raises(ValueError, match="in flight"):
        hvd.allreduce_async(ones(), name="a")
    hvd.allreduce(ones())
    second = hvd.allreduce_async(3 * ones(), name="a")
    while not hvd.poll(second):
        pass
    third = hvd.allreduce_async(5 * ones(), name="a")
    assert [hvd.synchronize(handle)[0] for handle in (third, second, first)] == [5, 3, 1]


def test_a_barrier_overtakes_what_only_some_have_submitted():
    early = hvd.allreduce_async(ones(), name="late") if hvd.rank() == 0 else None
    hvd.barrier()
    assert early is None or not hvd.poll(early)
    hvd.barrier()
    assert hvd.synchronize(hvd.allreduce_async(ones(), name="late") if early is None else early)[0] == 1


def test_a_mismatch_fails_everywhere_and_the_job_goes_on():
    odd = hvd.rank() % 2
    for call in [
        lambda: hvd.allreduce(ones(2 + odd), name="shape"),
        lambda: hvd.allreduce(ones().to([torch.float32, torch.float64][odd])),
        lambda: hvd.allreduce(ones(), op=[hvd.Sum, hvd.Max][odd]),
        lambda: hvd.allreduce(ones(), prescale_factor=1.0 + odd),
        lambda: hvd.broadcast(ones(), odd),
        lambda: hvd.allgather(ones(2, 2 + odd)),
        lambda: hvd.add_process_set([odd]),
    ]:
        with pytest.raises(sirtaki.MismatchError, match="rank") as caught:
            call()
        assert isinstance(caught.value, HorovodInternalError) and isinstance(caught.value, RuntimeError)
    assert hvd.allreduce(ones(), name="shape")[0] == 1


def test_process_sets():
    rank, size = hvd.rank(), hvd.size()
    last, first = hvd.ProcessSet(range(size - 1, 0, -1)), hvd.ProcessSet([0])
    assert (last.size(), last.rank(), last.included()) == (None, None, None)
    hvd.shutdown()
    hvd.init(process_sets=[last, first])
    assert [it.process_set_id for it in (hvd.global_process_set, last, first)] == [0, 1, 2]
    assert (last.ranks, last.size(), last.included()) == (list(range(1, size)), size - 1, rank > 0)
    if rank > 0:
        assert last.rank() == rank - 1
        assert hvd.allreduce(ones() * rank, process_set=last)[0] == size / 2
        assert hvd.broadcast(ones() * rank, size - 1, process_set=last)[0] == size - 1
        hvd.barrier(last)
        with pytest.raises(ValueError, match="root"):
            hvd.broadcast(ones(), 0, process_set=last)
    else:
        with pytest.raises(ValueError, match="not in the process set"):
            hvd.allreduce(ones(), process_set=last)
    for ranks in ([0], list(range(size)), [0, 0], [size], []):
        with pytest.raises(ValueError, match="process set"):
            hvd.add_process_set(ranks)
    removals = [hvd.remove_process_set(it) for it in (first, last, last, hvd.global_process_set)]
    assert removals == [True, True, False, False]
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(ones(), process_set=first)
    assert hvd.add_process_set([1]).process_set_id == 2


def test_a_joined_rank_adds_nothing():
    size = hvd.size()
    if hvd.rank() == 1:
        assert hvd.allreduce(ones())[0] == pytest.approx(1 / size)
        assert [hvd.allreduce(3 * ones(), op=op)[0] for op in (hvd.Min, hvd.Product, hvd.Adasum)] == [3, 3, 3]
        with pytest.raises(HorovodInternalError, match="join"):
            hvd.allgather(ones())
    assert hvd.join() == 1
    assert hvd.allreduce(ones(), op=hvd.Sum)[0] == size


@pytest.mark.parametrize("call", [hvd.barrier, lambda: hvd.allreduce(ones(), name="interrupted")])
def test_a_wait_leaves_the_gil_and_answers_ctrl_c(call):
    if hvd.rank() == 0:
        # That thread can only run if the wait lets go of the GIL.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    hvd.allreduce(ones(), name="go on")
    if hvd.rank() > 0 or call is hvd.barrier:
        call()
    assert hvd.allreduce(ones(), op=hvd.Sum)[0] == hvd.size()


def test_threads_wait_side_by_side():
    results = {}

    def work(name):
        results[name] = [float(hvd.allreduce(ones() * step, name=name)[0]) for step in range(30)]

    threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {name: list(range(30)) for name in "abc"}


def test_a_tensor_lives_as_long_as_its_operation_and_no_longer():
    array = np.ones(1 << 20)
    handle, alive = sirtaki.allgather_async(array), weakref.ref(array)
    del array
    gc.collect()
    assert sirtaki.synchronize(handle).sum() == hvd.size() << 20
    assert alive() is None


def _use_the_job_in_a_child():
    try:
        hvd.allreduce(ones())
    except (ValueError, HorovodInternalError) as error:
        hvd.shutdown()
        os._exit(7 if "fork" in str(error) else 1)


def test_a_forked_child_gets_an_error_and_disturbs_nothing():
    child = multiprocessing.get_context("fork").Process(target=_use_the_job_in_a_child)
    child.start()
    child.join(60)
    assert child.exitcode == 7
    assert hvd.allreduce(ones(), op=hvd.Sum)[0] == hvd.size()
