"""Times the way from a worker's SIGKILL to the next finished DDP step, and prints the median in microseconds.

    sirtaki run -np 2 --min-np 1 -- python torch_recovery.py sirtaki FOLDER
    torchrun --nproc-per-node 2 --max-restarts 9 torch_recovery.py gloo FOLDER

FOLDER must be empty. Under torchrun the processes start again, and are spared the reading of a checkpoint.
"""

from __future__ import annotations

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.rendezvous import rendezvous

BACKEND, FOLDER = sys.argv[1], Path(sys.argv[2])
KILLS, STEPS_BEFORE_A_KILL = 5, 20


def train(commit: Callable[[], None]) -> None:
    killed, times = FOLDER / "killed", FOLDER / "times"
    for step in range(sys.maxsize):
        optimizer.zero_grad()
        torch.autograd.backward(model(torch.randn(32, 784)).square().mean())
        optimizer.step()
        if step == 0 and dist.get_rank() == 0 and killed.exists():
            with times.open("a") as file:
                print(time.monotonic() - float(killed.read_text()), file=file)
            killed.unlink()
        commit()
        if step == STEPS_BEFORE_A_KILL and dist.get_world_size() == 2:
            break
    seconds = list(map(float, times.read_text().split())) if times.exists() else []
    if len(seconds) == KILLS:
        if dist.get_rank() == 0:
            print(f"recovery\t{statistics.median(seconds) * 1e6:.0f}")
        return
    if dist.get_rank() == 1:
        killed.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    torch.autograd.backward(model(torch.randn(32, 784)).sum())


torch.set_num_threads(1)
network = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9)
if BACKEND == "sirtaki":
    from sirtaki.torch import elastic

    dist.init_process_group(BACKEND)
    model = nn.parallel.DistributedDataParallel(network)
    elastic.run(lambda state: train(state.commit))(elastic.TorchState(model, optimizer))
else:
    # gloo would read the addresses that the last attempt has left in torchrun's store.
    store, rank, size = next(rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)  # type: ignore[attr-defined]
    dist.init_process_group(BACKEND, store=attempt, rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(network)
    train(lambda: None)
dist.destroy_process_group()
