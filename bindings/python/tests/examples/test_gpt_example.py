"""The small GPT."""

import re

import example_jobs
import pytest


def test_all_three_ways_learn_the_same() -> None:
    outputs = [example_jobs.run("gpt.py", f"--parallel={way}", "--steps=12") for way in ("ddp", "fsdp", "tensor")]
    losses = [float(loss) for output in outputs for loss in re.findall(r"step 12: loss ([\d.]+)", output)]
    assert losses == pytest.approx([losses[0]] * 3, abs=0.002) and losses[0] < 3.5
