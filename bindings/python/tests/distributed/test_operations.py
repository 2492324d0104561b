"""Every operation of the interface, against what each rank works out alone."""

import functools
import itertools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from forked_ranks import FORK, on_ranks, run_ranks
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
TYPES = [*FLOATS, *INTEGERS, torch.uint32, torch.bool, torch.complex64, torch.complex128]
LAYOUTS = {
    "contiguous": lambda it: it,
    "transposed": lambda it: it.t().contiguous().t(),
    "with gaps": lambda it: torch.stack([it, it], -1)[..., 0],
    "parameter": lambda it: torch.nn.Parameter(it, it.is_floating_point()),
    "inference": torch.inference_mode()(torch.clone),
}


def data(seed, dtype=torch.float32, rows=4):
    """Small whole numbers, so that every type holds every result exactly."""
    values = torch.randint(0, 3, (2, rows, 5), generator=torch.Generator().manual_seed(seed)).double()
    return (torch.complex(*values) if dtype.is_complex else values[0]).to(dtype)


def same(actual, expected):
    widened = [[it.detach().to(torch.complex128) for it in side] for side in (actual, expected)]
    torch.testing.assert_close(*widened, rtol=0, atol=0)


def done(work):
    assert work is None or (work.wait() and work.is_completed())


def move_data(rank, size, dtype, lay_out, async_op, rows=4):
    def of(seed, rows=rows):
        return lay_out(data(seed, dtype, rows))

    ranks, root, options = range(size), size - 1, {"async_op": async_op}
    done(dist.broadcast(tensor := of(rank), root, **options))
    same([tensor], [of(root)])
    done(dist.all_gather(outputs := [of(99) for _ in ranks], of(rank), **options))
    same(outputs, map(of, ranks))
    done(dist.all_gather(outputs := [of(99, it) for it in ranks], of(rank, rank), **options))
    same(outputs, map(of, ranks, ranks))
    done(dist.all_gather_single(whole := of(99, rows * size), of(rank), **options))
    same(whole.tensor_split(size), map(of, ranks))
    done(dist.gather(of(rank), outputs := [of(99) for _ in ranks] if rank == root else None, root, **options))
    same(outputs or [], map(of, ranks) if rank == root else [])
    done(dist.gather_single(of(rank), whole := of(99, rows * size), root, **options))
    same(whole.tensor_split(size), map(of, ranks) if rank == root else of(99, rows * size).tensor_split(size))
    done(dist.scatter(tensor := of(99), list(map(of, ranks)) if rank == root else None, root, **options))
    same([tensor], [of(rank)])

    sent, received = [of(10 * rank + it, it) for it in ranks], [of(10 * it + rank, rank) for it in ranks]
    done(dist.all_to_all(outputs := [of(99, rank) for _ in ranks], sent, **options))
    same(outputs, received)
    whole, splits = of(99, rank * size), ([rank] * size, list(ranks))
    done(dist.all_to_all_single(whole, lay_out(torch.cat(sent).detach()), *splits, **options))
    same(whole.tensor_split(size), received)
    done(dist.all_to_all_single(whole := of(99, size), of(rank, size), **options))
    same(whole, [of(it, size)[rank] for it in ranks])

    after, before, tensor = (rank + 1) % size, (rank - 1) % size, of(99)
    ring = [dist.P2POp(dist.isend, of(rank), after), dist.P2POp(dist.irecv, tensor, before)]
    for work in dist.batch_isend_irecv(ring):
        done(work)
    same([tensor], [of(before)])


@pytest.mark.parametrize(("size", "hosts"), [(1, 1), (2, 1), (3, 2)])
def test_data_of_any_type_and_layout_arrives(size, hosts):
    def check(rank, size):
        for dtype, layout, async_op in itertools.product(TYPES, LAYOUTS, [False, True]):
            if layout == "contiguous" or dtype in (torch.float32, torch.complex64, torch.float8_e4m3fn):
                move_data(rank, size, dtype, LAYOUTS[layout], async_op)
        for rows in 0, 100_000:
            move_data(rank, size, torch.float32, LAYOUTS["contiguous"], False, rows)

    run_ranks(size, check, hosts=hosts)


def fold(function):
    return lambda tensors: functools.reduce(function, tensors)


REDUCTIONS = [
    (ReduceOp.SUM, fold(torch.add), [*FLOATS, *INTEGERS, torch.bool, torch.complex64]),
    (ReduceOp.AVG, lambda it: sum(it) / len(it), [*FLOATS[:4], torch.complex128]),
    (ReduceOp.PRODUCT, fold(torch.mul), [*FLOATS, *INTEGERS, torch.bool]),
    (ReduceOp.MIN, fold(torch.minimum), [*FLOATS, *INTEGERS, torch.bool]),
    (ReduceOp.MAX, fold(torch.maximum), [*FLOATS, *INTEGERS, torch.bool]),
    (ReduceOp.BAND, fold(torch.bitwise_and), [*INTEGERS, torch.bool]),
    (ReduceOp.BOR, fold(torch.bitwise_or), [*INTEGERS, torch.bool]),
    (ReduceOp.BXOR, fold(torch.bitwise_xor), [*INTEGERS, torch.bool]),
    (ReduceOp.PREMUL_SUM, lambda it: sum((1 + rank) * own for rank, own in enumerate(it)), FLOATS[:4]),
]


def reduce_data(rank, size, op, reference, dtype, lay_out):
    def of(seed, rows=4):
        return lay_out(data(seed, dtype, rows))

    def result(first=0, rows=4):
        exact = torch.float32 if dtype == torch.float8_e4m3fn else dtype
        return reference([data(first + it, exact, rows) for it in range(size)]).to(dtype)

    op = op(1.0 + rank) if op == ReduceOp.PREMUL_SUM else op
    dist.all_reduce(tensor := of(rank), op)
    same([tensor], [result()])
    dist.reduce(tensor := of(rank), 1, op)
    same([tensor], [result() if rank == 1 else of(rank)])
    dist.reduce_scatter_single(tensor := of(99), of(rank, 4 * size), op)
    same([tensor], [result(rows=4 * size).chunk(size)[rank]])
    for rows in [4] * size, range(size):
        dist.reduce_scatter(tensor := of(99, rows[rank]), [of(10 * it + rank, rows[it]) for it in range(size)], op)
        same([tensor], [result(10 * rank, rows[rank])])
    dist.all_reduce_coalesced(tensors := [of(rank), of(10 + rank, 1)], op, async_op=True).wait()
    same(tensors, [result(), result(10, 1)])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(4, hosts=2)
def test_every_op_reduces_every_type(rank, size):
    for op, reference, types in REDUCTIONS:
        for dtype in types:
            reduce_data(rank, size, op, reference, dtype, LAYOUTS["contiguous"])
        for lay_out in LAYOUTS.values():
            reduce_data(rank, size, op, reference, types[0], lay_out)


@on_ranks(2)
def test_a_bool_output_may_hold_any_bytes(rank, size):
    dist.all_gather_single(
        whole := torch.tensor([7, 255], dtype=torch.uint8).view(torch.bool), torch.tensor([rank == 1])
    )
    assert whole.view(torch.uint8).tolist() == [0, 1]


@on_ranks(2)
def test_an_input_may_be_a_part_of_the_output_and_shapes_need_not_agree(rank, size):
    whole = torch.zeros(size, 20)
    whole[rank] = data(rank).view(-1)
    dist.all_gather_single(whole, whole[rank])
    same(whole.view(size, 4, 5), map(data, range(size)))
    dist.reduce_scatter_single(whole[rank], whole)
    same([whole[rank].view(4, 5)], [size * data(rank)])
    dist.all_reduce(count := torch.ones([1] * rank))
    assert count.item() == size


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2)
def test_coalesced_calls(rank, size):
    inputs, ranks = [data(rank), data(10 + rank, rows=2)], range(size)
    dist.all_gather_coalesced(lists := [[torch.zeros(4, 5), torch.zeros(2, 5)] for _ in ranks], inputs)
    same([it for each in lists for it in each], [it for each in ranks for it in (data(each), data(10 + each, rows=2))])
    wholes = [torch.zeros(8, 5), torch.zeros(4, 5)]
    with _coalescing_manager():
        for whole, tensor in zip(wholes, inputs):
            dist.all_gather_single(whole, tensor)
    same(wholes, map(torch.cat, zip(*lists)))
    with _coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for whole, tensor in zip(wholes, inputs):
            dist.reduce_scatter_single(tensor, whole)
    manager.wait()
    same(inputs, [size * it for it in lists[rank]])


@on_ranks(3)
def test_sparse_tensors_are_summed(rank, size):
    def of(rank):
        return torch.sparse_coo_tensor(
            [[rank, 3, 3][: 2 * rank]], data(rank)[: min(3, 2 * rank)], (6, 5), check_invariants=True
        )

    [result] = dist.all_reduce(tensor := of(rank), async_op=True).get_future().wait()
    same([tensor.to_dense(), result.to_dense()], [sum(of(it).to_dense() for it in range(size))] * 2)
    with pytest.raises(dist.DistBackendError, match="shapes differ"):
        dist.all_reduce(torch.ones(1 + rank).to_sparse())


@on_ranks(3)
def test_objects_and_messages_from_any_rank(rank, size):
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * it} for it in range(size)]
    dist.broadcast_object_list(objects := [rank, [rank]], 1)
    assert objects == [1, [1]]
    dist.scatter_object_list(objects := [None], ["a", "bb", "ccc"], 2)
    dist.gather_object(objects[0], gathered := [None] * size if rank == 0 else None)
    assert gathered == (["a", "bb", "ccc"] if rank == 0 else None)
    if rank:
        dist.send(data(rank), 0, tag=-5)
        dist.send_object_list([{rank}], 0)
        return
    senders = {dist.recv(tensor := torch.zeros(4, 5), tag=-5): tensor for _ in range(2)}
    same([senders[1], senders[2]], [data(1), data(2)])
    for sender in 2, 1:
        assert (dist.recv_object_list(objects, sender), objects) == (sender, [{sender}])


def test_futures_complete_while_the_program_does_something_else():
    go, received, reduced = FORK.Event(), FORK.Event(), FORK.Event()

    def check(rank, size):
        if rank == 1:
            assert go.wait(60)
            dist.all_reduce(data(1))
            dist.send(data(7), 0)
            return
        works = [dist.all_reduce(total := data(0), async_op=True), dist.irecv(message := torch.zeros(5, 4).t(), 1)]
        for work, event in zip(works, (reduced, received)):
            work.get_future().then(lambda _, event=event: event.set())
            with pytest.raises(dist.DistBackendError, match="timeout"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed()
        go.set()
        assert reduced.wait(60) and received.wait(60)
        same([total, message], [data(0) + data(1), data(7)])

    run_ranks(2, check)


@on_ranks(3)
def test_collectives_that_callbacks_start_have_one_order_on_all_ranks(rank, size):
    def and_again(future):
        [tensor] = future.value()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        dist.all_reduce(tensor)
        return tensor

    futures = []
    for number in range(100):
        work = dist.all_reduce(torch.tensor(float(number)), async_op=True)
        time.sleep(0.002 * (number % 4 == rank))
        futures.append(work.get_future().then(and_again))
    assert [future.wait().item() for future in futures] == [number * size**3 for number in range(100)]


@pytest.mark.parametrize("slow", [0, 1])
@on_ranks(2)
def test_callbacks_that_are_attached_late_start_collectives_after_all_earlier_calls(rank, size, slow):
    def reduce_again(future):
        dist.all_reduce(total := 10 * future.value()[0])
        return total.item()

    time.sleep(0.3 * (rank == slow))
    futures = [dist.all_reduce(torch.tensor(number), async_op=True).get_future() for number in range(500)]
    if rank == slow:
        futures[-1].wait()
    totals = [future.then(reduce_again) for future in futures]
    last = futures[0].then(lambda _: futures[-1].wait()[0].item())
    assert (last.wait(), torch.futures.wait_all(totals)) == (998, [40 * number for number in range(500)])


@on_ranks(2)
def test_a_tensor_is_broadcast_while_it_is_being_sent(rank, size):
    sending = None if rank else dist.isend(tensor := torch.ones(1 << 22), 1)
    dist.broadcast(torch.zeros(1 << 22) if rank else tensor, 0)
    dist.recv(tensor := torch.zeros(1 << 22), 0) if rank else sending.wait()
    assert tensor.sum() == 1 << 22


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
@on_ranks(2)
def test_the_mode_of_the_calling_thread_changes_no_result(rank, size, mode):
    with mode():
        halves = [torch.ones(2, dtype=torch.float16, device="cpu") for _ in range(3)]
        sparse, bits = halves[0].float().to_sparse(), torch.tensor([1 + rank], device="cpu")
        dist.reduce_scatter(halves[0], halves[1:])
        dist.all_reduce(sparse)
        dist.all_reduce(sparse, async_op=True).wait()
        dist.all_reduce(bits, dist.ReduceOp.BOR)
        dist.monitored_barrier()
    assert (halves[0].tolist(), sparse.to_dense().tolist(), bits.item()) == ([2, 2], [4, 4], 3)


def test_disjoint_groups_do_not_wait_for_each_other():
    finished = FORK.Event()

    def check(rank, size):
        own, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        assert rank != 2 or finished.wait(60)
        dist.all_reduce(total := torch.tensor(rank), group=own)
        assert total == [2, 4][rank % 2]
        if rank == 3:
            finished.set()

        backwards = dist.new_group([3, 1, 0], sort_ranks=False)
        if rank != 2:
            dist.all_gather_single(order := torch.zeros(3), torch.tensor([float(rank)]), backwards)
            assert order.tolist() == [3, 1, 0]
        half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        dist.all_reduce(total := torch.tensor(rank), group=half)
        assert total == [1, 5][rank // 2]
        assert (dist.split_group(split_ranks=[[1, 2]]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank in (0, 3))

    run_ranks(4, check)


@on_ranks(2, backend="cpu:sirtaki")
def test_the_profiler_shows_the_operations(rank, size):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(data(rank))
        dist.broadcast(torch.ones(3), 0, async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    shown = [(it.name, it.input_shapes) for it in profile.events() if it.name.startswith("sirtaki:")]
    expected = [("all_reduce", [4, 5]), ("broadcast", [3]), ("recv" if rank else "send", [2])]
    assert shown == [(f"sirtaki:{name}", [shape]) for name, shape in expected]
