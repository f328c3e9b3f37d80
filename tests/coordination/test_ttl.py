"""Keys that expire. The simulation checks the exact moment of each expiry, also across restarts and pauses."""

import math
import signal
import time

import pytest
from typer.testing import CliRunner

import eagerly as eg
from eagerly import errors
from eagerly.cli import app
from eagerly_coordination.agent import requests
from eagerly_coordination.machine.effects import StreamId
from eagerly_coordination.machine.machine import Machine
from eagerly_protos import coordination_pb2 as pb
from tests.coordination.staging import coordinator_process
from tests.support.waiting import eventually


def outlast(agent, ttl):
    """Return once every countdown of at most `ttl` seconds that is running now has ended."""
    agent.insert("marker", "", ttl=ttl)
    eventually(lambda: agent.try_get("marker") is None)


def test_an_expiry_is_an_ordinary_deletion_of_one_key_that_outlives_its_writer(join):
    agent, writer = join(), join()
    with agent.watch() as watch:
        writer.insert("a/below", "kept")
        writer.insert("a", "1", ttl=0.05)
        writer.insert("ephemeral", "1", ephemeral=True, ttl=1000)
        writer.insert("lasting", "1", ttl=1000)
        writer.close()
        deleted = (event.key for event in watch if event.value is None)
        assert {next(deleted), next(deleted)} == {"a", "ephemeral"}
    assert list(agent.list()) == ["a/below", "lasting"]


def test_an_insert_replaces_the_ttl_and_other_writes_keep_it(join):
    agent = join()
    writes = {
        "insert": lambda key: agent.insert(key, "2", overwrite=True),
        "longer": lambda key: agent.insert(key, "2", overwrite=True, ttl=1000),
        "recreated": lambda key: (agent.delete(key), agent.increment(key)),
        "increment": agent.increment,
        "swap": lambda key: agent.compare_and_swap(key, "1", "2"),
        "transaction": lambda key: agent.transaction(expect={key: "1"}, write={key: "2"}),
    }
    for key, write in writes.items():
        agent.insert(key, "1", ttl=1)
        write(key)
    outlast(agent, ttl=1)
    assert list(agent.list()) == ["insert", "longer", "recreated"]


def test_a_bad_ttl_is_refused(join):
    agent = join()
    for ttl in (0, -1, math.nan, math.inf, 10**400, "1", True):
        with pytest.raises(errors.InvalidArgumentError, match="ttl is"):
            agent.insert("a", "1", ttl=ttl)
    assert agent.list() == {}


def test_a_restart_gives_the_holder_time_to_reconnect_and_keeps_the_ttl(durable):
    agent = durable.join()
    agent.insert("a", "1", ttl=1)
    durable.restart()
    outlast(agent, ttl=1)
    assert agent.increment("a") == 2
    eventually(lambda: agent.try_get("a") is None)


def test_a_removed_runs_countdown_does_not_delete_a_later_key(durable):
    durable.join().insert("a", "old", ttl=0.3)
    durable.join(run="other")._connection.ask(requests.remove_run("default", force=True))
    agent = durable.join()
    agent.insert("a", "new")
    outlast(agent, ttl=0.3)
    durable.restart()
    assert agent.list() == {"a": b"new"}


def test_time_in_which_the_coordinator_is_suspended_does_not_count(processes):
    server = coordinator_process(processes, state="memory")
    with eg.Agent(server.address) as agent:
        agent.insert("a", "mine", ttl=1)
        server.signal(signal.SIGSTOP)
        time.sleep(1.2)
        server.signal(signal.SIGCONT)
        assert agent.compare_and_swap("a", "mine", "mine")


def test_a_key_has_one_timer_however_often_it_is_written():
    machine = Machine([], now=0, grace_s=2, run_ttl_s=None)
    machine.connect(pb.Hello(agent="agent", run="run", attempt=1))
    for number in range(1, 200):
        request = (
            requests.increment("a", 1) if number % 3 == 2 else requests.insert("a", "1", True, False, 50)
        ).request
        request.number = number
        machine.advance(number, after_pause=number % 5 == 0)
        machine.receive(StreamId("agent", 1), pb.Requests(requests=[request]))
        assert len(machine._clock._timers) == 1
    machine.advance(250)
    assert not machine._clock._timers and not machine.runs["run"].keys


def test_the_command_line_has_ttls_and_pages(coordinator, join):
    def kv(*arguments):
        done = CliRunner().invoke(app, ["kv", *arguments, "--coordinator", coordinator.address])
        assert done.exit_code == 0, done.output
        return done.output

    agent = join()
    agent.transaction(write={"d/a": "1", "d/b": "2", "d/c": "3"})
    assert kv("ls", "d", "--limit", "1", "--after", "d/a") == "d/b\t2\n"
    kv("put", "d/a", "brief", "--overwrite", "--ttl", "0.01")
    eventually(lambda: agent.try_get("d/a") is None)
