import pytest

from eagerly import errors
from tests.coordination.staging import await_waiters, member_process, task
from tests.support.waiting import Background


def take(agent, name="lock", **options):
    with agent.lock(name, **options) as fence:
        return fence


def test_a_lock_is_mutually_exclusive_and_its_fences_increase(join):
    def count(agent):
        for _ in range(10):
            with agent.lock("lock") as fence:
                last, total = map(int, (agent.try_get("seen") or b"0 0").split())
                assert fence > last
                agent.insert("seen", f"{fence} {total + 1}", overwrite=True)

    for call in [Background(count, agent) for agent in [join(), join()] * 2]:
        call.result()
    assert join().get("seen").split()[1] == b"40"


def test_a_lock_is_granted_in_request_order(join):
    holder, calls = join(), []
    with holder.lock("lock"):
        for count in (1, 2, 3):
            calls.append(Background(take, join()))
            await_waiters(holder, "lock", count)
    fences = [call.result() for call in calls]
    assert fences == sorted(set(fences))


def test_a_wait_for_a_lock_times_out_naming_the_holder(join):
    holder, other = join(0), join(1)
    with holder.lock("lock"), pytest.raises(errors.DeadlineExceededError, match=task(0)):
        take(other, timeout=0.05)
    assert take(holder)


def test_an_exception_frees_the_lock(join):
    agent = join()
    with pytest.raises(ZeroDivisionError), agent.lock("lock"):
        raise ZeroDivisionError
    assert take(agent, timeout=30)


def test_a_killed_holder_loses_its_lock_and_its_ephemeral_keys(deploy, processes):
    deployment = deploy(heartbeat_timeout=2)
    body = """
        agent.insert("mine", "", ephemeral=True)
        with agent.lock("lock") as fence:
            print("fence", fence)
            time.sleep(600)
    """
    holder, agent = member_process(processes, deployment.address, 0, body), deployment.join()
    fence = int(holder.expect(r"fence (\d+)")[1])
    call = Background(take, agent)
    await_waiters(agent, "lock")
    holder.kill()
    assert call.result() > fence
    assert agent.list() == {}


def test_a_replaced_holder_gets_an_error_when_it_leaves_the_block(join):
    with pytest.raises(errors.AbortedError), join(0).lock("lock") as fence:
        assert take(join(0)) > fence


def test_a_lock_is_still_held_after_a_restart(durable):
    holder, other = durable.join(0), durable.join(1)
    with holder.lock("lock") as fence:
        durable.restart()
        call = Background(take, other)
        await_waiters(holder, "lock")
    assert call.result() > fence


def test_a_release_that_could_not_be_sent_is_sent_once_the_coordinator_is_back(durable):
    holder, other = durable.join(timeout=1), durable.join()
    with pytest.raises(errors.UnavailableError), holder.lock("lock"):
        durable.coordinator.stop()
    durable.coordinator.start()
    assert take(other, timeout=30)
