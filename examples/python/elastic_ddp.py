"""Trains a classifier on Fashion-MNIST with PyTorch's DDP, while workers come and go.

    sirtaki run -np 3 --min-np 1 -- python elastic_ddp.py

Kill any worker, and the others go on in the same processes. The lines marked `Elastic:` are all that a DDP script needs.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import fashion_mnist_data
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sirtaki.torch
from sirtaki.torch import elastic

STEPS_PER_COMMIT = 10


@elastic.run  # Elastic: this is called again after each change, with a new default group, and goes on from the state.
def train(state: elastic.TorchState, data: list[TensorDataset], options: argparse.Namespace) -> None:
    training_set, test_set = data
    # Elastic: in place of a DistributedSampler. Each sample counts once, on any number of ranks.
    sampler = elastic.ShardSampler(state.shards, options.batch_size)
    loader = DataLoader(training_set, batch_sampler=sampler, num_workers=1)
    while state.shards.epoch < options.epochs:
        for batch, (images, labels) in sampler.batches(loader):
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images / 255), labels.long(), reduction="sum")
            torch.autograd.backward(loss * dist.get_world_size() / batch.len)
            state.optimizer.step()
            state.step += 1
            if state.step % STEPS_PER_COMMIT == 0:
                state.commit()  # Elastic: a lost worker costs the steps since the last of these.

        images, labels = test_set[dist.get_rank() :: dist.get_world_size()]
        with torch.no_grad():
            correct = (state.model(images / 255).argmax(1) == labels).sum()
        dist.all_reduce(correct)
        state.shards.next_epoch()
        elastic.report(f"epoch {state.shards.epoch}", f"test accuracy {correct / len(test_set):.1%}")
        state.commit()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier with DDP, on workers that come and go.")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="(default: 2)")
    parser.add_argument("--batch-size", type=int, default=128, metavar="N", help="on all ranks together (default: 128)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="(default: Debian's copy, else a download)")
    options = parser.parse_args()
    try:
        arrays = fashion_mnist_data.load(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"could not load Fashion-MNIST: {error}")
    data = [TensorDataset(*map(torch.from_numpy, pair)) for pair in (arrays[:2], arrays[2:])]
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)

    sirtaki.torch.init()  # Elastic: the others wait for a newcomer from here on, so what is slow comes first.
    dist.init_process_group("sirtaki")
    model = nn.parallel.DistributedDataParallel(network)
    # Elastic: all that training changes. Every worker gets rank 0's.
    train(
        elastic.TorchState(model, optimizer, shards=elastic.Shards(len(data[0]), 1000, seed=0), step=0), data, options
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
