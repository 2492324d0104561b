"""All that differs between Keras 3 and Keras 2, whose `legacy` optimizers differ again. `tf.keras` says which it is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable

import tensorflow as tf

from sirtaki import _state
from sirtaki.tensorflow._graph import unconverted

IS_3 = hasattr(tf.keras, "ops")
if TYPE_CHECKING or IS_3:
    import keras as keras  # noqa: PLC0414
    from keras.optimizers import Optimizer as Optimizer  # noqa: PLC0414
else:
    keras, Optimizer = tf.keras, tf.keras.optimizers.Optimizer

OPTIMIZERS = (Optimizer,) if IS_3 else (Optimizer, keras.optimizers.legacy.Optimizer)
VARIABLES = (tf.Variable, keras.Variable) if IS_3 else (tf.Variable,)
LOSS_SCALERS = (
    [keras.optimizers.LossScaleOptimizer] if IS_3 else keras.mixed_precision.LossScaleOptimizer.__subclasses__()
)

# A tensor, IndexedSlices, or None.
Gradient = Any
Step = Callable[[list[Gradient], list[Any]], object]


def require(value: object, kinds: Any, expected: str) -> None:
    if isinstance(value, kinds):
        return
    problem = f"{expected} of tf.keras, which is Keras {3 if IS_3 else 2}, not {type(value).__module__}.{type(value).__name__}"
    packages = {it.__module__.partition(".")[0] for it in type(value).__mro__}
    if packages & {"keras", "tf_keras"} - {Optimizer.__module__.partition(".")[0]}:
        problem += f"; start the program with TF_USE_LEGACY_KERAS={int(IS_3)}"
    raise ValueError(problem)


class Stepping:
    """Goes before an optimizer's own class, and leads each of its steps to `_distributed_step`."""

    def _distributed_step(self: Any, gradients: list[Gradient], variables: list[Any], plain_step: Step) -> object:
        raise NotImplementedError

    if IS_3:

        @unconverted
        def apply(self: Any, grads: Sequence[Gradient], trainable_variables: Sequence[Any] | None = None) -> None:
            plain: Any = super()
            if trainable_variables is None and not self.built:
                plain.apply(grads)
            else:
                variables = self._trainable_variables if trainable_variables is None else trainable_variables
                self._distributed_step(list(grads), list(variables), plain.apply)

    else:

        @unconverted
        def apply_gradients(self: Any, grads_and_vars: Any, *arguments: Any, **options: Any) -> object:
            plain: Any = super()
            pairs = list(grads_and_vars)

            def plain_step(gradients: list[Gradient], variables: list[Any]) -> object:
                return plain.apply_gradients(list(zip(gradients, variables)), *arguments, **options)

            result = self._distributed_step([it for it, _ in pairs], [it for _, it in pairs], plain_step)
            return self.iterations if result is None else result


def identity(variable: Any) -> int:
    """The same for a variable of Keras and the one of TensorFlow inside it."""
    return id(variable.value if IS_3 and isinstance(variable, keras.Variable) else variable)


def weights_of(layer: Any) -> list[Any]:
    try:
        return list(layer.weights)
    except ValueError:
        # Keras 2 refuses some models that are not built, though not all.
        if layer.built:
            raise
        return []


def innermost(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Optimizer) -> bool:
    return not isinstance(optimizer, Optimizer)


def is_built(value: Any) -> bool:
    """Whether a layer or an optimizer has its variables."""
    if IS_3 or not isinstance(value, OPTIMIZERS):
        return bool(value.built)
    inner = innermost(value)
    return bool(
        getattr(inner, "_built", False) or _is_legacy(inner) and (inner.get_slot_names() or inner.iterations > 0)
    )


def build(optimizer: Optimizer, variables: Sequence[Any]) -> None:
    """Gives an optimizer its state, if it has none."""
    if IS_3:
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
            optimizer.built = True
        return
    inner = innermost(optimizer)
    with tf.init_scope():
        (inner._create_all_weights if _is_legacy(inner) else inner.build)(variables)
    inner._built = True


def places_trained_by(optimizer: Optimizer, weights: Sequence[Any]) -> list[int]:
    """Which of `weights` a built optimizer has state for, in its own order."""
    inner = innermost(optimizer)
    keys = map(id, inner._trainable_variables) if IS_3 else inner._slots if _is_legacy(inner) else inner._index_dict
    places = {id(weight) if IS_3 else weight._unique_id: place for place, weight in enumerate(weights)}
    return [places[key] for key in keys if key in places]


def state_of(optimizer: Optimizer, weights: Sequence[Any]) -> list[Any]:
    """With the learning rate and the loss scale. The state for `weights` is in the same order on all ranks."""
    if IS_3:
        return list(optimizer.variables)
    inner, slots = innermost(optimizer), []
    if _is_legacy(inner):
        # A checkpoint makes them in another order than training does.
        keys = [*(weight._unique_id for weight in weights), *inner._slots]
        slots = [inner._slots[key][name] for key in keys for name in sorted(inner._slots.get(key, ()))]
    scale = optimizer._loss_scale if getattr(optimizer, "dynamic", False) else None
    others = [getattr(optimizer, "learning_rate", None), *([scale.current_loss_scale, scale.counter] if scale else [])]
    # Asking for it makes a legacy optimizer's counter.
    state = [
        optimizer.iterations,
        *slots,
        *optimizer.variables(),
        *(it for it in others if isinstance(it, tf.Variable)),
    ]
    return list({id(it): it for it in state}.values())


def is_state_for(variable: Any, weight: Any) -> bool:
    """Keras names an optimizer's state after the weight that it is for."""
    if IS_3:
        return bool(variable.name.startswith(f"{weight.path.replace('/', '_')}_"))
    return f"/{weight._shared_name}/" in f"/{variable.name}".replace(":", "/")


def momenta_with_rate(optimizer: Optimizer) -> list[Any]:
    """SGD and RMSprop gather steps, which have the learning rate in them. The other optimizers gather gradients."""
    inner = innermost(optimizer)
    family = keras.optimizers.legacy if _is_legacy(inner) else keras.optimizers
    if not isinstance(inner, (family.SGD, family.RMSprop)) or not inner.momentum:
        return []
    if _is_legacy(inner):
        return [slots["momentum"] for slots in inner._slots.values()]
    return list(getattr(inner, "momentums" if isinstance(inner, family.SGD) else "_momentums", []))


def _let_fit_have_no_epochs() -> None:
    """An elastic script takes the epochs that are done off `epochs`, and may be called again after the last one."""
    fit, signature = keras.Model.fit, inspect.signature(keras.Model.fit)

    @functools.wraps(fit)
    def fit_perhaps_nothing(*arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        if _state.has_trained and call.arguments.get("epochs") == 0:
            call.arguments.update(epochs=1, initial_epoch=1)
        return fit(*call.args, **call.kwargs)

    keras.Model.fit = fit_perhaps_nothing


if not IS_3:
    _let_fit_have_no_epochs()


class BatchNormalization(keras.layers.BatchNormalization):
    """Lets a subclass find the batch's mean and variance."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, **({} if IS_3 else {"fused": False}))

    def _flat_moments(self, inputs: tf.Tensor, axes: list[int], mask: Any) -> Sequence[tf.Tensor] | None:
        """None leaves it to Keras."""
        raise NotImplementedError

    @unconverted
    def _moments(self, inputs: tf.Tensor, *arguments: Any, mask: Any = None, **options: Any) -> Any:
        if IS_3:
            [mask] = arguments or [mask]
            return self._flat_moments(inputs, self._reduction_axes, mask) or super()._moments(inputs, mask)
        moments = self._flat_moments(inputs, arguments[0], mask)
        if moments is None:
            return super()._moments(inputs, *arguments, mask=mask, **options)
        shape = self.moving_mean.shape
        return [tf.reshape(it, shape) for it in moments]
