"""The states and Keras's callbacks, in a job whose ranks stay."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras
from tf_models import IS_3, optimizers, state_of

import horovod.tensorflow as hvd
from horovod.tensorflow.keras import elastic


def values(model):
    return [variable.numpy().tolist() for variable in model.weights + state_of(model.optimizer)]


def network(seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile(optimizers.SGD(0.1 * (seed + 1), momentum=0.9), "mse", run_eagerly=True)
    return model


def test_variables_are_synced_restored_and_resumed(tmp_path):
    folder = hvd.broadcast_object(tmp_path)
    for expected in (1, 2):
        variable = tf.Variable([float(hvd.rank()), 0], dtype=tf.bfloat16)
        state = hvd.elastic.TensorFlowState([variable], step=hvd.rank())
        state.use_checkpoints(folder)

        def train(state):
            state.variables[0].assign_add([1, 1])
            state.step += 1
            state.commit()
            state.variables[0].scatter_nd_update([[0]], [9])
            state.restore()

        hvd.elastic.run(train)(state)
        assert (variable.numpy().tolist(), state.step) == ([expected] * 2, expected)
    with pytest.raises(ValueError, match="no list of all variables"):
        hvd.elastic.TensorFlowState()


def test_single_variables_and_generators_are_synced_restored_and_resumed(tmp_path):
    @hvd.elastic.run
    def train(state, variables):
        for end in (state.commit, state.restore):
            for variable in variables:
                variable.assign_add(1)
            state.generator.normal([])
            end()

    folder, alone = hvd.broadcast_object(tmp_path), tf.random.Generator.from_seed(0)
    for expected in (1, 2):
        variables = [tf.Variable(hvd.rank()), (keras if IS_3 else tf).Variable(float(hvd.rank()))]
        generator = tf.random.Generator.from_seed(hvd.rank())
        state = hvd.elastic.ObjectState(step=variables[0], scale=variables[1], generator=generator)
        state.use_checkpoints(folder)
        train(state, variables)
        alone.normal([])
        assert [variable.numpy() for variable in variables] == [expected] * 2
        assert generator.state.numpy().tolist() == alone.state.numpy().tolist()


def test_a_checkpoint_of_other_shapes_is_refused(tmp_path, alone):
    def run(inputs):
        state = elastic.KerasState(keras.Sequential([keras.Input([inputs]), keras.layers.Dense(1)]))
        state.use_checkpoints(tmp_path)
        elastic.run(lambda _: None)(state)

    run(1)
    with pytest.raises(
        ValueError, match=r"model\.0 has the shape \[1, 1\] in the checkpoint and \[2, 1\] in the state"
    ):
        run(2)


def test_a_model_and_its_optimizer_are_synced_but_for_local_variables(family):
    model, root = network(hvd.rank()), elastic.KerasState(network(0))
    hvd.DistributedOptimizer(model.optimizer).register_local_var(model.layers[0].bias)
    model.layers[0].bias.assign([hvd.rank()])
    root.model.layers[0].bias.assign([hvd.rank()])
    state = elastic.KerasState(model)
    state.sync()
    model.train_on_batch(np.ones([1, 2]), np.ones(1))
    state.restore()
    assert values(model) == values(root.model)
    with pytest.raises(ValueError, match="must be built"):
        elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


@pytest.mark.parametrize(("order", "interrupted_step"), [(1, 2), (1, 3), (-1, 6)])
def test_fit_goes_on_at_the_batch_of_the_last_commit(order, interrupted_step):
    state, steps = elastic.KerasState(network(0), batch=0, epoch=0), []

    class Interrupting(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            steps.append(state.epoch)
            if len(steps) == interrupted_step:
                state.on_hosts_updated(0, None)

    kinds = [elastic.CommitStateCallback, elastic.UpdateBatchStateCallback, elastic.UpdateEpochStateCallback]
    callbacks = [Interrupting(), *(kind(state) for kind in kinds[::order])]

    @elastic.run
    def train(state):
        state.model.fit(np.ones([3, 2]), np.ones(3), 1, epochs=2 - state.epoch, callbacks=callbacks, verbose=0)

    train(state)
    state.restore()
    assert (steps, state.epoch, state.batch) == ([0, 0, 0, 1, 1, 1], 2, 0)
    assert state.optimizer.iterations.numpy() == 6
