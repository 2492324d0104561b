"""Parameter-server training for Keras 3 on TensorFlow.

    import sirtaki.keras.parameter_server as ps

    optimizer = ps.DistributedOptimizer(keras.optimizers.Adam(), model)
    model.compile(optimizer, loss)
    model.fit(samples)
    optimizer.job.finish()

`sirtaki run --servers 1 -np 2 -- python train.py` starts it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import SGD, Adagrad, Adam, AdamW, Optimizer
from numpy.typing import NDArray

from sirtaki._job import Data, Job, Named, Rule, local_rank
from sirtaki.tensorflow._graph import HOST, run_in_order, unconverted
from sirtaki.tensorflow._optimizer import Distributed, marked

__all__ = ["Data", "DistributedOptimizer", "Job", "local_rank"]

_Samples = NDArray[np.int64]


def DistributedOptimizer(optimizer: Optimizer, model: keras.Model, data: Data | None = None) -> Optimizer:
    """Joins a parameter-server job, whose servers take the steps of an SGD, Adagrad, Adam or AdamW, and returns it.

    The first worker's `model`, which must be built, gives the initial weights, and every worker's then has the
    servers'. Changes to floating-point weights that are not trainable are averaged over the workers. `iterations`, and
    so a schedule, follows the servers' steps. The optimizer gets the attribute `job`; with `data`, the servers hand out
    the samples in `job.batches()`.
    """
    _check(optimizer, model, data)
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(model.trainable_weights)
    optimizer.job = _Job(optimizer, model, data)
    vars(object)["__class__"].__set__(optimizer, _distributed_class(optimizer.__class__))
    Distributed.has_servers = True
    # XLA cannot compile a push, and `compile` would turn it on if there is a GPU.
    model.supports_jit = model.jit_compile = False
    return optimizer


def _check(optimizer: Optimizer, model: keras.Model, data: Data | None) -> None:
    if keras.__version__.startswith("2."):
        raise ValueError(f"parameter servers need Keras 3, and this is {keras.__version__}")
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Keras must run on TensorFlow, not on {keras.backend.backend()}")
    if isinstance(optimizer, _Distributed):
        raise ValueError("the optimizer is distributed already")
    if optimizer.__class__ not in (SGD, Adagrad, Adam, AdamW):
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise ValueError(f"the servers have the SGD, Adagrad, Adam and AdamW of Keras 3, not {kind}")
    if not isinstance(model, keras.Layer) or not model.built or not model.trainable_weights:
        raise ValueError("model must be a built Keras model with trainable weights; give it a keras.Input, or call it")
    if int(optimizer.iterations):
        raise ValueError("the optimizer has taken steps, and the servers cannot take over its state; make a new one")
    has_state = isinstance(optimizer, Adagrad) or bool(getattr(optimizer, "momentum", 0))
    lacking = {
        "amsgrad": getattr(optimizer, "amsgrad", False),
        "use_ema": optimizer.use_ema,
        "weight_decay with momentum or Adagrad": optimizer.weight_decay and has_state,
        "gradient_accumulation_steps in the batches of a Data": optimizer.gradient_accumulation_steps and data,
    }
    for it in model.trainable_weights:
        lacking[f"the constraint on {it.path}"] = it.constraint is not None
        lacking[f"overwrite_with_gradient, which {it.path} has"] = it.overwrite_with_gradient
    for feature, is_wanted in lacking.items():
        if is_wanted:
            raise ValueError(f"the servers cannot apply {feature}")


class _Distributed(Optimizer):
    """Goes before the optimizer's own class, which still unscales, accumulates and clips the gradients."""

    job: _Job

    def get_config(self) -> dict[str, Any]:
        return marked(super().get_config(), None)

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """The servers do."""

    @unconverted
    def _backend_update_step(self, grads: Sequence[Any], variables: Sequence[Any], learning_rate: Any) -> None:
        self.job._step(grads, variables, learning_rate)


@functools.cache
def _distributed_class(plain: type) -> type:
    # Keras saves an object under its `__class__`, so a model's file names the plain optimizer and loads anywhere.
    return type(plain.__name__, (_Distributed, plain), {"__class__": property(lambda _: plain)})


def _as_f32(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float32)


class _Job(Job[_Samples]):
    """Group 0 has weight decay, and group 1 has what is excluded from it."""

    def __init__(self, optimizer: Optimizer, model: keras.Model, data: Data | None) -> None:
        self._optimizer, self._passes = optimizer, optimizer.gradient_accumulation_steps or 1
        # No difference from an infinity can be averaged, so masks of them stay local.
        floats = [it for it in model.non_trainable_weights if keras.backend.is_float_dtype(it.dtype)]
        followed = [it for it in floats if np.isfinite(_as_f32(it)).all()]
        # A layer's name depends on how many others the process has made, and so cannot be part of a variable's.
        names = [f"weight {i} ({it.name})" for i, it in enumerate([*model.trainable_weights, *followed])]
        self._variables = dict(zip(names, [*model.trainable_weights, *followed]))
        self._followed = names[len(model.trainable_weights) :]
        self._names = {optimizer._var_key(it): name for name, it in self._variables.items()}
        self._hosts = {name: np.array(_as_f32(it), order="C") for name, it in self._variables.items()}
        groups = [0 if optimizer._use_weight_decay(it) else 1 for it in model.trainable_weights]
        super().__init__(groups + [2] * len(followed), [], data)

    def _step(self, gradients: Sequence[Any], variables: Sequence[Any], learning_rate: Any) -> None:
        names = [self._names[self._optimizer._var_key(it)] for it in variables]
        rate, gradients = _as_f32(learning_rate), [_as_f32(it) for it in gradients]
        if getattr(self._optimizer, "momentum", 0):
            gradients = [rate * it for it in gradients]

        def push(rate: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
            dense = [(name, tf.experimental.dlpack.to_dlpack(it)) for name, it in zip(names, tensors)]
            for name, tensor in zip(self._followed, tensors[len(names) :]):
                # A narrow type has rounded what was fetched, which is no change of the model's.
                fetched = self._hosts[name].astype(tf.as_dtype(self._variables[name].dtype).as_numpy_dtype)
                if (change := np.array(fetched.astype(np.float32) - tensor.numpy())).any():
                    dense.append((name, change.__dlpack__()))
            return [tf.constant(self._push(self._rules_at(float(rate)), dense, []), tf.int64), *self._copies()]

        with tf.device(HOST):
            inputs = [rate, *gradients, *(_as_f32(self._variables[name]) for name in self._followed)]
            inputs = [tf.identity(it) for it in inputs]
        outputs = [tf.TensorSpec([], tf.int64), *(tf.TensorSpec(it.shape) for it in self._hosts.values())]
        step, *weights = run_in_order(push, inputs, outputs)
        # Keras adds one.
        self._assign(weights, step * self._passes - 1)

    def _copies(self) -> list[tf.Tensor]:
        """TensorFlow may adopt an array's memory, which the next fetch would change under it."""
        return [tf.convert_to_tensor(it.copy()) for it in self._hosts.values()]

    def _assign(self, weights: Sequence[tf.Tensor], iterations: Any) -> None:
        counter = self._optimizer._iterations
        for variable, value in [*zip(self._variables.values(), weights), (counter, iterations)]:
            variable.assign(tf.cast(value, variable.dtype))

    def _rules_at(self, rate: float) -> list[Rule]:
        """The servers have PyTorch's arithmetic, and these settings make that Keras's."""
        it = self._optimizer

        def rule(decay: float) -> Rule:
            if isinstance(it, Adam):
                # Keras adds epsilon before it corrects the bias of the square's mean, and PyTorch after.
                epsilon = it.epsilon / math.sqrt(1 - it.beta_2 ** (self.step + 1))
                return "AdamW", [rate, decay, it.beta_1, it.beta_2, epsilon]
            if isinstance(it, Adagrad):
                # Keras adds epsilon under the root.
                return "Adagrad", [rate, 0, 0, it.initial_accumulator_value + it.epsilon, 0]
            if it.momentum:
                # Keras's momentum is of steps, and not of gradients, so those come multiplied by the rate.
                return "SGD", [1, 0, it.momentum, 0, it.nesterov]
            return "SGD", [rate, decay, 0, 0, False]

        return [rule(it.weight_decay or 0), rule(0)]

    def _rules(self) -> list[Rule]:
        return self._rules_at(float(self._optimizer.learning_rate))

    def _weights(self) -> Named:
        return [(name, it.__dlpack__()) for name, it in self._hosts.items()]

    def _adopt(self) -> None:
        accumulated = int(self._optimizer._iterations) % self._passes
        self._assign(self._copies(), self.step * self._passes + accumulated)

    def _samples(self, numbers: Sequence[int]) -> _Samples:
        return np.array(numbers, np.int64)
