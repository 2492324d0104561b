"""Turns this rank's gradients into those of all ranks, for the tape and the optimizer."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from sirtaki import _basics, _state
from sirtaki._operations import Average
from sirtaki._state import ProcessSet, global_process_set
from sirtaki._weights import WeightCheck
from sirtaki.tensorflow._graph import current, run_in_order
from sirtaki.tensorflow._keras import Gradient, identity, keras, require, weights_of
from sirtaki.tensorflow.mpi_ops import grouped_allreduce

_ADVICE = "use BroadcastGlobalVariablesCallback, or call broadcast_variables() no later than after the first step"


def check_groups(num_groups: int, groups: object) -> None:
    """All gradients travel as one group, which holds whichever smaller ones the program asks for."""
    if num_groups:
        warnings.warn("num_groups= is deprecated; use groups=", DeprecationWarning, stacklevel=3)
    if not (groups is None or isinstance(groups, (list, tuple)) or isinstance(groups, int) and groups >= 0):
        raise ValueError(f"groups must be a number from 0, or lists of variables, not {groups!r}")


@dataclass(eq=False)
class Reducer:
    compression: Any
    sparse_as_dense: bool
    op: int
    predivide_factor: float
    process_set: ProcessSet
    scale_local_gradients: bool
    # The variables that each rank trains by itself, by their identity.
    local_variables: dict[int, Any] = field(default_factory=dict, init=False)
    # A layer may have no weights until it is first called.
    local_layers: list[keras.layers.Layer] = field(default_factory=list, init=False)
    # Horovod's programs broadcast after their first step, which is when an optimizer makes its state.
    weight_check: WeightCheck = field(default_factory=lambda: WeightCheck("", 1, _ADVICE), init=False)

    def __post_init__(self) -> None:
        if self.predivide_factor != 1.0 and (self.op != Average or not self.predivide_factor > 0):
            raise ValueError("gradient_predivide_factor must be above 0, and needs op=Average")

    def fresh(self) -> Reducer:
        """One with the same options, and nothing local."""
        return replace(self)

    def add_local_variable(self, variable: Any) -> None:
        self.local_variables[identity(variable)] = variable

    def add_local_layers(self, layers: keras.layers.Layer | Iterable[keras.layers.Layer] | None) -> None:
        for layer in layers if isinstance(layers, Iterable) else [] if layers is None else [layers]:
            require(layer, keras.layers.Layer, "local_layers must be layers")
            self.local_layers.append(layer)

    def local(self) -> dict[int, Any]:
        """All variables that stay local, by their identity."""
        return {**self.local_variables, **{identity(it): it for layer in self.local_layers for it in weights_of(layer)}}

    def is_alone(self) -> bool:
        """Whether this rank has nobody to share its gradients with."""
        _basics.size()
        if self.process_set.included() is None:
            raise ValueError(f"{self.process_set!r} is not registered; pass it to init() or to add_process_set()")
        if _state.is_elastic():
            if self.process_set is not global_process_set:
                raise ValueError(
                    "an elastic job shares TensorFlow's gradients among all ranks, and not in a process set"
                )
            return False
        return not self.process_set.included() or len(self.process_set.ranks) == 1

    def check_weights(self, variables: Sequence[Any]) -> None:
        """Call before each step."""
        local = self.local()
        shared = [variable for variable in variables if identity(variable) not in local]

        def checksums() -> list[tuple[str, int]]:
            return [(getattr(it, "path", it.name), zlib.crc32(it.numpy().tobytes())) for it in shared]

        def check() -> list[tf.Tensor]:
            self.weight_check.before_step(self.process_set, checksums)
            return [tf.constant(True)]

        if not self.is_alone():
            run_in_order(check, [], [tf.TensorSpec([], tf.bool)])

    def reduce(self, gradients: Sequence[Gradient], variables: Sequence[Any]) -> list[Gradient]:
        if self.sparse_as_dense:
            gradients = [tf.convert_to_tensor(it) if isinstance(it, tf.IndexedSlices) else it for it in gradients]
        results, local = list(gradients), self.local()
        if self.is_alone():
            return results
        shared = []
        for index, (gradient, variable) in enumerate(zip(gradients, variables)):
            if gradient is not None and identity(variable) not in local:
                shared.append(index)
            elif gradient is not None and self.scale_local_gradients:
                share = 1 / current(lambda: len(self.process_set.ranks))
                results[index] = tf.math.scalar_mul(tf.cast(share, gradient.dtype), gradient)
        reduced = grouped_allreduce(
            [gradients[index] for index in shared],
            compression=self.compression,
            op=self.op,
            prescale_factor=1 / self.predivide_factor,
            postscale_factor=self.predivide_factor,
            process_set=self.process_set,
            name=_name([it is None for it, variable in zip(gradients, variables) if identity(variable) not in local]),
        )
        for index, gradient in zip(shared, reduced):
            results[index] = gradient
        return results


def _name(is_missing: list[bool]) -> str | None:
    """Ranks that lack different gradients must fail, even if the shapes of the rest happen to agree."""
    if not any(is_missing):
        return None
    return f"gradients, {sum(is_missing)} of them None ({zlib.crc32(bytes(is_missing)):08x})"
