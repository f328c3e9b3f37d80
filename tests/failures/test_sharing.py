"""Many clients on one worker, named variables, key ops and the memory limit."""

import json
import re

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import LOCAL, W0, W1, W2, assert_equals, check_product, cluster_of
from tests.support.waiting import Background, eventually
from tests.support.wire import contexts_of

MB = 1 << 20


@pytest.fixture
def registered(serve, coordinator, keep):
    """Provide a context on three workers that are registered with a coordinator of their own."""
    for index in range(3):
        serve(index, coordinator=coordinator.address)
    return keep(eg.connect(coordinator.address))


def test_a_named_variable_outlives_its_client_and_is_shared_within_a_run(serve):
    first, second = serve(0), serve(1)
    with eg.connect(cluster_of(first)), eg.device(W0):
        eg.Variable(np.float32(1.2), name="rate")
    with eg.connect(cluster_of(first), run="another"), pytest.raises(errors.NotFoundError, match="no variable 'rate'"):
        eg.Variable.open("rate", W0)
    with eg.connect(cluster_of(first, second)) as ctx:
        ctx.update(cluster_of(first, serve(1)))
        rate = eg.Variable.open("rate", W0)
        assert_equals(rate, np.float32(1.2))
        assert_equals(ctx.variables()["rate"], np.float32(1.2))
        with eg.device(W0):
            with pytest.raises(errors.AlreadyExistsError, match="exist_ok"):
                eg.Variable(np.float32(0), name="rate")
            with pytest.raises(errors.InvalidArgumentError, match=r"is float32\[\], not int64\[\]"):
                eg.Variable(0, name="rate", exist_ok=True)
            eg.Variable(np.float32(0), name="rate", exist_ok=True).destroy()
        with pytest.raises(errors.NotFoundError, match="destroyed"):
            rate.numpy()
        assert ctx.variables() == {}


def test_no_assignment_from_concurrent_clients_is_lost(serve, keep):
    server = serve()

    def add(ctx):
        with ctx.device(W0):
            total = eg.Variable(np.zeros(2000), name="total", exist_ok=True)
        for _ in range(500):
            total.assign_add(1)
        ctx.sync()

    for client in [Background(add, keep(eg.connect(cluster_of(server)))) for _ in range(4)]:
        client.result()
    assert_equals(eg.Variable.open("total", W0), np.full(2000, 2000.0))


def test_a_blocked_or_busy_client_does_not_delay_others(serve, coordinator):
    server = serve(coordinator=coordinator.address)
    with pytest.raises(KeyboardInterrupt), eg.connect(cluster_of(server)), eg.device(W0):
        eg.keys.get("never", (), xp.int8)
        x = xp.ones((1500, 1500))
        for _ in range(3000):
            x = x @ x
        with eg.device(LOCAL), eg.connect(cluster_of(server)) as other:
            check_product(W0)
            assert other.stats()[W0].ops == 1
        assert contexts_of(server)[0].op in ("full", "matmul")
        raise KeyboardInterrupt  # The context then closes without waiting for its work.
    eventually(lambda: not contexts_of(server))


@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "function"])
@pytest.mark.parametrize("reader", [W2, LOCAL])
def test_key_ops_run_on_any_task(registered, wrap, reader):
    def read(**options):
        with eg.device(reader):
            return eg.keys.get("shared", (2,), xp.float64, **options)

    def write(x):
        with eg.device(W1):
            eg.keys.insert("shared", x * 2)
            return eg.keys.increment("count", 5)

    absent = wrap(read)(wait=False)
    with pytest.raises(errors.NotFoundError, match="no key 'shared'"):
        absent.numpy()
    waiting = wrap(read)()
    assert int(wrap(write)(xp.asarray([1.0, 2.0]))) == 5
    assert_equals(waiting, [2.0, 4.0])
    assert registered.agent.get("count") == b"5"
    with eg.device(W0):
        eg.keys.delete("shared")
    registered.sync()
    assert registered.agent.try_get("shared") is None


def test_a_failed_step_keeps_earlier_updates_and_is_raised_once(registered):
    with eg.device(W0):
        total, items = eg.Variable(1.0), xp.asarray([1.0, 2.0])
        step = eg.function(lambda index: total.assign_add(xp.take(items, index)))
        for index in range(3):
            step(xp.asarray(index))
    with pytest.raises(errors.OutOfRangeError):
        registered.sync()
    registered.sync()
    assert float(total) == 4


def test_sync_gathers_the_failures_of_every_thread_and_task(registered):
    for task in (W0, W1, LOCAL):
        Background(lambda task=task: xp.take(xp.ones(1, device=task), [5])).result()
    with pytest.raises(errors.OutOfRangeError) as caught:
        registered.sync()
    assert "2 more failed" in caught.value.__notes__[0]


def test_in_sync_mode_each_thread_sees_only_its_own_failures(serve):
    def fail():
        for _ in range(50):
            with pytest.raises(errors.OutOfRangeError):
                xp.take(x, [5])

    with eg.connect(cluster_of(serve()), sync=True):
        x = xp.ones(1, device=W0)
        failing = Background(fail)
        while not failing.done():
            x + 1
        failing.result()


def test_the_operation_timeout_ends_a_function_that_blocks(serve, coordinator):
    server = serve(coordinator=coordinator.address)
    with eg.connect(cluster_of(server), operation_timeout=0.01) as ctx, eg.device(W0):
        eg.function(lambda: eg.keys.get("never", (), xp.int8))()
        with pytest.raises(errors.DeadlineExceededError, match=f"'never' failed on {W0}"):
            ctx.sync()


def test_a_key_op_says_when_its_worker_has_no_coordinator(serve):
    with eg.connect(cluster_of(serve())), eg.device(W0), pytest.raises(errors.FailedPreconditionError, match="--coord"):
        eg.keys.increment("count").numpy()


def test_the_memory_limit_applies_to_the_total_of_all_clients(serve):
    limited, other = serve(0, memory_limit="16MiB"), serve(1)
    with eg.connect(cluster_of(limited, other)) as first:
        held = xp.ones(10 * MB, dtype=xp.int8, device=W0)
        first.sync()
        with eg.connect(cluster_of(limited, other)), eg.device(W0):
            for make in (
                lambda: xp.ones(10 * MB, dtype=xp.int8),
                lambda: xp.ones((100_000, 1)) @ xp.ones((1, 100_000)),
                lambda: xp.asarray(np.ones(10 * MB, np.int8)),
                lambda: xp.ones(40 * MB, dtype=xp.int8, device=W1).to_device(W0),
            ):
                with pytest.raises(errors.ResourceExhaustedError, match="memory_limit of 16,777,216"):
                    make().numpy()
            del held
            first.sync()
            for _ in range(5):
                assert int(xp.max(xp.ones(10 * MB, dtype=xp.int8))) == 1


@pytest.mark.parametrize("size", [0, -1, "lots", "8 GiBs"])
def test_an_invalid_memory_limit_is_refused(serve, size):
    with pytest.raises(errors.InvalidArgumentError, match="like '8GiB'"):
        serve(memory_limit=size)


def test_status_shows_each_workers_contexts_memory_and_op(serve, coordinator, processes):
    server = serve(coordinator=coordinator.address, memory_limit="1GB")
    with eg.connect(coordinator.address) as ctx, eg.device(W0):
        held = xp.ones(1000), eg.keys.get("go", (), xp.int8)
        eventually(lambda: "go" in contexts_of(server)[0].op)
        document, text = (
            processes.eagerly("status", *flags, "--coordinator", coordinator.address).stdout.decode()
            for flags in (["--json"], [])
        )
        ctx.agent.insert("go", "!")
    (context,) = json.loads(document)["workers"][0]["contexts"]
    assert (context["tensors"], context["bytes"], context["op"]) == (len(held), 8000, "key_get 'go'")
    assert context["op_age"] > 0
    assert re.search(rf"{W0} +1 +0 +8.0 kB of 1.0 GB", text) and re.search(r"key_get 'go' +\d+ s", text), text
