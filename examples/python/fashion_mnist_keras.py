"""Trains a small classifier on Fashion-MNIST with Keras, on any number of ranks.

    sirtaki run -np 2 -- python fashion_mnist_keras.py

Workers that have TF_CONFIG, as those of a TFJob do, need no launcher. The lines marked `Sirtaki:` are all that sets it
apart from a program for one process.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import fashion_mnist_data
import keras
import tensorflow as tf

import sirtaki.keras as hvd


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="(default: 2)")
    parser.add_argument("--steps", type=int, default=sys.maxsize, metavar="N", help="end each epoch after N steps")
    parser.add_argument("--batch-size", type=int, default=128, metavar="N", help="on all ranks together (default: 128)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="(default: Debian's copy, else a download)")
    options = parser.parse_args()
    if options.epochs < 1 or options.steps < 1:
        parser.error("--epochs and --steps must be at least 1")
    return options


def main(options: argparse.Namespace) -> None:
    hvd.init()  # Sirtaki: join the job.
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")  # Sirtaki: take one GPU of this host.
    try:
        images, labels, test_images, test_labels = fashion_mnist_data.load(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"could not load Fashion-MNIST: {error}")
    if not hvd.size() <= options.batch_size <= len(labels):
        sys.exit(f"--batch-size must be from {hvd.size()} to {len(labels)}")

    keras.utils.set_random_seed(hvd.rank())
    inputs = [keras.Input([28, 28]), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    hidden = [keras.layers.Dense(256, "relu"), keras.layers.Dense(128, "relu")]
    model = keras.Sequential([*inputs, *hidden, keras.layers.Dense(fashion_mnist_data.CLASSES)])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, momentum=0.9))  # Sirtaki: average the gradients.
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

    own = slice(hvd.rank(), None, hvd.size())  # Sirtaki: take a part of the data, and of each batch.
    batch_size = len(range(options.batch_size)[own])
    samples = tf.data.Dataset.from_tensor_slices((images[own], labels[own]))
    model.fit(
        samples.shuffle(len(samples)).repeat().batch(batch_size),
        epochs=options.epochs,
        steps_per_epoch=min(options.steps, len(labels) // options.batch_size),
        shuffle=False,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),  # Sirtaki: start from the same weights.
            hvd.callbacks.MetricAverageCallback(),  # Sirtaki: report the metrics of all ranks.
        ],
    )

    correct = (model(test_images[own]).numpy().argmax(1) == test_labels[own]).sum()
    correct = hvd.allreduce(correct, name="correct", op=hvd.Sum)  # Sirtaki: add up the ranks' parts.
    if hvd.rank() == 0:
        print(f"test accuracy: {int(correct) / len(test_labels):.1%}")


if __name__ == "__main__":
    main(parse_options())
