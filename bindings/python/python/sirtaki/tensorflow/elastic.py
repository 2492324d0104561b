"""Horovod's elastic interface for TensorFlow, with all of `sirtaki.elastic`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from sirtaki import elastic
from sirtaki.elastic import *
from sirtaki.elastic import ObjectState, _outline
from sirtaki.elastic._handlers import ACCESSORS, Accessors, StateHandler
from sirtaki.elastic._values import CHANGEABLE, Changeable
from sirtaki.tensorflow import _keras, _submit
from sirtaki.tensorflow._graph import refuse_session
from sirtaki.tensorflow._keras import Optimizer, identity, keras
from sirtaki.tensorflow._optimizer import shared_variables
from sirtaki.tensorflow.mpi_ops import broadcast_

__all__ = ["TensorFlowKerasState", "TensorFlowState"]
__all__ += elastic.__all__


class _VariablesHandler(StateHandler):
    """For a list of variables."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def variables(self) -> list[Any]:
        return list(self.value)

    def save(self) -> None:
        # A tensor never changes, and TensorFlow copies a variable's memory when it next writes to it.
        self.saved = [tf.convert_to_tensor(variable) for variable in self.variables()]

    def restore(self) -> None:
        variables = self.variables()
        if len(variables) != len(self.saved):
            raise ValueError(f"the state was saved with {len(self.saved)} variables, and now has {len(variables)}")
        for variable, value in zip(variables, self.saved):
            variable.assign(value)

    def sync(self) -> None:
        broadcast_(self.variables(), 0, "(the state)")


class _KerasHandler(_VariablesHandler):
    """For a model or an optimizer, but for the variables that each rank keeps to itself."""

    def __init__(self, value: Any, state: TensorFlowKerasState) -> None:
        self.state = state
        super().__init__(value)

    def variables(self) -> list[Any]:
        if isinstance(self.value, _keras.OPTIMIZERS):
            return _keras.state_of(self.value, _keras.weights_of(self.state.model))
        return list(self.value.weights)

    def sync(self) -> None:
        variables, model, optimizer = self.variables(), self.state.model, self.state.optimizer
        if self.value is model or self.value is optimizer:
            shared = set(map(identity, shared_variables(model, [optimizer] if optimizer else [])))
            variables = [variable for variable in variables if identity(variable) in shared]
        broadcast_(variables, 0, "(the state)")


class TensorFlowState(ObjectState):
    """An `ObjectState` that also copies a list of variables."""

    def __init__(self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any) -> None:
        refuse_session(session)
        if variables is None:
            raise ValueError("TensorFlow 2 keeps no list of all variables; pass those of the model and the optimizer")
        super().__init__(variables=list(variables), **kwargs)

    def _handler_for(self, value: Any) -> StateHandler | None:
        return _VariablesHandler(value) if value is self.variables else super()._handler_for(value)


class TensorFlowKerasState(ObjectState):
    """An `ObjectState` that also copies a model, which must be built, and an optimizer, by default the model's.

    Further models and built optimizers may be among the keyword arguments. `backend` has no effect.
    """

    def __init__(
        self, model: keras.Model, optimizer: Optimizer | None = None, backend: object = None, **kwargs: Any
    ) -> None:
        _keras.require(model, keras.layers.Layer, "expected a model")
        if optimizer is None:
            optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and model.built:
            _keras.require(optimizer, _keras.OPTIMIZERS, "expected an optimizer")
            _keras.build(optimizer, model.trainable_weights)
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def _handler_for(self, value: Any) -> StateHandler | None:
        if not isinstance(value, (keras.layers.Layer, *_keras.OPTIMIZERS)):
            return super()._handler_for(value)
        if not _keras.is_built(value):
            raise ValueError(
                f"a {type(value).__name__} must be built before it goes into a state, so that it has its variables"
            )
        return _KerasHandler(value, self)


def _store(tensor: tf.Tensor) -> tuple[Any, str]:
    [tensor] = _submit.on_host([_submit.dense(tensor)])
    return tf.experimental.dlpack.to_dlpack(tensor), tensor.dtype.name


_outline.TENSOR_KINDS["tensorflow"] = _outline.TensorKind(
    tf.Tensor, _store, lambda array, dtype: _submit.adopted(array, tf.as_dtype(dtype))
)
CHANGEABLE.update(dict.fromkeys(_keras.VARIABLES, Changeable(tf.convert_to_tensor, lambda it, new: it.assign(new))))
ACCESSORS[tf.random.Generator] = Accessors(lambda it: tf.convert_to_tensor(it.state), lambda it, state: it.reset(state))
