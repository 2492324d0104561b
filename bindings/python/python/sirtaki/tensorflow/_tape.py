"""DistributedGradientTape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from sirtaki._operations import Average
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.tensorflow._graph import unconverted
from sirtaki.tensorflow._keras import Gradient, identity, keras
from sirtaki.tensorflow._reducer import Reducer, check_groups
from sirtaki.tensorflow.compression import Compression


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` gives the gradients of all ranks.

    They travel as one group, whatever `groups` says. `gradient_predivide_factor` divides them before the sum and
    multiplies after it. `scale_local_gradients` divides those of local sources by the number of ranks.
    """

    @unconverted
    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | Sequence[Sequence[Any]] | None = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise ValueError(f"expected a tf.GradientTape, not {type(gradtape).__name__}")
        check_groups(num_groups, groups)
        self._tape = gradtape
        self._reducer = Reducer(
            compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
        )

    def __enter__(self) -> DistributedGradientTape:  # noqa: PYI034
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tape"), name)

    @unconverted
    def register_local_source(self, source: Any) -> None:
        """Leaves the gradient of `source` out of the reduction."""
        self._reducer.add_local_variable(source)

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """`tf.GradientTape.gradient`, over all ranks. `use_generic_names` has no effect.

        If only some ranks use a source, pass `unconnected_gradients="zero"` on all.
        """
        own = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        return tf.nest.pack_sequence_as(own, self._reducer.reduce(tf.nest.flatten(own), tf.nest.flatten(sources)))

    @unconverted
    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[list[tuple[Any, Gradient]], list[tuple[Any, Gradient]]]:
        """The same as pairs of a source and its gradient: those of the local sources, and those of the others."""
        sources, local = tf.nest.flatten(sources), self._reducer.local()
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients)))
        return [it for it in pairs if identity(it[0]) in local], [it for it in pairs if identity(it[0]) not in local]


@unconverted
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: keras.layers.Layer | Iterable[keras.layers.Layer] | None = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """A `DistributedGradientTape` whose local sources are the weights of `local_layers`."""
    options = (compression, sparse_as_dense, op, gradient_predivide_factor, num_groups, groups, process_set)
    tape = DistributedGradientTape(gradtape, device_dense, device_sparse, *options, scale_local_gradients)
    tape._reducer.add_local_layers(local_layers)
    return tape
