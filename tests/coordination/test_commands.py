import json
import re
import signal

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import arrive, await_waiters, coordinator_process, task
from tests.support.processes import EAGERLY
from tests.support.waiting import Background, eventually


@pytest.fixture
def command(processes, coordinator):
    def run(*arguments, fails=False, address=coordinator.address, **options):
        done = processes.eagerly(*arguments, EAGERLY_COORDINATOR=address, **options)
        assert done.returncode == fails, done.stderr
        assert fails or done.stderr == b""
        return (done.stderr if fails else done.stdout).decode("latin-1")

    return run


def test_status_shows_members_deaths_and_waiters(join, command):
    agents = [join(index, jobs={"worker": 6}) for index in range(4)]
    agents[3].report_error("out of \x1b[31mmemory")
    arrive(agents[0], "step", tasks=map(task, (0, 1, 4)))
    Background(agents[1].get, "input")
    await_waiters(agents[1], "input")
    with agents[2].lock("saving") as fence:
        document, text = json.loads(command("status", "--json")), command("status")

    assert [member["state"] for member in document["members"]] == ["alive", "alive", "alive", "failed"]
    assert document["unregistered"] == [task(4), task(5)]
    assert [(death["task"], death["error"]) for death in document["deaths"]] == [(task(3), "out of \x1b[31mmemory")]
    assert [(barrier["name"], barrier["waiters"], barrier["missing"]) for barrier in document["barriers"]] == [
        ("step", [task(0)], {task(1): "waiting for the key 'input'", task(4): "never registered"})
    ]
    assert [(get["name"], get["waiters"]) for get in document["gets"]] == [("input", [task(1)])]
    (lock,) = document["locks"]
    assert lock.items() >= {"name": "saving", "holder": task(2), "fence": fence, "waiters": []}.items()
    for line in [
        "3 of 6 members alive",
        "Never registered: /job:worker/task:4-5",
        rf"task:0 +alive .*{eg.__version__}",
        r"task:3 +1 .*out of \\x1b\[31mmemory",
        r"step .*task:0 .*task:1 \(waiting for the key 'input'\)\n.*task:4 \(never registered\)",
        r"input .*task:1",
        rf"saving +{task(2)} +{fence}",
    ]:
        assert re.search(line, text), text


def test_status_can_be_watched_until_ctrl_c(coordinator, join, processes):
    process = processes.start(*EAGERLY, "status", "--watch", "--coordinator", coordinator.address, "--run", "mine")
    process.expect("'mine'.* 0 of 0 members")
    join(0, run="mine")
    process.expect("1 of 1 members")
    process.signal(signal.SIGINT)
    process.finish()
    assert "Traceback" not in process.output


def test_runs_are_listed_and_removed_but_one_in_use_only_by_force(durable, command):
    with durable.join(run="finished") as agent:
        agent.insert("a", "1")
    busy = durable.join(0, run="busy")
    options = {"address": durable.address}
    assert re.search(r"busy +0 +1 +1 +in use\nfinished +1 +0 +0 +\d+ s", command("runs", "ls", **options))
    assert "Did you mean 'finished'" in command("runs", "rm", "finishd", fails=True, **options)
    assert "--force" in command("runs", "rm", "busy", fails=True, **options)
    command("runs", "rm", "busy", "--force", **options)
    with pytest.raises(errors.AbortedError, match="removed"):
        busy.insert("a", "1")
    durable.restart()
    assert [run["name"] for run in json.loads(command("runs", "ls", "--json", **options))] == ["finished"]


def test_a_run_expires_only_once_it_has_no_agents(processes, command):
    server = coordinator_process(processes, "--run-ttl", 0.2)
    with eg.Agent(server.address, run="busy") as busy:
        busy.insert("a", "1")
        with eg.Agent(server.address, run="finished") as agent:
            agent.insert("a", "1")
        eventually(lambda: "finished" not in command("runs", "ls", address=server.address))
        assert busy.list() == {"a": b"1"}


def test_keys_are_put_read_listed_watched_and_removed(coordinator, processes, command):
    watch = processes.start(*EAGERLY, "kv", "watch", "d", "--coordinator", coordinator.address)
    command("kv", "put", "d/a", "-", stdin=b"\xff\n")
    watch.expect(r"^1\tput\td/a\t\\xff\\n$")
    assert "--overwrite" in command("kv", "put", "d/a", "2", fails=True)
    assert command("kv", "get", "d/a") == "\xff\n"
    assert command("kv", "ls") == "d/a\t\\xff\\n\n"
    assert command("kv", "rm", "d") == "Deleted 1 key.\n"
    watch.expect(r"^2\trm\td/a$")
    assert "no key 'd/a'" in command("kv", "get", "d/a", fails=True)
