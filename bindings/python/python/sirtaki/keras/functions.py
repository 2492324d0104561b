"""The collectives of `horovod.keras`, which take tensors, arrays or numbers, and the broadcast of a model's state."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from sirtaki import _basics
from sirtaki._operations import Average
from sirtaki._sets import ProcessSet, global_process_set
from sirtaki.tensorflow import mpi_ops
from sirtaki.tensorflow._reducer import identity
from sirtaki.tensorflow.compression import Compression
from sirtaki.tensorflow.optimizer import Distributed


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
    """Gives `model` and its optimizer the state that they have on `root_rank`, the only rank that need have loaded any.

    `local_variables`, those that the optimizer keeps local, and its state for both stay as they are. So do the states
    of random generators, so that ranks go on drawing different dropout masks.
    """
    if model is None:
        raise RuntimeError(
            "Keras 3 keeps no list of all variables; call broadcast_global_variables(root_rank, model), or pass "
            "callbacks.BroadcastGlobalVariablesCallback(root_rank) to fit()"
        )
    optimizer = getattr(model, "optimizer", None)
    local = {identity(variable): variable for variable in local_variables}
    if isinstance(optimizer, Distributed):
        local.update(optimizer._reducer.local())
    variables = [weight for weight in model.weights if identity(weight) not in local]
    if optimizer is not None:
        if any(_basics.allgather_object(optimizer.built, process_set=process_set)) and not optimizer.built:
            optimizer.build(model.trainable_weights)
        # Keras names an optimizer's state after the weight that it is for.
        prefixes = tuple(f"{it.path.replace('/', '_')}_" for it in model.weights if identity(it) in local)
        variables += [variable for variable in optimizer.variables if not variable.name.startswith(prefixes)]
    mpi_ops.broadcast_(variables, root_rank, process_set=process_set)
