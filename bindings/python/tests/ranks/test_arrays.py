"""The collectives on NumPy arrays."""

import numpy as np
import pytest

import sirtaki as sk


def of(rank, dtype=np.float32, rows=4):
    return (np.arange(rows * 3).reshape(rows, 3) % 5 + rank).astype(dtype)


def everyone(**options):
    return [of(rank, **options) for rank in range(sk.size())]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
def test_every_type_is_reduced_and_gathered(dtype):
    own = of(sk.rank(), dtype)
    for result, expected in [
        (sk.allreduce(own, op=sk.Sum), sum(everyone(dtype=dtype))),
        (sk.allgather(own), np.concatenate(everyone(dtype=dtype))),
    ]:
        np.testing.assert_array_equal(result, expected, strict=True)
        assert result.flags.writeable
    np.testing.assert_array_equal(own, of(sk.rank(), dtype))


def test_the_other_collectives():
    rank, size = sk.rank(), sk.size()
    assert sk.allreduce(float(rank)) == (size - 1) / 2
    assert sk.allgather([rank == 1]).tolist() == [other == 1 for other in range(size)]
    np.testing.assert_array_equal(sk.broadcast(of(rank), 1), of(1))
    np.testing.assert_array_equal(sk.broadcast_(of(rank), 1), of(1))
    scattered = sk.reducescatter(of(rank), op=sk.Sum, postscale_factor=2)
    np.testing.assert_array_equal(scattered, np.array_split(2 * sum(everyone()), size)[rank])
    rows, counts = sk.alltoall(np.full(sum(range(size)), rank), np.arange(size))
    assert (rows.tolist(), counts) == (sorted(list(range(size)) * rank), [rank] * size)


def test_views_work_in_place_and_read_only_arrays_are_only_read():
    own = of(sk.rank())
    column = own[:, 1]
    assert sk.allreduce_(column, op=sk.Max) is column
    np.testing.assert_array_equal(own[:, 1], of(sk.size() - 1)[:, 1])
    np.testing.assert_array_equal(own[:, 0], of(sk.rank())[:, 0])
    own.flags.writeable = False
    assert sk.allgather(own.T).shape == (3 * sk.size(), 4)
    with pytest.raises(ValueError, match="writeable"):
        sk.allreduce_(own)
    for dtype in ["c8", ">f4", "U3", "O"]:
        with pytest.raises(ValueError, match="must hold"):
            sk.allreduce(np.zeros(2, dtype))


def test_objects():
    rank = sk.rank()
    assert sk.broadcast_object((lambda: rank) if rank == 1 else None, 1)() == 1
    assert sk.allgather_object("x" * 1000 * rank, "text") == ["x" * 1000 * other for other in range(sk.size())]
