"""DistributedOptimizer.

A copy of a distributed optimizer must never step by itself, since the ranks would drift apart in silence. So its
configuration has a mark in its name, which plain Keras takes for a name like any other. A copy that is made from that
within the process is distributed like the original, and one that comes from a file refuses to step among several ranks.
Within the process the configuration's keys have the mark too, so that it outlasts a change of name.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from sirtaki import _basics, _state
from sirtaki._operations import Adasum, Average, Min
from sirtaki._state import ProcessSet, global_process_set
from sirtaki.tensorflow import _keras
from sirtaki.tensorflow._accumulator import Accumulator
from sirtaki.tensorflow._keras import Gradient, Optimizer, Step, identity, innermost, keras
from sirtaki.tensorflow._reducer import Reducer, check_groups
from sirtaki.tensorflow.compression import Compression
from sirtaki.tensorflow.mpi_ops import allreduce, grouped_allreduce

_MARK = ".sirtaki"


@dataclasses.dataclass(eq=False)
class _Sharing:
    reducer: Reducer
    accumulator: Accumulator
    is_copy: bool = False

    def for_copy(self) -> _Sharing | None:
        """A copy may be for another model, whose local variables are not known."""
        if self.reducer.local_variables or self.reducer.local_layers:
            return None
        return _Sharing(self.reducer.fresh(), self.accumulator.fresh(), is_copy=True)


class _Marked(str):
    """It knows its optimizer for as long as it stays in this process."""

    sharing: _Sharing | None = None

    def __deepcopy__(self, memo: object) -> _Marked:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _knowing(text: str, sharing: _Sharing | None) -> str:
    text = _Marked(text)
    text.sharing = sharing
    return text


def marked(config: dict[str, Any], sharing: _Sharing | None) -> dict[str, Any]:
    name = _knowing(config["name"].removesuffix(_MARK) + _MARK, sharing)
    return {_knowing(key, sharing): value for key, value in {**config, "name": name}.items()}


class Distributed(_keras.Stepping):
    """Goes before the optimizer's own class."""

    # None in a copy that does not know how the original shares its gradients.
    _sharing: _Sharing | None = None
    # Whether a LossScaleOptimizer around this one accumulates and reduces in its place.
    _is_inner = False
    # Whether this process is a worker of parameter servers.
    has_servers = False
    # Keras's own would make a plain one.
    __deepcopy__ = None

    def register_local_var(self, var: Any) -> None:
        """Leaves the gradient of `var` out of the reduction, so that each rank trains its own."""
        self._known_sharing().reducer.add_local_variable(var)

    def _known_sharing(self) -> _Sharing:
        if self._sharing is None:
            raise ValueError(
                "this is a copy of a distributed optimizer, with which each rank would train alone; pass it to "
                "DistributedOptimizer() with the original's options, or load its model with hvd.load_model()"
            )
        return self._sharing

    def get_config(self: Any) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        if innermost(self) is not self:
            return config
        if "name" not in config:
            raise ValueError(
                f"{self.__class__.__name__}.get_config() must include that of super(), whose name marks a copy of a "
                "distributed optimizer as such"
            )
        return marked(config, self._sharing)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        plain: Any = object.__new__(self.__class__)
        vars(plain).update(vars(self), _sharing=None)
        return _as_copy, (plain, _knowing("", self._sharing))

    def _distributed_step(self: Any, gradients: list[Gradient], variables: list[Any], plain_step: Step) -> object:
        if self._is_inner or not gradients or self._sharing is None and not _has_company():
            return plain_step(gradients, variables)
        sharing = self._known_sharing()
        if len(gradients) != len(variables):
            raise ValueError(f"there are {len(gradients)} gradients for {len(variables)} variables")
        # The state must exist after the first pass, to be broadcast, even if that pass takes no step.
        _keras.build(self, variables)
        sharing.accumulator.add(gradients, variables, lambda sums: self._step(sums, variables, plain_step))
        return None

    def _step(self, gradients: list[Gradient], variables: list[Any], plain_step: Step) -> None:
        reducer = self._known_sharing().reducer
        reducer.check_weights(variables)
        local = reducer.local()
        is_adasum = reducer.op == Adasum and not reducer.is_alone()
        if innermost(self) is not self and (local or is_adasum) and not reducer.is_alone():
            gradients = _with_all_overflows(gradients, reducer.process_set)
        if not is_adasum:
            # Keras unscales and clips in its step, so it does that to the gradients of all ranks.
            plain_step(reducer.reduce(gradients, variables), variables)
            return
        shared = [variable for variable in variables if identity(variable) not in local]
        starts = [tf.convert_to_tensor(variable) for variable in shared]
        plain_step(gradients, variables)
        changes = [tf.convert_to_tensor(variable) - start for variable, start in zip(shared, starts)]
        changes = grouped_allreduce(
            changes, compression=reducer.compression, op=Adasum, process_set=reducer.process_set
        )
        for variable, start, change in zip(shared, starts, changes):
            variable.assign(start + change)


def _has_company() -> bool:
    return Distributed.has_servers or _basics.is_initialized() and (_state.is_elastic() or _basics.size() > 1)


def _with_all_overflows(gradients: list[Gradient], members: ProcessSet) -> list[Gradient]:
    """All ranks must skip the same steps, and an overflow in a gradient that is not reduced would stay on one."""
    values = [it.values if isinstance(it, tf.IndexedSlices) else it for it in gradients if it is not None]
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(it)) for it in values])
    factor = tf.where(allreduce(tf.cast(is_finite, tf.int32), op=Min, process_set=members) > 0, 1.0, float("nan"))
    return [it if it is None else tf.math.scalar_mul(tf.cast(factor, it.dtype), it) for it in gradients]


def reducer_of(optimizer: Optimizer | None) -> Reducer | None:
    sharing = optimizer._sharing if isinstance(optimizer, Distributed) else None
    return sharing.reducer if sharing else None


def optimizers_of(model: keras.Model) -> list[Optimizer]:
    """The one that it was compiled with, and the distributed ones among its attributes, such as a GAN has."""
    others = [it for _, it in sorted(vars(model).items()) if isinstance(it, Distributed)]
    return list({id(it): it for it in [getattr(model, "optimizer", None), *others] if it is not None}.values())


def shared_variables(
    model: keras.Model, optimizers: Sequence[Optimizer], local_variables: Iterable[Any] = ()
) -> list[Any]:
    """The variables of all, but for `local_variables`, those that an optimizer keeps local, and the state for them."""
    reducers, weights = filter(None, map(reducer_of, optimizers)), _keras.weights_of(model)
    local = {*map(identity, local_variables), *(key for reducer in reducers for key in reducer.local())}
    own = [weight for weight in weights if identity(weight) in local]
    state = [it for optimizer in optimizers for it in _keras.state_of(optimizer, weights)]
    state = [it for it in state if not any(_keras.is_state_for(it, weight) for weight in own)]
    return [weight for weight in weights if identity(weight) not in local] + state


@functools.cache
def _distributed_class(plain: type) -> type:
    # Keras saves an object under its `__class__`, so a model's file names the plain optimizer and loads anywhere.
    metaclass: Any = type(plain)
    made: type = metaclass(plain.__name__, (Distributed, plain), {"__class__": property(lambda _: plain)})
    return made


def _distribute(optimizer: Optimizer, sharing: _Sharing | None) -> Optimizer:
    """A LossScaleOptimizer skips the inner optimizer on a rank whose gradients overflow, so the outer one reduces."""
    for it in {innermost(optimizer), optimizer}:
        vars(it)["_sharing"] = sharing
        vars(object)["__class__"].__set__(it, _distributed_class(it.__class__))
    if innermost(optimizer) is not optimizer:
        vars(innermost(optimizer))["_is_inner"] = True
    return optimizer


def _as_copy(optimizer: Optimizer, name: str) -> Optimizer:
    original = getattr(name, "sharing", None)
    return _distribute(optimizer, original and original.for_copy())


def _adapt_keras() -> None:
    """Keras does three things without asking the optimizer, and each is wrong for a distributed one."""

    # Only `__new__` sees the keys themselves, since `__init__` has parameters of their names.
    def noting_keys(kind: type, *_: Any, **options: Any) -> Optimizer:
        optimizer: Optimizer = object.__new__(kind)
        vars(optimizer).update(("_marked_key", key) for key in options if isinstance(key, _Marked))
        return optimizer

    def copying(construct: Any) -> Any:
        def is_marked(value: object) -> bool:
            return isinstance(value, str) and value.endswith(_MARK)

        def plain(value: Any) -> Any:
            return value.removesuffix(_MARK) if is_marked(value) else value

        @functools.wraps(construct)
        def construct_copy(self: Optimizer, *arguments: Any, **options: Any) -> None:
            construct(self, *map(plain, arguments), **{key: plain(value) for key, value in options.items()})
            marks = [vars(self).pop("_marked_key", None), *filter(is_marked, [*arguments, *options.values()])]
            if mark := next(filter(None, marks), None):
                _as_copy(self, mark)

        return construct_copy

    # `compile` adds a LossScaleOptimizer for mixed precision.
    def wrapping(construct: Any) -> Any:
        @functools.wraps(construct)
        def construct_distributed(self: Optimizer, *arguments: Any, **options: Any) -> None:
            construct(self, *arguments, **options)
            if isinstance(self.inner_optimizer, Distributed):
                _distribute(self, self.inner_optimizer._sharing)

        return construct_distributed

    # `compile` may turn XLA on, and XLA cannot compile a collective.
    make_train_function = keras.Model.make_train_function

    @functools.wraps(make_train_function)
    def make_without_xla(self: keras.Model, *arguments: Any, **options: Any) -> Any:
        if any(reducer and not reducer.is_alone() for reducer in map(reducer_of, optimizers_of(self))):
            self.jit_compile = False
        return make_train_function(self, *arguments, **options)

    for kind in _keras.OPTIMIZERS:
        kind.__new__, kind.__init__ = staticmethod(noting_keys), copying(kind.__init__)
    for kind in _keras.LOSS_SCALERS:
        kind.__init__ = wrapping(kind.__init__)
    keras.Model.make_train_function = make_without_xla


_adapt_keras()


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Makes `optimizer` step with the gradients of all ranks, and returns it, with its state and its options.

    It steps once in `backward_passes_per_step` calls, with the sum of their gradients, or their average if
    `average_aggregated_gradients`. With `op=Adasum`, each rank takes its own step and the changes to the weights are
    combined instead. `name` and `use_locking` have no effect. The other options are those of `DistributedGradientTape`.
    """
    _keras.require(optimizer, _keras.OPTIMIZERS, "expected an optimizer")
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Keras must run on TensorFlow, not on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )
    if isinstance(optimizer, Distributed) and optimizer._sharing and not optimizer._sharing.is_copy:
        raise ValueError("the optimizer is distributed already")
    if op == Adasum and getattr(innermost(optimizer), "use_ema", False):
        raise ValueError("op=Adasum cannot go with use_ema, which would average the steps that each rank takes alone")
    check_groups(num_groups, groups)
    reducer = Reducer(compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients)
    return _distribute(
        optimizer, _Sharing(reducer, Accumulator(backward_passes_per_step, average_aggregated_gradients))
    )
