import logging
import signal
import time

import pytest

from eagerly import errors
from eagerly_core import waiting
from tests.coordination.staging import await_waiters, member_process, task, waiters

WAITS = {
    "k": "agent.get('k')",
    "b": "agent.barrier('b')",
    "lock": "agent.lock('lock').__enter__()",
    "wait_for_all()": "agent.wait_for_all()",
    "alive_tasks()": "agent.alive_tasks()",
}


def test_ctrl_c_ends_each_wait_on_both_ends_and_leaves_the_agent_usable(coordinator, join, processes):
    body = f"""
        for name, wait in {WAITS!r}.items():
            try:
                eval(compile(wait, name, "eval"))  # An interrupted eval of a str makes Python exit by SIGINT.
            except KeyboardInterrupt:
                print("interrupted")
            agent.get("go on/" + name)
        with agent.lock("lock"):
            pass
    """
    agent = join(1, jobs={"worker": 3})
    with agent.lock("lock"):
        process = member_process(processes, coordinator.address, 0, body)
        for name in WAITS:
            await_waiters(agent, name)
            sent = time.monotonic()
            process.signal(signal.SIGINT)
            process.expect("interrupted")
            assert time.monotonic() - sent < 1
            await_waiters(agent, f"go on/{name}")
            assert waiters(agent, name) == []
            agent.insert(f"go on/{name}", "")
    assert process.finish() == 0, process.output
    assert agent.members()[task(0)].state == "left"


def test_ctrl_c_that_lands_on_another_thread_still_ends_a_wait(coordinator, join, processes):
    body = """
        import threading
        threading.Thread(target=lambda: agent.get("now") and signal.raise_signal(signal.SIGINT)).start()
        agent.get("never")
    """
    process, agent = member_process(processes, coordinator.address, 0, body), join()
    await_waiters(agent, "never")
    sent = time.monotonic()
    agent.insert("now", "1")
    process.expect("KeyboardInterrupt")
    assert time.monotonic() - sent < 5


def test_a_long_wait_logs_what_it_is_waiting_for(join, caplog, monkeypatch):
    monkeypatch.setattr(waiting, "REPORT_EVERY_S", 0.05)
    with caplog.at_level(logging.WARNING, "eagerly"), pytest.raises(errors.DeadlineExceededError):
        join().get("config/rate", timeout=0.5)
    assert "Still waiting" in caplog.text
    assert "config/rate" in caplog.text
