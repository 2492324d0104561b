"""The distributed optimizer under the signatures of `horovod.keras`, and models that are loaded with one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sirtaki._operations import Average
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.tensorflow import _optimizer
from sirtaki.tensorflow._keras import Optimizer, keras
from sirtaki.tensorflow.compression import Compression


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """`sirtaki.tensorflow.DistributedOptimizer`, with the arguments in the order that Horovod has for Keras."""
    return _optimizer.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


def PartialDistributedOptimizer(
    optimizer: Optimizer,
    *arguments: Any,
    local_layers: keras.layers.Layer | Iterable[keras.layers.Layer] | None = None,
    **options: Any,
) -> Optimizer:
    """A `DistributedOptimizer` with which each rank trains its own weights of `local_layers`."""
    optimizer = DistributedOptimizer(optimizer, *arguments, **options)
    optimizer._sharing.reducer.add_local_layers(local_layers)
    return optimizer


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a model and distributes its optimizer, if it has one. `legacy_opts` has no effect.

    A file does not hold the `options` of `DistributedOptimizer`, so give them again.
    """
    objects = {**{it.__name__: it for it in custom_optimizers or []}, **(custom_objects or {})}
    model = keras.saving.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression, **options)
    return model
