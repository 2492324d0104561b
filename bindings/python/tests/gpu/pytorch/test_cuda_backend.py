"""CUDA tensors in the back end for `torch.distributed`. SIRTAKI_TEST_DEVICE=cpu checks the tests themselves."""

import copy

import pytest
import torch
import torch.distributed as dist
from test_cuda_tensors import device  # noqa: F401
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import sirtaki


@pytest.fixture
def place(device, tmp_path):  # noqa: F811
    rank, size, store = sirtaki.rank(), sirtaki.size(), sirtaki.broadcast_object(tmp_path / "store")
    dist.init_process_group("sirtaki", f"file://{store}", rank=rank, world_size=size)
    yield rank, size, device
    dist.destroy_process_group()


@pytest.mark.parametrize("async_op", [False, True])
def test_operations_come_after_what_their_stream_has_queued(place, async_op):
    rank, size, on = place

    def late(*shape):
        tensor = torch.zeros(shape, device=on)
        if tensor.is_cuda:
            torch.cuda._sleep(50_000_000)
        return tensor.add_(rank + 1)

    works = [
        dist.all_reduce(total := late(3, 4).t(), async_op=async_op),
        dist.all_gather(parts := [late(2) for _ in range(size)], late(2), async_op=async_op),
        dist.reduce_scatter_single(share := late(2), late(2 * size), async_op=async_op),
        dist.isend(late(1), (rank + 1) % size),
        dist.irecv(message := late(1), (rank - 1) % size),
    ]
    assert all(work is None or work.wait() for work in works)
    assert total.unique().tolist() == share.unique().tolist() == [size * (size + 1) / 2]
    assert [it.tolist() for it in parts] == [[it + 1] * 2 for it in range(size)]
    assert message.item() == (rank - 1) % size + 1


@pytest.mark.parametrize("way", ["ddp", "fp16", "fsdp"])
def test_training_gives_the_gradients_of_one_process(place, way):
    rank, size, on = place
    alone = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)).to(on)
    if way == "fsdp":
        model = fully_shard(copy.deepcopy(alone), mesh=init_device_mesh(on.type, (size,)))
    else:
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.01)
    if way == "fp16":
        model.register_comm_hook(None, fp16_compress_hook)
    for inputs in torch.randn(3, 6 * size, 64).to(on):
        for each, batch in (model, inputs[rank::size]), (alone, inputs):
            each.zero_grad()
            each(batch).square().mean().backward()
        gradients = [it.grad.full_tensor() if way == "fsdp" else it.grad for it in model.parameters()]
        assert_close(gradients, [it.grad for it in alone.parameters()], atol=1e-4, rtol=2e-3)
