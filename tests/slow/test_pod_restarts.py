"""Servers that come back under the same name at a new address, while their old address drops every packet."""

import sys
from pathlib import Path

import pytest

# These namespaces have only loopback, and a hosts file of their own.
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
SETUP = 'ip link set lo up && touch hosts && mount --bind hosts /etc/hosts && exec "$@"'

PRELUDE = """
import subprocess, time
from pathlib import Path
import eagerly as eg
from tests.support.processes import Processes
from tests.support.waiting import Background

def publish(host):
    Path("hosts").write_text(f"127.0.0.1 localhost\\n{host} pod.test\\n")

def drop_old_address():
    rules = "type filter hook input priority 0; ip daddr 127.0.0.2 tcp flags syn counter drop;"
    subprocess.run(["nft", f"table inet gone {{ chain in {{ {rules} }}; }}"], check=True)

def await_attempt_at_old_address():
    while "packets 0 " in subprocess.run(["nft", "list", "ruleset"], capture_output=True, text=True).stdout:
        time.sleep(0.05)

def replace(server, start):
    drop_old_address()
    server.kill()
    successor = start("127.0.0.3")
    await_attempt_at_old_address()
    publish("127.0.0.3")
    return successor

publish("127.0.0.2")
"""

# Each wait below is shorter than the 20 s for which gRPC would try the old address by default.
ETCD = """
with Processes(Path.cwd()) as processes:
    def start(host):
        url = f"http://{host}:2379"
        return processes.start("etcd", "--listen-client-urls", url, "--advertise-client-urls", url)

    etcd = start("127.0.0.2")
    with eg.Coordinator(state="etcd://pod.test:2379/p") as coordinator, eg.Agent(coordinator.address) as agent:
        agent.increment("n")
        replace(etcd, start)
        print("answer", Background(agent.increment, "n").result(15))
"""

COORDINATOR = """
with Processes(Path.cwd()) as processes:
    def start(host):
        return processes.server("coordinator", "--listen", f"{host}:7411")

    coordinator = start("127.0.0.2")
    with eg.Agent("pod.test:7411") as agent:
        agent.increment("n")
        replace(coordinator, start)
        print("answer", Background(agent.increment, "n").result(12))
"""

WORKER = """
with Processes(Path.cwd()) as processes:
    def start(host):
        return processes.server("worker", "--job", "worker", "--task", "0", "--listen", f"{host}:2222")

    def add():
        with eg.connect(eg.ClusterSpec({"worker": ["pod.test:2222"]})):
            return int(eg.xp.asarray(1, device="/job:worker/task:0") + 1)

    drop_old_address()
    start("127.0.0.3")
    adding = Background(add)
    await_attempt_at_old_address()
    publish("127.0.0.3")
    print("answer", adding.result(12))
"""


@pytest.mark.parametrize("story", [ETCD, COORDINATOR, WORKER], ids=["etcd", "coordinator", "worker"])
def test_a_server_is_found_at_its_new_address_within_seconds(processes, story):
    root = Path(__file__).parents[2]
    script = f"import sys; sys.path.insert(0, {str(root)!r})\n{PRELUDE}{story}"
    job = processes.start(*ISOLATED, SETUP, "-", sys.executable, "-c", script)
    job.expect("answer 2")
    assert job.finish() == 0, job.output
