"""Runs Python from TensorFlow's graphs, in the same order on every rank.

A collective holds its thread until all ranks have joined it, and TensorFlow runs independent nodes in any order. So
no two collectives may be independent. Each writes to one variable before and after it runs, and `tf.function` keeps
the writes to a variable in the program's order, also across calls, branches and loops. Only the function that a tape
derives from a `tf.function` has no such rule; there, each collective is tied to the one before it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, TypeVar, cast

import tensorflow as tf
from tensorflow.python.framework import ops

from sirtaki import _state
from sirtaki.errors import CollectiveError
from sirtaki.tensorflow._errors import for_tensorflow

HOST = "/device:CPU:0"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which is slow and which none of ours needs."""
    return cast("_Function", tf.autograph.experimental.do_not_convert(function))


def refuse_session(session: object) -> None:
    if session is not None:
        raise ValueError("session must be None, since Sirtaki does not run in the sessions of TensorFlow 1")


@functools.cache
def _turn_variable() -> tf.Tensor:
    # Made late, since a program cannot choose its devices afterwards. Only a first trace may make a `tf.Variable`.
    with tf.init_scope(), tf.device(HOST):
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name="sirtaki_turn")


def _turn(graph: tf.Graph) -> tf.Tensor:
    """The variable as `graph` sees it. The gradient of a branch or loop can capture only from the graph around it."""
    return graph.capture(_turn(graph.outer_graph) if _is_control_flow_gradient(graph) else _turn_variable())


def _is_control_flow_gradient(graph: tf.Graph) -> bool:
    return hasattr(graph, "_forward_graph")


def _is_ordered(graph: tf.Graph) -> bool:
    return graph.experimental_acd_manager is not None


def run_in_order(
    function: Callable[..., list[tf.Tensor]], inputs: Sequence[tf.Tensor], outputs: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Calls `function` with `inputs` in host memory: at once, or each time that the graph being traced runs."""
    if tf.executing_eagerly():
        try:
            with tf.device(HOST):
                return function(*inputs)
        except (CollectiveError, ValueError) as error:
            raise for_tensorflow(error) from None
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        raise ValueError("Sirtaki runs eagerly or in a tf.function, and not in the sessions of TensorFlow 1")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile a collective; pass jit_compile=False to model.compile() or to tf.function(), or "
            "compile only an inner function that has no collective"
        )

    turn = _turn(graph)

    def take_turn(after: Sequence[Any]) -> tf.Operation:
        with tf.control_dependencies(after):
            return tf.raw_ops.AssignVariableOp(resource=turn, value=False)

    with tf.device(HOST):
        with tf.control_dependencies([take_turn(graph.control_outputs[-1:])]):
            results = tf.py_function(function, inputs, [spec.dtype for spec in outputs], name="Sirtaki")
        done = take_turn(results)
    if not _is_ordered(graph):
        # This also makes whatever follows a call of the function wait for the collective.
        graph.control_outputs.append(done)
    for result, spec in zip(results, outputs):
        result.set_shape(spec.shape)
    return list(results)


def when_run(question: Callable[[], int], name: str | None = None) -> tf.Tensor:
    """The answer at the time that the graph runs."""
    [answer] = run_in_order(lambda: [tf.constant(question(), tf.int32)], [], [tf.TensorSpec([], tf.int32)])
    return tf.identity(answer, name)


def current(question: Callable[[], int]) -> Any:
    """A size or a rank. The graphs of an elastic job outlive its generations, so they get it as a tensor."""
    return when_run(question) if _state.is_elastic() and not tf.executing_eagerly() else question()


def times(tensor: tf.Tensor, factor: Any) -> tf.Tensor:
    """`factor` is a number, or a tensor of any type."""
    return tensor * (tf.cast(factor, tensor.dtype) if tf.is_tensor(factor) else factor)


def check_gradient_has_order() -> None:
    """Refuses the two places where the gradient of a collective cannot be tied to the others."""
    if tf.executing_eagerly():
        return
    # The gradient of a call has the called function as its `outer_graph`, so only the stack shows who asks for it.
    graphs = list(dict.fromkeys(ops._default_graph_stack.stack))
    for outer, inner in zip(graphs, graphs[1:]):
        if outer.building_function and outer.name.startswith("__backward") and not _is_ordered(outer):
            raise ValueError(
                "a tape outside a tf.function cannot differentiate a collective in a call, branch or loop inside it, "
                "since ranks might run the gradients in different orders; move the tape into that tf.function"
            )
        if _is_control_flow_gradient(outer) and not _is_control_flow_gradient(inner):
            raise ValueError(
                "a collective in a tf.function that a branch or loop calls cannot be differentiated; make the inner "
                "function a plain one"
            )
