"""Version 2 of the stored format opens whole, and version 1 becomes version 2."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from eagerly import errors
from tests.coordination.staging import status_of, task
from tests.coordination.test_history import history_of, kinds
from tests.coordination.test_storage import run_sql


def load_fixture(state, version):
    run_sql(state, Path(__file__).with_name(f"format_{version}.sql").read_text())


def check_second_format(join):
    """Check the run that both version 2 fixtures hold. `join(index)` creates an agent in that run."""
    reader = join(None)
    assert reader.list() == {"config/rate": b"0.1", "expiring": b"1"}
    assert kinds(history_of(reader))[:6] == ["joined"] * 3 + ["failed", "barrier_cancelled", "preemption"]
    status = status_of(reader)
    assert (status.first_failure.detail, status.first_failure.host) == ("out of memory", "host")
    assert [(queue.name, queue.waiting, queue.held) for queue in status.queues] == [("work", 1, 1)]
    assert [notice.stop_step for notice in status.preemptions] == [5]
    with pytest.raises(errors.DeadlineExceededError, match=task(1)), reader.lock("lock", timeout=0.01):
        pass
    with join(0).queue("work").take() as item:  # The item's holder has been replaced.
        assert (item.value, item.deliveries) == (b"held", 2)


def test_a_file_of_the_second_format_still_opens(deploy, state):
    load_fixture(state, 2)
    deployment = deploy(state=state)
    check_second_format(lambda index: deployment.join(index, run="old"))
    assert deployment.join(0, run="new").incarnation == 1001  # The file's floor is 1000.


def test_a_backup_of_the_second_format_is_still_restored(deploy, state):
    load_fixture(state, 2)
    run_sql(
        state,
        "CREATE TABLE unopened_backup (unused); INSERT INTO records VALUES ('', 'backup', '', x'0900000040fc54d941')",
    )
    agent = deploy(state=state).join(run="old")
    assert "restored" in kinds(history_of(agent))
    assert agent.list() == {"config/rate": b"0.1", "expiring": b"1"}
    assert not status_of(agent).preemptions


def test_a_file_of_the_first_format_is_migrated_by_the_first_write_and_loses_no_record(deploy, state):
    def contents():
        with contextlib.closing(sqlite3.connect(state)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0], set(database.execute("SELECT * FROM records"))

    load_fixture(state, 1)
    _, records = contents()
    deployment = deploy(state=state)
    deployment.coordinator.stop()
    assert contents() == (1, records)
    deployment.coordinator.start()
    deployment.join(run="new").close()
    deployment.coordinator.stop()
    version, migrated = contents()
    assert version == 2
    assert migrated > records
    assert {kind for _, kind, _, _ in migrated - records} == {"history"}
