"""The benchmark on random images."""

import re

import example_jobs
import pytest


def test_total_is_the_sum_of_the_ranks() -> None:
    sizes = "--model=squeezenet1_1 --batch-size=2 --image-size=32"
    counts = "--num-warmup-batches=1 --num-batches-per-iter=1 --num-iters=2"
    output = example_jobs.run("synthetic_benchmark.py", *f"{sizes} {counts} --use-adasum --fp16-allreduce".split())
    speeds = {name: float(it) for name, it in re.findall(r"(iteration \d|rank \d|total): ([\d.]+) images/s", output)}
    assert list(speeds) == ["iteration 1", "iteration 2", "rank 0", "rank 1", "total"]
    # Each figure is rounded to a tenth.
    assert speeds["rank 0"] == pytest.approx((speeds["iteration 1"] + speeds["iteration 2"]) / 2, abs=0.2)
    assert speeds["total"] == pytest.approx(speeds["rank 0"] + speeds["rank 1"], abs=0.2)
