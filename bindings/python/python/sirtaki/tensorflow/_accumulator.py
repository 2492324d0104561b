"""Adds up the gradients of several backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from sirtaki import _state
from sirtaki.tensorflow._keras import Gradient, identity


class Accumulator:
    """Its variables are no part of the optimizer's state, since they differ by rank and plain Keras knows none."""

    def __init__(self, passes: int, should_average: bool) -> None:
        if not isinstance(passes, int) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be a whole number from 1, not {passes!r}")
        self._passes, self._should_average = passes, should_average
        # Calls with no variable in common, as for the two networks of a GAN, count their passes apart.
        self._counts: dict[int, tf.Variable] = {}
        self._sums: dict[int, tf.Variable] = {}
        _state.restartable.add(self)

    def fresh(self) -> Accumulator:
        return Accumulator(self._passes, self._should_average)

    def _restart(self) -> None:
        for variable in [*self._counts.values(), *self._sums.values()]:
            variable.assign(tf.zeros_like(variable))

    def add(
        self, gradients: Sequence[Gradient], variables: Sequence[Any], step: Callable[[list[Gradient]], None]
    ) -> None:
        """Takes the gradients of one pass, and after the last of a round calls `step` with those of all."""
        if self._passes == 1:
            return step(list(gradients))
        with tf.init_scope():
            keys = list(map(identity, variables))
            known = [self._counts[key] for key in keys if key in self._counts]
            count = known[0] if known else tf.Variable(0, dtype=tf.int64, trainable=False)
            self._counts.update(dict.fromkeys(keys, count))
            for gradient, variable in zip(gradients, variables):
                # A variable that this trace has made cannot be read yet.
                if gradient is not None and identity(variable) not in self._sums:
                    self._sums[identity(variable)] = tf.Variable(
                        tf.zeros(variable.shape, variable.dtype), trainable=False
                    )
        sums = [self._sums.get(identity(variable)) for variable in variables]
        for total, gradient in zip(sums, gradients):
            if total is not None and gradient is not None:
                total.assign_add(tf.convert_to_tensor(gradient))

        def finish_round() -> None:
            step([None if total is None else self._take(total) for total in sums])

        tf.cond(count.assign_add(1) % self._passes == 0, finish_round, lambda: None)

    def _take(self, total: tf.Variable) -> tf.Tensor:
        value = total.read_value()
        total.assign(tf.zeros_like(value))
        return value / self._passes if self._should_average else value
