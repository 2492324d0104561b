"""Arrays and tensors in memory that a host's ranks share."""

import gc
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

import sirtaki
import sirtaki.torch as hvd

SHAPE = (300, 500)


def total():
    return sum(range(hvd.size() + 1))


def shared_kib():
    return int(next(it for it in Path("/proc/self/status").read_text().splitlines() if "RssShmem" in it).split()[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_tensors_and_their_parts_are_like_any_others(dtype, is_mixed):
    with hvd.Communicator() as comm:
        for api in hvd, comm:
            tensor = (torch.zeros if is_mixed and hvd.rank() else api.shared_tensor)(SHAPE, dtype=dtype)
            api.allreduce_(tensor.add_(hvd.rank() + 1)[1:], op=hvd.Sum)
            assert (tensor.shape, tensor.dtype) == (SHAPE, dtype)
            assert (tensor[1:] == total()).all() and (tensor[0] == hvd.rank() + 1).all()
            assert api.allgather(tensor)[:: SHAPE[0], 0].tolist() == list(range(1, hvd.size() + 1))
    assert (tensor[1:] == total()).all()


def test_arrays_too():
    with sirtaki.Communicator() as comm:
        for api in sirtaki, comm:
            array = api.shared_array(SHAPE, np.float64)
            array += hvd.rank() + 1
            assert (api.allreduce_(array, op=sirtaki.Sum) == total()).all() and array.shape == SHAPE


def test_odd_shapes_work_and_bad_ones_are_named():
    assert [hvd.shared_tensor(it).shape for it in (3, (), (0, 2))] == [(3,), (), (0, 2)]
    assert [sirtaki.shared_array(it).shape for it in (3, (), (0, 2))] == [(3,), (), (0, 2)]
    with pytest.raises(MemoryError, match="no memory"):
        hvd.shared_tensor(1 << 44)
    with pytest.raises(ValueError, match="complex"):
        sirtaki.shared_array(1, complex)
    with pytest.raises(ValueError, match="negative"):
        sirtaki.shared_array(-1)


def test_memory_goes_back_on_all_ranks_when_tensors_are_freed():
    before = shared_kib()
    tensor = hvd.allreduce_(hvd.shared_tensor(16 << 20).fill_(1))
    assert shared_kib() > before + (64 << 10)
    hvd.barrier()
    del tensor
    gc.collect()
    hvd.allreduce(torch.ones(1))
    assert shared_kib() < before + (4 << 10)


def test_a_forked_child_writes_only_to_its_own_copy():
    tensor = hvd.shared_tensor(SHAPE).fill_(1)
    child = multiprocessing.get_context("fork").Process(target=tensor.numpy().fill, args=[9])
    child.start()
    child.join(60)
    assert child.exitcode == 0 and (hvd.allreduce_(tensor) == 1).all()
