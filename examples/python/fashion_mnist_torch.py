"""Trains a small classifier on Fashion-MNIST with PyTorch, on any number of ranks.

    sirtaki run -np 2 -- python fashion_mnist_torch.py
    sirtaki run --servers 1 -np 2 -- python fashion_mnist_torch.py --strategy parameter-server

The lines marked `Sirtaki:` are all that sets it apart from a program for one process.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import fashion_mnist_data
import torch
from torch import Tensor, nn

import sirtaki.torch as hvd
import sirtaki.torch.parameter_server as ps


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="(default: 2)")
    parser.add_argument("--steps", type=int, default=sys.maxsize, metavar="N", help="end each epoch after N steps")
    parser.add_argument("--strategy", choices=["allreduce", "parameter-server"], default="allreduce")
    batch_help = "on all ranks together, or with parameter servers on each worker (default: 128)"
    parser.add_argument("--batch-size", type=int, default=128, metavar="N", help=batch_help)
    parser.add_argument("--data", type=Path, metavar="DIR", help="(default: Debian's copy, else a download)")
    options = parser.parse_args()
    if min(options.epochs, options.steps, options.batch_size) < 1:
        parser.error("--epochs, --steps and --batch-size must be at least 1")
    return options


def load(options: argparse.Namespace) -> Sequence[fashion_mnist_data.Array]:
    try:
        return fashion_mnist_data.load(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"could not load Fashion-MNIST: {error}")


def choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def make_model() -> nn.Module:
    layers = nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers)


def train_by_allreduce(options: argparse.Namespace) -> None:
    hvd.init()  # Sirtaki: join the job.
    device = choose_device(hvd.local_rank())  # Sirtaki: take one GPU of this host.
    images, labels, test_images, test_labels = (torch.from_numpy(array).to(device) for array in load(options))
    if not hvd.size() <= options.batch_size <= len(labels):
        sys.exit(f"--batch-size must be from {hvd.size()} to {len(labels)}")

    torch.manual_seed(hvd.rank())
    model = make_model().to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # Sirtaki: start from the same weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())  # Sirtaki: average the gradients.

    steps = min(options.steps, len(labels) // options.batch_size)
    for epoch in range(options.epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch)).to(device)
        start, total_loss = time.perf_counter(), torch.zeros((), device=device)
        for batch in order[: steps * options.batch_size].view(steps, -1):
            own = share(batch)  # Sirtaki: take a part of each batch.
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[own] / 255), labels[own].long(), reduction="sum")
            # The ranks' average is then the whole batch's mean, even if their parts are unequal.
            loss = loss * hvd.size() / options.batch_size
            torch.autograd.backward(loss)
            optimizer.step()
            total_loss += loss.detach()
        mean_loss = hvd.allreduce(total_loss / steps, name="loss").item()
        speed = steps * options.batch_size / (time.perf_counter() - start)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: loss {mean_loss:.3f}, {speed:.0f} samples/s", flush=True)

    with torch.no_grad():
        correct = (model(share(test_images) / 255).argmax(1) == share(test_labels)).sum()
    correct = hvd.allreduce(correct, name="correct", op=hvd.Sum)  # Sirtaki: add up the ranks' parts.
    if hvd.rank() == 0:
        print(f"test accuracy: {correct.item() / len(test_labels):.1%}")


def share(samples: Tensor) -> Tensor:
    return samples[hvd.rank() :: hvd.size()]


def train_with_servers(options: argparse.Namespace) -> None:
    device = choose_device(ps.local_rank())  # Sirtaki: take one GPU of this host.
    images, labels, test_images, test_labels = (torch.from_numpy(array).to(device) for array in load(options))
    torch.manual_seed(0)
    model = make_model().to(device)

    # Sirtaki: the servers keep the weights, take the steps and hand out the samples.
    samples = min(len(labels), options.steps * options.batch_size)
    data = ps.Data(samples, options.batch_size, epochs=options.epochs, evaluation_samples=len(test_labels))
    optimizer = ps.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.002), model, data)
    job = optimizer.job
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - job.progress)

    def evaluate(batch: Tensor) -> dict[str, Tensor]:
        logits, truth = model(test_images[batch] / 255), test_labels[batch].long()
        accuracy = (logits.argmax(1) == truth).float().mean()
        return {"accuracy": accuracy, "loss": nn.functional.cross_entropy(logits, truth)}

    for count, batch in enumerate(job.batches(evaluate)):  # Sirtaki: this worker's part of all epochs.
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch] / 255), labels[batch].long())
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        if count % 50 == 0:
            print(f"step {job.step}: loss {loss.item():.3f}", flush=True)
    if job.is_chief:
        print(f"test accuracy: {job.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    options = parse_options()
    (train_by_allreduce if options.strategy == "allreduce" else train_with_servers)(options)
