"""Learns which users like which items, with embedding tables that live on parameter servers.

    sirtaki run --servers 2 -np 2 -- python recommender.py

The data is generated, so the accuracy says only that training works. Each user and item has a random 64-bit id and a
hidden taste, and a user likes an item if their tastes point the same way. The model sees nothing but ids and likes,
and is tested on pairs that it has not seen, where guessing is right half of the time.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import sirtaki.torch.parameter_server as ps

TASTE_LEN = 4
RATINGS_PER_USER = 100
BATCH_SIZE = 256


class Recommender(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # No table has a size: the servers make a row when its id is first used.
        self.users, self.items = ps.Embedding(width, std=0.1), ps.Embedding(width, std=0.1)
        self.score = nn.Linear(width, 1)

    def forward(self, pairs: Tensor) -> Tensor:
        logits: Tensor = self.score(self.users(pairs[:, 0]) * self.items(pairs[:, 1]))
        return logits.squeeze(1)


def generate(count: int) -> tuple[Tensor, Tensor]:
    """Distinct pairs of ids, from `count` users and as many items, in random order, and whether each is a like."""
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(-(2**63), 2**63 - 1, (2, count), generator=random)
    tastes = torch.randn(2, count, TASTE_LEN, generator=random)
    cells = torch.unique(torch.randint(count * count, (count * RATINGS_PER_USER,), generator=random))
    cells = cells[torch.randperm(len(cells), generator=random)]
    users, items = cells // count, cells % count
    likes = (tastes[0, users] * tastes[1, items]).sum(1) > 0
    return torch.stack([ids[0, users], ids[1, items]], 1), likes.float()


def main(options: argparse.Namespace) -> None:
    pairs, likes = generate(options.users)
    tested = len(pairs) // 10
    torch.manual_seed(0)
    model = Recommender(width=8)
    data = ps.Data(len(pairs) - tested, BATCH_SIZE, epochs=options.epochs, evaluation_samples=tested)
    optimizer = ps.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.02), model, data)
    job = optimizer.job

    def evaluate(batch: Tensor) -> dict[str, Tensor]:
        return {"accuracy": ((model(pairs[batch]) > 0) == likes[batch]).float().mean()}

    for count, batch in enumerate(job.batches(evaluate)):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(pairs[tested + batch]), likes[tested + batch])
        torch.autograd.backward(loss)
        optimizer.step()
        if count % 200 == 0:
            print(f"step {job.step}: loss {loss.item():.3f}", flush=True)
    if job.is_chief:
        print(f"test accuracy: {job.metrics['accuracy']:.1%}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a recommender on generated ratings.")
    parser.add_argument("--users", type=int, default=1000, metavar="N", help="and as many items (default: 1000)")
    parser.add_argument("--epochs", type=int, default=4, metavar="N", help="(default: 4)")
    options = parser.parse_args()
    if options.users < 10 or options.epochs < 1:
        parser.error("--users must be at least 10, and --epochs at least 1")
    return options


if __name__ == "__main__":
    main(parse_options())
