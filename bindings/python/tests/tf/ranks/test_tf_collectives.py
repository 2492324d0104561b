"""The collectives' results, shapes and gradients, eagerly and in graphs."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import sirtaki.tensorflow as hvd

DTYPES = [tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64]


def data(rank, rows=5):
    return np.random.default_rng(rank).integers(1, 6, (rows, 2)).astype(np.float32)


def own(rows=5):
    return tf.constant(data(hvd.rank(), rows))


def everyone():
    return np.stack([data(rank) for rank in range(hvd.size())])


def share(whole):
    return np.array_split(whole, hvd.size())[hvd.rank()]


def gradient(mode, function, tensor, weights):
    """That of `sum(function(tensor) * weights)`."""

    @mode
    def run(tensor):
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            loss = tf.reduce_sum(function(tensor) * weights)
        return tape.gradient(loss, tensor)

    return run(tensor)


def test_each_op_reduces_and_leaves_the_input_alone(mode):
    ops = {hvd.Average: np.mean, hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}
    tensor = own()
    results = mode(lambda it: [hvd.allreduce(it, op=op) for op in ops])(tensor)
    for result, reduce in zip(results, ops.values()):
        assert_allclose(result, reduce(everyone(), 0), rtol=1e-6)
    assert_array_equal(tensor, data(hvd.rank()))


def test_constants_and_variables_of_a_graph_stay_as_they_are():
    variable = tf.Variable(own())
    run = tf.function(lambda: hvd.grouped_allreduce([own(), variable, variable], op=hvd.Sum))
    for result in run() + run():
        assert_array_equal(result, everyone().sum(0))
    assert_array_equal(variable, own())


def test_every_dtype_keeps_its_type_and_can_be_computed_with(mode):
    @mode
    def run(tensors):
        sums, shares = hvd.grouped_allreduce(tensors, op=hvd.Sum), hvd.grouped_reducescatter(tensors, op=hvd.Sum)
        return [[it + it for it in group] for group in (sums, shares, hvd.grouped_allgather(tensors))]

    total = everyone().sum(0)
    expected = [total, share(total), np.concatenate(everyone())]
    for group, values in zip(run([tf.cast(own(), dtype) for dtype in DTYPES]), expected):
        assert [it.dtype for it in group] == DTYPES
        for result in group:
            assert_array_equal(tf.cast(result, tf.float32), 2 * values)


def test_bools_scalars_and_empty_tensors(mode):
    @mode
    def run():
        flags = hvd.allgather([hvd.rank() == 1]), hvd.broadcast(hvd.rank() == 1, 1)
        return *flags, hvd.allreduce(hvd.rank(), op=hvd.Max), hvd.allreduce(own(0)), hvd.allgather(own(0))

    flags, flag, last, *empties = run()
    assert flags.numpy().tolist() == [rank == 1 for rank in range(hvd.size())]
    assert flag and last == hvd.size() - 1
    assert [it.shape for it in empties] == [(0, 2)] * 2
    assert hvd.grouped_allreduce([]) == []


def test_bools_stay_bools_wherever_their_results_lie():
    gathered = [hvd.allgather([True] * rows) for rows in range(1, 40)]
    assert {it.dtype for it in gathered} == {tf.bool}
    assert hvd.allreduce([True, hvd.rank() == 0, False], op=hvd.Max).numpy().tobytes() == bytes([1, 1, 0])
    assert hvd.allreduce([True, hvd.rank() == 0, False], op=hvd.Min).numpy().tobytes() == bytes([1, 0, 0])


def test_scale_factors_and_compression(mode):
    class Halves(hvd.Compression.fp16):
        pass

    compressions = [hvd.Compression.none, hvd.Compression.fp16, Halves, hvd.Compression.bf16]
    options = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 4.0}
    # Only float32 has room for the added part.
    run = mode(lambda it: [hvd.allreduce(it + 2**-13, compression=each, **options) for each in compressions])
    exact, *rounded = run(own())
    assert_array_equal(exact, 2 * (everyone() + 2**-13).sum(0))
    for result in rounded:
        assert result.dtype == tf.float32
        assert_array_equal(result, 2 * everyone().sum(0))


def test_adasum_adds_orthogonal_tensors(mode):
    result = mode(lambda it: hvd.allreduce(it, op=hvd.Adasum))(tf.one_hot(hvd.rank(), hvd.size()))
    assert_allclose(result, np.ones(hvd.size()))


def test_slices_stay_slices(mode):
    slices = tf.IndexedSlices(own(hvd.rank() + 1), tf.range(hvd.rank() + 1), tf.constant([9, 2]))
    sparse, dense = mode(lambda *it: hvd.grouped_allreduce(it, prescale_factor=3.0))(slices, own())
    parts = [np.pad(data(rank, rank + 1), [(0, 8 - rank), (0, 0)]) for rank in range(hvd.size())]
    assert isinstance(sparse, tf.IndexedSlices)
    assert_allclose(tf.convert_to_tensor(sparse), 3 * np.mean(parts, 0), rtol=1e-6)
    assert_allclose(dense, 3 * everyone().mean(0), rtol=1e-6)
    with pytest.raises(NotImplementedError, match="IndexedSlices"):
        hvd.allreduce(slices, op=hvd.Max)


def test_allgather_takes_any_number_of_rows(mode):
    expected = np.concatenate([data(rank, 1000 * rank) for rank in range(hvd.size())])
    assert_array_equal(mode(hvd.allgather)(own(1000 * hvd.rank())) + 1, expected + 1)


def test_broadcast_of_tensors_and_variables(mode):
    variables = [tf.Variable(own()), tf.Variable(hvd.rank())]
    assert_array_equal(mode(hvd.broadcast)(own(), 1), data(1))
    mode(lambda: hvd.broadcast_(variables[:1], 1))()
    mode(lambda: hvd.broadcast_variables(variables[1:], root_rank=1))()
    assert_array_equal(variables[0], data(1))
    assert variables[1] == 1


def test_alltoall(mode):
    rank, size = hvd.rank(), hvd.size()
    run = mode(lambda even, rows, splits: (hvd.alltoall(even), hvd.alltoall(rows, splits)))
    even, (rows, counts) = run(own(size), own(size * rank), tf.fill([size], rank))
    assert_array_equal(even, [data(other, size)[rank] for other in range(size)])
    assert_array_equal(rows, np.concatenate([np.split(data(it, size * it), size)[rank] for it in range(size)]))
    assert counts.dtype == tf.int32 and counts.numpy().tolist() == list(range(size))


def test_reducescatter(mode):
    result = mode(lambda it: hvd.reducescatter(it, prescale_factor=2.0, postscale_factor=3.0))(own())
    assert_allclose(result, 6 * share(everyone().mean(0)), rtol=1e-6)


@pytest.mark.parametrize("rows", [5, None])
def test_graphs_know_the_shapes(rows):
    @tf.function
    def run(it):
        received = hvd.alltoall(it, [1] * hvd.size())
        return hvd.allreduce(it), hvd.broadcast(it, 0), hvd.allgather(it), hvd.reducescatter(it), *received

    shapes = [it.shape.as_list() for it in run.get_concrete_function(tf.TensorSpec([rows, 2])).outputs]
    assert shapes == [[rows, 2], [rows, 2], [None, 2], [rows and len(share(data(0))), 2], [None, 2], [hvd.size()]]


def test_graphs_take_unknown_shapes():
    run = tf.function(lambda it: hvd.reducescatter(hvd.allgather(it)), input_signature=[tf.TensorSpec(None)])
    assert_allclose(run(own()), own(), rtol=1e-6)


def test_process_sets(mode, all_but_first):
    run = mode(lambda it: hvd.allreduce(hvd.broadcast(it, 1, process_set=all_but_first), process_set=all_but_first))
    if hvd.rank() > 0:
        assert_array_equal(run(own()), data(1))
        assert_array_equal(hvd.allgather(own(), process_set=all_but_first), np.concatenate(everyone()[1:]))
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="process set"):
            run(own())


def test_questions_about_the_job(mode, all_but_first):
    @mode
    def run():
        of_set = hvd.size_op(all_but_first.process_set_id), hvd.process_set_included_op(all_but_first.process_set_id)
        return hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op(), *of_set

    assert_array_equal(run(), [hvd.rank(), hvd.size(), hvd.rank(), hvd.size(), hvd.size() - 1, hvd.rank() > 0])


def test_a_rank_that_has_joined_adds_nothing(mode):
    if hvd.rank() == 1:
        assert_array_equal(mode(lambda it: hvd.allreduce(it, op=hvd.Sum))(own()), own())
    assert mode(hvd.join)() == 1


def test_objects():
    assert hvd.broadcast_object({"rank": hvd.rank()}, 1) == {"rank": 1}
    assert hvd.broadcast_object_fn(root_rank=1)(hvd.rank()) == 1
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))


def test_gradient_of_allreduce(mode):
    result = gradient(mode, lambda it: hvd.allreduce(it, op=hvd.Sum, prescale_factor=2.0, name="x"), own(), own())
    assert_array_equal(result, 2 * everyone().sum(0))


def test_gradient_of_a_group_with_unused_and_integer_members(mode):
    result = gradient(mode, lambda it: hvd.grouped_allreduce([2 * it, it, tf.shape(it)], op=hvd.Sum)[1], own(), own())
    assert_array_equal(result, everyone().sum(0))


def test_gradient_of_allgather(mode):
    rows = np.arange(1, hvd.size() + 1)
    result = gradient(mode, hvd.allgather, own(hvd.rank() + 1), own(rows.sum()))
    average = np.mean([data(rank, rows.sum()) for rank in range(hvd.size())], 0)
    assert_allclose(result, np.split(average, rows.cumsum())[hvd.rank()], rtol=1e-6)


def test_gradient_of_broadcast(mode):
    result = gradient(mode, lambda it: hvd.broadcast(it, 1), own(), own())
    assert_allclose(result, everyone().mean(0) * (hvd.rank() == 1), rtol=1e-6)


def test_gradient_of_alltoall_is_zero_for_unsent_rows(mode):
    size = hvd.size()
    result = gradient(mode, lambda it: hvd.alltoall(it, [1] * size)[0], own(size + 1), own(size))
    assert_array_equal(result, [data(rank, size)[hvd.rank()] for rank in range(size)] + [[0, 0]])


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_gradient_of_reducescatter(mode, op):
    result = gradient(mode, lambda it: hvd.reducescatter(it, op=op, postscale_factor=2.0), own(), share(data(9)))
    assert_array_equal(result, data(9) * 2 * (hvd.size() if op == hvd.Sum else 1))


def test_the_average_of_integer_slices_is_divided_toward_zero(mode):
    slices = tf.IndexedSlices(tf.constant([[2**60 + 7, -7]], tf.int64), tf.constant([hvd.rank()]))
    assert_array_equal(
        mode(hvd.allreduce)(slices).values, [[(2**60 + 7) // hvd.size(), -(7 // hvd.size())]] * hvd.size()
    )


def test_a_gradient_may_come_in_another_float_type():
    rows = tf.Variable(tf.zeros(hvd.size(), tf.float64))
    with tf.GradientTape() as tape:
        result = hvd.alltoall(rows)
    assert_array_equal(tape.gradient(result, rows, tf.fill([hvd.size()], 1.0 * hvd.rank())), range(hvd.size()))


def test_a_mismatch_fails_everywhere_and_the_job_goes_on():
    with pytest.raises(hvd.MismatchError, match="shapes differ") as raised:
        hvd.allreduce(own(hvd.rank() + 1))
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), tf.errors.FailedPreconditionError)
    with pytest.raises(tf.errors.InvalidArgumentError, match="root|rank 99"):
        hvd.broadcast(1.0, 99)
    with pytest.raises(tf.errors.UnknownError, match="shapes differ"):
        tf.function(hvd.allreduce)(own(hvd.rank() + 1))
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvd.allreduce("text"), "not string"),
        (lambda: hvd.allreduce(1j), "not complex128"),
        (lambda: hvd.allreduce(tf.sparse.eye(2)), "SparseTensor"),
        (lambda: hvd.allreduce(1.0, average=True, op=hvd.Sum), "not both"),
        (lambda: hvd.allgather(1.0), "scalar"),
        (lambda: hvd.reducescatter(1.0), "scalar"),
        (lambda: hvd.alltoall([1.0], [0.5]), "splits"),
        (lambda: hvd.broadcast_([tf.zeros(1)], 0), "only variables"),
        (lambda: hvd.broadcast_(tf.Variable([1]), 0), "list of variables"),
        (lambda: hvd.broadcast_object(1, session=object()), "session"),
        (lambda: hvd.size_op(7), "id 7"),
        (lambda: tf.function(hvd.allreduce, jit_compile=True)(tf.zeros(1)), "jit_compile=False"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "refused",
    [
        lambda: hvd.allreduce(tf.constant("text")),
        lambda: hvd.allgather(tf.constant(1.0)),
        lambda: tf.function(hvd.alltoall)(tf.ones([6]), tf.constant([-1] * hvd.size())),
    ],
)
def test_a_call_without_a_name_that_one_rank_refuses_fails_on_all_and_shifts_nothing(refused):
    with pytest.raises((ValueError, tf.errors.OpError) if hvd.rank() == 1 else hvd.MismatchError):
        refused() if hvd.rank() == 1 else hvd.allreduce(0.0)
    assert [hvd.allreduce(float(step)) for step in (1, 2)] == [1, 2]
