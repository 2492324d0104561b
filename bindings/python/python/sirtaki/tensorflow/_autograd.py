"""The collectives and their gradients, by Horovod's rules. All but `alltoall` take a group of dense tensors."""

from __future__ import annotations

import threading
from typing import Callable

import tensorflow as tf
from tensorflow.python.eager import record

from sirtaki import _basics
from sirtaki._operations import Average, Sum
from sirtaki._state import ProcessSet
from sirtaki.tensorflow import _submit
from sirtaki.tensorflow._graph import check_gradient_has_order, current, times, unconverted
from sirtaki.tensorflow._submit import Name, Options, Tensors

_AVERAGE: Options = (Average, 1.0, 1.0, 0)
_eager = threading.local()


def _differentiable(
    tensors: Tensors,
    name: Name,
    run: Callable[[Tensors], Tensors],
    adjoint: Callable[[Tensors, Tensors, Name], Tensors],
) -> Tensors:
    """`run` makes a result for each tensor, and may add more. `adjoint` gets their gradients, those extras, and a name.

    TensorFlow visits independent nodes in an order that depends on the rest of the computation, which may differ by
    rank. So each collective pretends to use a result of the one before, its link, and the gradients go backwards.
    """
    if not tensors:
        return []
    scope = _eager if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    is_taped, links = record.should_record_backprop(tensors), getattr(scope, "sirtaki_links", [])
    if scope is _eager and not is_taped:
        return run(tensors)[:-1]
    # A link must not make a tape record a collective that it has no use for.
    is_linked = is_taped or not record.should_record_backprop(links)
    links = links if is_linked else []

    def forward(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        *outputs, ticket = run(list(inputs[: len(tensors)]))
        results, extras = outputs[: len(tensors)], outputs[len(tensors) :]

        @unconverted
        def backward(*gradients: tf.Tensor | None) -> Tensors:
            check_gradient_has_order()
            pairs = zip(gradients, results)
            filled = [
                tf.zeros_like(result) if it is None else tf.cast(tf.convert_to_tensor(it), result.dtype)
                for it, result in pairs
            ]
            sent_back = adjoint(filled, extras, f"{name}.grad" if isinstance(name, str) and name else ticket)
            return [it if it.dtype.is_floating else None for it in sent_back] + [None] * len(links)

        return [*outputs, tf.zeros([])], backward

    outputs: Tensors = list(tf.custom_gradient(forward)(*tensors, *links))
    if is_linked:
        scope.sirtaki_links = outputs[-1:]
    return outputs[:-1]


def allreduce(tensors: Tensors, name: Name, members: ProcessSet, options: Options) -> Tensors:
    return _differentiable(
        tensors,
        name,
        lambda inputs: _submit.on_copies("allreduce", inputs, name, members, options),
        lambda gradients, _, name: allreduce(gradients, name, members, options),
    )


def broadcast(tensors: Tensors, root_rank: int, name: Name, members: ProcessSet) -> Tensors:
    def adjoint(gradients: Tensors, _: Tensors, name: Name) -> Tensors:
        averages = allreduce(gradients, name, members, _AVERAGE)
        is_root = current(_basics.rank) == root_rank
        return [tf.where(is_root, average, tf.zeros_like(average)) for average in averages]

    return _differentiable(
        tensors, name, lambda it: _submit.on_copies("broadcast", it, name, members, root_rank), adjoint
    )


def allgather(tensors: Tensors, name: Name, members: ProcessSet) -> Tensors:
    def adjoint(gradients: Tensors, rows: Tensors, name: Name) -> Tensors:
        averages = allreduce(gradients, name, members, _AVERAGE)
        own = current(lambda: members.rank() or 0)
        return [it[tf.reduce_sum(counts[:own]) :][: counts[own]] for it, counts in zip(averages, rows)]

    return _differentiable(tensors, name, lambda inputs: _submit.allgather(inputs, name, members), adjoint)[
        : len(tensors)
    ]


def reducescatter(tensors: Tensors, name: Name, members: ProcessSet, options: Options) -> Tensors:
    def adjoint(gradients: Tensors, _: Tensors, name: Name) -> Tensors:
        op, prescale, postscale, _wire = options
        size, wholes = (
            current(lambda: len(members.ranks)) if op == Sum else 1,
            allgather(gradients, name, members),
        )
        return [times(it * (prescale * postscale), size) if it.dtype.is_floating else it for it in wholes]

    return _differentiable(tensors, name, lambda inputs: _submit.reducescatter(inputs, name, members, options), adjoint)


def alltoall(tensor: tf.Tensor, splits: tf.Tensor | None, name: Name, members: ProcessSet) -> Tensors:
    """The result, and the number of its rows that came from each rank."""

    def adjoint(gradients: Tensors, received: Tensors, name: Name) -> Tensors:
        back, _ = alltoall(gradients[0], received[0], name, members)
        # Rows beyond the sum of the splits were not sent.
        return [tf.concat([back, tf.zeros_like(tensor[tf.shape(back)[0] :])], 0)]

    return _differentiable([tensor], name, lambda inputs: _submit.alltoall(inputs[0], splits, name, members), adjoint)
