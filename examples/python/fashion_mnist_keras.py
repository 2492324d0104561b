"""Trains a small classifier on Fashion-MNIST with Keras, on any number of ranks.

    sirtaki run -np 2 -- python fashion_mnist_keras.py
    sirtaki run --servers 1 -np 2 -- python fashion_mnist_keras.py --strategy parameter-server

Workers that have TF_CONFIG, as those of a TFJob do, need no launcher. The lines marked `Sirtaki:` are all that sets it
apart from a program for one process.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import fashion_mnist_data
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import sirtaki.keras as hvd
import sirtaki.keras.parameter_server as ps


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="(default: 2)")
    parser.add_argument("--steps", type=int, default=sys.maxsize, metavar="N", help="end each epoch after N steps")
    parser.add_argument("--strategy", choices=["allreduce", "parameter-server"], default="allreduce")
    batch_help = "on all ranks together, or with parameter servers on each worker (default: 128)"
    parser.add_argument("--batch-size", type=int, default=128, metavar="N", help=batch_help)
    parser.add_argument("--data", type=Path, metavar="DIR", help="(default: Debian's copy, else a download)")
    options = parser.parse_args()
    if min(options.epochs, options.steps, options.batch_size) < 1:
        parser.error("--epochs, --steps and --batch-size must be at least 1")
    return options


def load(options: argparse.Namespace) -> Sequence[fashion_mnist_data.Array]:
    try:
        return fashion_mnist_data.load(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"could not load Fashion-MNIST: {error}")


def choose_device(local_rank: int) -> None:
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[local_rank], "GPU")


def make_model() -> keras.Model:
    inputs = [keras.Input([28, 28]), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    hidden = [keras.layers.Dense(256, "relu"), keras.layers.Dense(128, "relu")]
    return keras.Sequential([*inputs, *hidden, keras.layers.Dense(fashion_mnist_data.CLASSES)])


def train_by_allreduce(options: argparse.Namespace) -> None:
    hvd.init()  # Sirtaki: join the job.
    choose_device(hvd.local_rank())  # Sirtaki: take one GPU of this host.
    images, labels, test_images, test_labels = load(options)
    if not hvd.size() <= options.batch_size <= len(labels):
        sys.exit(f"--batch-size must be from {hvd.size()} to {len(labels)}")

    keras.utils.set_random_seed(hvd.rank())
    model = make_model()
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


def train_with_servers(options: argparse.Namespace) -> None:
    choose_device(ps.local_rank())  # Sirtaki: take one GPU of this host.
    images, labels, test_images, test_labels = load(options)
    keras.utils.set_random_seed(0)
    model = make_model()

    # Sirtaki: the servers keep the weights, take the steps and hand out the samples.
    samples = min(len(labels), options.steps * options.batch_size)
    data = ps.Data(samples, options.batch_size, epochs=options.epochs, evaluation_samples=len(test_labels))
    optimizer = ps.DistributedOptimizer(keras.optimizers.Adam(), model, data)
    job = optimizer.job
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

    def evaluate(batch: NDArray[np.int64]) -> dict[str, float]:
        return dict(model.test_on_batch(test_images[batch], test_labels[batch], return_dict=True))

    for count, batch in enumerate(job.batches(evaluate)):  # Sirtaki: this worker's part of all epochs.
        optimizer.learning_rate = 0.002 * (1 - job.progress)
        loss, _ = model.train_on_batch(images[batch], labels[batch])
        if count % 50 == 0:
            print(f"step {job.step}: loss {loss:.3f}", flush=True)
    if job.is_chief:
        print(f"test accuracy: {job.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    options = parse_options()
    (train_by_allreduce if options.strategy == "allreduce" else train_with_servers)(options)
