import asyncio
import random
import signal
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination.agent import requests
from eagerly_core.error_wire import decode_missing
from tests.coordination.staging import failure, member_process, status_of, task
from tests.support.relay import Relay
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually


def stop_step(agent):
    """Wait until the run's newest notice has a stop step, and return that step."""
    eventually(lambda: (notices := status_of(agent).preemptions) and notices[0].HasField("stop_step"))
    return status_of(agent).preemptions[0].stop_step


def unreported(agent):
    return set(decode_missing(status_of(agent).preemptions[0].missing))


def at_steps(agents, steps):
    """Have each agent pass its step, and return the agents."""
    assert not any(agent.should_stop(step) for agent, step in zip(agents, steps, strict=True))
    return agents


def test_members_stop_after_the_highest_passed_step_although_none_is_in_should_stop(join):
    slow, fast = at_steps([join(0), join(1)], [3, 7])
    idle = join(2)
    join().preempt()
    assert stop_step(slow) == 8
    fast.preempt()
    for agent in slow, fast, idle, join(3):
        assert [agent.should_stop(step) for step in (7, np.int64(8), 9, 0)] == [False, True, True, True]
    slow.close()
    assert slow.should_stop(9)
    history = fast._connection.ask(requests.history()).entries
    assert [entry.detail for entry in history if entry.kind == entry.PREEMPTION] == [
        "the run got a preemption notice",
        "the members agreed to stop at step 8",
    ]


@pytest.mark.parametrize("seed", range(6))
def test_members_that_meet_in_a_collective_stop_at_the_same_step(join, seed):
    rng = random.Random(seed)
    agents, stride, collective = [join(index) for index in range(3)], rng.randint(1, 5), threading.Barrier(3)
    notice_steps = [stride * rng.randint(0, 20)] * 2 + [None]  # Two members get a notice at once.

    def train(agent, notice_step):
        step = 0
        while not agent.should_stop(step):
            if step == notice_step:
                Background(agent.preempt)
            collective.wait(TEST_TIMEOUT_S)
            step += stride
        return step

    stops = {call.result() for call in [Background(train, *pair) for pair in zip(agents, notice_steps, strict=True)]}
    assert len(stops) == 1 and stops.pop() > notice_steps[0]


def test_steps_need_no_coordinator(join, relay):
    [agent] = at_steps([join(0, relay.address)], [0])
    relay.cut(stay_down=True)
    assert not any(agent.should_stop(step) for step in range(1000))
    relay.accept_new()
    agent.close()


def test_a_notice_before_the_first_call_stops_the_members_at_their_first_step(join):
    first, second = join(0), join(1)
    first.preempt()
    assert not status_of(first).preemptions[0].HasField("stop_step")
    assert first.should_stop(500) and not second.should_stop(499) and second.should_stop(500)


def test_the_agreement_waits_for_a_disconnected_member_across_restarts(durable):
    with Relay(durable.address) as relay:
        near, far = at_steps([durable.join(0), durable.join(1, relay.address)], [3, 4])
        relay.refuse_new()
        durable.restart()
        near.preempt()
        assert not far.should_stop(9)
        eventually(lambda: unreported(near) == {task(1)})
        with pytest.raises(errors.DeadlineExceededError, match="did not report a step") as caught:
            near.should_stop(4, timeout=0.05)
        assert caught.value.missing == {task(1): "disconnected, and may yet come back"}
        late = durable.join(2)
        calls = [Background(near.should_stop, 4), Background(late.should_stop, 0)]
        durable.restart()
        relay.accept_new()
        assert [call.result() for call in calls] == [False, False]
        durable.restart()
        assert stop_step(near) == 10
        assert all(agent.should_stop(10) for agent in (near, far, late))
        far.close()


def test_a_task_that_joins_before_the_others_have_reconnected_stops_with_them(durable):
    with Relay(durable.address) as relay:
        [early] = at_steps([durable.join(0, relay.address)], [3])
        relay.refuse_new()
        durable.restart()
        durable.join().preempt()
        [late] = at_steps([durable.join(1)], [6])
        durable.restart()
        relay.accept_new()
        assert stop_step(late) == 7
        assert early.should_stop(7) and late.should_stop(7)
        early.close()


def test_the_agreement_ends_when_the_member_that_it_waits_for_is_gone(join, relay):
    survivor, lost = at_steps([join(0), join(1, relay.address)], [3, 50])
    relay.lose_replies()
    survivor.preempt()
    eventually(lambda: unreported(survivor) == {task(1)})
    call = Background(survivor.should_stop, 4)
    replacement = join(1)
    assert call.result() and not replacement.should_stop(4)
    relay.cut()
    eventually(lambda: lost._connection.has_ended)
    with pytest.raises(errors.AbortedError, match="replaced"):
        lost.should_stop(51)


def test_a_restarted_job_ignores_the_old_notice_and_obeys_a_new_one(join):
    driver = join(9)  # This member outlives the job, and never calls should_stop.
    first, second = at_steps([join(0), join(1)], [5, 5])
    driver.preempt()
    assert stop_step(driver) == 6
    first.close()
    restarted = at_steps([join(2), join(0)], [6, 6])
    second.preempt()  # The old job's last member gets its own notice late.
    at_steps(restarted, [20, 21])
    assert second.should_stop(6)
    driver.preempt()
    assert stop_step(driver) == 22
    assert all(agent.should_stop(22) for agent in restarted)


def test_a_worker_neither_delays_a_notice_nor_keeps_it(join, coordinator):
    observer = join()
    with eg.Server(eg.ServerDef({"ps": ["127.0.0.1:0"]}, "ps"), coordinator=coordinator.address):
        with pytest.raises(errors.FailedPreconditionError, match="no live member that can call should_stop"):
            observer.preempt()
        [trainer] = at_steps([join(0)], [1])
        observer.preempt()
        assert stop_step(observer) == 2
        trainer.close()
        assert not status_of(observer).preemptions


def test_should_stop_raises_once_a_strict_run_has_failed(join):
    agents = at_steps([join(0, recoverable=False), join(1)], [0, 0])
    agents[1].report_error("out of memory")
    for agent in agents:
        failure(Background(eventually, lambda agent=agent: agent.should_stop(1)), errors.UnknownError, "out of memory")


def test_bad_calls_are_explained(join):
    member, observer = join(0), join()
    for step in (-1, 1 << 63, 1.5, None):
        with pytest.raises(errors.InvalidArgumentError, match="step is"):
            member.should_stop(step)
    failure(Background(observer.should_stop, 0), errors.FailedPreconditionError, "Only a member")
    failure(Background(member.preempt_on_sigterm), errors.FailedPreconditionError, "on the main thread")
    with pytest.raises(errors.FailedPreconditionError, match="Only a member"):
        observer.preempt_on_sigterm()
    with pytest.raises(errors.NotFoundError, match="not a live member"):
        observer._connection.ask(requests.preempt(task(1)))


def test_an_async_agent_can_cancel_its_wait_and_still_stops_with_the_others(join, coordinator, relay):
    [other] = at_steps([join(1, relay.address)], [6])

    async def main():
        async with eg.AsyncAgent(coordinator.address, task=task(0)) as agent:
            assert not await agent.should_stop(2)
            relay.lose_replies()
            await agent.preempt()
            eventually(lambda: unreported(observer) == {task(1)})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(agent.should_stop(3), 0.02)
            relay.cut()
            return [await agent.should_stop(step) for step in (6, 7)]

    observer = join()
    assert asyncio.run(main()) == [False, True] and other.should_stop(7)
    other.close()


def test_sigterm_gives_a_notice_until_the_last_agent_closes(join, coordinator, processes):
    body = """
        import threading

        def close_on_another_thread(agent):
            thread = threading.Thread(target=agent.close)
            thread.start()
            thread.join()

        def member(run):
            joined = eg.Agent(sys.argv[1], run=run, task=agent.task)
            joined.preempt_on_sigterm()
            return joined

        own = lambda *_: print("own handler")
        signal.signal(signal.SIGTERM, own)
        agent.preempt_on_sigterm()
        agent.preempt_on_sigterm()
        member("closed").close()
        if os.fork() == 0:
            os._exit(signal.getsignal(signal.SIGTERM) is not own)
        assert os.wait()[1] == 0
        agent.should_stop(11)
        print("ready")
        agent.get("agreed")
        assert agent.should_stop(12)
        agent.close()
        assert signal.getsignal(signal.SIGTERM) is own

        close_on_another_thread(member("handled"))
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        close_on_another_thread(member("default"))
        signal.raise_signal(signal.SIGTERM)
    """
    [peer] = at_steps([join(1)], [4])
    process = member_process(processes, coordinator.address, 0, body.replace("sys.argv[1]", repr(coordinator.address)))
    process.expect("ready")
    process.signal(signal.SIGTERM)
    assert stop_step(peer) == 12 and status_of(peer).preemptions[0].task == task(0)
    peer.insert("agreed", "")
    assert process.finish() == -signal.SIGTERM, process.output
    assert process.output.count("own handler") == 1
