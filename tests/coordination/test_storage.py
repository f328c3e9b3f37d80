import contextlib
import resource
import sqlite3
import sys
from pathlib import Path

import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from tests.coordination.staging import coordinator_process, stored_kinds, task, together
from tests.support.waiting import Background


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_a_file_of_the_first_format_still_opens(deploy, state):
    run_sql(state, Path(__file__).with_name("format_1.sql").read_text())
    deployment = deploy(state=state)
    agent = deployment.join(0, run="old")
    assert agent.list() == {"config/rate": b"0.1", "steps": b"7"}  # The previous coordinator's ephemeral key is gone.
    assert [(member.state, member.incarnation, member.error) for member in agent.members().values()] == [
        ("alive", 2, "replaced by a new incarnation"),
        ("alive", 1, None),
        ("failed", 1, "out of memory"),
    ]
    with pytest.raises(errors.DeadlineExceededError, match=task(1)), agent.lock("lock", timeout=0.05):
        pass
    with pytest.raises(errors.FailedPreconditionError, match="already failed"):
        agent.cancel_barrier("b")
    with pytest.raises(errors.InvalidArgumentError, match="'worker': 3"):
        deployment.join(run="old", jobs={"worker": 1})


def test_a_second_coordinator_on_one_file_is_refused_and_the_first_continues(durable, state, processes):
    agent = durable.join()
    agent.increment("n")
    with pytest.raises(errors.FailedPreconditionError, match="in use by another coordinator"):
        eg.Coordinator(state=state).start()
    refused = processes.eagerly("coordinator", "--listen", "127.0.0.1:0", "--state", state)
    assert refused.returncode == 1
    assert b"in use by another coordinator" in refused.stderr
    agent.increment("n")
    durable.restart()
    assert agent.get("n") == b"2"


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("my thesis\n" * 100),
        lambda path: path.write_text("\n"),
        lambda path: run_sql(path, "CREATE TABLE records (x); INSERT INTO records VALUES (1);"),
        lambda path: run_sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE mine (x);"),
    ],
    ids=["text", "one byte", "database", "database with a log"],
)
def test_an_unrecognised_file_is_refused_and_left_untouched(state, make):
    make(state)
    before = state.read_bytes()
    with pytest.raises(errors.InvalidArgumentError, match="not an eagerly state file"):
        eg.Coordinator(state=state).start()
    assert state.read_bytes() == before
    assert list(state.parent.iterdir()) == [state]


@pytest.mark.parametrize(
    ("script", "error_class", "expected_message"),
    [
        ("PRAGMA user_version = 3", errors.FailedPreconditionError, r"format version 3.*up to version 2"),
        ("INSERT INTO records VALUES ('r', 'key', 'k', x'ffff')", errors.DataLossError, "damaged"),
    ],
    ids=["newer", "damaged"],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_untouched(state, script, error_class, expected_message):
    eg.Coordinator(state=state).start().stop()
    run_sql(state, script)
    before = state.read_bytes()
    with pytest.raises(error_class, match=expected_message):
        eg.Coordinator(state=state).start()
    assert state.read_bytes() == before


def test_an_unusable_path_is_named_in_the_error(tmp_path):
    for path in (tmp_path, tmp_path / "no folder" / "state.db"):
        with pytest.raises(errors.FailedPreconditionError, match=str(path)):
            eg.Coordinator(state=path).start()


def test_a_new_file_is_accessible_only_to_its_owner(durable, state):
    durable.join().insert("secret", "")
    assert {path.stat().st_mode & 0o777 for path in state.parent.iterdir()} == {0o600}


@pytest.mark.skipif(sys.platform != "linux", reason="It needs prlimit.")
def test_a_full_disk_refuses_writes_serves_reads_and_loses_nothing(processes, fixed_address):
    def allow(size_bytes):
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))

    server = coordinator_process(processes, address=fixed_address)
    with eg.Agent(fixed_address, task=task(0)) as agent, eg.Agent(fixed_address) as other:
        waiting, written = Background(other.get, "afterwards"), {}
        allow(300_000)
        with pytest.raises(errors.ResourceExhaustedError, match=r"state\.db.*disk may be full"):
            for count in range(100):
                agent.insert(f"d/{count}", bytes(20_000))
                written[f"d/{count}"] = bytes(20_000)
        assert written
        assert other.list() == written

        allow(resource.RLIM_INFINITY)
        with pytest.raises(errors.ResourceExhaustedError), agent.lock("lock"):
            allow(1)
        with pytest.raises(errors.ResourceExhaustedError):
            agent.increment("n")
        allow(resource.RLIM_INFINITY)
        with other.lock("lock", timeout=30):  # The release that was refused has been sent again.
            agent.insert("afterwards", "1")
        assert waiting.result() == b"1"

        server.kill()
        coordinator_process(processes, address=fixed_address)
        assert agent.list() == {**written, "afterwards": b"1"}
        assert agent.increment("n") == 1


def test_what_is_stored_does_not_grow_with_requests_barriers_events_or_departures(deploy, state, monkeypatch):
    for name in ("KEPT_FINISHED_BARRIERS", "KEPT_MISSED_ROUNDS", "KEPT_DEPARTED_MEMBERS", "KEPT_EVENTS"):
        monkeypatch.setattr(limits, name, 5)
    monkeypatch.setattr(limits, "KEPT_HISTORY_ENTRIES", 5)
    deployment = deploy(state=state)
    agents = [deployment.join(0), deployment.join(1)]
    agents[0].watch().close()
    failed = deployment.join(2)
    failed.report_error("still connected")
    for count in range(30):
        agents[0].increment("n")
        together(agents, "barrier", f"passed {count}", tasks=[task(0), task(1)])
        agents[0].cancel_barrier(f"cancelled {count}")
        deployment.join(10 + count).close()
        deployment.join().close()
    with pytest.raises(errors.UnknownError, match="still connected"):
        failed.increment("n")
    deployment.coordinator.stop()
    kinds = stored_kinds(state)
    deployment.coordinator.start()
    bounds = {"agent": 3, "reply": 3, "barrier": 5, "missed": 5, "member": 7, "event": 5, "history": 11}
    assert {kind: count for kind, count in kinds.items() if count > bounds.get(kind, 1)} == {}


def test_a_run_that_was_only_read_leaves_no_records(durable, state):
    with durable.join(run="typo") as agent:
        agent.list()
    durable.coordinator.stop()
    assert stored_kinds(state) == {}
