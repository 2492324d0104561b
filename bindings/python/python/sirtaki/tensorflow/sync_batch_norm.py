"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from sirtaki import _basics, _state
from sirtaki._operations import Sum
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.tensorflow._keras import BatchNormalization, keras
from sirtaki.tensorflow.mpi_ops import allreduce

__all__ = ["SyncBatchNormalization"]


class SyncBatchNormalization(BatchNormalization):
    """`keras.layers.BatchNormalization` on the ranks' batches together, which may differ in size or be empty.

    `fused` has no effect, and `process_set` is not saved with a model.
    """

    def __init__(self, fused: bool = False, process_set: ProcessSet = global_process_set, **options: Any) -> None:
        super().__init__(**options)
        self.supports_jit = False
        self._process_set = process_set

    def _flat_moments(self, inputs: tf.Tensor, axes: list[int], mask: Any) -> tuple[tf.Tensor, tf.Tensor] | None:
        if not _state.is_elastic() and (_basics.size() == 1 or self._process_set.size() == 1):
            return None
        weights = tf.ones_like(inputs)
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]
        count = tf.reduce_sum(weights, axes, keepdims=True)
        mean = tf.math.divide_no_nan(tf.reduce_sum(inputs * weights, axes, keepdims=True), count)
        deviations = tf.reduce_sum(tf.square(inputs - mean) * weights, axes, keepdims=True)
        # In float32, the squares below would cancel when the mean is large.
        count, mean, deviations = (tf.cast(tf.reshape(it, [-1]), tf.float64) for it in (count, mean, deviations))
        own = tf.stack([count, count * mean, deviations + count * tf.square(mean)])
        count, total, squares = tf.unstack(allreduce(own, op=Sum, process_set=self._process_set))
        mean = tf.math.divide_no_nan(total, count)
        variance = tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


keras.saving.register_keras_serializable("sirtaki")(SyncBatchNormalization)
