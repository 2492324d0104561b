"""Measures what the timeline adds to a step.

    sirtaki run -np 2 -- python timeline_cost.py WORKLOAD.tsv TRACE.json

Two runs of a program differ by more than that, so one job turns the timeline on and off, and times a block of steps in
each state. Prints "case<TAB>ratio", the median over all pairs of blocks, for a training step of the Fashion-MNIST MLP
and for nothing but the allreduces of a workload.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import sirtaki.torch as hvd

PAIRS = 40


def training_step() -> Callable[[], None]:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    # At a rate of 0 every step does the same work.
    plain = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(plain, named_parameters=model.named_parameters())
    images, labels = torch.rand(64, 784), torch.randint(10, (64,))

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()

    return step


def allreduce_step(workload: Path) -> Callable[[], None]:
    tensors = {name: torch.ones(int(length)) for name, length in map(str.split, workload.read_text().splitlines())}

    def step() -> None:
        for handle in [hvd.allreduce_async_(tensor, name=name) for name, tensor in tensors.items()]:
            hvd.synchronize(handle)

    return step


def cost(step: Callable[[], None], steps: int, trace: str) -> float:
    """A block must be long enough to include the timeline's writing, which happens ten times a second."""

    def seconds(is_on: bool) -> float:
        if is_on:
            hvd.start_timeline(trace)
        step()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        elapsed = time.perf_counter() - start
        hvd.stop_timeline()
        return elapsed

    pairs = [{is_on: seconds(is_on) for is_on in (pair % 2 == 0, pair % 2 == 1)} for pair in range(PAIRS)]
    return statistics.median(pair[True] / pair[False] for pair in pairs)


def main() -> None:
    torch.set_num_threads(1)
    hvd.init()
    workload, trace = Path(sys.argv[1]), sys.argv[2]
    for case, step, steps in [("mlp", training_step(), 150), (workload.stem, allreduce_step(workload), 20)]:
        ratio = cost(step, steps, trace)
        if hvd.rank() == 0:
            print(f"{case}\t{ratio:.4f}", flush=True)


if __name__ == "__main__":
    main()
