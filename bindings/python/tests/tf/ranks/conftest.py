"""Joins the job, since all ranks run these tests together. They are for whichever Keras `tf.keras` is."""

import pytest
import tensorflow as tf
from tf_models import IS_3, optimizers

import sirtaki.tensorflow as hvd

# With one thread, collectives that start in different orders deadlock. With several, they run at once.
THREADS = (1, 4)


@pytest.fixture(scope="session", autouse=True)
def job():
    hvd.init()
    tf.config.threading.set_inter_op_parallelism_threads(THREADS[hvd.rank() % 2])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    yield
    hvd.shutdown()


@pytest.fixture(autouse=True)
def several_ranks(job):
    assert hvd.size() > 1, "start these tests with `sirtaki run -np 2`"


@pytest.fixture(params=["current"] if IS_3 else ["current", "legacy"])
def family(request, monkeypatch):
    """Runs a test with each kind of optimizers."""
    if request.param == "legacy":
        monkeypatch.setattr(optimizers, "family", tf.keras.optimizers.legacy)


@pytest.fixture
def alone():
    """Each rank is a job of one."""
    hvd.shutdown()
    hvd.init(comm=[0])
    yield
    hvd.shutdown()
    hvd.init()


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """A decorator that makes a function run eagerly, or as a graph."""
    return tf.function(autograph=False) if request.param == "graph" else lambda function: function


@pytest.fixture
def all_but_first():
    members = hvd.add_process_set(range(1, hvd.size()))
    yield members
    hvd.remove_process_set(members)
