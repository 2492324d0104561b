"""A script for Horovod's elastic interface, whose workers die at set steps. The argument is the file of hosts.

Every rank computes on the same inputs, so the weights must be those of one process after as many steps.
"""

import copy
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import horovod.torch as hvd

HOSTS, SAMPLES, EPOCHS = Path(sys.argv[1]), 25, 2
INPUTS = torch.linspace(-3, 3, 4 * 600, dtype=torch.float64).view(4, 600).sin()


def die_once(at_step, rank):
    mark = HOSTS.with_name(f"died at {at_step}")
    if (state.steps, hvd.rank()) == (at_step, rank) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def step(model, optimizer):
    for inputs in (INPUTS, INPUTS.cos()):
        model(inputs).sin().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def network(norm):
    model = nn.Sequential(nn.Linear(600, 300), norm(300, track_running_stats=False), nn.Linear(300, 600)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@hvd.elastic.run
def train(state):
    print(f"rank {hvd.rank()} of {hvd.size()} starts at step {state.steps}", flush=True)
    if pair.included():
        sets = [pair, hvd.global_process_set]
        handles = [hvd.allreduce_async_(torch.ones(1), name="one", op=hvd.Sum, process_set=it) for it in sets]
        assert [hvd.synchronize(handle) for handle in handles] == [2, hvd.size()]
    else:
        hvd.allreduce_(torch.ones(1), name="one", op=hvd.Sum)
    assert state.size == hvd.size() and (pair.size() is None) == (hvd.size() == 1)
    while state.epoch < EPOCHS:
        for index, samples in enumerate(loader):
            if state.steps == 8 and hvd.rank() == 0:
                HOSTS.with_suffix(".new").write_text("localhost:3\n")
                HOSTS.with_suffix(".new").replace(HOSTS)
            while hvd.size() < {0: 2, 4: 2, 8: 3}.get(state.steps, 1):
                time.sleep(0.05)
                state.check_host_updates()
            step(model, optimizer)
            state.seen = state.seen | {(state.epoch, it) for it in hvd.allgather(samples).tolist()}
            state.steps += 1
            state.sampler.record_batch(index, len(samples))
            die_once(7, rank=0)
            if state.steps % 2 == 0:
                state.commit()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)


torch.set_num_threads(1)
pair = hvd.ProcessSet([0, 1])
hvd.init(process_sets=[pair])
torch.manual_seed(os.getpid())
model, optimizer = network(hvd.SyncBatchNorm)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), backward_passes_per_step=2)
sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
loader = torch.utils.data.DataLoader(range(SAMPLES), batch_size=2, sampler=sampler)
first = copy.deepcopy(model.state_dict())
state = hvd.elastic.TorchState(
    model, optimizer, sampler=sampler, epoch=0, steps=0, seen=set(), first=first, size=hvd.size()
)
state.register_reset_callbacks([lambda: setattr(state, "size", hvd.size())])
# In the second backward pass of a step, when the last layer's gradients have left.
passes = []
model[2].weight.register_post_accumulate_grad_hook(lambda _: passes.append(state.steps))
model[1].weight.register_hook(lambda _: die_once(3, rank=1) if passes[-2:] == [3, 3] else None)
train(state)

alone, plain = network(nn.BatchNorm1d)
alone.load_state_dict(state.first)
for _ in range(state.steps):
    step(alone, plain)
torch.testing.assert_close(model.state_dict(), alone.state_dict())
assert len(state.seen) == EPOCHS * SAMPLES
print(f"rank {hvd.rank()} of {hvd.size()} has the right weights")
