"""Independent collectives in one graph run in the program's order, whichever has its input first."""

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import sirtaki.tensorflow as hvd

COUNT = 3


def lateness(index):
    """Even ranks have their first tensors ready first, and odd ranks their last."""
    return index if hvd.rank() % 2 == 0 else COUNT - 1 - index


def delayed(tensor, index):
    """`tensor`, and then its gradient, after some work that the graph's optimizer cannot remove."""

    def slowly(it):
        return tf.sort(tf.tile(it, [1 + 3000 * lateness(index)]))[:2]

    return tf.custom_gradient(lambda it: (tf.ensure_shape(slowly(it), [2]), slowly))(tensor)


def inputs():
    return [tf.fill([2], 10.0**index * (hvd.rank() + 1)) for index in range(COUNT)]


def sums():
    return [[10.0**index * sum(range(hvd.size() + 1))] * 2 for index in range(COUNT)]


def plain(tensor):
    return hvd.allreduce(tensor, op=hvd.Sum)


def in_call(reduce):
    return tf.function(reduce, autograph=False)


def in_branch(reduce):
    return lambda it: tf.cond(it[0] > 0, lambda: reduce(it), lambda: it)


def in_loop(reduce):
    return lambda it: tf.while_loop(lambda i, _: i < 2, lambda i, total: (i + 1, total + reduce(it) / 2), (0, 0 * it))[
        1
    ]


def results_and_gradients(functions, tensors):
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        results = [function(it) for function, it in zip(functions, tensors)]
    return results, tape.gradient(results, tensors, tensors)


@pytest.mark.parametrize("place", [lambda reduce: reduce, in_call, in_branch, in_loop])
def test_collectives_and_their_gradients_keep_their_order(place):
    def branch(index):
        # TensorFlow does not order a call that uses a variable of its own among other stateful nodes.
        one = tf.Variable(1.0, trainable=False)
        reduce = place(lambda it: plain(it * one))
        return lambda it: delayed(reduce(delayed(it, index)), index)

    branches = [branch(index) for index in range(COUNT)]
    run = tf.function(lambda tensors: results_and_gradients(branches, tensors), autograph=False)
    for _ in range(3):
        assert_array_equal(run(inputs()), [sums(), sums()])


def padded(index):
    def function(tensor):
        tensor = plain(tensor)
        for _ in range(3 * lateness(index)):
            tensor = tf.reverse(tensor, [0])
        return tensor

    return function


def test_gradients_keep_their_order_though_the_ranks_compute_differently(mode):
    run = mode(lambda tensors: results_and_gradients(map(padded, range(COUNT)), tensors))
    assert_array_equal(run(inputs()), [sums(), sums()])


def test_gradients_of_separate_calls_are_paired_rightly_or_are_an_error(monkeypatch):
    monkeypatch.setenv("SIRTAKI_STALL_TIMEOUT", "0.5")
    hvd.shutdown()
    hvd.init()
    tensors = inputs()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(tensors)
        results = [in_call(plain)(it) for it in tensors]
    assert_array_equal(tape.gradient(results, tensors, tensors), sums())
    own = hvd.rank() % 2
    with pytest.raises(tf.errors.OpError, match="gradient 1 of unnamed operation"):
        tape.gradient(results[own], tensors[own], tensors[own])
    monkeypatch.undo()
    hvd.shutdown()
    hvd.init()


def test_the_function_that_a_tape_derives_keeps_its_order():
    @tf.function(autograph=False)
    def forward(tensors):
        return [delayed(padded(index)(it), index) for index, it in enumerate(tensors)]

    tensors = inputs()
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            results = forward(tensors)
        assert_array_equal(tape.gradient(results, tensors, tensors), sums())


@pytest.mark.parametrize("place", [in_call, in_branch, in_loop])
def test_a_gradient_that_would_have_no_order_is_refused(place):
    tensor = inputs()[0]
    with pytest.raises(ValueError, match="move the tape"), tf.GradientTape() as tape:
        tape.watch(tensor)
        tf.function(lambda it: place(plain)(it), autograph=False)(tensor)


def test_the_gradient_of_a_call_in_a_branch_is_refused():
    with pytest.raises(ValueError, match="a plain one"):
        tf.function(lambda it: results_and_gradients([in_branch(in_call(plain))], it), autograph=False)(inputs()[:1])


def test_a_collective_whose_result_is_unused_still_runs():
    @tf.function
    def run(first, second):
        first = plain(first)
        return [first, plain(second)] if hvd.rank() == 0 else [plain(second)]

    assert_array_equal(run(*inputs()[:2])[-1], sums()[1])


def test_a_rank_may_trace_again_or_run_eagerly_by_itself():
    for _ in range(2):
        assert_array_equal((tf.function(plain) if hvd.rank() == 0 else plain)(inputs()[0]), sums()[0])
