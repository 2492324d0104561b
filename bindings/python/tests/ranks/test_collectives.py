"""The results and gradients of `sirtaki.torch`'s collectives."""

import pytest
import torch
from torch.testing import assert_close

import sirtaki.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def of(rank, dtype=torch.float32, rows=5):
    return (torch.arange(rows * 2).reshape(rows, 2) % 3 + rank).to(dtype)


def everyone(dtype=torch.float32):
    return torch.stack([of(rank, dtype) for rank in range(hvd.size())])


def same(result, expected):
    assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_op_on_every_type(dtype):
    own, exact = of(hvd.rank(), dtype), everyone(torch.float64)
    for op, expected in [
        (hvd.Sum, exact.sum(0)),
        (hvd.Average, exact.mean(0)),
        (hvd.Min, exact.amin(0)),
        (hvd.Max, exact.amax(0)),
        (hvd.Product, exact.prod(0)),
    ]:
        same(hvd.allreduce(own, op=op), expected.to(dtype))
    same(hvd.allreduce(own, op=hvd.Sum, prescale_factor=2, postscale_factor=0.5), exact.sum(0).to(dtype))
    same(own, of(hvd.rank(), dtype))


@pytest.mark.parametrize("dtype", [torch.bool, *FLOATS, *INTEGERS])
def test_data_moves_in_every_type(dtype):
    rank, size = hvd.rank(), hvd.size()
    same(hvd.broadcast(of(rank, dtype), 1), of(1, dtype))
    same(hvd.allgather(of(rank, dtype, rank)), torch.cat([of(other, dtype, other) for other in range(size)]))
    same(hvd.alltoall(of(rank, dtype, size)), torch.stack([of(other, dtype, size)[rank] for other in range(size)]))


def test_every_form_gives_the_same():
    rank, wait = hvd.rank(), hvd.synchronize
    mean, gathered = everyone().mean(0), everyone().flatten(0, 1)
    share = mean.tensor_split(hvd.size())[rank]
    for name, options, expected in [
        ("allreduce", {}, mean),
        ("broadcast", {"root_rank": 1}, of(1)),
        ("allgather", {}, gathered),
        ("reducescatter", {}, share),
    ]:
        in_place = ["_", "_async_"] if name in ("allreduce", "broadcast") else []
        for form in ["", "_async", *in_place]:
            finish, own = wait if "async" in form else lambda result: result, of(rank)
            result = finish(getattr(hvd, name + form)(own, name="x", **options))
            same(result, expected)
            assert (result is own) == (form in in_place)
            if name != "broadcast":
                results = finish(getattr(hvd, f"grouped_{name}{form}")((of(rank), of(rank, torch.float64))))
                assert isinstance(results, list)
                same(results, [expected, expected.double()])
    assert hvd.grouped_allreduce([]) == []
    same(hvd.allreduce(torch.tensor(rank), op=hvd.Max), torch.tensor(hvd.size() - 1))
    same(hvd.allreduce(torch.empty(0, 3)), torch.empty(0, 3))
    with pytest.warns(DeprecationWarning):
        same(hvd.allreduce(of(rank), average=False), everyone().sum(0))


def test_alltoall_with_splits():
    rank, size = hvd.rank(), hvd.size()
    own = torch.full((sum(range(size)) + 1, 2), float(rank), requires_grad=True)
    expected = torch.arange(float(size)).repeat_interleave(rank)[:, None].expand(-1, 2)
    for splits in (list(range(size)), torch.arange(size, dtype=torch.int32)):
        for rows, counts in (hvd.synchronize(hvd.alltoall_async(own, splits)), hvd.alltoall(own, splits)):
            same((rows, counts), (expected, torch.full((size,), rank, dtype=torch.int32)))
    (rows * (rank + 1)).sum().backward()
    same(own.grad[:, 0], torch.tensor([float(to + 1) for to in range(size) for _ in range(to)] + [0.0]))


def test_ranks_may_differ_in_layout():
    def image(rank):
        return torch.arange(54.0).reshape(2, 3, 3, 3) * (rank + 1)

    layout = torch.channels_last if hvd.rank() else torch.contiguous_format
    own, expected = image(hvd.rank()).contiguous(memory_format=layout), sum(map(image, range(hvd.size())))
    for result in (hvd.allreduce(own, op=hvd.Sum), hvd.allreduce_(own, op=hvd.Sum)):
        same(result, expected)
        assert result.is_contiguous(memory_format=layout)
    whole = of(hvd.rank())
    hvd.broadcast_(whole[:, 1], 1)
    same(whole, torch.stack([of(hvd.rank())[:, 0], of(1)[:, 1]], 1))


def test_half_precision_neither_overflows_nor_vanishes():
    values = torch.tensor([40000, 6e-8], dtype=torch.float16)
    same(hvd.allreduce(values), values)
    large = torch.tensor([2**60 + 1, -7])
    same(hvd.allreduce(large), large)


def test_compression():
    class Halving:
        compress = staticmethod(lambda tensor: (tensor / 2, "twice"))
        decompress = staticmethod(lambda tensor, ctx: tensor * {"twice": 2}[ctx])

    third = torch.tensor([1 / 3, 1 / 3, 1 / 3])
    for compression, expected in [
        (hvd.Compression.fp16, third.half().float()),
        (hvd.Compression.bf16, third.bfloat16().float()),
        (hvd.Compression.none, third),
        (Halving, third),
    ]:
        same(compression.decompress(*compression.compress(third)), expected)
        assert_close(hvd.allreduce(third, compression=compression), expected)
        assert_close(hvd.grouped_allreduce([third], compression=compression), [expected])
        assert_close(hvd.reducescatter(third, compression=compression)[0], expected[0])


def test_adasum_adds_what_is_orthogonal_and_averages_what_is_equal():
    own = [torch.eye(hvd.size())[hvd.rank()], torch.ones(4)]
    assert_close(hvd.grouped_allreduce(own, op=hvd.Adasum), [torch.ones(hvd.size()), torch.ones(4)])


def test_sparse_tensors():
    dense = torch.stack([torch.eye(4)[:, :2] * rank for rank in range(hvd.size())])
    for op, expected in [(hvd.Sum, dense.sum(0)), (hvd.Average, dense.mean(0))]:
        for dims in (1, 2):
            assert_close(hvd.sparse_allreduce_async(dense[hvd.rank()].to_sparse(dims), "s", op)().to_dense(), expected)


def test_gradients_follow_horovods_rules():
    rank, size = hvd.rank(), hvd.size()
    mean = (size + 1) / 2
    owner = torch.cat([torch.full((len(part), 2), to + 1.0) for to, part in enumerate(of(0).tensor_split(size))])
    for call, expected in [
        (lambda x: hvd.allreduce(x, name="x"), mean),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), 2 * size * mean),
        (lambda x: hvd.allreduce(x, op=hvd.Max), size),
        (lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), mean),
        (lambda x: hvd.grouped_allreduce([x, 2 * x, of(0)])[1], 2 * mean),
        (hvd.allgather, mean),
        (lambda x: hvd.grouped_allgather([x[:rank], x])[1], mean),
        (lambda x: hvd.broadcast(x, 1), mean if rank == 1 else 0),
        (hvd.reducescatter, owner),
        (lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum, postscale_factor=3)[0], 3 * size * owner),
    ]:
        own = of(rank).requires_grad_()
        (call(own) * (rank + 1)).sum().backward()
        assert_close(own.grad, torch.ones(5, 2) * expected)


def test_a_ranks_own_faults():
    own, size = of(hvd.rank()), hvd.size()
    for call, cause in [
        (lambda: hvd.allreduce(own, average=True, op=hvd.Sum), "not both"),
        (lambda: hvd.allreduce(own, op=17), "op=17"),
        (lambda: hvd.allreduce(own.to(torch.complex64)), "must hold"),
        (lambda: hvd.allreduce(own.to_sparse()), "sparse"),
        (lambda: hvd.allreduce(own.to("meta")), "meta"),
        (lambda: hvd.allreduce([1.0]), "expected a tensor"),
        (lambda: hvd.allreduce(own.int(), op=hvd.Adasum), "floats"),
        (lambda: hvd.broadcast(own, size), "root"),
        (lambda: hvd.broadcast(own, -1), "root"),
        (lambda: hvd.allgather(torch.tensor(1)), "scalar"),
        (lambda: hvd.reducescatter(torch.tensor(1.0)), "scalar"),
        (lambda: hvd.alltoall(own), "rows"),
        (lambda: hvd.alltoall(own, [3] * size), "rows"),
        (lambda: hvd.alltoall(own, [1]), "splits"),
        (lambda: hvd.alltoall(own, [-1] * size), "negative"),
        (lambda: hvd.alltoall(own, [0.5] * size), "integers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    for call in [lambda: hvd.reducescatter(own, op=hvd.Adasum), lambda: hvd.grouped_allreduce_([own, own.to("meta")])]:
        with pytest.raises(hvd.HorovodInternalError):
            call()
    same(hvd.allreduce(own, op=hvd.Sum), everyone().sum(0))
