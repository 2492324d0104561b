"""A model that the ranks use differently, and its copy that trains in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sirtaki.torch as hvd

STEPS = 3
needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="before PyTorch 2.3 a GradScaler needs CUDA"
)


class Net(nn.Module):
    """Only rank 1 uses `rare`, nobody uses `unused`, and `frozen` does not learn."""

    def __init__(self, sparse=False):
        super().__init__()
        self.conv, self.table = nn.Conv2d(2, 2, 2), nn.Embedding(8, 8, sparse=sparse)
        self.rare, self.unused, self.frozen, self.last = (nn.Linear(8, 8) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.double()

    def forward(self, step, rank):
        x = batch(step, rank)
        hidden = self.frozen(self.conv(x).flatten(1))
        if rank == 1:
            hidden = self.rare(hidden) + self.table(torch.tensor([step, step, 5, 6]))
        return self.last(hidden).square().mean()


def batch(step, rank):
    return torch.randn(4, 2, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(100 * step + rank))


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, **options})


def pair(model, make=sgd, **options):
    """The distributed optimizer of `model`, and a copy of the model with a plain one."""
    alone = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(make(model.parameters()), model.named_parameters(), **options)
    return optimizer, alone, make(alone.parameters())


def whole_loss(model, step):
    return sum(model(step, rank) for rank in range(hvd.size())) / hvd.size()


def train(optimizer, loss_of, steps=range(STEPS), **options):
    for step in steps:
        optimizer.zero_grad(**options)
        loss_of(step).backward()
        optimizer.step()


def assert_matches(model, alone, **tolerance):
    assert_close(model.state_dict(), alone.state_dict(), **tolerance)
    own = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    assert torch.equal(own, hvd.broadcast(own, 0))
