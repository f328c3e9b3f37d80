"""What still works while storage is full. tests/slow/test_etcd_faults.py runs some of these tests on etcd too."""

import resource
import sys

import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from eagerly_coordination.machine.backlog import Backlog
from eagerly_coordination.machine.effects import Changes
from tests.coordination.staging import arrive, coordinator_process, task
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs prlimit.")


class FillableFile:
    """A coordinator process whose file size limit simulates a full disk."""

    def __init__(self, processes, address):
        self.address, self._processes = address, processes
        self._server = coordinator_process(processes, address=address)

    def fill(self):
        resource.prlimit(self._server.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))

    def free_space(self):
        resource.prlimit(self._server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def crash(self):
        self._server.kill()
        self._server = coordinator_process(self._processes, address=self.address)


@pytest.fixture
def storage(processes, fixed_address):
    return FillableFile(processes, fixed_address)


def join(storage, index, **options):
    agent = eg.Agent(storage.address, task=task(index), **options)
    agent.members()
    return agent


def test_a_members_close_is_recorded_once_storage_has_space(storage):
    with join(storage, 0, recoverable=False) as survivor:
        leaver = join(storage, 1)
        leaver.insert("present", "", ephemeral=True)
        storage.fill()
        leaver.close()
        with pytest.raises(errors.ResourceExhaustedError):
            survivor.insert("refused", "")
        with pytest.raises(errors.DeadlineExceededError) as caught:
            survivor.barrier("b", timeout=0.1)
        assert caught.value.missing == {task(1): "left"}
        storage.free_space()
        eventually(lambda: survivor.members()[task(1)].state != "alive")
        storage.crash()
        assert survivor.members()[task(1)].state == "left"
        assert survivor.list() == {}  # This would raise if the strict run had failed.


def test_a_member_that_closed_can_rejoin_a_strict_run_once_storage_has_space(storage):
    leaver = join(storage, 0, recoverable=False)
    storage.fill()
    leaver.close()
    storage.free_space()
    with join(storage, 0) as successor:
        assert (successor.incarnation, successor.increment("n")) == (2, 1)


def test_a_members_failure_is_recorded_once_storage_has_space(storage):
    with join(storage, 0) as survivor:
        with pytest.raises(MemoryError), join(storage, 1):
            storage.fill()
            raise MemoryError("no memory")
        storage.free_space()
        eventually(lambda: survivor.members()[task(1)].state != "alive")
        member = survivor.members()[task(1)]
        assert member.state == "failed" and "no memory" in member.error


def test_a_released_lock_is_free_once_storage_has_space(storage):
    with eg.Agent(storage.address) as holder, eg.Agent(storage.address) as other:
        with pytest.raises(errors.ResourceExhaustedError), holder.lock("lock") as first_fence:
            storage.fill()
            holder.insert("refused", "")
        with pytest.raises(errors.ResourceExhaustedError):  # The release must outlast further failed commits.
            other.insert("refused", "")
        storage.free_space()
        with other.lock("lock", timeout=10) as second_fence:
            assert second_fence > first_fence


def test_a_barrier_timeout_names_absent_tasks_and_keeps_rounds_consistent(storage):
    with join(storage, 0, jobs={"worker": 3}) as early, join(storage, 1) as late:
        storage.fill()
        with pytest.raises(errors.DeadlineExceededError) as caught:
            early.barrier("b", timeout=0.1)
        assert caught.value.missing == {task(1): "alive but late", task(2): "never registered"}
        with pytest.raises(errors.ResourceExhaustedError):
            early.increment("n")
        storage.free_space()
        assert early.increment("n") == 1
        storage.crash()
        with pytest.raises(errors.DeadlineExceededError, match="alive but late"):
            late.barrier("b")
        waiting = arrive(early, "b", tasks=[task(0), task(1)])
        late.barrier("b", tasks=[task(0), task(1)])
        waiting.result()


def test_a_new_agent_can_read_and_watch_but_not_write_or_register(storage):
    with eg.Agent(storage.address) as writer:
        writer.insert("key", "1")
        storage.fill()
    with eg.Agent(storage.address, run="unused") as visitor:
        assert visitor.list() == {}
    with eg.Agent(storage.address) as reader, reader.watch() as watch:
        assert (reader.get("key"), next(watch).value) == (b"1", b"1")
        with pytest.raises(errors.ResourceExhaustedError):
            reader.insert("key", "2", overwrite=True)
        with pytest.raises(errors.ResourceExhaustedError):
            join(storage, 0)
        assert reader.list() == {"key": b"1"}
        storage.free_space()
        reader.insert("key", "3", overwrite=True)
        storage.crash()
        assert (reader.get("key"), next(watch).value, reader.members()) == (b"3", b"3", {})


def test_a_crash_while_storage_is_full_loses_no_key_lock_or_fencing_number(storage):
    with join(storage, 0, jobs={"worker": 2}) as holder, join(storage, 1) as other:
        holder.insert("key", "1")
        with holder.lock("held") as first_fence:
            storage.fill()
            visitor = eg.Agent(storage.address)
            assert visitor.get("key") == b"1"
            with pytest.raises(errors.DeadlineExceededError):
                holder.barrier("timed out", timeout=0.1)
            with pytest.raises(errors.ResourceExhaustedError):
                other.barrier("passed", tasks=[task(1)])
            with pytest.raises(errors.ResourceExhaustedError), visitor.lock("free"):
                pass
            storage.crash()
            with visitor, pytest.raises(errors.AbortedError):
                visitor.list()
            assert other.list() == {"key": b"1"}
            with pytest.raises(errors.DeadlineExceededError, match="task:0 holds"), other.lock("held", timeout=0.1):
                pass
        with other.lock("held") as second_fence:
            assert second_fence > first_fence


def test_a_full_backlog_refuses_records_but_accepts_an_empty_commit():
    backlog, names = Backlog(), map(str, range(limits.MAX_DEFERRED_RECORDS))
    assert backlog.try_add(Changes(records={("run", "agent", name): None for name in names}))
    assert not backlog.try_add(Changes(records={("run", "agent", "one more"): None}))
    assert backlog.try_add(Changes())
    assert len(backlog) == limits.MAX_DEFERRED_RECORDS


def test_a_queue_loses_nothing_while_storage_is_full(storage):
    with join(storage, 0) as agent:
        queue = agent.queue("q")
        queue.put("a")
        queue.put("b")
        with pytest.raises(errors.ResourceExhaustedError), queue.take():
            storage.fill()
        assert queue.length() == 2
        storage.free_space()
        eventually(lambda: queue.length() == 1)  # The agent has sent the refused acknowledgement again.
        storage.fill()
        for call in [lambda: queue.put("c"), queue.take().__enter__]:
            with pytest.raises(errors.ResourceExhaustedError):
                call()
        storage.free_space()
        with queue.take() as item:
            assert (item.value, item.deliveries, queue.length()) == (b"b", 1, 1)
