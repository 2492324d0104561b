"""Jobs whose ranks are forked from pytest, which saves each the import of PyTorch."""

import functools
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

DEADLINE_SECONDS = 200
FORK = multiprocessing.get_context("fork")


def run_ranks(size, function, *, hosts=1, seconds=120, lost=(), variables=None, **options):
    """Calls `function(rank, size)` in a default group on each rank. Those in `lost` need not return."""

    def main(rank):
        os.environ.update(variables or {}, SIRTAKI_HOST_ID=str(rank % hosts))
        torch.set_num_threads(1)
        torch.manual_seed(0)
        try:
            place = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": size}
            dist.init_process_group(**{"backend": "sirtaki", "timeout": timedelta(seconds=seconds), **place, **options})
            function(rank, size)
        except BaseException:
            Path(folder, f"error {rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            raise

    with tempfile.TemporaryDirectory() as folder:
        ranks = [FORK.Process(target=main, args=(rank,)) for rank in range(size)]
        deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            for process in ranks:
                process.start()
            expected = [process for rank, process in enumerate(ranks) if rank not in lost]
            for process in expected:
                process.join(deadline - time.monotonic())
            statuses = [process.exitcode for process in expected]
            assert set(statuses) == {0}, "\n".join([str(statuses), *map(Path.read_text, Path(folder).glob("error *"))])
        finally:
            for process in ranks:
                process.kill()
                process.join()


def on_ranks(size, **options):
    """Makes a test of `function(rank, size, ...)`, whose other arguments come from pytest."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            run_ranks(size, functools.partial(function, **arguments), **options)

        test.__signature__ = (whole := inspect.signature(function)).replace(parameters=[*whole.parameters.values()][2:])
        return test

    return decorate
