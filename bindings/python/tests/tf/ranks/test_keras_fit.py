"""`model.fit` against one process with all the data, saved models, and the callbacks."""

import zipfile

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tf_models import ROWS, assert_differs_by_rank, assert_matches, assert_same_on_all_ranks, batches, model

import sirtaki.keras as hvd
from sirtaki.keras import callbacks


def compiled(network, optimizer, **options):
    network.compile(optimizer, "mse", **options)
    return network


def fit(network, *hooks, steps=4, epochs=1):
    data = batches(steps, hvd.rank())
    return network.fit(*data, batch_size=ROWS, epochs=epochs, shuffle=False, verbose=0, callbacks=list(hooks)).history


def fit_alone(network, passes=1):
    return network.fit(*batches(4), batch_size=ROWS * hvd.size() * passes, shuffle=False, verbose=0).history


def from_root():
    return callbacks.BroadcastGlobalVariablesCallback(0)


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=0.3)


def dense_model(seed=0, **options):
    return model(seed, keras.layers.Dense(3, **options))


@pytest.fixture(scope="module")
def alone():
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


def test_several_passes_match_a_larger_batch():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    network = compiled(model(seed=hvd.rank()), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.5), **options))
    fit(network, from_root())
    expected = compiled(model(), keras.optimizers.SGD(0.1, 0.5), run_eagerly=True)
    fit_alone(expected, passes=2)
    assert_matches(network.weights + network.optimizer.variables, expected.weights + expected.optimizer.variables)


def test_mixed_precision_survives_an_overflow_on_one_rank():
    network = dense_model(dtype="mixed_float16")
    network.dtype_policy = "mixed_float16"
    compiled(network, hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), compression=hvd.Compression.bf16))
    x, y = batches(2, hvd.rank())
    weights = np.repeat([1e6 if hvd.rank() == 1 else 1e-3, 1e-3], ROWS)
    network.fit(x, y, sample_weight=weights, batch_size=ROWS, shuffle=False, verbose=0)
    assert network.optimizer.dynamic_scale.numpy() == network.optimizer.initial_scale / 2
    assert network.optimizer.iterations.numpy() == 1
    assert_same_on_all_ranks(network.weights)


def test_a_model_that_its_first_batch_builds_is_broadcast():
    keras.utils.set_random_seed(hvd.rank())
    network = compiled(keras.Sequential([keras.layers.Dense(1)]), hvd.DistributedOptimizer(keras.optimizers.Adam()))
    fit(network, from_root())
    assert_same_on_all_ranks(network.weights + network.optimizer.variables)


def test_local_layers_are_neither_reduced_nor_broadcast():
    network = model(0, keras.layers.Dense(2 + hvd.rank()), keras.layers.Dense(2))
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(0.01, 0.5), local_layers=network.layers[:2])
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


def test_the_optimizer_keeps_its_class_options_and_state():
    optimizer = sgd()
    optimizer.apply([keras.ops.ones(2)], [keras.Variable([1.0, 2.0])])
    config, state = keras.optimizers.serialize(optimizer), [it.numpy() for it in optimizer.variables]
    optimizer = hvd.DistributedOptimizer(optimizer)
    assert isinstance(optimizer, keras.optimizers.SGD) and keras.optimizers.serialize(optimizer) == config
    assert len(optimizer.variables) == len(state) == 3
    for variable, value in zip(optimizer.variables, state):
        assert_array_equal(variable.numpy(), value)


class Custom(keras.optimizers.SGD):
    pass


@pytest.mark.parametrize("kind", [keras.optimizers.SGD, Custom])
def test_training_resumes_from_a_file_that_only_the_root_loads(tmp_path, kind):
    def start(seed):
        return compiled(dense_model(seed), hvd.DistributedOptimizer(kind(0.01, momentum=0.5)), run_eagerly=True)

    network, path = start(0), tmp_path / "model.keras"
    fit(network, steps=1)
    network.save(path)
    with zipfile.ZipFile(path) as file:
        assert b"sirtaki" not in file.read("config.json")
    assert type(keras.saving.load_model(path, {"Custom": Custom}).optimizer) is kind

    resumed = hvd.load_model(path, custom_optimizers=[Custom]) if hvd.rank() == 0 else start(hvd.rank())
    hvd.broadcast_global_variables(0, resumed)
    fit(resumed, steps=1)
    fit(network, steps=1)
    assert_matches(resumed.weights + resumed.optimizer.variables, network.weights + network.optimizer.variables)


def test_batch_normalization_is_saved_and_turns_xla_off(tmp_path):
    model(0, hvd.SyncBatchNormalization(momentum=0.5)).save(tmp_path / "model.keras")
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


def test_warmup_and_schedules_set_the_rate_of_each_batch(capfd):
    network, rates = compiled(dense_model(), keras.optimizers.SGD(1.0)), []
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


@pytest.mark.parametrize("kind", [keras.optimizers.SGD, keras.optimizers.RMSprop])
@pytest.mark.parametrize("should_correct", [True, False])
def test_momentum_follows_the_rate(kind, should_correct):
    network, weight = compiled(dense_model(), kind(1.0, momentum=0.5)), keras.Variable(0.0)
    network.optimizer.apply([keras.ops.ones(())], [weight])
    first = weight.numpy()
    callback = callbacks.LearningRateScheduleCallback(1.0, 0.1, momentum_correction=should_correct)
    callback.set_model(network)
    callback.on_train_batch_begin(0)
    network.optimizer.apply([keras.ops.zeros(())], [weight])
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
