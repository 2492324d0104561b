"""A script for Horovod's elastic interface whose rank 0 dies once. Its argument is a file that records this.

Every rank computes on the same inputs, so the weights must be those of one process after as many steps.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras

import horovod.tensorflow as hvd_tf
import horovod.tensorflow.keras as hvd

MARK = Path(sys.argv[1])
BATCHES = tf.data.Dataset.from_tensors((np.array([[0], [1], [1]]), np.array([1.0, 2.0, 4.0]))).repeat()


def network(norm, distribute):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(2, 3), keras.layers.Flatten(), norm(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([1]), *layers])
    model.compile(distribute(keras.optimizers.SGD(0.01, momentum=0.9)), "mse", jit_compile=False)
    return model


class Faults(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if (state.epoch, state.batch, hvd.rank()) == (0, 3, 0) and not MARK.exists():
            MARK.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while (state.epoch, state.batch) in [(0, 0), (1, 2)] and hvd.size() < 2:
            time.sleep(0.05)
            state.check_host_updates()


@tf.function
def gathered():
    """It is traced once. The sum's gradient at a rank's rows is that rank plus 1."""
    rows = tf.ones([hvd_tf.rank_op() + 1])
    with tf.GradientTape() as tape:
        tape.watch(rows)
        whole = hvd_tf.allgather(rows)
        total = tf.reduce_sum(whole * tf.constant([1.0, 2.0, 2.0])[: tf.size(whole)])
    return tape.gradient(total, rows)


@hvd.elastic.run
def train(state):
    print(f"rank {hvd.rank()} of {hvd.size()} starts at batch {state.batch} of epoch {state.epoch}", flush=True)
    assert gathered().numpy().tolist() == [hvd.rank() + 1] * (hvd.rank() + 1)
    model.fit(BATCHES, steps_per_epoch=6, epochs=2 - state.epoch, callbacks=callbacks, shuffle=False, verbose=0)


hvd.init()
model = network(hvd.SyncBatchNormalization, hvd.DistributedOptimizer)
state = hvd.elastic.KerasState(model, batch=0, epoch=0)
callbacks = [
    hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
    hvd.elastic.UpdateBatchStateCallback(state),
    hvd.elastic.UpdateEpochStateCallback(state),
    Faults(),
]
train(state)

alone = network(keras.layers.BatchNormalization, lambda optimizer: optimizer)
alone.fit(BATCHES, steps_per_epoch=12, shuffle=False, verbose=0)
for weight, expected in zip(model.get_weights(), alone.get_weights()):
    np.testing.assert_allclose(weight, expected, rtol=1e-3, atol=1e-5)
print(f"rank {hvd.rank()} of {hvd.size()} has the right weights")
