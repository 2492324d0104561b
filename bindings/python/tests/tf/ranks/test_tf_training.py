"""Training loops with the tape, the optimizer and batch normalization, against one process with all the data."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow import keras
from tf_models import (
    IS_3,
    ROWS,
    assert_matches,
    batches,
    model,
    optimizers,
)

import sirtaki.tensorflow as hvd


def train(network, optimizer, rank, mode=lambda step: step, wrap=lambda tape: tape):
    @mode
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(network(x, training=True) - y))
        optimizer.apply_gradients(zip(wrap(tape).gradient(loss, network.trainable_weights), network.trainable_weights))

    for x, y in zip(*(np.split(it, 3) for it in batches(3, rank))):
        step(tf.constant(x), tf.constant(y))
    return network.weights


def mean_rank():
    return (hvd.size() - 1) / 2


def gradients(tape, sources):
    """Each is this rank's number, before the reduction."""
    with tape:
        loss = sum(tf.reduce_sum(source) for source in tf.nest.flatten(sources)) * hvd.rank()
    return tape.gradient(loss, sources)


@pytest.mark.parametrize("options", [{}, {"sparse_as_dense": True, "gradient_predivide_factor": 4.0, "groups": 2}])
def test_the_tape_matches_one_process(mode, options, family):
    network = model(seed=hvd.rank())
    hvd.broadcast_variables(network.variables, 0)
    weights = train(
        network, optimizers.SGD(0.1), hvd.rank(), mode, lambda it: hvd.DistributedGradientTape(it, **options)
    )
    assert_matches(weights, train(model(), optimizers.SGD(0.1), None))


@pytest.mark.parametrize("is_broadcast", [False, True])
def test_weights_that_still_differ_after_the_first_step_draw_one_warning(mode, is_broadcast, recwarn):
    weights, optimizer = [tf.Variable(0.0), tf.Variable(1.0 * hvd.rank(), name="own")], optimizers.SGD()
    step = mode(lambda: optimizer.apply_gradients(zip([tf.constant(1.0)] * 2, weights)))
    hvd.DistributedOptimizer(optimizer)
    for number in range(4):
        step()
        if is_broadcast and number == 0:
            hvd.broadcast_variables(weights, 0)
    found = [it for it in recwarn if "different values of own" in str(it.message)]
    assert len(found) == (hvd.rank() == 0 and not is_broadcast)


def test_the_tape_records_and_keeps_the_structure_of_its_sources():
    sources = {"a": tf.Variable(0.0), "b": [tf.Variable(0.0)]}
    result = gradients(hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Max), sources)
    assert result == {"a": hvd.size() - 1, "b": [hvd.size() - 1]}


def test_a_source_that_only_some_ranks_use():
    sources = [tf.Variable(0.0), tf.Variable(0.0)]
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True), op=hvd.Sum) as tape:
        first, either = 1 * sources[0], 1 * sources[hvd.rank() == 0]
    assert tape.gradient(first, sources) == [hvd.size(), None]
    assert tape.gradient(either, sources, unconnected_gradients="zero") == [hvd.size() - 1, 1]


@pytest.mark.parametrize("should_scale", [True, False])
def test_local_sources_are_not_reduced(should_scale):
    layer, shared, local = keras.layers.Dense(1, use_bias=False), tf.Variable(0.0), tf.Variable(0.0)
    tape = hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=layer, scale_local_gradients=should_scale)
    tape.register_local_source(local)
    layer.build([1, 1])
    result = [float(tf.squeeze(it)) for it in gradients(tape, [shared, local, layer.kernel])]
    own = hvd.rank() / hvd.size() if should_scale else hvd.rank()
    assert_allclose(result, [mean_rank(), own, own], rtol=1e-6)
    with tape:
        loss = hvd.rank() * (shared + local)
    [(first, of_local)], [(second, of_shared)] = tape.get_local_and_global_gradients(loss, [shared, local])
    assert first is local and second is shared
    assert_allclose([of_local, of_shared], [own, mean_rank()], rtol=1e-6)


def test_a_rank_outside_the_set_trains_alone(all_but_first):
    tape = hvd.DistributedGradientTape(tf.GradientTape(), process_set=all_but_first)
    assert gradients(tape, tf.Variable(0.0)) == (hvd.size() / 2 if hvd.rank() else 0)


@pytest.mark.parametrize("should_average", [True, False])
def test_passes_add_up_before_a_step(mode, should_average, family):
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": should_average}
    optimizer, weight = hvd.DistributedOptimizer(optimizers.SGD(1.0), **options), tf.Variable(0.0)
    step, seen = mode(lambda it: optimizer.apply_gradients([(it, weight)])), []
    for index in range(4):
        step(tf.constant(-1.0 * (hvd.rank() + index)))
        seen.append(float(weight))
    first, second = (np.array([1, 5]) + 2 * mean_rank()) / (2 if should_average else 1)
    assert_allclose(seen, [0, first, first, first + second], rtol=1e-6)
    assert optimizer.iterations.numpy() == 2


def test_adasum_combines_the_steps_and_not_the_gradients(mode, family):
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0, clipvalue=1.0), op=hvd.Adasum)
    weight = tf.Variable(tf.ones(hvd.size() + 1))
    step = mode(lambda it: optimizer.apply_gradients(zip([it], [weight])))
    # Once clipped, the first are orthogonal and add up, and the second are equal.
    step(5 * tf.one_hot(hvd.rank(), hvd.size() + 1))
    step((2 + hvd.rank()) * tf.one_hot(hvd.size(), hvd.size() + 1))
    assert_allclose(weight, np.zeros(hvd.size() + 1), atol=1e-6)


@pytest.mark.parametrize("overflowing", [0, 1], ids=["shared", "local"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_an_overflow_on_one_rank_skips_the_step_on_all(mode, is_inside, overflowing, family):
    scaled = functools.partial(keras.mixed_precision.LossScaleOptimizer, initial_scale=8.0)
    inner = optimizers.SGD(1.0)
    optimizer = scaled(hvd.DistributedOptimizer(inner)) if is_inside else hvd.DistributedOptimizer(scaled(inner))
    weights = [tf.Variable(0.0), tf.Variable(0.0)]
    optimizer.register_local_var(weights[1])
    step = mode(lambda it: optimizer.apply_gradients(zip(tf.unstack(it), weights)))
    step(tf.one_hot(overflowing, 2, np.inf if hvd.rank() == 1 else 1.0, 1.0))
    assert_array_equal(weights, [0, 0])
    # Keras 2 unscales before the step.
    step(tf.fill([2], (-4.0 if IS_3 else -1.0) * hvd.rank()))
    assert_allclose(weights, [mean_rank(), hvd.rank() / hvd.size()], rtol=1e-6)
    assert (optimizer.dynamic_scale if IS_3 else optimizer.loss_scale).numpy() == 4


def test_batch_normalization_matches_one_process(mode):
    def network(normalization):
        return model(0, keras.layers.Dense(3), normalization(momentum=0.5))

    optimizer = hvd.DistributedOptimizer(optimizers.SGD(0.1))
    weights = train(network(hvd.SyncBatchNormalization), optimizer, hvd.rank(), mode)
    assert_matches(weights, train(network(keras.layers.BatchNormalization), optimizers.SGD(0.1), None))


def test_batch_normalization_takes_masks_large_means_and_empty_batches():
    whole = 1000 + np.random.default_rng(0).normal(size=(ROWS * hvd.size(), 3, 2)).astype(np.float32)
    mask = whole[..., 0] > 999.5
    rows = slice(ROWS * hvd.rank(), ROWS * (hvd.rank() + 1)) if hvd.rank() else slice(0)
    result = hvd.SyncBatchNormalization(epsilon=0)(whole[rows], training=True, mask=tf.constant(mask[rows]))
    counted = whole[ROWS:][mask[ROWS:]].astype(np.float64)
    assert_allclose(result, (whole[rows] - counted.mean(0)) / counted.std(0), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backward_passes_per_step": 0}, "backward_passes_per_step"),
        ({"gradient_predivide_factor": 2.0, "op": hvd.Sum}, "needs op=Average"),
        ({"groups": -1}, "groups"),
        ({"op": hvd.Adasum}, "use_ema"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(optimizers.SGD(use_ema=True), **options)


def test_an_object_of_the_other_keras_says_how_to_choose_that():
    home = keras.Model.__module__.partition(".")[0]
    other = type("SGD", (), {"__module__": "keras.src" if home == "tf_keras" else "tf_keras.src"})
    with pytest.raises(ValueError, match=f"TF_USE_LEGACY_KERAS={int(IS_3)}"):
        hvd.DistributedOptimizer(other())


def test_bad_things_to_wrap_are_named():
    with pytest.raises(ValueError, match="an optimizer of tf.keras"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizers.SGD()))
    with pytest.raises(ValueError, match="GradientTape"):
        hvd.DistributedGradientTape(None)
    with pytest.raises(ValueError, match="local_layers"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=["dense"])
