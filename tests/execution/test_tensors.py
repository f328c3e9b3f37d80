"""Tensors as mutable references: snapshots, in-place operators, views and variables."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, W1, M, assert_equals, cpu
from tests.support.waiting import Background


@pytest.fixture(params=[LOCAL, W0])
def on_either_task(request, ctx):
    with eg.device(request.param):
        yield


def test_an_upload_is_a_snapshot_and_a_read_is_a_copy(on_either_task):
    source = np.zeros(1 << 19)
    tensor = xp.asarray(source)
    source += 1
    tensor.numpy()[:] = 2
    np.asarray(tensor)[:] = 3
    assert_equals(tensor, np.zeros(1 << 19))


@pytest.mark.parametrize("dtype", [xp.int8, xp.int32])
def test_a_tensor_uses_its_element_count_times_its_element_size_in_memory(ctx, dtype):
    tensor = xp.asarray([[1, 2, 3], [4, 5, 6]], dtype=dtype, device=W0)
    assert ctx.stats()[W0].bytes == tensor.size * dtype.itemsize == 6 * dtype.itemsize


def test_any_byte_order_and_layout_is_accepted(on_either_task):
    assert_equals(xp.asarray(M.astype(">f4").T[::-1]), M.T[::-1])


def test_shapes_are_known_while_the_worker_is_stopped():
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster), eg.device(W0):
        cluster.pause(W0)
        ones, total = xp.ones((2, 2)), xp.zeros((2, 2))
        for _ in range(200):
            total = total + ones
            assert total.shape == (2, 2)
        assert "<pending>" in repr(total)
        with pytest.raises(eg.errors.DeadlineExceededError, match=f"a tensor on {W0} at 127.0.0.1"):
            total.numpy(timeout=0.05)
        cluster.resume(W0)
        assert_equals(total, np.full((2, 2), 200.0))


def test_an_in_place_operator_changes_the_tensor_but_not_earlier_results(on_either_task):
    x = alias = xp.asarray(M)
    earlier = [x + 0, xp.reshape(x, (2, 2)), x.to_device(W1), copy.copy(x), xp.asarray(x, copy=True)]
    x += np.ones(2)
    assert x is alias
    assert_equals(x, M + 1)
    assert_equals(x.to_device(W1), M + 1)
    for tensor in earlier:
        assert_equals(tensor, M)


def test_an_in_place_operator_keeps_the_device_shape_and_dtype(ctx):
    x = xp.asarray([1, 2], device=W0)
    with eg.device(W1):
        x *= xp.asarray([2, 2])
    assert x.device == cpu(W0)
    for other in (0.5, np.ones((2, 2), int)):
        with pytest.raises(TypeError, match="in-place operator cannot turn int64"):
            x += other
    assert_equals(x, [2, 4])


@given(st.data())
def test_slices_behave_as_numpy_views(ctx, data):
    root = np.arange(24.0).reshape(2, 3, 4)
    pairs = [(root, xp.asarray(root, device=W0))]
    for step in range(6):
        array, tensor = data.draw(st.sampled_from(pairs))
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
        if data.draw(st.booleans()) and isinstance(array, np.ndarray):
            array[key] += 100 * step
            tensor[key] += 100 * step
        elif isinstance(array, np.ndarray):
            pairs.append((array[key], tensor[key]))
    for array, tensor in pairs:
        assert_equals(tensor, array)


def test_a_slice_is_clipped_as_in_numpy_however_large_its_integers_are():
    x = np.arange(5)
    tensor = xp.asarray(x)
    bounds = [None, -(2**70), -(2**63), -6, -1, 0, np.int8(2), 5, 2**63 - 1, 2**70]
    keys = [slice(start, stop, step) for start in bounds for stop in bounds for step in bounds if step != 0]
    assert [tensor[key].shape for key in keys] == [x[key].shape for key in keys]
    assert_equals(xp.concat([tensor[key] for key in keys]), np.concatenate([x[key] for key in keys]))


def test_equal_scalars_of_different_types_and_signs_stay_distinct_in_one_batch(on_either_task):
    flags = xp.asarray([True])
    products = [flags * scalar for scalar in (1, 1.0, True, 0.0, -0.0)]
    assert [repr(product.numpy().item()) for product in products] == ["1", "1.0", "True", "0.0", "-0.0"]


def test_slicing_a_slice_thousands_of_times_builds_no_chain():
    root = rest = xp.zeros(3001)
    for _ in range(3000):
        rest = rest[1:]
    rest += 1
    assert_equals(root[-2:], [0.0, 1.0])


def test_tensors_support_python_protocols(on_either_task):
    x = xp.asarray(M)
    assert [[float(element) for element in row] for row in x] == M.tolist()
    assert (len(x), int(x[1, 0]), bool(x[0, 0] > 5), f"{x[0, 1]:.2f}") == (2, 3, False, "2.00")
    assert "abc"[xp.asarray(1)] == "b"
    assert (x == None) is False  # noqa: E711
    assert_equals(pickle.loads(pickle.dumps(x)), M)
    assert repr(x[0]) == f"Tensor([1., 2.], shape=(2,), dtype=float32, device='{x.device}')"
    with pytest.raises(TypeError, match="not one number"):
        bool(x)


def test_a_variable_is_updated_on_its_device_and_earlier_reads_are_unchanged(either_mode):
    with eg.device(W0):
        variable = eg.Variable(M)
    before = variable.read()
    with eg.device(W1):
        variable.assign_add(xp.ones(2))
        variable -= 3
        variable *= 2
        variable[0, 1:] = 9
    assert variable.device == variable.read().device == cpu(W0)
    assert_equals(variable, np.float32([[-2, 9], [2, 4]]))
    assert_equals(variable.assign(0) + 1, np.ones((2, 2), np.float32))
    assert_equals(before, M)


def test_a_variable_keeps_its_shape_and_dtype():
    variable = eg.Variable([1, 2])
    with pytest.raises(ValueError, match=r"\(3,\) does not broadcast to \(2,\)"):
        variable.assign([1, 2, 3])
    with pytest.raises(TypeError, match="does not fit in int64"):
        variable.assign_add(0.5)


def test_no_concurrent_assignment_is_lost(ctx):
    with eg.device(W0):
        counter = eg.Variable(0)
    one = xp.asarray(1, device=W1)
    for thread in [Background(lambda: [counter.assign_add(one * 1) for _ in range(300)]) for _ in range(4)]:
        thread.result()
    assert int(counter) == 1200


def test_a_write_to_a_variables_slice_reaches_the_variable():
    variable = eg.Variable(np.zeros((2, 2)))
    row = variable[0]
    row += 1
    variable[1][0] = 5
    assert_equals(variable, [[1.0, 1.0], [5.0, 0.0]])


def test_numpy_operators_give_tensors_and_numpy_functions_give_arrays(on_either_task):
    x, array = xp.asarray(M), M.copy()
    assert all(isinstance(result, eg.Tensor) for result in (M + x, M @ x, np.float32(2) * x, x > M))
    array += x
    for found, expected in [(array, M * 2), (np.exp(x), np.exp(M)), (np.sum(x, axis=0), M.sum(0))]:
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(TypeError, match="cannot write into a tensor"):
        np.add(M, M, out=x)


@pytest.mark.parametrize("misuse", [xp.sum, xp.exp, xp.linalg.det, xp.zeros_like, eg.Variable])
def test_none_in_place_of_a_tensor_is_an_invalid_argument(misuse):
    with pytest.raises(eg.errors.InvalidArgumentError, match="NoneType"):
        misuse(None)


def test_a_trace_supports_data_dependent_lengths_and_the_call_resolves_them(on_either_task):
    seen = []

    def model(x):
        picked = x[:, x[0] > 1]
        products = xp.ones((3, 2)) @ picked, picked.T @ picked
        seen.append([tensor.shape for tensor in (x, picked, *products)])
        return products

    x = xp.reshape(xp.arange(8.0), (2, 4))
    for eager, traced in zip(model(x), eg.function(model)(x), strict=True):
        assert_equals(traced, eager.numpy())
    assert seen == [[(2, 4), (2, 2), (3, 2), (2, 2)], [(2, 4), (2, None), (3, None), (None, None)]]
    with pytest.raises(TypeError, match="depends on data"):
        eg.function(lambda x: len(x[x > 1]))(x)


def test_a_write_through_an_old_slice_of_a_variable_changes_only_the_sliced_elements(on_either_task):
    variable = eg.Variable(np.zeros((2, 2)))
    row = variable[0]
    variable.assign(1)
    row[xp.asarray([True, False])] = 7
    variable[:, 1] = 2
    row += 1
    assert_equals(variable, [[8.0, 3.0], [1.0, 2.0]])


def test_a_reshape_without_a_copy_is_a_view(on_either_task):
    x = xp.arange(4)
    square = xp.reshape(x, (2, 2), copy=False)
    square[0][1] = 9
    x += 1
    assert_equals(x, [1, 10, 3, 4])
    assert_equals(square, [[1, 10], [3, 4]])


def test_a_singular_matrix_raises_numpys_own_error_too(on_either_task):
    with pytest.raises(np.linalg.LinAlgError):
        xp.linalg.inv(xp.zeros((2, 2))).numpy()
