"""Each fault is an error of PyTorch's that names its cause."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from forked_ranks import FORK, on_ranks, run_ranks
from torch.nn.parallel import DistributedDataParallel


def raises(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


def assert_works(size, group=None):
    dist.all_reduce(total := torch.ones(3), group=group)
    assert total.tolist() == [size] * 3


@on_ranks(2)
def test_a_mismatch_gives_both_sides_and_the_group_goes_on(rank, size):
    with raises(r"\[2\] on rank 0 .*\[3\] on rank 1"):
        dist.all_reduce(tensor := torch.ones(2 + rank))
    assert tensor.tolist() == [1] * (2 + rank)
    with raises("f32 on rank 0 .*i32 on rank 1"):
        dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]), async_op=True).wait()
    with raises("Sum on rank 0 .*Max on rank 1"):
        dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])
    with raises("BAND.*BOR"):
        dist.all_reduce(torch.tensor([1]), [dist.ReduceOp.BAND, dist.ReduceOp.BOR][rank])
    with raises("from rank 0 .*from rank 1"):
        dist.broadcast(torch.ones(2), rank)
    with raises("barrier .*allreduce"):
        dist.all_reduce(torch.ones(2)) if rank else dist.barrier()
    with raises("rank 0 .* sends 2 elements of f32, but rank 1 .* expects 3"):
        (dist.recv if rank else dist.send)(torch.ones(2 + rank), 1 - rank)
    with pytest.raises(ValueError if rank else dist.DistBackendError, match="the list has 3 tensors"):
        dist.all_gather([torch.ones(1) for _ in range(2 + rank)], torch.ones(1))
    assert_works(size)


WAITS = {
    "blocking": lambda group, _: dist.all_reduce(torch.ones(1), group=group),
    "work": lambda group, _: dist.barrier(group, async_op=True).wait(),
    "recv": lambda group, _: dist.recv(torch.ones(1), 2, group),
    "backward": lambda _, model: model(torch.ones(1)).backward(),
    "new group": lambda *_: dist.new_group(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("fault", "what"), [(signal.SIGKILL, ""), (signal.SIGSTOP, "has not answered")])
def test_a_lost_rank_is_named_by_its_number_in_the_default_group(wait, fault, what):
    ready = FORK.Barrier(3)

    def check(rank, size):
        group = dist.new_group([1, 2])
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        ready.wait()
        if rank == 2:
            os.kill(os.getpid(), fault)
        with pytest.raises(RuntimeError if wait == "backward" else dist.DistError, match=f"rank 2 .*{what}"):
            WAITS[wait](group if rank else None, model)
        ready_to_leave.wait()

    ready_to_leave = FORK.Barrier(2)
    run_ranks(3, check, lost=[2], variables={"SIRTAKI_PEER_TIMEOUT": "3"} if what else {})


@on_ranks(2, variables={"SIRTAKI_STALL_TIMEOUT": "0.1", "SIRTAKI_PEER_TIMEOUT": "3"})
def test_a_slow_rank_fails_nothing(rank, size):
    works = [] if rank else [dist.irecv(torch.ones(1), 1), dist.barrier(async_op=True)]
    if rank:
        time.sleep(5)
        dist.send(torch.ones(1), 0)
        dist.barrier()
    assert all(work.wait() for work in reversed(works))
    assert_works(size)


@pytest.mark.parametrize("wait", ["blocking", "work", "recv", "own timeout"])
def test_the_timeout_ends_the_group_on_all_ranks(wait):
    timed_out, timeout = FORK.Event(), timedelta(seconds=0.5)

    def check(rank, size):
        if wait != "own timeout" and rank == 0:
            dist.set_timeout(timeout)
        start = time.monotonic()
        assert rank == 0 or timed_out.wait(60)
        with raises("rank 0 .*timeout of"):
            dist.barrier(timeout=timeout) if wait == "own timeout" or rank else WAITS[wait](None, None)
        assert rank or time.monotonic() - start >= 0.5
        time.sleep(0.2 * (rank == 0))
        timed_out.set()

    run_ranks(3, check)


@pytest.mark.parametrize("wait", ["blocking", "work"])
@on_ranks(2, variables={"SIRTAKI_STALL_TIMEOUT": "0.3", "SIRTAKI_PEER_TIMEOUT": "5"})
def test_ranks_that_wait_in_different_groups_are_a_deadlock(rank, size, wait):
    group = dist.new_group()
    with raises("all ranks are waiting and nothing moves"):
        WAITS[wait](group if rank else None, None)


@on_ranks(2, variables={"SIRTAKI_STALL_TIMEOUT": "0.3", "SIRTAKI_PEER_TIMEOUT": "3"})
def test_threads_that_wait_while_the_programs_compute_are_no_deadlock(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    work = dist.barrier(groups[rank], async_op=True)
    (waiter := threading.Thread(target=work.wait, args=[timedelta(seconds=60)])).start()
    time.sleep(5)
    dist.barrier(groups[1 - rank])
    waiter.join()


def test_callbacks_out_of_order_are_an_error_and_no_wrong_sum():
    attached = FORK.Event()

    def check(rank, size):
        assert rank == 0 or attached.wait(60)
        futures = [dist.barrier(async_op=True).get_future() for _ in range(2)]
        if rank == 1:
            futures[1].wait()
        later = [future.then(lambda _: dist.all_reduce(torch.ones(1))) for future in reversed(futures)]
        attached.set()
        with pytest.raises(RuntimeError, match="attached out of their futures' order"):
            torch.futures.wait_all(later)

    run_ranks(2, check)


def test_a_rank_that_raises_does_not_wait_for_its_unfinished_collectives():
    def check(rank, size):
        if rank == 1:
            dist.barrier(async_op=True)
            raise KeyError("label")
        with raises("rank 1 .*KeyError.*label"):
            dist.recv(torch.ones(1), 1)

    run_ranks(2, check, lost=[1])


def test_a_thread_that_outlives_the_main_one_finishes_its_collectives():
    finished = FORK.Barrier(2)

    def check(rank, size):
        threading.Timer(0.3, lambda: (assert_works(size), finished.wait(60), has_worked.set())).start()

    has_worked = FORK.Event()
    run_ranks(2, check)
    assert has_worked.is_set()


@on_ranks(2)
def test_a_work_tells_how_it_has_ended(rank, size):
    works = [dist.all_reduce(torch.ones(length), async_op=True) for length in (1, 1 + rank)]
    results = [torch._C._distributed_c10d.WorkResult(work.get_future_result().wait()) for work in works]
    assert [result.name for result in results] == ["SUCCESS", "COMM_ERROR"]


@on_ranks(3)
def test_a_monitored_barrier_names_the_rank_that_does_not_come(rank, size):
    dist.monitored_barrier()
    group = dist.new_group()
    if rank != 1:
        with raises("Rank 1 failed to pass monitoredBarrier"):
            dist.monitored_barrier(group, timedelta(seconds=0.5))
    assert_works(size)


def test_a_group_that_a_rank_never_joins_names_it():
    def check(rank, size):
        if rank == 0:
            with pytest.raises(dist.DistStoreError, match=r"ranks \[1\] have not come"):
                dist.new_group(timeout=timedelta(seconds=0.3))
        dist.barrier()

    run_ranks(2, check)


@on_ranks(2)
def test_an_abort_ends_a_wait_on_another_thread(rank, size):
    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.2, group.abort).start()
        with pytest.raises((dist.DistBackendError, ValueError), match="abort|closed"):
            dist.barrier(group)
    assert_works(size)
    if rank == 1:
        with raises("rank 0 .*an abort"):
            dist.barrier(group)


@on_ranks(2)
def test_ctrl_c_ends_a_blocking_call(rank, size):
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.barrier()
    else:
        with raises("rank 0"):
            dist.recv(torch.ones(1), 0)


def test_a_group_is_reconfigured_without_its_lost_rank():
    with FORK.Manager() as manager:
        handles, all_there = manager.dict(), FORK.Barrier(3)

        def check(rank, size):
            with raises("until it is reconfigured"):
                dist.barrier()
            handles[rank] = dist._get_reconfigure_handle()
            all_there.wait()
            dist._reconfigure(1, set(handles.values())).wait()
            assert_works(3)
            all_there.wait()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with raises("rank"):
                dist.barrier()
            dist._reconfigure(2, [handles[2], handles[1]]).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (2 - rank, 2)
            assert_works(2)

        run_ranks(3, check, lost=[0], enable_reconfigure=True)


def test_inspect_and_the_timeline_show_the_operations(tmp_path):
    def check(rank, size):
        deadline, waits = time.monotonic() + 60, []
        while rank == 1 and [(it["operation"], it["waiting_for"]) for it in waits] != [("allreduce", [1])]:
            assert time.monotonic() < deadline, waits
            command = [sys.executable, "-m", "sirtaki", "inspect", "--json", str(os.getpid())]
            waits = json.loads(subprocess.check_output(command))["waits"]
        assert_works(size)

    run_ranks(2, check, variables={"SIRTAKI_TIMELINE": str(tmp_path / "trace.json")})
    [trace] = tmp_path.iterdir()
    assert len(re.findall("allreduce", json.dumps(json.loads(trace.read_text())))) >= 2
