"""A model with two networks and a `train_step` of its own, which Keras 2 never takes for built."""

import pytest
import tensorflow as tf
from tensorflow import keras
from tf_models import IS_3, ROWS, assert_matches, batches, model, optimizers

import sirtaki.keras as hvd


class Pair(keras.Model):
    def __init__(self, seed, first_optimizer, second_optimizer):
        super().__init__()
        self.first, self.second = model(seed, keras.layers.Dense(2)), model(seed + 9, keras.layers.Dense(2))
        self.first_optimizer, self.second_optimizer = first_optimizer, second_optimizer
        self.compile()

    def train_step(self, data):
        for network, optimizer in [(self.first, self.first_optimizer), (self.second, self.second_optimizer)]:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((network(data[0]) - data[1]) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, network.trainable_weights), network.trainable_weights))
        return {"loss": loss}


def fit(network, rank, rows, *callbacks):
    network.fit(*batches(4, rank), batch_size=rows, shuffle=False, verbose=0, callbacks=list(callbacks))
    return network


def fit_together(network):
    return fit(network, hvd.rank(), ROWS, hvd.callbacks.BroadcastGlobalVariablesCallback(0))


def test_the_callback_broadcasts_its_weights_and_the_optimizers_that_only_the_root_has_used(family):
    alone, network = (Pair(hvd.rank() * it, optimizers.Adam(0.1), optimizers.Adam(0.2)) for it in [0, 1])
    for it in [alone, network] if hvd.rank() == 0 else [alone]:
        it.train_step(batches(1))
    hvd.DistributedOptimizer(network.first_optimizer), hvd.DistributedOptimizer(network.second_optimizer)
    assert_matches(fit_together(network).weights, fit(alone, None, ROWS * hvd.size()).weights)


def test_one_optimizer_accumulates_for_each_network(family):
    plain, distributed = optimizers.SGD(0.01), optimizers.SGD(0.01)
    hvd.DistributedOptimizer(distributed, backward_passes_per_step=2, average_aggregated_gradients=True)
    alone, network = Pair(0, plain, plain), Pair(hvd.rank(), distributed, distributed)
    for it in [alone, network]:
        if hasattr(it.first_optimizer, "build"):
            it.first_optimizer.build(it.trainable_weights)
    assert_matches(fit_together(network).weights, fit(alone, None, 2 * ROWS * hvd.size()).weights)


def test_the_root_alone_resumes_from_a_checkpoint(family, tmp_path):
    def start(seed):
        network = model(seed, keras.layers.Dense(2))
        network.compile(optimizers.Adam(0.1), "mse")
        return network

    alone, network = fit(start(0), None, ROWS), start(hvd.rank() + 1)
    path = str(tmp_path / ("state.weights.h5" if IS_3 else "state"))
    alone.save_weights(path)
    hvd.DistributedOptimizer(network.optimizer)
    if hvd.rank() == 0:
        if IS_3:
            network.optimizer.build(network.trainable_weights)
        network.load_weights(path)
    assert_matches(fit_together(network).weights, fit(alone, None, ROWS * hvd.size()).weights)


def test_a_configuration_without_a_name_is_an_error(family):
    class Terse(optimizers.SGD):
        def get_config(self):
            return {}

    with pytest.raises(ValueError, match=r"Terse.get_config\(\) must include that of super"):
        hvd.DistributedOptimizer(Terse()).get_config()
