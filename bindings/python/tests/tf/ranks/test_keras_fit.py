"""`model.fit` against one process with all the data, saved models, and the callbacks."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow import keras
from tf_models import (
    IS_3,
    ROWS,
    assert_differs_by_rank,
    assert_matches,
    assert_same_on_all_ranks,
    batches,
    is_legacy,
    model,
    optimizers,
    state_of,
)

import sirtaki.keras as hvd
from sirtaki.keras import callbacks


def compiled(network, optimizer, **options):
    network.compile(optimizer, "mse", **options)
    return network


def fit(network, *hooks, steps=4, epochs=1):
    data = batches(steps, hvd.rank())
    return network.fit(*data, batch_size=ROWS, epochs=epochs, shuffle=False, verbose=0, callbacks=list(hooks)).history


def fit_alone(network, passes=1, **options):
    return network.fit(*batches(4), batch_size=ROWS * hvd.size() * passes, shuffle=False, verbose=0, **options).history


def from_root():
    return callbacks.BroadcastGlobalVariablesCallback(0)


def sgd():
    return optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.3)


def dense_model(seed=0, **options):
    return model(seed, keras.layers.Dense(3, **options))


@pytest.fixture
def alone(family):
    network = compiled(dense_model(), sgd(), run_eagerly=True)
    return network, fit_alone(network)


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"jit_compile": True, "steps_per_execution": 2}], ids=str
)
def test_fit_matches_one_process(alone, options):
    network = compiled(dense_model(hvd.rank()), hvd.DistributedOptimizer(sgd()), **options)
    history = fit(network, from_root(), callbacks.MetricAverageCallback())
    assert_matches(network.weights, alone[0].weights)
    assert_allclose(history["loss"], alone[1]["loss"], rtol=1e-5)


def test_several_passes_match_a_larger_batch(family):
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    network = compiled(model(seed=hvd.rank()), hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.5), **options))
    fit(network, from_root())
    expected = compiled(model(), optimizers.SGD(0.1, 0.5), run_eagerly=True)
    fit_alone(expected, passes=2)
    assert_matches(network.weights + state_of(network.optimizer), expected.weights + state_of(expected.optimizer))


def test_mixed_precision_skips_an_overflow_of_one_rank_as_one_process_does(family):
    def train(distribute, rank):
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            network = compiled(dense_model(), distribute(optimizers.SGD(10.0)))
        finally:
            keras.mixed_precision.set_global_policy("float32")
        weights = np.full((2, hvd.size(), ROWS), 1e-3)
        weights[0, 1] = 1e6
        weights = (weights if rank is None else weights[:, rank]).ravel()
        network.fit(*batches(2, rank), sample_weight=weights, batch_size=len(weights) // 2, shuffle=False, verbose=0)
        assert (network.optimizer.dynamic_scale if IS_3 else network.optimizer.loss_scale).numpy() == 2**14
        return network.weights

    weights = train(hvd.DistributedOptimizer, hvd.rank())
    assert_same_on_all_ranks(weights)
    for weight, expected in zip(weights, train(lambda it: it, None)):
        assert_allclose(weight.numpy(), expected.numpy(), atol=1e-3)
    assert np.abs(weights[-1].numpy() - dense_model().weights[-1].numpy()).max() > 3e-3


@pytest.mark.parametrize("passes", [1, 2])
def test_a_model_that_its_first_batch_builds_is_broadcast(passes, family):
    keras.utils.set_random_seed(hvd.rank())
    optimizer = hvd.DistributedOptimizer(optimizers.Adam(), backward_passes_per_step=passes)
    fit(network := compiled(keras.Sequential([keras.layers.Dense(1)]), optimizer), from_root())
    assert_same_on_all_ranks(network.weights + state_of(optimizer))
    assert optimizer.iterations.numpy() == 4 // passes


def test_fit_with_every_callback_matches_one_process(tmp_path, family):
    network = compiled(dense_model(hvd.rank()), hvd.DistributedOptimizer(optimizers.SGD(1.0, 0.5)))
    best = callbacks.BestModelCheckpoint("loss", save_weights_only=True, filepath=tmp_path / "best.weights.h5")
    state = hvd.elastic.KerasState(network, batch=0, epoch=0)
    kinds = hvd.elastic.CommitStateCallback, hvd.elastic.UpdateBatchStateCallback, hvd.elastic.UpdateEpochStateCallback

    def rates():
        return callbacks.LearningRateWarmupCallback(0.01, 1), callbacks.LearningRateScheduleCallback(0.01, 0.5, 1)

    hooks = from_root(), callbacks.MetricAverageCallback(), *rates(), best, *(kind(state) for kind in kinds)
    history = hvd.elastic.run(lambda _: fit(network, *hooks, epochs=2))(state)
    expected = compiled(dense_model(), optimizers.SGD(1.0, 0.5), run_eagerly=True)
    assert_allclose(history["loss"], fit_alone(expected, epochs=2, callbacks=list(rates()))["loss"], rtol=1e-5)
    network.load_weights(best.filepath)
    assert_matches(network.weights, expected.weights)


def test_local_layers_are_neither_reduced_nor_broadcast(family):
    network = model(0, keras.layers.Dense(2 + hvd.rank()), keras.layers.Dense(2))
    optimizer = hvd.PartialDistributedOptimizer(optimizers.SGD(0.01, 0.5), local_layers=network.layers[:2])
    fit(compiled(network, optimizer), from_root())
    assert_differs_by_rank(network.layers[1].bias)
    assert_same_on_all_ranks(network.layers[2].weights)


def test_the_callback_leaves_its_local_variables():
    network, callback = dense_model(hvd.rank()), from_root()
    callback.register_local_var(network.weights[0])
    callback.set_model(network)
    callback.on_train_begin()
    assert_differs_by_rank(network.weights[0])
    assert_same_on_all_ranks(network.weights[1:])


def test_the_optimizer_keeps_its_class_options_and_state(family):
    optimizer = sgd()
    optimizer.apply_gradients([(tf.ones(2), tf.Variable([1.0, 2.0]))])
    config, state = optimizer.get_config(), [it.numpy() for it in state_of(optimizer)]
    optimizer = hvd.DistributedOptimizer(optimizer)
    assert isinstance(optimizer, optimizers.SGD) and optimizer.get_config() == {
        **config,
        "name": config["name"] + ".sirtaki",
    }
    assert len(state_of(optimizer)) == len(state) == 2 + IS_3
    for variable, value in zip(state_of(optimizer), state):
        assert_array_equal(variable.numpy(), value)


COPIES = {
    "by class": lambda it: it.__class__.from_config(it.get_config()),
    "by type": lambda it: type(it).from_config(copy.deepcopy(it.get_config())),
    "by instance": lambda it: it.from_config(it.get_config()),
    "serialized": lambda it: keras.optimizers.deserialize(keras.optimizers.serialize(it)),
    "by its constructor": lambda it: (
        it.__class__(**it.get_config()) if isinstance(it, optimizers.SGD) else copy.copy(it)
    ),
    "renamed": lambda it: it.from_config({**it.get_config(), "name": "tuning", "learning_rate": 1.0}),
    "nameless": lambda it: it.from_config({key: value for key, value in it.get_config().items() if key != "name"}),
    "shallow": copy.copy,
    # Those of Keras 2 cannot be copied deeply, but for the legacy ones, and none can be pickled.
    "deep": lambda it: copy.deepcopy(it) if IS_3 or is_legacy() else copy.copy(it),
    "wrapped again": lambda it: hvd.DistributedOptimizer(as_from_a_file(it), op=hvd.Sum),
}


def as_from_a_file(optimizer):
    if IS_3:
        return pickle.loads(pickle.dumps(optimizer))
    return optimizer.from_config(pickle.loads(pickle.dumps(optimizer.get_config())))


def step_of(optimizer):
    optimizer.apply_gradients([(tf.constant(-1.0 - hvd.rank()), weight := tf.Variable(0.0))])
    return weight.numpy()


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_the_optimizer_is_distributed_with_its_options(way, family):
    twin = COPIES[way](hvd.DistributedOptimizer(optimizers.SGD(1.0), op=hvd.Sum))
    assert step_of(twin) == sum(range(hvd.size() + 1))


@pytest.mark.parametrize("way", ["by class", "serialized"])
def test_so_is_one_that_scales_its_loss(way, family):
    scaled = keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(1.0), initial_scale=1.0)
    assert step_of(COPIES[way](hvd.DistributedOptimizer(scaled, op=hvd.Sum))) == sum(range(hvd.size() + 1))


def test_a_copy_that_cannot_know_the_options_refuses_to_step(family):
    original = hvd.DistributedOptimizer(optimizers.SGD(1.0))
    twins = [as_from_a_file(original), type(original)(0.1)]
    original.register_local_var(tf.Variable(0.0))
    for twin in *twins, COPIES["by class"](original):
        with pytest.raises(ValueError, match="copy of a distributed optimizer"):
            step_of(twin)


class Custom(keras.optimizers.SGD):
    pass


def start(seed, kind):
    return compiled(dense_model(seed), hvd.DistributedOptimizer(kind(0.01, momentum=0.5)), run_eagerly=True)


def assert_resumes(path, kind):
    fit(network := start(0, kind), steps=1)
    network.save(path)
    with pytest.raises(ValueError, match="hvd.load_model"):
        fit(keras.models.load_model(path, {"Custom": Custom}), steps=1)

    resumed = hvd.load_model(path, custom_optimizers=[Custom]) if hvd.rank() == 0 else start(hvd.rank(), kind)
    hvd.broadcast_global_variables(0, resumed)
    fit(resumed, steps=1)
    fit(network, steps=1)
    assert_matches(resumed.weights, network.weights)
    assert_same_on_all_ranks(state_of(resumed.optimizer))


@pytest.mark.parametrize("kind", [keras.optimizers.SGD, Custom])
def test_training_resumes_from_a_file_that_only_the_root_loads(tmp_path, kind):
    assert_resumes(str(tmp_path / "model.keras"), kind)


if not IS_3:

    @pytest.mark.parametrize("name", ["model.h5", "saved_model"])
    def test_so_it_does_from_the_older_formats(tmp_path, name, family):
        # Keras takes no momentum from a SavedModel.
        assert_resumes(
            str(tmp_path / name), optimizers.SGD if name.endswith("h5") else lambda rate, momentum: optimizers.SGD(rate)
        )


def test_a_file_loads_and_trains_without_sirtaki(tmp_path):
    program = """
import sys, numpy, tensorflow as tf
tf.keras.models.load_model(sys.argv[1]).train_on_batch(numpy.ones([1, 2]), numpy.ones([1, 1]))
assert "sirtaki" not in sys.modules
"""
    start(0, optimizers.SGD).save(path := str(tmp_path / "model.keras"))
    assert hvd.rank() or subprocess.call([sys.executable, "-c", program, path], timeout=200) == 0


def test_batch_normalization_is_saved_and_turns_xla_off(tmp_path):
    model(0, hvd.SyncBatchNormalization(momentum=0.5)).save(str(tmp_path / "model.keras"))
    layer = hvd.load_model(tmp_path / "model.keras").layers[0]
    assert isinstance(layer, hvd.SyncBatchNormalization) and layer.momentum == 0.5 and not layer.supports_jit


def test_collectives_take_plain_values():
    ranks = np.arange(hvd.size())
    assert hvd.allreduce(hvd.rank(), op=hvd.Sum) == ranks.sum()
    assert hvd.broadcast(hvd.rank(), 1) == 1
    assert_array_equal(hvd.allgather([hvd.rank()]), ranks)
    assert_array_equal(hvd.reducescatter(ranks * hvd.rank(), op=hvd.Sum), [ranks.sum() * hvd.rank()])
    with pytest.raises(RuntimeError, match="root_rank, model"):
        hvd.broadcast_global_variables(0)


def test_a_metric_that_some_rank_lacks_stays_as_it_is():
    logs = {"loss": float(hvd.rank()), "by_class": [hvd.rank(), 1], "note": "text", f"only_{hvd.rank()}": 7}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    mean = (hvd.size() - 1) / 2
    assert_array_equal(logs.pop("by_class"), [mean, 1])
    assert logs == {"loss": mean, "note": "text", f"only_{hvd.rank()}": 7}


def test_warmup_and_schedules_set_the_rate_of_each_batch(capfd, family):
    network, rates = compiled(dense_model(), optimizers.SGD(1.0)), []
    rate = network.optimizer.learning_rate
    history = fit(
        network,
        callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=2, verbose=1),
        callbacks.LearningRateScheduleCallback(0.01, 0.5, start_epoch=2, end_epoch=3),
        callbacks.LearningRateScheduleCallback(0.01, lambda epoch: 1 / epoch, start_epoch=3, staircase=False),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: rates.append(rate.numpy())),
        steps=2,
        epochs=4,
    )
    expected = 0.01 * np.array([*np.linspace(1 / hvd.size(), 1, 5)[1:], 0.5, 0.5, 1 / 3, 1 / 3.5])
    assert_allclose(rates, expected, rtol=1e-6)
    assert_allclose(history["lr"], expected[1::2], rtol=1e-6)
    assert ("Epoch 2: finished gradual learning rate warmup to 0.01" in capfd.readouterr().out) == (hvd.rank() == 0)


@pytest.mark.parametrize("kind", ["SGD", "RMSprop"])
@pytest.mark.parametrize("should_correct", [True, False])
def test_momentum_follows_the_rate(kind, should_correct, family):
    network, weight = compiled(dense_model(), getattr(optimizers, kind)(1.0, momentum=0.5)), tf.Variable(0.0)
    network.optimizer.apply_gradients(zip([tf.ones(())], [weight]))
    first = weight.numpy()
    callback = callbacks.LearningRateScheduleCallback(1.0, 0.1, momentum_correction=should_correct)
    callback.set_model(network)
    callback.on_train_batch_begin(0)
    network.optimizer.apply_gradients(zip([tf.zeros(())], [weight]))
    assert_allclose(weight.numpy() / first, 1.05 if should_correct else 1.5, rtol=1e-6)


def test_a_smooth_schedule_needs_the_length_of_an_epoch():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        callbacks.LearningRateWarmupCallback(0.1).on_train_batch_begin(0)


def test_the_best_model_is_kept(tmp_path):
    network, callback = dense_model(), callbacks.BestModelCheckpoint(save_weights_only=True)
    callback.set_model(network)
    with pytest.raises(ValueError, match="no filepath"):
        callback.on_train_begin()
    callback.filepath = str(tmp_path / "best.weights.h5")
    for epoch, loss in enumerate([2.0, 1.0, 3.0]):
        network.weights[-1].assign([loss])
        callback.on_epoch_end(epoch, {"val_loss": loss})
    network.load_weights(callback.filepath)
    assert network.weights[-1].numpy() == 1
