"""NumPy's methods on tensors, NumPy's functions of the same names, and `await`."""

import asyncio
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, W1

DATA = np.random.default_rng(0).normal(size=(2, 3, 4)) * 20

# Each expression is evaluated with `x` as a NumPy array and as a tensor.
DIFFERENTIABLE = """
    x.sum(); x.sum(1); x.sum((0, -1), keepdims=True); x.prod(0); x.mean(); x.mean(-1, keepdims=True)
    x.var(1, ddof=1); x.std(); x.max(); x.min(0); x.cumsum(); x.cumsum(1); x.cumprod(0)
    x.reshape(6, 4); x.reshape((-1, 2)); x.reshape(-1); x.reshape(4, 6, order="F"); x.ravel(); x.flatten("F")
    x.transpose(); x.transpose(1, 0, 2); x.transpose([2, 0, 1]); x.transpose(None)
    x.swapaxes(0, -1); x.swapaxes(2, -1); x[:1, :, :1].squeeze(); x[:1].squeeze(0); x.copy()
    x.repeat(2); x.repeat([1, 2], 0); x.take([5, 0]); x.take([2, 0], 1); x.clip(-1.5, 7.5); x.clip(max=3.5)
    x.dot(x[0, 0]); x.dot(x[0].T); x.dot(x.mT); x.dot(2); x.conj(); x.real; x.sum().reshape(())
"""
OTHERS = """
    x.sum(0, "float64"); x.mean(dtype=np.float64); x.argmax(); x.argmin(1, keepdims=True); (x > 0).all(0); (x > 0).any()
    x.ravel()[:3].argsort(); x.nonzero()[1]; x.astype(int); x.astype("float32"); x.round(); x.round(2); x.round(-1)
    x.imag; (x * 1j).imag; x.clip(0, 2**40); x.clip([0, 1, 2, 3]); x.clip(); x.reshape(np.array([4, 6]))
"""


def expressions(text):
    return [expression.strip() for line in text.strip().splitlines() for expression in line.split(";")]


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
def test_methods_give_what_numpy_gives_eagerly_and_in_a_trace(on_a_worker, dtype):
    data, listed = DATA.astype(dtype), expressions(DIFFERENTIABLE) + expressions(OTHERS)

    def evaluate(x):
        return [eval(expression, {"x": x, "np": np}) for expression in listed]

    for results in evaluate(xp.asarray(data)), evaluate(eg.Variable(data)), eg.function(evaluate)(data):
        for expression, result, expected in zip(listed, results, evaluate(data), strict=True):
            assert type(result) is eg.Tensor, expression
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, strict=True, err_msg=expression)


def test_gradients_pass_through_methods():
    def total(x):
        return sum(xp.sin(eval(expression, {"x": x})).sum() for expression in expressions(DIFFERENTIABLE))

    x, direction = xp.asarray(DATA / 20), np.random.default_rng(1).normal(size=DATA.shape)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = total(x)
    slope = (total(x + 1e-6 * direction) - total(x - 1e-6 * direction)) / 2e-6
    assert (tape.gradient(y, x) * direction).sum().item() == pytest.approx(slope.item(), rel=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "complex64"])
def test_item_and_tolist_give_python_values(dtype):
    data = np.arange(6).reshape(2, 3).astype(dtype)
    x = xp.asarray(data)
    for index in [(4,), (-1,), (1, 2), ((0, 1),)]:
        assert repr(x.item(*index)) == repr(data.item(*index))
    assert repr((x[:1, 1].item(), x.tolist())) == repr((data[:1, 1].item(), data.tolist()))
    assert (x.nbytes, x.itemsize) == (data.nbytes, data.itemsize)


def test_a_tape_notices_a_value_that_leaves_through_item():
    x = eg.Variable([1.0, 2.0])
    with eg.GradientTape() as tape:
        total = x.sum().item()
        y = (x / total).max()
    with pytest.warns(RuntimeWarning, match="This gradient is incomplete"):
        tape.gradient(y, x)


def test_a_copy_stays_on_its_device_and_is_independent(ctx):
    x = xp.ones(2, device=W0)
    with eg.device(W1):
        copied = x.copy()
    x += 1
    assert (copied.device, copied.tolist()) == (x.device, [1, 1])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x.item()", "is not one number"),
        ("x.reshape()", "needs a shape"),
        ("x.reshape(5, 5)", "do not fit"),
        ("x.ravel('K')", "order is 'K'"),
        ("x.swapaxes(0, 3)", "out of range"),
        ("x.astype(str)", "cannot have the dtype"),
        ("eg.function(lambda x: x[x > 0].squeeze())(x)", "squeeze needs an axis"),
    ],
)
def test_a_bad_call_of_a_method_is_explained(expression, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        eval(expression, {"x": xp.asarray(DATA), "eg": eg})


def test_numpy_functions_do_not_call_the_methods():
    arguments = {"clip": (0, 1), "dot": (2,), "moveaxis": (0, 1), "repeat": (2,), "reshape": (-1,), "take": ([1],)}
    arguments["swapaxes"] = 0, 1
    shared = {name for name in dir(eg.Tensor) if not name.startswith("_") and callable(getattr(np, name, None))}
    for name in sorted(shared - {"astype", "dtype"} | {"amax", "amin", "around", "moveaxis", "permute_dims"}):
        result, expected = (getattr(np, name)(x, *arguments.get(name, ())) for x in (xp.asarray(DATA), DATA))
        assert type(result) is type(expected), name
        np.testing.assert_array_equal(result, expected, strict=True)


def test_numpy_functions_keep_their_own_arguments():
    x, out = xp.asarray(DATA), np.empty((3, 4))
    assert np.sum(a=x, axis=0, out=out, where=x > 0, initial=1) is out
    np.testing.assert_array_equal(out, DATA.sum(0, where=DATA > 0, initial=1))
    assert type(np.real(val=x)) is type(np.concatenate([x, DATA])) is np.ndarray
    assert type(np.ma.reshape(x, -1)) is type(np.ma.transpose(x)) is np.ma.MaskedArray
    with pytest.raises(TypeError, match="cannot write into a tensor"):
        np.sum(x, axis=0, out=xp.zeros((3, 4)))


def test_numpy_functions_that_need_no_value_work_in_a_trace():
    describe = eg.function(lambda x: (np.shape(x), np.ndim(x), np.size(x), np.iscomplexobj(x)))
    assert describe(DATA) == ((2, 3, 4), 3, 24, False)


def test_another_array_library_still_handles_a_call_that_includes_a_tensor():
    class Other:
        def __array_function__(self, function, types, args, kwargs):
            return "handled" if set(types) <= {Other, np.ndarray} else NotImplemented

    assert np.concatenate([xp.ones(2), Other()]) == np.concatenate([Other(), xp.ones(2)]) == "handled"


def test_await_gives_a_private_numpy_array(ctx):
    local = xp.arange(3)

    async def read():
        (await local)[:] = 9
        return await asyncio.gather(local, local[1:], local.to_device(W0).sum(), eg.Variable([0.5]))

    arrays = asyncio.run(read())
    assert {type(array) for array in arrays} == {np.ndarray}
    assert [array.tolist() for array in arrays] == [[0, 1, 2], [1, 2], 3, [0.5]]


def test_waiting_coroutines_occupy_neither_the_loop_nor_threads(ctx):
    with eg.device(W0):
        pending = eg.keys.get("later", (), xp.int64)

    async def read():
        threads = threading.active_count()
        waits = [asyncio.ensure_future(pending + index) for index in range(100)]
        assert await xp.ones((), device=W1) == 1
        assert not any(wait.done() for wait in waits)
        assert threading.active_count() <= threads + 1  # The local task's engine may have started.
        waits.pop().cancel()
        with eg.device(W1):
            eg.keys.insert("later", xp.asarray(5))
        return await asyncio.gather(*waits)

    assert asyncio.run(read()) == list(range(5, 104))


def test_an_answer_may_arrive_after_its_loop_has_closed(ctx, caplog):
    with eg.device(W0):
        pending = eg.keys.get("too late", (), xp.int64)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(pending, 0.01))
    with eg.device(W1):
        eg.keys.insert("too late", xp.asarray(5))
    assert pending.item() == 5
    assert not caplog.records


def test_await_raises_the_failure_of_an_op_once(ctx):
    async def read():
        await xp.linalg.inv(xp.zeros((2, 2), device=W0))

    with pytest.raises(np.linalg.LinAlgError, match="The op was issued here"):
        asyncio.run(read())
    ctx.sync()


def test_await_ends_when_the_task_is_lost(serve):
    server = serve()

    async def read(tensor):
        await tensor

    with eg.connect({"worker": [server.address]}, keep_alive=0.3) as context:
        x = xp.ones(2, device=W0)
        context.sync()
        server.stop()
        with pytest.raises(eg.errors.UnavailableError, match="Lost"):
            asyncio.run(read(x))
