"""Ranks meet through a store, whatever earlier jobs have left in it."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from sirtaki._exchange import exchange_in


def test_a_job_gets_its_own_messages_after_jobs_that_lacked_some_ranks():
    store, seeded = dist.HashStore(), random.Random(0)

    def take_part(job, rank, size, timeout, delay):
        time.sleep(delay)
        exchange = exchange_in(store, rank, size, timedelta(seconds=timeout))
        with contextlib.suppress(TimeoutError):
            return [exchange(bytes([job, turn, rank])) for turn in range(3)]

    for job in range(60):
        size = seeded.randint(2, 4)
        ranks = seeded.sample(range(size), size - seeded.randrange(2))
        timeout = 60 if len(ranks) == size else 0.01
        with ThreadPoolExecutor(size) as pool:
            results = [pool.submit(take_part, job, rank, size, timeout, seeded.random() / 200) for rank in ranks]
        expected = [[bytes([job, turn, rank]) for rank in range(size)] for turn in range(3)]
        assert [it.result() for it in results] == [expected if len(ranks) == size else None] * len(ranks)
