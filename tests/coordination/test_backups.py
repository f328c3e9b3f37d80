"""`eagerly backup`, and coordinators that start from a backup. tests/slow/test_etcd.py repeats some tests on etcd."""

import asyncio
import contextlib
import json
import random
import shutil
import sqlite3
import time

import pytest

import eagerly as eg
from eagerly import errors
from eagerly.cli.backup import read_parts
from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_coordination.machine.effects import Changes
from eagerly_coordination.storage import copying, open_storage
from eagerly_coordination.storage.backup_file import write_backup
from eagerly_protos import state_pb2
from tests.coordination.test_history import history_of, kinds
from tests.coordination.test_storage import run_sql
from tests.support.waiting import eventually


@pytest.fixture
def backup(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / "backup.db"


def take_backup(agent, path, overwrite=False):
    """Do what `eagerly backup` does, without the cost of starting a process."""
    write_backup(str(path), read_parts(agent._connection), overwrite)


def issue_numbers(deployment, run):
    """Return a new incarnation, fencing number and revision of the run."""
    with deployment.join(0, run=run) as agent, agent.watch("d") as watch, agent.lock("numbers") as fence:
        agent.insert("d/key", "", ephemeral=True)
        return [agent.incarnation, fence, next(watch).revision]


def test_a_restore_keeps_the_data_and_evicts_every_agent(durable, deploy, backup, processes):
    member, observer = durable.join(0), durable.join(run="other")
    member.insert("kept", b"\0\xff")
    member.insert("ephemeral", "", ephemeral=True)
    observer.insert("other", "1")
    member.queue("work").put("item")
    held = [member.lock("lock"), member.queue("work").take()]
    for context in held:
        context.__enter__()
    watch = observer.watch("config")
    result = processes.eagerly("backup", backup, "--coordinator", durable.address)
    assert result.returncode == 0, result.stderr
    assert [(path, path.stat().st_mode & 0o777) for path in backup.parent.iterdir()] == [(backup, 0o600)]
    member.insert("lost", "")
    later = [durable.join(1), durable.join(run="later")]
    durable.coordinator.stop()

    restored = deploy(state=backup)
    for agent in (member, observer, *later):
        with pytest.raises(errors.AbortedError, match="restored from a backup"):
            agent.increment("n")
    with pytest.raises(errors.AbortedError, match="restored from a backup"):
        next(watch)
    agent = restored.join()
    assert (agent.list(), restored.join(run="other").list()) == ({"kept": b"\0\xff"}, {"other": b"1"})
    with agent.lock("lock", timeout=0.01), agent.queue("work").take(timeout=0.01) as item:
        assert item.value == b"item"
    restored.restart()  # A restart is not another restore, so the agent carries on.
    assert kinds(history_of(agent)) == ["joined", "restored", "died"]


def test_a_restore_keeps_items_ttls_and_history_and_drops_a_pending_notice(durable, deploy, backup, processes):
    member = durable.join(0)
    member.insert("expiring", "", ttl=600)
    member.insert("both", "", ttl=600, ephemeral=True)
    for value in "ab":
        member.queue("q").put(value)
    taking = member.queue("q").take(lease=600)
    taking.__enter__()
    member.preempt()
    take_backup(member, backup)
    durable.coordinator.stop()

    restored = deploy(state=backup)
    with pytest.raises(errors.AbortedError, match="restored from a backup"):
        taking.__exit__(None, None, None)
    agent = restored.join(0)
    assert not agent.should_stop(0)
    agent.queue("q").put("c")
    restored.restart()
    for expected in [(b"a", 2), (b"b", 1), (b"c", 1)]:
        with agent.queue("q").take() as item:
            assert (item.value, item.deliveries) == expected
    assert list(agent.list()) == ["expiring"]
    events = json.loads(processes.eagerly("events", "--json", "--coordinator", restored.address).stdout)["events"]
    assert [event["kind"] for event in events] == ["joined", "preemption", "restored", "died", "joined"]
    assert events[-1]["incarnation"] == agent.incarnation > 2**32


def test_numbers_rise_past_all_that_were_issued_after_the_backup_or_by_another_restore(durable, deploy, backup):
    issued = issue_numbers(durable, "early")
    take_backup(durable.join(), backup)
    issued += issue_numbers(durable, "early") + issue_numbers(durable, "late")
    durable.coordinator.stop()
    second_backup = backup.with_name("of a restore.db")
    for path in (shutil.copy(backup, backup.with_name("copy.db")), backup, second_backup):
        restored = deploy(state=path)
        numbers = issue_numbers(restored, "early")
        restored.restart()
        numbers += issue_numbers(restored, "late")
        assert max(issued) < min(numbers) <= max(numbers) < 2**53
        issued += numbers
        with restored.join(run="only read") as agent:
            if not second_backup.exists():
                take_backup(agent, second_backup)
            assert [run.name for run in agent._connection.ask(requests.list_runs())] == ["early", "late"]
        restored.coordinator.stop()


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_equals_the_store_at_one_moment_whatever_is_committed_meanwhile(store, backup, monkeypatch, seed):
    monkeypatch.setattr(copying, "PAGE_BYTES", 2000)
    rng = random.Random(seed)

    async def commit_randomly(storage, states, count):
        changes = Changes({rng.choice("abc")} if rng.random() < 0.1 else set())
        for _ in range(count):
            record = state_pb2.Key(value=rng.randbytes(rng.choice([0, 8]))) if rng.random() < 0.7 else None
            changes.records[rng.choice("abc"), "key", str(rng.randrange(30))] = record
        await storage.commit(changes)
        states.append(set(await storage.load()))

    async def copy_during_commits():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((storage := open_storage(store)).close)
            await storage.check()
            await storage.load()
            states, parts = [], []
            await commit_randomly(storage, states, count=100)
            copy = storage.copy()
            while True:
                part, _ = await asyncio.gather(anext(copy, None), commit_randomly(storage, states, count=2))
                if part is None:
                    return parts, states
                parts.append(part)

    parts, states = asyncio.run(copy_during_commits())
    write_backup(str(backup), parts, overwrite=False)
    with contextlib.closing(sqlite3.connect(backup)) as database:
        assert set(database.execute("SELECT * FROM records")) in states[10:]


def test_a_backup_that_cannot_finish_leaves_the_old_file_and_frees_its_place(durable, backup, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BACKUP_LAG_BYTES", 10_000)
    agent, readers = durable.join(), [durable.join() for _ in range(limits.MAX_BACKUPS)]
    agent.insert("key", "")
    backup.write_text("earlier")

    def disturbed(disturb):
        parts = read_parts(agent._connection)
        yield next(parts)
        disturb()
        yield from parts

    with pytest.raises(errors.ResourceExhaustedError, match="behind the coordinator's writes"):
        write_backup(str(backup), disturbed(lambda: agent.insert("large", bytes(20_000))), overwrite=True)
    with pytest.raises(errors.AbortedError, match="Take it again"):
        write_backup(str(backup), disturbed(durable.restart), overwrite=True)
    for reader in readers:
        next(read_parts(reader._connection))
    with pytest.raises(errors.ResourceExhaustedError, match="backups at a time"):
        take_backup(agent, backup, overwrite=True)
    assert [path.read_text() for path in backup.parent.iterdir()] == ["earlier"]

    def succeeds():
        with contextlib.suppress(errors.ResourceExhaustedError):
            take_backup(agent, backup, overwrite=True)
            return True

    readers[0].close()
    eventually(succeeds)
    assert backup.read_bytes().startswith(b"SQLite")


def test_unusable_destinations_and_memory_storage_are_refused(durable, state, backup, keep):
    agent = durable.join()
    take_backup(agent, backup)
    before = backup.read_bytes()
    for path, overwrite, error_class, message in [
        (backup, False, errors.AlreadyExistsError, "--overwrite"),
        (backup.parent, True, errors.InvalidArgumentError, "not a regular file"),
        (backup.parent / "absent" / "backup.db", True, errors.FailedPreconditionError, "No such file"),
        (state, True, errors.FailedPreconditionError, "is running or has crashed"),
    ]:
        with pytest.raises(error_class, match=message):
            take_backup(agent, path, overwrite)
    other = keep(eg.Agent(keep(eg.Coordinator()).address))
    with pytest.raises(errors.FailedPreconditionError, match="only in memory"):
        take_backup(other, backup, overwrite=True)
    assert [path.read_bytes() for path in backup.parent.iterdir()] == [before]


def test_a_read_only_token_shows_the_history_but_takes_no_backup(deploy, state, backup):
    deployment = deploy(state=state, token="full", read_only_token="reader")
    deployment.join(0, token="full")
    reader = deployment.join(token="reader")
    assert kinds(history_of(reader)) == ["joined"]
    with pytest.raises(errors.PermissionDeniedError, match="read-only"):
        take_backup(reader, backup)
    assert not list(backup.parent.iterdir())


def test_a_restore_refuses_another_files_log_and_a_clock_that_is_behind(durable, state, backup):
    agent = durable.join()
    agent.insert("key", "")
    take_backup(agent, backup)
    log = backup.with_name("backup.db-wal")
    shutil.copy(f"{state}-wal", log)
    with pytest.raises(errors.FailedPreconditionError, match="Delete that log"):
        eg.Coordinator(state=backup).start()
    log.unlink()
    mark = state_pb2.Backup(taken=time.time() + 3600).SerializeToString()
    run_sql(backup, f"UPDATE records SET data = x'{mark.hex()}' WHERE kind = 'backup'")
    for _ in range(2):  # The file is still a backup after a refusal.
        with pytest.raises(errors.FailedPreconditionError, match="set the clock"):
            eg.Coordinator(state=backup).start()
