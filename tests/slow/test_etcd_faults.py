"""A coordinator on a real etcd whose writes fail, whose quota runs out, or whose link is slow."""

import contextlib
import itertools
import random

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.conftest import deploy  # noqa: F401
from tests.coordination.staging import coordinator_process
from tests.coordination.test_full_storage import (  # noqa: F401
    test_a_barrier_timeout_names_absent_tasks_and_keeps_rounds_consistent,
    test_a_members_close_is_recorded_once_storage_has_space,
    test_a_new_agent_can_read_and_watch_but_not_write_or_register,
    test_a_released_lock_is_free_once_storage_has_space,
)
from tests.support.etcd import Etcd
from tests.support.etcd_proxy import EtcdProxy
from tests.support.processes import Processes
from tests.support.waiting import eventually

CHUNK_BYTES = 1 << 20

prefixes = map("faults{}".format, itertools.count())


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("etcd")) as processes:
        yield Etcd(processes, 1)


@pytest.fixture
def proxy(etcd):
    with EtcdProxy(etcd.addresses[0]) as started:
        yield started


@pytest.fixture
def proxied(proxy, deploy):  # noqa: F811
    return deploy(state=f"etcd://{proxy.address}/{next(prefixes)}")


@pytest.mark.parametrize(
    "faults",
    [["applied and refused"], ["applied and unanswered"], ["applied and unanswered", "refused"]],
    ids=", then ".join,
)
def test_a_write_that_failed_but_was_applied_counts_once_and_so_does_the_next(proxy, proxied, faults):
    agent = proxied.join()
    agent.increment("n")
    proxy.faults.extend(faults)
    assert agent.increment("n") == 2
    agent.insert("next", "1")
    proxied.restart()
    assert not proxy.faults
    assert agent.list() == {"n": b"2", "next": b"1"}


def test_a_late_chunk_of_a_refused_commit_does_not_overwrite_the_next_commit(proxy, proxied):
    agent = proxied.join()
    agent.insert("first", "")
    proxy.faults.extend(["delayed", "none", "refused", "none", "late delivery"])
    with pytest.raises(errors.ResourceExhaustedError):
        agent.insert("refused", b"r" * CHUNK_BYTES)
    agent.insert("stored", b"s" * CHUNK_BYTES)
    proxied.restart()
    assert not proxy.faults
    assert agent.list() == {"first": b"", "stored": b"s" * CHUNK_BYTES}


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_acknowledged_writes_survive_any_mix_of_faults(proxy, proxied, seed):
    rng, agent, expected = random.Random(seed), proxied.join(), {}
    faults = ["none", "none", "refused", "applied and refused", "applied and unanswered", "delayed", "late delivery"]
    proxy.faults.extend(rng.choices(faults, k=40))
    while proxy.faults:
        key, value = rng.choice("abc"), rng.randbytes(rng.choice([10, 10, CHUNK_BYTES]))
        with contextlib.suppress(errors.ResourceExhaustedError):
            agent.insert(key, value, overwrite=True)
            expected[key] = value
        with contextlib.suppress(errors.ResourceExhaustedError):
            agent.increment("n")
            expected["n"] = b"%d" % (int(expected.get("n", 0)) + 1)
    proxied.restart()
    assert agent.list() == expected


def test_the_state_stays_consistent_when_the_quota_runs_out_repeatedly(processes, deploy):  # noqa: F811
    etcd = Etcd(processes, 1, "--quota-backend-bytes", 12_000_000)
    deployment = deploy(state=etcd.url("quota"))
    agent, expected = deployment.join(), {}
    for fill in range(8):
        with pytest.raises(errors.ResourceExhaustedError, match=r"compact.*defrag.*disarm"):
            for byte in itertools.cycle(range(256)):
                agent.insert("large", value := bytes([byte]) * 200_000, overwrite=True)
                expected["large"] = value
        etcd.free_space()
        agent.insert(f"after/{fill}", "")
        expected[f"after/{fill}"] = b""
        deployment.restart()
        assert agent.list() == expected


def test_a_state_that_takes_longer_than_the_lease_to_arrive_is_loaded(proxy, proxied):
    agent, value = proxied.join(), random.Random(0).randbytes(12 * CHUNK_BYTES)
    agent.insert("large", value)
    proxy.bytes_per_s = 2e6
    proxied.restart()
    assert agent.get("large") == value


def test_a_leader_that_cannot_load_the_state_reports_the_error_and_resigns(etcd, proxy, deploy, caplog):  # noqa: F811
    prefix, proxy.fails_log_reads = next(prefixes), True
    with eg.Coordinator(state=f"etcd://{proxy.address}/{prefix}"):
        eventually(lambda: "permission denied" in caplog.text)
        assert deploy(state=etcd.url(prefix)).join().increment("n") == 1


class FillableEtcd:
    """An etcd that can be filled to its quota, with the interface that tests/coordination/test_full_storage.py uses."""

    def __init__(self, processes, address):
        self.address, self._processes = address, processes
        self._etcd = Etcd(processes, 1, "--quota-backend-bytes", 1_000_000)
        self._start()

    def fill(self):
        eventually(lambda: "space exceeded" in self._etcd.control("put", "filler", "x" * 100_000).stderr)

    def free_space(self):
        self._etcd.free_space()

    def crash(self):
        self._server.kill()
        self._start()

    def _start(self):
        self._server = coordinator_process(self._processes, address=self.address, state=self._etcd.url("full"))


@pytest.fixture
def storage(processes, fixed_address):
    return FillableEtcd(processes, fixed_address)
