"""PyTorch's ways to train, each against one process that takes the whole batches."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forked_ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 12
DATA = TensorDataset(torch.linspace(-40, 40, 72 * 6).view(72, 6).sin(), torch.linspace(0, 50, 72 * 6).view(72, 6).cos())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 6))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def own_share(rank=None, size=None, **options):
    sampler = DistributedSampler(DATA, size, rank, shuffle=False)
    return DataLoader(DATA, BATCH // sampler.num_replicas, sampler=sampler, **options)


def train(model, loader, optimizer=None):
    optimizer = optimizer or sgd(model)
    for inputs, targets in loader:
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def assert_as_alone(model, epochs=1, **tolerance):
    alone = train(network(), [*DataLoader(DATA, BATCH)] * epochs).state_dict()
    weights = {name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in model.state_dict().items()}
    torch.testing.assert_close(weights, {name: alone[name] for name in weights}, **tolerance)
    assert not torch.allclose(weights[name := next(iter(weights))], network().state_dict()[name], atol=5e-3)


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}]
)
@on_ranks(3, hosts=2)
def test_ddp(rank, size, options):
    model = network()
    nn.init.constant_(model[0].bias, 1) if rank else None
    assert_as_alone(train(DistributedDataParallel(model, **options), own_share(num_workers=1)).module)


@on_ranks(2)
def test_ddp_reduces_large_buckets_where_they_lie(rank, size):
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 9000), nn.Tanh(), nn.Linear(9000, 6)).double()

    def batches(loader):
        return [[it.double() / 100 for it in batch] for batch in loader]

    model = train(DistributedDataParallel(wide()), batches(own_share(num_workers=1)))
    torch.testing.assert_close(model.module.state_dict(), train(wide(), batches(DataLoader(DATA, BATCH))).state_dict())
    assert Path("/proc/self/maps").read_text().count("sirtaki-tensors") == size


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.table = nn.ModuleList(nn.Linear(6, 6) for _ in range(4)), nn.Embedding(9, 6, sparse=True)

    def forward(self, inputs, branch):
        return self.branches[branch](inputs) + self.table(torch.tensor(branch))


@on_ranks(3)
def test_ddp_with_unused_parameters_and_sparse_gradients(rank, size):
    alone = copy.deepcopy(model := Branches())
    train(wrapped := DistributedDataParallel(model, find_unused_parameters=True), [])
    optimizer = torch.optim.SGD([*model.parameters(), *alone.parameters()], lr=0.1)
    for step, shares in enumerate(zip(*(own_share(it, size) for it in range(size)))):
        optimizer.zero_grad()
        mse_loss(wrapped(shares[rank][0], step * rank % 3), shares[rank][1]).backward()
        for other, (inputs, targets) in enumerate(shares):
            (mse_loss(alone(inputs, step * other % 3), targets) / size).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


@on_ranks(2)
def test_ddp_accumulates_under_no_sync(rank, size):
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    for batch in own_share():
        optimizer.zero_grad()
        for part, (inputs, targets) in enumerate(zip(*(it.chunk(3) for it in batch))):
            with model.no_sync() if part < 2 else contextlib.nullcontext():
                (mse_loss(model(inputs), targets) / 3).backward()
        optimizer.step()
    assert_as_alone(model.module)


@on_ranks(3)
def test_ddp_with_the_fp16_hook(rank, size):
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_as_alone(train(model, own_share()).module, atol=3e-4, rtol=0)


@on_ranks(3)
def test_ddp_with_the_powersgd_hook(rank, size):
    def trained(group, loader):
        model = DistributedDataParallel(network(), process_group=group, bucket_cap_mb=1e-4)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, loader)
        assert state.compression_stats()[0] > 1
        return model.state_dict()

    # It is linear, so a group of one that takes the whole batches compresses to the same.
    alone, _ = dist.new_subgroups(1)
    torch.testing.assert_close(trained(None, own_share()), trained(alone, DataLoader(DATA, BATCH)), atol=1e-4, rtol=0)


@on_ranks(3)
def test_the_zero_redundancy_optimizer(rank, size):
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    assert_as_alone(train(model, own_share(), optimizer).module)
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 6


def test_fsdp_resumes_from_a_distributed_checkpoint_at_another_size(tmp_path):
    def one_epoch(rank, size):
        model, mesh = network(), init_device_mesh("cpu", (size,))
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        optimizer = sgd(model)
        if size == 3:
            checkpoint.load(state := dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_as_alone(train(model, own_share(), optimizer), epochs=size - 1)
        if size == 2:
            checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=tmp_path)

    run_ranks(2, one_epoch)
    run_ranks(3, one_epoch)


@on_ranks(4)
def test_tensor_parallelism_under_fsdp(rank, size):
    model, mesh = network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    assert_as_alone(train(model, own_share(rank // 2, 2)))


@on_ranks(3)
def test_pipeline_parallelism(rank, size):
    part = network()[2 * rank : 2 * rank + 2]
    schedule = Schedule1F1B(PipelineStage(part, rank, size, torch.device("cpu")), 4, mse_loss)
    optimizer = sgd(part)
    for inputs, targets in DataLoader(DATA, BATCH):
        optimizer.zero_grad()
        schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
        optimizer.step()
    assert_as_alone(part)
