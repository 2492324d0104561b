"""Small models and data, and comparisons of their weights."""

import numpy as np
from numpy.testing import assert_allclose
from tensorflow import keras

import sirtaki.tensorflow as hvd

ROWS = 4
IS_3 = hasattr(keras, "ops")


class Optimizers:
    """Those of Keras, or its legacy ones, as the fixture `family` chooses."""

    family = keras.optimizers

    def __getattr__(self, name):
        return getattr(self.family, name)


optimizers = Optimizers()


def is_legacy():
    return optimizers.family is not keras.optimizers


def state_of(optimizer):
    return optimizer.variables if IS_3 else list(optimizer.variables())


def model(seed=0, *layers):
    """`layers` go first. The embedding's gradient is sparse."""
    layers = layers or (keras.layers.Embedding(6, 3), keras.layers.Flatten())
    network, random = keras.Sequential([keras.Input([2]), *layers, keras.layers.Dense(1)]), np.random.default_rng(seed)
    for weight in network.trainable_weights:
        weight.assign(random.uniform(-1, 1, weight.shape))
    return network


def batches(steps, rank=None):
    """The data of one rank, or that of all with each step's batches side by side."""
    random = np.random.default_rng(0)
    shape = (steps, hvd.size(), ROWS)
    both = random.integers(0, 6, (*shape, 2)), random.normal(size=(*shape, 1))
    return [(it if rank is None else it[:, rank]).reshape(-1, it.shape[-1]).astype(np.float32) for it in both]


def assert_same_on_all_ranks(variables):
    own = [variable.numpy().tobytes() for variable in variables]
    assert hvd.allgather_object(own) == [own] * hvd.size()


def assert_differs_by_rank(variable):
    assert len(set(hvd.allgather_object(variable.numpy().tobytes()))) == hvd.size()


def assert_matches(variables, expected):
    assert_same_on_all_ranks(variables)
    assert len(variables) == len(expected)
    for variable, other in zip(variables, expected):
        assert_allclose(variable.numpy(), other.numpy(), rtol=1e-5, atol=1e-5)
