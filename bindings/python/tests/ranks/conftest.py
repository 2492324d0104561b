"""Every rank of a job runs these tests, in the same order."""

import pytest
import torch

import sirtaki


@pytest.fixture(autouse=True)
def job():
    sirtaki.init()
    assert sirtaki.size() > 1, "start pytest with `sirtaki run -np 2`"
    torch.manual_seed(0)
    yield
    sirtaki.shutdown()
