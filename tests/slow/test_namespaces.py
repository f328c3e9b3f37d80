"""Jobs on three hosts that are network namespaces, over mutual TLS. They need iproute2, nftables and `unshare`."""

import sys
from pathlib import Path

import pytest

from tests.support.certificates import issue

HOSTS = """
set -e
mount -t tmpfs none /run
ip link set lo up
ip link add hub type bridge
ip address add 10.77.0.1/24 dev hub
ip link set hub up
for n in 2 3; do
    ip netns add host$n
    ip link add port$n type veth peer name eth0 netns host$n
    ip link set port$n master hub up
    ip -n host$n address add 10.77.0.$n/24 dev eth0
    ip -n host$n link set eth0 up
    ip -n host$n link set lo up
done
exec "$@"
"""

JOB = """
import subprocess, sys
import eagerly as eg
from eagerly import xp
from tests.support.arrays import *
from tests.support.waiting import eventually

tls = eg.TLS("ca.pem", "cert.pem", "key.pem")

def nft(rules):
    subprocess.run(["ip", "netns", "exec", "host3", "nft", rules], check=True)

def part():
    nft("table inet cut { chain in { type filter hook input priority 0; policy drop; }; }")

def heal():
    nft("delete table inet cut")

@eg.function
def step(x):
    with eg.device(W1):
        calls.assign_add(1)
        y = x @ x
    with eg.device(LOCAL):
        return y + 1

with eg.Coordinator("10.77.0.1:0", tls=tls, heartbeat_timeout=2) as coordinator:
    for index in range(2):
        flags = f"--job worker --task {index} --listen 10.77.0.{index + 2}:2222 --coordinator {coordinator.address}"
        files = "--tls-ca ca.pem --tls-cert cert.pem --tls-key key.pem"
        subprocess.Popen(f"ip netns exec host{index + 2} {sys.executable} -m eagerly worker {flags} {files}".split())
    with eg.connect(coordinator.address, tls=tls, wait_for={"worker": 2}, keep_alive=8) as ctx:
        x, calls = xp.asarray(M, device=W0), eg.Variable(xp.asarray(0, device=W1))
        assert_equals(step(x), MM + 1)

        part()
        delayed = step(x + 0)
        try:
            delayed.numpy(timeout=1)
        except TimeoutError as error:
            print("waited:", error)
        check_product(W0)
        heal()
        assert_equals(delayed, MM + 1)
        assert int(calls) == 2

        part()
        try:
            step(x + 0).numpy()
        except eg.errors.UnavailableError as error:
            print("lost:", error)
        check_product(W0)
        heal()
        eventually(lambda: ctx.agent.members()[W1].state == "alive")
        calls = eg.Variable(xp.asarray(0, device=W1))
        assert_equals(step(x), MM + 1)
        print("healed")
"""

FORGETFUL_FIREWALL = """
import subprocess, psutil
import eagerly as eg

def drop_direct_link(pid, address):
    sockets = psutil.Process(pid).net_connections()
    listening = {entry.laddr.port for entry in sockets if entry.status == "LISTEN"}
    (direct_port,) = listening - {int(address.rpartition(":")[2])}
    (port,) = [entry.raddr.port for entry in sockets if entry.raddr and entry.laddr.port == direct_port]
    rules = f"type filter hook input priority 0; tcp sport {port} drop; tcp dport {port} drop;"
    subprocess.run(["nft", f"table inet cut {{ chain in {{ {rules} }}; }}"], check=True)
"""

TO_A_WORKER = """
with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster, keep_alive=10):
    x = eg.xp.ones(3, device="/job:worker/task:0")
    x.numpy()
    drop_direct_link(cluster.pid("/job:worker/task:0"), cluster.spec.as_dict()["worker"][0])
    print("answer", eg.xp.sum(x).numpy())
"""

# The coordinator has a reply in flight but the agent has nothing, so the agent's probes would take over a minute.
FROM_A_COORDINATOR = """
with eg.Coordinator(heartbeat_timeout=4) as coordinator, eg.Agent(coordinator.address) as agent:
    events = agent.watch()
    agent.try_get("key")
    drop_direct_link(None, coordinator.address)
    with eg.Agent(coordinator.address) as other:
        other.insert("key", "3")
    print("answer", next(events).value.decode())
"""


def test_a_job_survives_a_short_partition_and_recovers_from_a_long_one(processes):
    issue(processes.folder, "10.77.0.1", "10.77.0.2", "10.77.0.3")
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", HOSTS, "-"]
    job = processes.start(*isolated, sys.executable, "-c", JOB, PYTHONPATH=str(Path(__file__).parents[2]))
    job.expect("waited: .*/job:worker/task:1 at 10.77.0.3:2222")
    job.expect("lost: .*/job:worker/task:1 at 10.77.0.3:2222")
    job.expect("healed")
    assert job.finish() == 0, job.output


@pytest.mark.parametrize("story", [TO_A_WORKER, FROM_A_COORDINATOR], ids=["worker", "coordinator"])
def test_a_silently_dropped_direct_link_is_reopened_while_grpc_stays_connected(processes, story):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    job = processes.start(*isolated, sys.executable, "-c", FORGETFUL_FIREWALL + story)
    job.expect("answer 3")


SMALL_DISK = """
import itertools
import eagerly as eg

def fill(agent, size_bytes):
    try:
        for count in itertools.count():
            agent.insert(f"d/{count}", bytes(size_bytes))
    except eg.errors.ResourceExhaustedError:
        return count

with eg.Coordinator(state="disk/state.db") as coordinator, eg.Agent(coordinator.address) as agent:
    for count in range(100):
        agent.insert("d/same", bytes(100_000), overwrite=True)
    assert agent.delete("d") == 1
    for size_bytes in (100_000, 3_000, 100_000):
        count = fill(agent, size_bytes)
        assert count * size_bytes > 1_000_000, count
        with eg.Agent(coordinator.address, task="/job:worker/task:0") as member:
            member.barrier("b")
        assert agent.members()["/job:worker/task:0"].state == "left"
        assert agent.delete("d") == count
print("done")
"""


def test_the_log_does_not_fill_a_small_disk_and_deleting_keys_frees_space(processes):
    setup = 'ip link set lo up && mkdir disk && mount -t tmpfs -o size=2m none disk && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", setup, "-"]
    processes.start(*isolated, sys.executable, "-c", SMALL_DISK).expect("^done")
