"""A program as Horovod's users write it. It fits y = 2x + 1, of which each rank knows only one point."""

import tensorflow as tf

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
from horovod.keras.callbacks import MetricAverageCallback
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.keras.callbacks import BroadcastGlobalVariablesCallback

IS_2 = not hasattr(tf.keras, "ops")

hvd.init()
x = tf.constant([[2.0 * hvd.rank() - 1]])
y = 2 * x + 1


def line():
    return tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])


def report(title, model):
    slope, offset = (weight.item() for weight in model.get_weights())
    print(f"{title} on rank {horovod.keras.rank()}: y = {slope:.2f}x + {offset:.2f}")


model, optimizer = line(), tf.optimizers.SGD(0.125 * hvd.size())


@tf.function
def training_step(first_batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    tape = hvd.DistributedGradientTape(tape, compression=Compression.fp16)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    if first_batch:
        hvd.broadcast_variables(model.variables, root_rank=0)
        hvd.broadcast_variables(optimizer.variables() if IS_2 else optimizer.variables, root_rank=0)


for batch in range(20):
    training_step(batch == 0)
report("tape", model)

model = line()
model.compile(
    hvd_keras.DistributedOptimizer(tf.optimizers.SGD(0.125 * hvd.size())),
    "mse",
    **({"experimental_run_tf_function": False} if IS_2 else {}),
)
model.fit(
    tf.data.Dataset.from_tensors((x, y)).repeat(),
    steps_per_epoch=20,
    callbacks=[BroadcastGlobalVariablesCallback(0), MetricAverageCallback()],
    verbose=0,
)
report("fit", model)
