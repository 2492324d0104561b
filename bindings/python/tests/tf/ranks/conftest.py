"""Joins the job, since all ranks run these tests together, and ends a rank whose test hangs."""

import faulthandler
import os

import pytest
import tensorflow as tf

import sirtaki.tensorflow as hvd

DEADLINE_SECONDS = 240

# With one thread, collectives that start in different orders deadlock. With several, they run at once.
THREADS = (1, 4)


@pytest.fixture(scope="session", autouse=True)
def job():
    hvd.init()
    assert hvd.size() > 1, "start these tests with `sirtaki run -np 2`"
    tf.config.threading.set_inter_op_parallelism_threads(THREADS[hvd.rank() % 2])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    yield
    hvd.shutdown()


@pytest.fixture(autouse=True)
def deadline(capfd):
    with capfd.disabled():
        stderr = os.dup(2)
    faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True, file=stderr)
    yield
    faulthandler.cancel_dump_traceback_later()
    os.close(stderr)


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """A decorator that makes a function run eagerly, or as a graph."""
    return tf.function(autograph=False) if request.param == "graph" else lambda function: function


@pytest.fixture
def all_but_first():
    members = hvd.add_process_set(range(1, hvd.size()))
    yield members
    hvd.remove_process_set(members)
