"""DDP with a DataLoader, whose workers meet faults at set steps. The argument is a folder for marks.

The weights must be those of one process that has taken the same batches.
"""

import copy
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, TensorDataset

from sirtaki.torch import elastic

MARKS, SAMPLES, BATCH_SIZE, EPOCHS = Path(sys.argv[1]), 41, 5, 2
INPUTS = torch.linspace(-9, 9, 3 * SAMPLES, dtype=torch.float64).view(SAMPLES, 3).sin()
DATASET = TensorDataset(INPUTS, torch.arange(SAMPLES) % 2, torch.arange(SAMPLES))


def strike(step, rank, fault):
    mark = MARKS / f"fault at {step}"
    if (state.step, dist.get_rank()) == (step, rank) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), fault)


def counting_hook(group, bucket):
    hook_calls.append(state.step)
    # In the middle of a backward pass, with a bucket in flight.
    if bucket.index() == 1:
        strike(3, 0, signal.SIGKILL)
    return allreduce_hook(group, bucket)


@elastic.run
def train(state):
    print(f"process {os.getpid()} starts at step {state.step} as one of {dist.get_world_size()}", flush=True)
    everyone = dist.new_group()
    while state.shards.epoch < EPOCHS:
        # A newcomer meets a reducer that has sorted its buckets.
        while state.step in (0, 6, 12) and dist.get_world_size() < 2:
            time.sleep(0.05)
            state.check_host_updates()
        for batch, (inputs, labels, samples) in sampler.batches(loader):
            strike(9, 1, signal.SIGTERM)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
            (loss * dist.get_world_size() / batch.len).backward()
            assert hook_calls[-1] == state.step
            optimizer.step()
            dist.all_reduce(counts := samples.bincount(minlength=SAMPLES), group=everyone)
            state.steps_of[state.shards.epoch] += counts * (state.step + 1)
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
            if state.step in (6, 12):
                break
        else:
            state.shards.next_epoch()


def network():
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


shards, hook_calls = elastic.Shards(SAMPLES, 8, seed=0), []
sampler = elastic.ShardSampler(shards, BATCH_SIZE)
loader = DataLoader(DATASET, batch_sampler=sampler, num_workers=1)
torch.manual_seed(os.getpid())
module, optimizer = network()
dist.init_process_group("sirtaki")
with pytest.raises(ValueError, match="into the function of elastic.run"):
    dist.broadcast(torch.ones(1), 0)
model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1e-4)
model.register_comm_hook(dist.group.WORLD, counting_hook)
first, steps_of = copy.deepcopy(module.state_dict()), torch.zeros(EPOCHS, SAMPLES, dtype=torch.int64)
state = elastic.TorchState(model, optimizer, shards=shards, step=0, first=first, steps_of=steps_of)
train(state)

assert steps_of.flatten().bincount().tolist() == [0, *([5] * 8 + [1]) * EPOCHS]
alone, plain = network()
alone.load_state_dict(first)
for step in range(1, state.step + 1):
    inputs, labels, _ = DATASET[(steps_of == step).any(0)]
    plain.zero_grad()
    nn.functional.cross_entropy(alone(inputs), labels).backward()
    plain.step()
torch.testing.assert_close(module.state_dict(), alone.state_dict())
print(f"process {os.getpid()} has the right weights")
