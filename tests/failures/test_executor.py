"""`Context.executor`: results, errors, limits, and workers that pause, die, return or join."""

import concurrent.futures
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import W0, W1, W2
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

PS = "/job:ps/task:0"
ONE = np.ones(())


def results(futures):
    return [future.result(TEST_TIMEOUT_S) for future in futures]


def counter_on(device):
    """Return a variable, and a step that reads it, computes on its worker, and then adds 1 to the variable."""
    with eg.device(device):
        count = eg.Variable(0.0)

    @eg.function
    def step(amount):
        count.assign_add(xp.minimum(count + amount, amount))
        return amount * 2

    return count, step


def spec_of(*servers):
    jobs = {}
    for job, index, server in servers:
        jobs.setdefault(job, {})[index] = server.address
    return jobs


def ran_ops(ctx, task):
    return any(name == task and stats.ops for name, stats in ctx.stats().items())


@pytest.fixture(scope="module")
def own_cluster():
    """Yield a cluster whose workers a test may pause or kill, provided that it restores them."""
    with eg.LocalCluster({"ps": 1, "worker": 2}) as cluster:
        yield cluster


def test_results_keep_their_structure_and_are_local(either_mode):
    traces = []

    def describe(x, *, scale):
        traces.append(x.shape)
        return {"sum": xp.sum(x) * scale, "rest": (x, "text", None)}

    data = np.zeros(3)
    with either_mode.executor("worker") as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        futures = []
        for value in range(12):
            data[:] = value
            futures.append(executor.submit(describe, data, scale=2))
        assert [float(y) for y in executor.map(xp.negative, [xp.asarray(1.0), np.float64(2)])] == [-1, -2]
        assert executor.submit(lambda: None).result() is None
    assert [float(result["sum"]) for result in results(futures)] == [6 * value for value in range(12)]
    same, *constants = futures[1].result()["rest"]
    assert (same.numpy().tolist(), constants) == ([1, 1, 1], ["text", None])
    assert "localhost" in same.device
    assert traces == [(3,)]


@pytest.mark.parametrize("device", [W2, "/job:localhost"])
def test_a_step_with_a_tape_and_control_flow_matches_direct_calls(ctx, device):
    class Model:
        def __init__(self):
            with eg.device(device):
                self.weights, self.rate, self.steps = eg.Variable([1.0, 2.0, 3.0]), eg.Variable(0.1), eg.Variable(0)

        @eg.function
        def step(self, x):
            with eg.GradientTape() as tape:
                loss = xp.sum((self.weights * x) ** 2) + self.weights[xp.argmax(x)]
            gradient = tape.gradient(loss, self.weights)
            self.weights.assign_sub(self.rate * gradient)
            eg.cond(loss > 3, lambda: self.rate.assign(self.rate * 0.5).read(), self.rate.read)
            _, total = eg.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + self.weights), (xp.asarray(0), x))
            self.steps.assign_add(1)
            return loss, total, self.steps

    direct, scheduled = Model(), Model()
    with ctx.executor("worker") as executor:
        for x in np.random.default_rng(0).random((6, 3)):
            for actual, expected in zip(executor.submit(scheduled.step, x).result(), direct.step(x), strict=True):
                np.testing.assert_allclose(actual.numpy(), expected.numpy())
    np.testing.assert_allclose(scheduled.rate.numpy(), direct.rate.numpy())
    assert float(scheduled.rate) < 0.1


def test_a_failure_reaches_only_its_own_future(ctx):
    with eg.device(W2):
        table = eg.Variable(np.zeros(3))

    def write(index):
        table[index] = 1.0

    def change(x):
        x += 1

    with ctx.executor("worker") as executor:
        good, bad = executor.submit(write, np.array([1])), executor.submit(write, np.array([7]))
        assert good.result() is None
        with pytest.raises(errors.OutOfRangeError, match=r"table\[index\] = 1"):
            bad.result()
        with pytest.raises(np.linalg.LinAlgError):
            executor.submit(xp.linalg.inv, np.zeros((2, 2))).result()
        with pytest.raises(ZeroDivisionError):
            executor.submit(lambda: 1 / 0).result()
        with pytest.raises(errors.InvalidArgumentError, match="changes a tensor argument in place"):
            executor.submit(change, ONE).result()
    assert table.numpy().tolist() == [0, 1, 0]
    ctx.sync()


def test_bad_arguments_are_refused(ctx):
    with pytest.raises(errors.InvalidArgumentError, match=r"job named 'workers'\. Its jobs are worker"):
        ctx.executor("workers")
    with pytest.raises(errors.InvalidArgumentError, match="max_pending"):
        ctx.executor("worker", max_pending=0)
    with pytest.raises(errors.InvalidArgumentError, match="timeout"):
        ctx.executor("worker", worker_timeout=-1)
    with ctx.executor("worker") as executor:
        with pytest.raises(TypeError, match="takes a function"):
            executor.submit(3)
        with pytest.raises(TypeError, match="cannot take a set"):
            executor.submit(xp.sum, {1})
        with pytest.raises(errors.FailedPreconditionError, match="cannot submit"):
            eg.function(lambda: executor.submit(xp.sum, ONE))()
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(xp.sum, ONE)


def test_the_queue_is_bounded_and_queued_steps_can_be_cancelled(serve):
    started, release = threading.Event(), threading.Event()

    def blocked(x):
        started.set()
        release.wait(TEST_TIMEOUT_S)
        return x

    with eg.connect(spec_of(("worker", 0, serve()))) as ctx:
        executor = ctx.executor("worker", max_pending=3)
        running, first, second = (executor.submit(blocked, ONE) for _ in range(3))
        assert started.wait(TEST_TIMEOUT_S)
        waiting = Background(executor.submit, blocked, ONE)
        assert not concurrent.futures.wait([waiting], 0.05).done
        assert first.cancel() and not running.cancel()
        executor.shutdown(wait=False, cancel_futures=True)
        assert isinstance(waiting.exception(), errors.FailedPreconditionError)
        assert concurrent.futures.wait([first, second], 0).done == {first, second}
        release.set()
    assert running.done() and float(running.result()) == 1
    eventually(lambda: not any(thread.name.startswith("eagerly-executor") for thread in threading.enumerate()))


def test_a_callback_can_submit_the_next_step(ctx):
    executor, last = ctx.executor("worker", max_pending=1), concurrent.futures.Future()

    def chain(future):
        if float(future.result()) > 8:
            last.set_result(float(future.result()))
        else:
            executor.submit(xp.square, future.result()).add_done_callback(chain)

    executor.submit(xp.square, np.float64(2)).add_done_callback(chain)
    assert last.result(TEST_TIMEOUT_S) == 16


def test_a_paused_worker_holds_only_its_own_step(own_cluster, sync):
    with eg.connect(own_cluster, sync=sync, keep_alive=600) as ctx, ctx.executor("worker") as executor:
        count, step = counter_on(PS)
        own_cluster.pause(W0)
        try:
            futures = [executor.submit(step, ONE) for _ in range(40)]
            eventually(lambda: sum(future.done() for future in futures) >= 39)
            (held,) = (future for future in futures if not future.done())
            assert sync or float(count) == 39
        finally:
            own_cluster.resume(W0)
        assert float(held.result(TEST_TIMEOUT_S)) == 2
        assert float(count) == 40


def test_the_step_of_a_killed_worker_runs_again_and_the_worker_is_used_when_it_returns(own_cluster):
    with eg.connect(own_cluster, keep_alive=1) as ctx, ctx.executor("worker") as executor:
        count, step = counter_on(PS)
        own_cluster.pause(W0)
        futures = [executor.submit(step, ONE) for _ in range(20)]
        eventually(lambda: sum(future.done() for future in futures) >= 19)
        own_cluster.kill(W0)
        assert [float(result) for result in results(futures)] == [2] * 20
        assert float(count) == 20
        ctx.sync()
        own_cluster.restart(W0)
        eventually(lambda: results([executor.submit(step, ONE) for _ in range(4)]) and ran_ops(ctx, W0))


def test_a_fixed_cluster_uses_workers_that_return_or_are_added(serve, fixed_address):
    first = serve(0, address=fixed_address)
    with eg.connect(spec_of(("worker", 0, first)), keep_alive=0.2) as ctx:
        patient, impatient = ctx.executor("worker"), ctx.executor("worker", worker_timeout=0.1)
        first.stop()
        waiting = patient.submit(xp.negative, ONE)
        with pytest.raises(errors.UnavailableError, match="No task of /job:worker has been reachable"):
            impatient.submit(xp.negative, ONE).result(TEST_TIMEOUT_S)
        first.start()
        assert float(waiting.result(TEST_TIMEOUT_S)) == -1
        ctx.update(spec_of(("worker", 1, serve(1))))
        assert float(patient.submit(xp.negative, ONE).result(TEST_TIMEOUT_S)) == -1
        assert ran_ops(ctx, W1)


def test_a_lost_parameter_server_fails_the_futures_by_name(serve):
    ps = serve(0, job="ps")
    with eg.connect(spec_of(("ps", 0, ps), ("worker", 0, serve())), keep_alive=0.5) as ctx:
        _, step = counter_on(PS)
        with ctx.executor("worker") as executor:
            results([executor.submit(step, ONE)])
            ps.stop()
            futures = [executor.submit(step, ONE) for _ in range(5)]
        for future in futures:
            with pytest.raises(errors.UnavailableError, match=PS):
                future.result()


def test_leaving_a_context_with_an_error_fails_the_queued_steps(serve):
    worker = serve()
    with pytest.raises(KeyError), eg.connect(spec_of(("worker", 0, worker))) as ctx:
        executor = ctx.executor("worker")
        worker.stop()
        future = executor.submit(xp.negative, ONE)
        raise KeyError
    with pytest.raises(errors.CancelledError, match="context was closed"):
        future.result(TEST_TIMEOUT_S)


def test_a_gradient_crosses_the_network_once(serve):
    with eg.connect(spec_of(("ps", 0, serve(0, job="ps")), ("worker", 0, serve()))) as ctx:
        with eg.device(PS):
            weights = eg.Variable(np.ones(1000))

        def step():
            with eg.GradientTape() as tape:
                loss = xp.sum(xp.square(weights))
            weights.assign_sub(0.25 * tape.gradient(loss, weights))

        with ctx.executor("worker") as executor:
            results([executor.submit(step)])
        assert ctx.stats()[W0].bytes_sent // weights.numpy().nbytes == 1
        assert set(weights.numpy().tolist()) == {0.5}


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {"weight_decay": 0.1})])
def test_overlapping_steps_do_not_interleave_an_optimisers_updates(own_cluster, name, options):
    """The gradient is constant, so every order of the steps must give the result of running them one by one."""

    def model():
        table = eg.ShardedVariable(np.ones((6, 2)), [PS, "/job:localhost"])
        with eg.device(PS):
            bias, rate = eg.Variable(np.ones(2)), eg.Variable(0.1)
        optimizer = getattr(eg.optimizers, name)([table, bias], learning_rate=rate, **options)

        def step(ids):
            with eg.GradientTape() as tape:
                loss = xp.sum(table[ids] + bias)
            optimizer.apply(tape.gradient(loss, [table, bias]))

        return step, [table, bias]

    with eg.connect(own_cluster) as ctx, ctx.executor("worker") as executor:
        (direct, expected), (scheduled, actual), ids = model(), model(), np.array([0, 5, 5])
        for _ in range(20):
            direct(ids)
        results([executor.submit(scheduled, ids) for _ in range(20)])
        for variable, reference in zip(actual, expected, strict=True):
            np.testing.assert_allclose(variable.numpy(), reference.numpy())


def test_failures_in_a_step_with_sharded_variables_do_not_reach_later_steps(own_cluster):
    with eg.connect(own_cluster) as ctx:
        tables = [eg.ShardedVariable(np.ones((4, 2)), [PS, PS]) for _ in range(2)]
        optimizer = eg.optimizers.SGD(tables)

        def step(users, items):
            with eg.GradientTape() as tape:
                loss = xp.sum(tables[0][users] * tables[1][items])
            optimizer.apply(tape.gradient(loss, tables))

        with ctx.executor("worker") as executor:
            for row in (9, 1, 1, 9):
                error = executor.submit(step, np.array([row]), np.array([row])).exception(TEST_TIMEOUT_S)
                assert isinstance(error, errors.OutOfRangeError) if row == 9 else error is None
        ctx.sync()
