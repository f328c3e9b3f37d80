"""Coordinator and member processes that are killed repeatedly."""

import json

import portpicker
import pytest

import eagerly as eg
from tests.coordination.staging import arrive, coordinator_process, member_process, task
from tests.support.waiting import eventually

AGENTS = 8
KILLS = 20


def test_every_acknowledged_write_is_there_once_after_twenty_kills_and_no_agent_sees_an_error(processes):
    body = """
        import json
        counts = []
        while agent.try_get("stop") is None:
            counts.append(agent.increment("count"))
            agent.insert(f"taken/{counts[-1]}", agent.task)
        agent.barrier("done")
        agent.insert("reports/" + agent.task, json.dumps(counts))
    """
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    server = coordinator_process(processes, address=address)
    members = [member_process(processes, address, index, body, jobs={"worker": AGENTS}) for index in range(AGENTS)]
    with eg.Agent(address) as agent:
        for _ in range(KILLS):
            with agent.watch("taken", timeout=60) as watch:
                start, writers = int(agent.get("count")), set()
                while len(writers) < AGENTS:  # Every agent must be writing when the coordinator is killed.
                    if int((event := next(watch)).key.removeprefix("taken/")) > start:
                        writers.add(event.value)
            server.kill()
            server = coordinator_process(processes, address=address)
        agent.insert("stop", "")
        for member in members:
            assert (member.finish(), member.output) == (0, "joined\n")
        reports = {task(index): json.loads(agent.get("reports/" + task(index))) for index in range(AGENTS)}
        counts = sorted(count for report in reports.values() for count in report)
        assert counts == list(range(1, int(agent.get("count")) + 1))
        assert agent.list("taken") == {
            f"taken/{n}": writer.encode() for writer, report in reports.items() for n in report
        }
        assert [(member.state, member.incarnation) for member in agent.members().values()] == [("left", 1)] * AGENTS


def test_a_member_that_dies_while_the_coordinator_is_down_is_still_detected(processes, tmp_path):
    with eg.Coordinator(f"127.0.0.1:{portpicker.pick_unused_port()}", state=tmp_path / "state.db") as coordinator:
        victim = member_process(processes, coordinator.address, 1)
        with eg.Agent(coordinator.address, task=task(0)) as agent:
            call = arrive(agent, "b")
            coordinator.stop()
            victim.kill()
            coordinator.start()
            with pytest.raises(eg.errors.InternalError, match=r"task:1 \(dead.*60 s"):
                call.result(timeout=120)


def test_with_the_default_timeout_a_busy_member_stays_alive_and_a_suspended_one_is_evicted(
    coordinator, join, processes
):
    body = "import ctypes; ctypes.PyDLL(None).sleep(15); agent.insert('alive', '')"
    busy = member_process(processes, coordinator.address, 0, body)
    member_process(processes, coordinator.address, 1).pause()
    agent = join()
    eventually(lambda: agent.members()[task(1)].state == "dead")
    assert busy.finish() == 0, busy.output
