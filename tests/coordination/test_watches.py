import itertools

import pytest

from eagerly import errors
from eagerly_coordination import limits
from tests.coordination.staging import member_process, task
from tests.support.relay import Relay
from tests.support.waiting import Background, eventually

MIB = b"x" * (1 << 20)


def changes(watch, count):
    return [(event.key, event.value) for event in itertools.islice(watch, count)]


def test_a_watch_gives_a_snapshot_and_then_every_change_below_its_directory(join):
    agent, writer = join(), join()
    writer.insert("d/b", "1")
    writer.insert("d/a", "2")
    with agent.watch("d") as watch:
        for key in ("d", "d0", "other/d/x"):
            writer.insert(key, "beside")
        writer.increment("d/a")
        writer.insert("d/deep/c", "", ephemeral=True)
        writer.delete("d/b")
        writer.close()
        events = list(itertools.islice(watch, 6))
    assert [(event.key, event.value) for event in events] == [
        *[("d/b", b"1"), ("d/a", b"2")],
        *[("d/a", b"3"), ("d/deep/c", b""), ("d/b", None), ("d/deep/c", None)],
    ]
    assert all(early.revision < late.revision for early, late in itertools.pairwise(events))


def test_a_watch_remains_usable_after_a_timeout(join):
    agent = join()
    watch = agent.watch(timeout=0.05)
    with pytest.raises(errors.DeadlineExceededError):
        next(watch)
    agent.insert("a", "1")
    assert changes(watch, 1) == [("a", b"1")]


def test_closing_a_watch_ends_its_iteration_on_another_thread(join):
    watch = join().watch()
    call = Background(list, watch)
    watch.close()
    assert call.result() == []


def test_watching_members_shows_each_join_and_departure(join):
    first = join(0)
    with join().watch_members() as watch:
        join(1).report_error("broken")
        join(1)
        first.close()
        seen = [(member.task, member.state, member.incarnation) for member in itertools.islice(watch, 5)]
    assert seen == [
        *[(task(0), "alive", 1), (task(1), "alive", 1), (task(1), "failed", 1)],
        *[(task(1), "alive", 2), (task(0), "left", 1)],
    ]


def test_a_watch_misses_and_repeats_nothing_across_a_restart(durable):
    with Relay(durable.address) as relay:
        watcher, writer = durable.join(address=relay.address), durable.join()
        watch = watcher.watch()
        writer.increment("n")
        assert changes(watch, 1) == [("n", b"1")]
        relay.lose_replies()
        writer.increment("n")
        relay.cut(stay_down=True)
        durable.restart()
        writer.increment("n")
        relay.accept_new()
        writer.increment("n")
        assert changes(watch, 3) == [("n", b"2"), ("n", b"3"), ("n", b"4")]
        watcher.close()


def test_a_watch_that_missed_too_many_events_while_disconnected_raises(durable):
    with Relay(durable.address) as relay:
        watcher, writer = durable.join(address=relay.address), durable.join()
        watch = watcher.watch("quiet")
        relay.cut(stay_down=True)
        durable.restart()  # The watcher now has a minute to reconnect.
        for _ in range(5):
            writer.insert("quiet/a", MIB * 8, overwrite=True)
        relay.accept_new()
        with pytest.raises(errors.OutOfRangeError, match="missed events"):
            next(watch)
        watcher.close()


def test_the_watch_of_an_unchanged_directory_resumes_after_many_events_elsewhere(join, relay):
    watcher, writer = join(address=relay.address), join()
    watch = watcher.watch("quiet")
    for _ in range(6):
        writer.insert("busy", MIB * 8, overwrite=True)
    watcher.try_get("quiet/a")  # This reply arrives after every event that was sent to the watch.
    relay.cut()
    writer.insert("quiet/a", "1")
    assert changes(watch, 1) == [("quiet/a", b"1")]
    watcher.close()


def test_an_unread_watch_fails_without_gaps_in_its_events_and_affects_no_other_watch(join, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_EVENTS", 20)
    agent = join()
    slow, quick = agent.watch(), agent.watch()
    for count in range(1, 51):
        agent.increment("n")
        assert changes(quick, 1) == [("n", b"%d" % count)]
    assert changes(slow, 20) == [("n", b"%d" % count) for count in range(1, 21)]
    with pytest.raises(errors.OutOfRangeError, match="Start a new watch"):
        next(slow)
    assert changes(agent.watch(), 1) == [("n", b"50")]


def test_a_suspended_watcher_blocks_no_other_agent_and_is_told_that_it_missed_events(deploy, processes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_EVENT_BYTES", 4 << 20)
    monkeypatch.setattr(limits, "KEPT_EVENTS", 1000)
    deployment = deploy(heartbeat_timeout=600)
    body = """
        watch = agent.watch()
        print("watching")
        try:
            for count, event in enumerate(watch):
                assert event.key == str(count)
        except eg.errors.OutOfRangeError:
            agent.insert("told", "")
    """
    frozen, writer = member_process(processes, deployment.address, 0, body), deployment.join()
    frozen.expect("watching")
    frozen.pause()
    watch = deployment.join().watch()
    for count in range(64):
        writer.insert(str(count), MIB)
        assert next(watch).key == str(count)
    frozen.resume()
    assert frozen.finish() == 0, frozen.output
    assert eventually(lambda: writer.try_get("told") is not None)
