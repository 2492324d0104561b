"""Keras's optimizers against real servers. Workers are threads."""

import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD, Adagrad, Adam, AdamW
from test_tf_commands import EXAMPLE, write_data

import sirtaki.keras.parameter_server as ps

RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = RANDOM.normal(size=(2, 24, 3)).astype(np.float32)


def network(**options):
    return keras.Sequential([keras.Input([3]), layers.Dense(3, **options)])


def clone(model):
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    return twin


def assert_same_weights(model, reference):
    for ours, theirs in zip(model.weights, reference.weights):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-5, err_msg=ours.path)


def schedule():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)


def without_decay_of_biases(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIMIZERS = {
    "sgd": lambda: SGD(0.1, weight_decay=0.3, global_clipnorm=1.0, gradient_accumulation_steps=2),
    "momentum": lambda: SGD(schedule(), momentum=0.8),
    "nesterov": lambda: SGD(schedule(), momentum=0.8, nesterov=True),
    "adagrad": lambda: Adagrad(0.1, epsilon=0.5),
    "adam": lambda: Adam(schedule(), beta_1=0.7, beta_2=0.9, epsilon=0.5),
    "adamw": lambda: without_decay_of_biases(AdamW(0.1, weight_decay=0.3)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_kerass_own(servers, name):
    servers.start()
    model = network(bias_initializer="ones")
    reference = clone(model)
    optimizer, plain = ps.DistributedOptimizer(OPTIMIZERS[name](), model), OPTIMIZERS[name]()
    for step in range(6):
        gradients = [tf.constant(INPUTS[step : step + 3]), tf.constant(TARGETS[step])]
        optimizer.apply(gradients, model.trainable_weights)
        plain.apply(gradients, reference.trainable_weights)
        assert_same_weights(model, reference)
        assert int(optimizer.iterations) == int(plain.iterations) == optimizer.job.step


def test_two_workers_fit_as_one_process_does_and_a_third_catches_up(servers, tmp_path):
    servers.start("--grads-to-wait=2", count=2)
    # The statistics of an input do not depend on the weights, and each sample has the same variance here.
    ids = np.array([[0, 1, 2], [2, 0, 1], [1, 2, 0], [2, 1, 0]] * 6, np.float32)

    def make():
        inputs = keras.Input([3])
        rows = layers.Flatten()(layers.Embedding(3, 1)(inputs))
        normal = layers.BatchNormalization(momentum=0.5)(layers.Reshape([3, 1])(inputs))
        return keras.Model(inputs, layers.Dense(3)(rows + layers.Flatten()(normal)))

    models = [make(), make()]
    reference = make()
    reference.set_weights(models[0].get_weights())
    reference.compile(OPTIMIZERS["momentum"](), "mse")
    reference.fit(ids, TARGETS, batch_size=4, shuffle=False, verbose=0)
    for model, steps in zip(models, [1, 3]):
        model.compile(ps.DistributedOptimizer(OPTIMIZERS["momentum"](), model), "mse", steps_per_execution=steps)

    def fit(index):
        models[index].fit(ids[index::2], TARGETS[index::2], batch_size=2, shuffle=False, verbose=0)
        models[index].optimizer.job.finish()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, range(2)))
    late = make()
    assert int(ps.DistributedOptimizer(OPTIMIZERS["momentum"](), late).iterations) == 6
    models[0].save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="copy of a distributed optimizer"):
        loaded.train_on_batch(ids, TARGETS)
    for model in [*models, late, loaded]:
        assert_same_weights(model, reference)


def test_a_loss_scale_goes_around_it_and_xla_is_turned_off(servers):
    servers.start()
    model = network(dtype="mixed_float16")
    reference = clone(model)
    for it, optimizer in [(model, ps.DistributedOptimizer(SGD(0.1), model)), (reference, SGD(0.1))]:
        it.compile(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2**18), "mse")
        it.fit(INPUTS, TARGETS, batch_size=4, shuffle=False, verbose=0)
    assert 0 < model.optimizer.inner_optimizer.job.step < 6
    assert_same_weights(model, reference)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        model.jit_compile = True


REFUSALS = {
    "not keras.*RMSprop": lambda: (keras.optimizers.RMSprop(), network()),
    "cannot apply amsgrad": lambda: (Adam(amsgrad=True), network()),
    "cannot apply use_ema": lambda: (Adam(use_ema=True), network()),
    "cannot apply weight_decay with momentum": lambda: (SGD(momentum=0.9, weight_decay=0.1), network()),
    "cannot apply the constraint on .*kernel": lambda: (SGD(), network(kernel_constraint="non_neg")),
    "cannot apply gradient_accumulation": lambda: (SGD(gradient_accumulation_steps=2), network(), ps.Data(4, 2)),
    "must be a built Keras model": lambda: (SGD(), keras.Sequential([layers.Dense(1)])),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_the_servers_cannot_do_is_refused(message):
    with pytest.raises(ValueError, match=message):
        ps.DistributedOptimizer(*REFUSALS[message]())


def test_the_example_learns_with_a_server(servers, tmp_path, monkeypatch, capsys):
    servers.start()
    write_data(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setattr(sys, "argv", ["", "--strategy=parameter-server", "--batch-size=20", f"--data={tmp_path}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert re.fullmatch(r"step 1: loss [\d.]+\ntest accuracy: 100.0%\n", capsys.readouterr().out)
    lines = [servers.processes[0].stdout.readline() for _ in range(2)]
    assert [it.partition(": accuracy")[0] for it in lines] == ["step 10", "step 20"]
