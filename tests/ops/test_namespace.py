"""Compares the `xp` namespace with NumPy, on valid and invalid arguments."""

import inspect
import operator

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import eagerly as eg
from eagerly import xp
from eagerly_core.ops.table import OPS
from tests.support.arrays import M, assert_close, assert_equals

DTYPES = [xp.bool, xp.int8, xp.uint8, xp.int32, xp.int64, xp.float32, xp.float64, xp.complex64]
ELEMENTWISE = [name for name in xp.__all__ if name in OPS and OPS[name].is_elementwise] + ["real", "imag", "round"]
REDUCTIONS = ["all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "prod", "std", "sum", "var"]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]

shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


pytestmark = pytest.mark.usefixtures("on_a_worker")


def sample(shape, dtype=xp.float64):
    return np.asarray(np.random.default_rng(0).random(shape) * 5).astype(dtype)


def check(function, *inputs, **options):
    """Assert that `xp` returns what NumPy returns, or raises immediately where NumPy raises.

    `function` takes the namespace as its first argument.
    """
    tensors = [xp.asarray(value) if isinstance(value, np.ndarray) else value for value in inputs]
    try:
        expected = function(np, *inputs, **options)
    except (TypeError, ValueError, IndexError):
        with pytest.raises(eg.errors.EagerlyError):
            function(xp, *tensors, **options)
    else:
        assert_close(function(xp, *tensors, **options), expected)


def named(name):
    return lambda namespace, *inputs, **options: getattr(namespace, name)(*inputs, **options)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_functions_match_numpy(name):
    for dtype in DTYPES:
        x = sample((2, 3), dtype)
        if getattr(xp, name).__code__.co_argcount == 1:
            check(named(name), x)
        else:
            for other in (sample(3, dtype), sample((2, 1), xp.int16), sample(2), 2, 0.5):
                check(named(name), x, other)


@pytest.mark.parametrize("name", BINARY)
def test_operators_take_tensors_arrays_and_scalars_on_either_side(name):
    apply, x, y = getattr(operator, f"__{name}__"), sample((2, 3), xp.int32) + 1, sample(3, xp.int8) + 1
    for other in (y, y[0], 2):
        assert_close(apply(xp.asarray(x), other), apply(x, other))
        assert_close(apply(other, xp.asarray(x)), apply(other, x))
    for _ in range(2):
        assert_close(apply(xp.asarray(x), xp.asarray(y)), apply(x, y))


def test_comparisons_and_unary_operators_match_numpy():
    x = sample(4, xp.int32)
    for apply in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert_close(apply(xp.asarray(x), 1), apply(x, 1))
    for apply in (operator.neg, operator.pos, operator.abs, operator.invert):
        assert_close(apply(xp.asarray(x)), apply(x))


def test_scalars_keep_their_type_and_bits():
    x = xp.asarray([1], dtype=xp.int8)
    for scalar in (1, 1.0, True, 1j, float("inf"), float("nan"), 0.1):
        assert_equals(x * scalar, np.array([1], np.int8) * scalar)
    assert [bool(xp.signbit(x * zero)) for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.sampled_from(REDUCTIONS), shapes, st.sampled_from(DTYPES), st.none() | st.integers(-4, 3), st.booleans())
def test_reductions_match_numpy(name, shape, dtype, axis, keepdims):
    if shape or axis is None:  # NumPy, unlike the standard, lets a scalar have an axis.
        check(named(name), sample(shape, dtype), axis=axis, keepdims=keepdims)


def test_reduction_options_match_numpy():
    x = sample((2, 3, 4), xp.int8)
    check(named("sum"), x, axis=(0, -1), dtype=xp.float32)
    check(named("var"), x, axis=1, correction=1)
    check(named("max"), x, axis=())


@given(shapes, shapes)
def test_matmul_matches_numpy(left, right):
    check(named("matmul"), sample(left, xp.int32), sample(right, xp.float32))


@given(st.data(), shapes)
def test_basic_indexing_reads_and_writes(data, shape):
    x, key = sample(shape), data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    tensor = xp.asarray(x)
    assert_equals(tensor[key], x[key])
    tensor[key] = x[key] = -sample(x[key].shape)
    assert_equals(tensor, x)


@given(shapes, st.lists(st.integers(-1, 3), max_size=3).map(tuple))
def test_manipulation_functions_match_numpy(shape, numbers):
    x = sample(shape)
    for name in ("reshape", "permute_dims", "broadcast_to", "expand_dims", "squeeze"):
        check(named(name), x, numbers)
    check(named("matrix_transpose"), x)


@given(shapes, shapes, st.integers(-2, 2))
def test_joining_functions_match_numpy(first, second, axis):
    for name in ("concat", "stack"):
        for shape in (first, second):
            join = named(name)
            check(lambda lib, x, y, join=join: join(lib, [x, y], axis=axis), sample(first), sample(shape, xp.int8))


def test_creation_functions_match_numpy():
    check(named("zeros"), (2, 3))
    check(named("ones"), 2, dtype=xp.int8)
    check(named("eye"), 2, 3, k=1)
    check(named("linspace"), 0, 1, 5, endpoint=False)
    for fill in (True, 7, 1.5, 2j):
        check(named("full"), (2,), fill)
    for bounds in [(5,), (1, 2, 0.3), (5, 0, -2), (3, 1)]:
        check(named("arange"), *bounds)
    check(named("full_like"), M, 3)
    check(named("ones_like"), M, dtype=xp.bool)
    check(named("zeros"), (-1,))
    assert xp.empty((2, 0)).shape == (2, 0)


def test_selection_and_casts_match_numpy():
    check(named("where"), M > 2, M, 0)
    check(named("clip"), M, 2, 3)
    check(named("take"), M, np.array([1, 1, 0]), axis=1)
    check(named("take"), M, np.array([0.5]), axis=1)
    for dtype in DTYPES:
        check(named("astype"), M, dtype)


@pytest.mark.parametrize("bad", ["text", None, [[1], [1, 2]], np.array([object()]), 2**70])
def test_non_numeric_input_is_refused(bad):
    with pytest.raises(eg.errors.InvalidArgumentError, match="Cannot make a tensor"):
        xp.asarray(bad)


@given(st.data(), arrays.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=3), st.booleans())
def test_advanced_indexing_reads_and_writes(data, shape, as_tensors):
    x, key = sample(shape), []
    for length in shape:
        positions = st.integers(-length, length - 1)
        picks = arrays.arrays(np.int32, st.sampled_from([(), (1,), (2,), (2, 1)]), elements=positions)
        key += data.draw(st.lists(st.sampled_from([None, True]), max_size=1))
        key.append(data.draw(positions | st.slices(length) | picks | arrays.arrays(bool, length)))
    key.insert(data.draw(st.integers(0, len(key))), ...)
    tensor_key = tuple(xp.asarray(index) if as_tensors and isinstance(index, np.ndarray) else index for index in key)
    tensor = xp.asarray(x)
    try:
        expected = x[tuple(key)]
    except IndexError:
        with pytest.raises(eg.errors.EagerlyError):
            tensor[tensor_key].numpy()
        return
    assert_equals(tensor[tensor_key], expected)
    tensor[tensor_key] = x[tuple(key)] = -1
    assert_equals(tensor, x)


def test_masks_of_several_dimensions_and_writes_through_a_view():
    x = sample((3, 4, 2))
    tensor = xp.asarray(x)
    assert_equals(tensor[tensor[..., 0] > 2], x[x[..., 0] > 2])
    for target in (tensor, x):
        row = target[1]
        row[row > 2] *= -1
        target[[0, 2], 1] = [[7], [8]]
    assert_equals(tensor, x)


@pytest.mark.parametrize("key", [[3], np.array([-3]), [True], 1.5, "a", np.array([0.5]), (0, 0, 0), (..., ...)])
def test_a_bad_index_is_an_index_error_at_its_line(key):
    with pytest.raises(IndexError) as caught:
        xp.asarray(M)[key]
    assert isinstance(caught.value, eg.errors.EagerlyError)


def test_composite_functions_match_numpy():
    x, y = sample((2, 3, 3)), sample((3, 3)) + np.eye(3)
    check(named("tensordot"), x, y, axes=([2, 1], [0, 1]))
    check(named("moveaxis"), x, (0, 1), (-1, 0))
    check(named("isin"), np.arange(4), np.arange(2), invert=True)
    check(named("diff"), x, n=2, axis=1)
    check(lambda lib, x: lib.stack(lib.unstack(x, axis=1)), x)
    check(lambda lib, x, y: lib.stack(lib.meshgrid(x[0], y[0, :2])), y, y)
    check(lambda lib, x, y: lib.stack(lib.broadcast_arrays(x, y)), x, y)
    check(lambda lib, x, y: lib.linalg.cross(x, y), x, y)
    check(lambda lib, y: lib.linalg.outer(y[0], y[1]) + lib.linalg.trace(y) + lib.linalg.matrix_rank(y), y)
    for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf):
        check(lambda lib, x, order=order: lib.linalg.matrix_norm(x, ord=order, keepdims=True), x)
    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftshift", "ifftshift"):
        check(lambda lib, x, name=name: getattr(lib.fft, name)(x), x)
    check(lambda lib: lib.concat([lib.fft.fftfreq(5, d=0.5), lib.fft.rfftfreq(6)]))


def test_every_name_of_the_standard_exists_with_its_signature_and_a_docstring():
    for module, reference in [(xp, strict), (xp.linalg, strict.linalg), (xp.fft, strict.fft)]:
        for name in reference.__all__:
            if "strict" in name.lower() or name in ("__version__", "Device"):
                continue
            function, model = getattr(module, name), getattr(reference, name)
            if inspect.isfunction(model):
                assert function.__doc__, name
                assert list(inspect.signature(function).parameters) == list(inspect.signature(model).parameters), name
    info = xp.__array_namespace_info__()
    assert info.default_device() == xp.zeros(1).device in info.devices()
    assert info.dtypes(kind="real floating") == {"float32": xp.float32, "float64": xp.float64}
