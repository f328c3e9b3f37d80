import collections
import os
import sys
import threading
import types

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support import user_ops
from tests.support.arrays import W0, W1, M, assert_close, assert_equals, cluster_of, cpu


def test_an_op_runs_on_the_worker_eagerly_and_traced(cluster, on_a_worker):
    assert int(user_ops.process_id()) == cluster.pid(W0)

    def all_of_them(x):
        return user_ops.softplus(x, sharpness=2), *user_ops.top(x, k=1), user_ops.positives(x - 2) * 2

    for run in (all_of_them, eg.function(all_of_them)):
        soft, values, indices, positives = run(xp.asarray(M))
        assert_close(soft, np.logaddexp(0, M * 2) / 2)
        assert_equals(values, M[:, 1:])
        assert_equals(indices, [[1], [1]])
        assert_equals(positives, np.float32([2, 4]))


@pytest.mark.parametrize(
    ("how", "expected_message"),
    [("writes", "read-only"), ("lies", r"float32\[1, 2\] where its rules said"), ("raises", "ZeroDivisionError")],
)
def test_a_faulty_kernel_fails_only_its_own_op(on_a_worker, how, expected_message):
    x = xp.asarray(M)
    with pytest.raises(eg.errors.EagerlyError, match=expected_message):
        user_ops.misbehave(x, how=how).numpy()
    assert_equals(x, M)


def test_a_mismatched_shape_rule_or_keyword_is_refused_at_its_line():
    with pytest.raises(TypeError, match=r"Cannot run .*top"):
        user_ops.top(xp.asarray(M), k="many")
    with pytest.raises(TypeError, match="Pass tensors by position"):
        user_ops.softplus(1.0, sharpness=xp.ones(()))


def test_ops_from_one_factory_are_different_ops():
    first, second = (eg.op(lambda x, factor=factor: x * factor) for factor in (2, 3))
    assert (int(first(1)), int(second(1))) == (2, 3)


@pytest.mark.parametrize("flags", [[], ["--import", "tests.support.user_ops"]], ids=["lacking", "imported"])
def test_a_worker_that_refuses_python_code_has_only_the_ops_that_it_imported(processes, fixed_address, flags):
    command = ["worker", "--job", "worker", "--task", "0", "--listen", fixed_address, *flags]
    processes.start(sys.executable, "-m", "eagerly", *command, PYTHONPATH=os.getcwd())
    with eg.connect({"worker": [fixed_address]}), eg.device(W0):
        if flags:
            assert_close(user_ops.softplus(M), np.logaddexp(0, M))
        else:
            with pytest.raises(eg.errors.NotFoundError, match=r"--import tests\.support\.user_ops"):
                user_ops.softplus(M).numpy()


def test_a_call_runs_on_the_task_of_its_tensors_and_its_results_stay_there(cluster, ctx):
    large = xp.ones(1 << 20, device=W1)
    found = eg.call(lambda data, scale: {"scaled": data[0] * scale, "where": (str(os.getpid()), 3)}, [large], scale=2)
    assert found["where"][0] == str(cluster.pid(W1))
    assert found["scaled"].device == found["where"][1].device == cpu(W1)
    assert (found["scaled"].shape, float(xp.sum(found["scaled"]))) == ((1 << 20,), 2 << 20)
    assert ctx.stats()[W1].bytes_sent < 10_000


@pytest.mark.parametrize("failure", [lambda: int("many"), lambda: sys.exit(3)], ids=["raises", "exits"])
def test_a_calls_failure_shows_both_tracebacks_and_the_worker_stays_usable(on_a_worker, failure):
    with pytest.raises(eg.errors.EagerlyError) as caught:
        eg.call(failure)
    assert "in <lambda>" in str(caught.value)
    assert "eg.call(failure)" in str(caught.value)
    assert int(eg.call(abs, -2)) == 2


def test_a_call_returns_tensors_only_in_containers_that_every_version_supports():
    pair = collections.namedtuple("pair", "left right")
    found = eg.call(lambda: {"pair": pair([M], ()), "kept": [collections.OrderedDict(x=M), types.SimpleNamespace(x=M)]})
    assert (type(found["pair"].left[0]), found["pair"].right) == (eg.Tensor, ())
    assert_equals(found["pair"].left[0], M)
    assert type(found["kept"][0]["x"]) is type(found["kept"][1].x) is np.ndarray


def test_a_call_needs_allow_python_which_needs_a_token(serve, tmp_path):
    with eg.connect(cluster_of(serve())), eg.device(W0), pytest.raises(PermissionError, match="--allow-python"):
        eg.call((tmp_path / "ran").touch)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="needs a token"):
        serve(allow_python=True)


def test_a_call_is_refused_in_a_trace_or_with_unpicklable_values():
    with pytest.raises(RuntimeError, match="Use @op"):
        eg.function(lambda: eg.call(abs, 1))()
    with pytest.raises(TypeError, match="cannot pickle"):
        eg.call(print, threading.Lock())


def test_user_code_that_would_wait_for_its_own_task_is_refused():
    with pytest.raises(RuntimeError, match="Compute with NumPy"):
        eg.op(lambda x: xp.exp(x))(M).numpy(timeout=30)
    with pytest.raises(RuntimeError, match="Call the other directly"):
        eg.call(lambda: eg.call(abs, 1))
