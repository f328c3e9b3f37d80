"""Work queues. tests/simulation checks the same rules under random faults."""

import asyncio
import contextlib
import math
import signal

import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_coordination.machine import countdowns
from tests.coordination.staging import failure, member_process, status_of, stored_kinds, task
from tests.coordination.test_restarts import lossy  # noqa: F401
from tests.servers.test_monitoring import metrics
from tests.support.waiting import Background, eventually


def filled(agent, *values):
    queue = agent.queue("q")
    for value in values:
        queue.put(value)
    return queue


def finish(agent, **options):
    """Take and acknowledge one item, and return its value and its delivery count."""
    with agent.queue("q").take(**options) as item:
        return item.value, item.deliveries


def await_queue(agent, *, waiting=0, held=0, takers=0):
    def counts():
        return [(queue.waiting, queue.held, len(queue.takers)) for queue in status_of(agent).queues]

    eventually(lambda: (counts() or [(0, 0, 0)]) == [(waiting, held, takers)])


def test_items_go_out_in_order_and_count_until_they_are_acknowledged(join):
    agent = join()
    queue = filled(agent, "é", b"", b"\xff")
    with queue.take() as item:
        assert (item.value, item.deliveries, queue.length()) == ("é".encode(), 1, 3)
    assert [finish(agent), finish(agent)] == [(b"", 1), (b"\xff", 1)]
    assert (queue.length(), agent.queue("other").length(), agent.list()) == (0, 0, {})


def test_takers_are_served_in_order_of_arrival(join):
    agent, calls = join(), []
    for count in (1, 2, 3):
        calls.append(Background(finish, join()))
        await_queue(agent, takers=count)
    filled(agent, "a", "b", "c")
    assert [call.result()[0] for call in calls] == [b"a", b"b", b"c"]


def test_each_item_is_finished_once_by_competing_consumers_that_sometimes_fail(join):
    def consume(agent):
        finished = []
        while True:
            with contextlib.suppress(ZeroDivisionError), agent.queue("q").take() as item:
                if not item.value:
                    return finished
                if item.deliveries <= int(item.value) % 3:
                    raise ZeroDivisionError
                finished.append(int(item.value))

    calls = [Background(consume, agent) for agent in [join(), join()] * 2]
    queue = filled(join(), *map(str, range(40)))
    eventually(lambda: queue.length() == 0)
    filled(join(), *[""] * 4)
    assert sorted(number for call in calls for number in call.result()) == list(range(40))


def test_an_item_whose_consumer_raises_goes_ahead_of_later_items(join):
    queue = filled(join(), "a", "b")
    with pytest.raises(ZeroDivisionError), queue.take():
        raise ZeroDivisionError
    assert [finish(join()), finish(join())] == [(b"a", 2), (b"b", 1)]


@pytest.mark.parametrize("error", [errors.CancelledError, errors.AbortedError], ids=["closed", "replaced"])
def test_the_items_of_a_departed_consumer_return_in_their_first_order(join, error):
    consumer, other = join(0), join()
    queue = filled(consumer, "a", "b")
    with pytest.raises(error), contextlib.ExitStack() as held:
        with contextlib.suppress(ZeroDivisionError), queue.take():
            held.enter_context(queue.take())
            raise ZeroDivisionError
        held.enter_context(queue.take())  # The consumer now holds "b" and then "a".
        call = Background(finish, other)
        await_queue(other, held=2, takers=1)
        consumer.close() if error is errors.CancelledError else join(0)
    assert [call.result(), finish(other)] == [(b"a", 3), (b"b", 2)]


def test_ctrl_c_ends_a_take_or_returns_its_item_and_so_does_a_death(deploy, processes):
    deployment = deploy(heartbeat_timeout=2)
    body = """
        for _ in range(3):
            try:
                with agent.queue("q").take() as item:
                    print("delivery", item.deliveries)
                    while True:
                        time.sleep(0.05)
            except KeyboardInterrupt:
                print("interrupted")
    """
    consumer, agent = member_process(processes, deployment.address, 0, body), deployment.join()
    await_queue(agent, takers=1)
    consumer.signal(signal.SIGINT)
    consumer.expect("interrupted")
    filled(agent, "a")
    consumer.expect("delivery 1")
    consumer.signal(signal.SIGINT)
    consumer.expect("delivery 2")
    consumer.kill()
    assert finish(agent) == (b"a", 3)


@pytest.mark.parametrize("is_same_agent", [False, True])
def test_a_late_acknowledgement_fails_and_leaves_the_item_with_its_new_holder(join, is_same_agent):
    slow = join()
    queue, successor = filled(slow, "a"), slow if is_same_agent else join()
    with contextlib.ExitStack() as held:
        with pytest.raises(errors.FailedPreconditionError, match=r"lease of 0\.05 s"), queue.take(lease=0.05):
            assert held.enter_context(successor.queue("q").take()).deliveries == 2
        await_queue(slow, held=1)
    assert queue.length() == 0


def test_a_take_that_times_out_says_why_and_takes_nothing_later(join):
    agent = join()
    with pytest.raises(errors.DeadlineExceededError, match="'q': it is empty"):
        finish(agent, timeout=0.02)
    with filled(agent, "a").take() as item, pytest.raises(errors.DeadlineExceededError, match="hold its 1 item"):
        finish(agent, timeout=0.02)
    assert item.deliveries == 1


def test_a_take_that_is_cancelled_while_its_reply_is_in_flight_loses_nothing(join, relay):
    async def main(other):
        async with eg.AsyncAgent(relay.address) as agent:
            queue = agent.queue("q")
            await queue.put("a")
            relay.lose_replies()
            taking = asyncio.create_task(queue.take().__aenter__())
            await asyncio.to_thread(await_queue, other, held=1)
            taking.cancel()
            assert await asyncio.to_thread(finish, other) == (b"a", 1)
            relay.cut()

    asyncio.run(main(join()))


def test_a_coroutine_acknowledges_its_item_unless_it_is_cancelled_or_late(coordinator):
    async def hold(queue, has_item):
        async with queue.take():
            has_item.set()
            await asyncio.Event().wait()

    async def main():
        async with eg.AsyncAgent(coordinator.address) as agent:
            queue, has_item = agent.queue("q"), asyncio.Event()
            holding = asyncio.create_task(hold(queue, has_item))
            await queue.put("a")
            await has_item.wait()
            holding.cancel()
            with pytest.raises(errors.FailedPreconditionError):
                async with queue.take(lease=0.02), queue.take() as item:
                    assert (item.value, item.deliveries, await queue.length()) == (b"a", 3, 1)
            assert await queue.length() == 0 and holding.cancelled()

    asyncio.run(main())


def test_a_put_a_take_and_an_acknowledgement_whose_replies_are_lost_take_effect_once(lossy):  # noqa: F811
    agent, other, lose_reply = lossy
    queue = other.queue("q")
    lose_reply(lambda: agent.queue("q").put("a"), queue.length)
    queue.put("b")
    taking = agent.queue("q").take()
    item = lose_reply(taking.__enter__, lambda: status_of(other).queues[0].held)
    assert (item.value, item.deliveries, queue.length()) == (b"a", 1, 2)
    lose_reply(lambda: taking.__exit__(None, None, None), lambda: queue.length() == 1)
    assert finish(other) == (b"b", 1)


def test_a_restart_gives_a_holder_time_to_reconnect_whatever_its_lease(durable):
    agent = durable.join()
    with filled(agent, "a").take(lease=5):
        durable.restart()
        assert status_of(agent).queues[0].held_items[0].lease_left > 5


def test_items_holders_leases_and_counts_survive_a_restart(durable, monkeypatch):
    monkeypatch.setattr(countdowns, "RECOVERY_GRACE_S", 0)
    holder, other = durable.join(0), durable.join(1)
    queue = filled(holder, *"abcdefghijkl")
    with queue.take(), pytest.raises(errors.FailedPreconditionError), queue.take(lease=1):
        durable.restart()
        await_queue(other, waiting=11, held=1)
        assert finish(other) == (b"b", 2)
    assert b"".join(finish(other)[0] for _ in range(10)) == b"cdefghijkl"
    assert queue.length() == 0


def test_an_acknowledgement_that_could_not_be_sent_is_sent_once_the_coordinator_is_back(durable):
    holder, other = durable.join(timeout=1), durable.join()
    with pytest.raises(errors.UnavailableError), filled(holder, "a").take():
        durable.coordinator.stop()
    durable.coordinator.start()
    eventually(lambda: other.queue("q").length() == 0)


def test_a_run_that_has_only_items_is_kept_and_finished_items_leave_no_records(deploy, state):
    deployment = deploy(state=state)
    with deployment.join() as producer:
        filled(producer, "a")
    deployment.restart()
    with deployment.join() as consumer:
        assert finish(consumer) == (b"a", 1)
    deployment.coordinator.stop()
    assert not stored_kinds(state).keys() & {"item", "delivery", "reply"}


def test_a_removed_run_loses_its_queues_and_its_leases(deploy, state):
    deployment = deploy(state=state)
    holder, other = deployment.join(run="removed"), deployment.join()
    with pytest.raises(errors.AbortedError), filled(holder, "a").take(lease=0.3):
        other._connection.ask(requests.remove_run("removed", force=True))
    with pytest.raises(errors.DeadlineExceededError):
        other.get("never", timeout=0.3)  # This timer fires after the lease's timer would have fired.
    other.close()
    deployment.coordinator.stop()
    assert not stored_kinds(state).keys() & {"item", "delivery"}


def test_a_failed_strict_run_fails_its_takers_and_keeps_the_item(join):
    holder, observer = join(0, recoverable=False), join()
    with pytest.raises(errors.CancelledError), filled(holder, "a").take():
        call = Background(finish, join(1))
        await_queue(observer, held=1, takers=1)
        holder.report_error("out of memory")
        holder.close()
    failure(call, errors.UnknownError, "out of memory")
    assert finish(observer) == (b"a", 2)


def test_status_and_metrics_show_items_holders_and_takers(deploy):
    deployment = deploy(http="127.0.0.1:0")
    agent = deployment.join(0)
    with filled(agent, "a", "bc", "d").take(lease=600):
        call = Background(deployment.join(1).queue("idle").take().__enter__)
        eventually(lambda: len(status_of(agent).queues) == 2)
        busy, idle = status_of(agent).queues
        [item] = busy.held_items
        assert (busy.name, busy.waiting, busy.held, item.holder, item.deliveries) == ("q", 2, 1, task(0), 1)
        assert item.held_for + item.lease_left == pytest.approx(600)
        assert (idle.name, idle.takers) == ("idle", [task(1)]) and idle.waited > 0
        found = metrics(deployment.coordinator)
        names = ["queue_items waiting", "queue_items held", "queue_bytes", "open_waits take", "longest_wait_seconds"]
        assert [found[name] for name in names] == [2, 1, 7, 1, 0]
    deployment.join(1)
    failure(call, errors.AbortedError)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_ITEMS_PER_QUEUE", 2, "limit of 2 items"),
        ("MAX_KEYS_PER_RUN", 3, "limit of 3 keys and queued items"),
        ("MAX_BYTES_PER_RUN", 6, "GiB"),
    ],
)
def test_a_full_queue_or_run_takes_no_item_until_one_is_finished(join, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    agent = join()
    agent.insert("k", "v")
    queue = filled(agent, "a", "b")
    with queue.take(), pytest.raises(errors.ResourceExhaustedError, match=message):
        queue.put("c")
    queue.put("c")
    if limit.endswith("RUN"):
        with pytest.raises(errors.ResourceExhaustedError, match=message):
            agent.insert("l", "v")


def test_the_numbers_of_queues_and_of_held_items_are_limited(join, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUES_PER_RUN", 1)
    agent = join()
    queue = filled(agent, *"abcde")
    with pytest.raises(errors.ResourceExhaustedError, match="1 queues"):
        agent.queue("other").put("a")
    monkeypatch.setattr(limits, "MAX_WAITS_PER_AGENT", 4)
    with contextlib.ExitStack() as held, pytest.raises(errors.ResourceExhaustedError, match="4 held items"):
        for _ in range(5):
            held.enter_context(queue.take())
    finish(agent)
    agent.queue("other").put("a")


def test_bad_arguments_are_refused_and_take_no_item(join):
    agent = join()
    queue = filled(agent, "a")
    for name in ["", "q" * 5000, None]:
        with pytest.raises(errors.InvalidArgumentError, match="queue's name"):
            agent.queue(name)
    with pytest.raises(TypeError, match="bytes or str"):
        queue.put(1)
    for argument in ["lease", "timeout"]:
        for seconds in [0, -1, math.nan, "1"]:
            with pytest.raises(errors.InvalidArgumentError, match=f"{argument} is"):
                finish(agent, **{argument: seconds})
    assert finish(agent, lease=math.inf, timeout=None) == (b"a", 1)
