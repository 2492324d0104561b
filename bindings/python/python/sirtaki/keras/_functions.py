"""The collectives of `horovod.keras`, which take tensors, arrays or numbers, and the broadcast of a model's state."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from sirtaki import _basics
from sirtaki._operations import Average
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.tensorflow import _keras, mpi_ops
from sirtaki.tensorflow._keras import keras
from sirtaki.tensorflow._optimizer import optimizers_of, shared_variables
from sirtaki.tensorflow.compression import Compression


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> tf.Tensor:
    """`postscale_factor * op(prescale_factor * value)` over all ranks, by default the average."""
    return mpi_ops.allreduce(value, average, "", "", compression, op, prescale_factor, postscale_factor, name)


def allgather(value: Any, name: str | None = None) -> tf.Tensor:
    """All ranks' values, joined along the first dimension, the only one in which they may differ."""
    return mpi_ops.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    """The value of `root_rank`."""
    return mpi_ops.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> tf.Tensor:
    """This rank's rows of what `allreduce` would give. The first ranks get one more if need be."""
    return mpi_ops.reducescatter(value, op=op, name=name)


def broadcast_global_variables(
    root_rank: int,
    model: keras.Model | None = None,
    local_variables: Iterable[Any] = (),
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives `model` and its optimizers the state that they have on `root_rank`, the only rank that need have loaded any.

    `local_variables`, those that the optimizer keeps local, and its state for both stay as they are. So do the states
    of random generators, so that ranks go on drawing different dropout masks.
    """
    if model is None:
        raise RuntimeError(
            "Keras keeps no list of all variables; call broadcast_global_variables(root_rank, model), or pass "
            "callbacks.BroadcastGlobalVariablesCallback(root_rank) to fit()"
        )
    _keras.require(model, keras.layers.Layer, "expected a model")
    optimizers, weights = optimizers_of(model), _keras.weights_of(model)
    for optimizer in optimizers:
        own = _keras.places_trained_by(optimizer, weights) if _keras.is_built(optimizer) else None
        built = [places for places in _basics.allgather_object(own, process_set=process_set) if places is not None]
        if built:
            _keras.build(optimizer, [weights[place] for place in built[0] if place < len(weights)])
    mpi_ops.broadcast_(shared_variables(model, optimizers, local_variables), root_rank, process_set=process_set)
