"""Coordinators on a real etcd cluster of three members."""

import itertools
import threading
import time
import urllib.request

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.conftest import deploy, durable  # noqa: F401
from tests.coordination.staging import arrive, task
from tests.coordination.test_backups import (  # noqa: F401
    backup,
    test_a_copy_equals_the_store_at_one_moment_whatever_is_committed_meanwhile,
    test_a_restore_keeps_the_data_and_evicts_every_agent,
)
from tests.coordination.test_queues import (  # noqa: F401
    test_a_put_a_take_and_an_acknowledgement_whose_replies_are_lost_take_effect_once,
    test_items_holders_leases_and_counts_survive_a_restart,
)
from tests.coordination.test_restarts import (  # noqa: F401
    lossy,
    test_a_lock_whose_grant_is_lost_is_held_once,
    test_a_resumed_wait_keeps_its_remaining_time,
    test_a_write_whose_reply_is_lost_takes_effect_once,
    test_an_agent_reconnects_promptly_after_a_long_outage,
    test_an_arrival_whose_reply_is_lost_gets_its_own_rounds_outcome,
)
from tests.support.etcd import Etcd
from tests.support.processes import Processes
from tests.support.waiting import Background, eventually

prefixes = map("test{}".format, itertools.count())


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("etcd")) as processes:
        yield Etcd(processes)


@pytest.fixture
def store(etcd):
    return etcd.url(next(prefixes))


def test_large_values_and_commits_survive_a_restart_and_the_log_stays_short(deploy, etcd):  # noqa: F811
    deployment = deploy(state=etcd.url("large"))
    agent, values = deployment.join(), {f"many/{index}": b"x" for index in range(300)}
    for key, value in values.items():
        agent.insert(key, value)
    agent.insert("gone/a", "1")
    deployment.join(run="other").insert("a", "1")
    for byte in range(12):
        agent.insert("large", bytes([byte]) * 3_000_000, overwrite=True)
    agent.delete("gone")
    deployment.restart()
    assert agent.list() == {**values, "large": bytes([11]) * 3_000_000}
    assert agent.delete("many") == 300
    deployment.restart()
    assert (list(agent.list()), deployment.join(run="other").list()) == (["large"], {"a": b"1"})
    assert etcd.control("get", "--prefix", "--keys-only", "/large/").stdout.count("/log/") < 20


@pytest.mark.parametrize(
    ("key", "value", "error_class", "expected_message"),
    [
        ("thesis", "mine", errors.InvalidArgumentError, "something else"),
        ("format", "eagerly 3", errors.FailedPreconditionError, "version 3"),
    ],
)
def test_an_unrecognised_prefix_is_refused_and_left_untouched(etcd, key, value, error_class, expected_message):
    etcd.control("put", f"/{key}/{key}", value)
    with pytest.raises(error_class, match=expected_message):
        eg.Coordinator(state=etcd.url(key)).start()
    assert etcd.control("get", "--prefix", f"/{key}/").stdout == f"/{key}/{key}\n{value}\n"


def test_an_empty_name_for_a_tls_file_is_refused_and_does_not_mean_plain_text(etcd):
    with pytest.raises(errors.InvalidArgumentError, match="ca=FILE"):
        eg.Coordinator(state=etcd.url("plain") + "?ca=").start()


def test_a_store_of_the_first_format_still_opens(deploy, etcd):  # noqa: F811
    entry = "\x12\x12\n\x01r\x12\x03key\x1a\x01k\x22\x05\n\x01v\x10\x01"
    entry += "\x12\x10\n\x01r\x12\x07journal\x22\x02\x08\x01"
    for key, value in [("format", "eagerly 1"), ("head", "0 1"), (f"log/{1:020}/000000", entry)]:
        etcd.control("put", f"/first/{key}", value)
    assert deploy(state=etcd.url("first")).join(run="r").list() == {"k": b"v"}


def test_a_full_etcd_refuses_writes_and_loses_nothing(processes, deploy):  # noqa: F811
    etcd = Etcd(processes, 1, "--quota-backend-bytes", 3_000_000)
    agent, written = deploy(state=etcd.url("full")).join(), {}
    with pytest.raises(errors.ResourceExhaustedError, match="space exceeded"):
        for index in range(100):
            agent.insert(f"d/{index}", bytes(200_000))
            written[f"d/{index}"] = bytes(200_000)
    assert written and agent.list() == written


def role(server):
    return urllib.request.urlopen(f"http://{server.http}/healthz", timeout=30).read().strip()


def test_no_write_is_lost_or_doubled_and_service_is_back_in_ten_seconds_whatever_fails(processes, keep):
    etcd, spec = Etcd(processes), eg.ClusterSpec.local({"coordinator": 3})
    addresses, stop = spec.as_dict()["coordinator"], threading.Event()

    def start(address):
        server = processes.server(
            "coordinator", "--listen", address, "--state", etcd.url("ha"), "--http", "127.0.0.1:0"
        )
        server.http = server.expect(r"HTTP on (\S+)")[1]
        return server

    def leader():
        eventually(lambda: b"leading" in map(role, servers))
        (index,) = [index for index, server in enumerate(servers) if role(server) == b"leading"]
        return index

    def write(agent, counts):
        longest_s = 0
        while not stop.is_set():
            began = time.monotonic()
            counts.append(agent.increment("count"))
            agent.insert(f"taken/{counts[-1]}", "")
            longest_s = max(longest_s, time.monotonic() - began)
        return longest_s

    def await_progress():
        before = list(map(len, counts))
        eventually(lambda: all(len(current) > previous + 5 for current, previous in zip(counts, before, strict=True)))

    servers = list(map(start, addresses))
    agents = [keep(eg.Agent(addresses, task=task(index), jobs={"worker": 4})) for index in range(4)]
    counts = [[] for _ in agents]
    writers = [Background(write, *pair) for pair in zip(agents, counts, strict=True)]
    waiting = [arrive(agent, "through it all") for agent in agents[1:]]

    servers[index := leader()].kill()
    await_progress()
    servers[index] = start(addresses[index])
    for fault in ("kill", "pause"):
        getattr(etcd.members[member := etcd.leader()], fault)()
        await_progress()
        etcd.members[member].kill()
        etcd.members[member] = etcd.start(member)
        eventually(lambda: etcd.control("endpoint", "health").returncode == 0)

    old_leader = servers[index := leader()]
    with eg.Agent(addresses[index], timeout=3) as old_leaders_agent:
        old_leader.pause()
        await_progress()
        agents[0].insert("written elsewhere", "")
        stale = Background(old_leaders_agent.try_get, "written elsewhere")
        old_leader.resume()
        with pytest.raises(errors.UnavailableError, match="standing by"):
            stale.result()
    assert role(old_leader) == b"standing by"

    agents[0].barrier("through it all")
    stop.set()
    assert [call.result() for call in waiting] == [None] * 3
    print("longest outage", longest_s := max(writer.result() for writer in writers))
    assert longest_s < 10
    taken = sorted(itertools.chain(*counts))
    assert taken == list(range(1, int(agents[0].get("count")) + 1))
    assert len(agents[0].list("taken")) == len(taken)
    assert [(member.state, member.incarnation) for member in agents[0].members().values()] == [("alive", 1)] * 4
