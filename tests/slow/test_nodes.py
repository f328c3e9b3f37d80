"""torch DDP and JAX jobs under `eagerly run`, on hosts that are network namespaces, over mutual TLS."""

import os
import signal
import sys

import pytest

from tests.slow.test_namespaces import HOSTS
from tests.support.certificates import issue
from tests.support.processes import EAGERLY

TLS_FLAGS = ["--tls-ca", "ca.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]

# Each rank's input is its rank plus one, so the averaged gradient shows how many ranks took part.
TORCH = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
step = int(open("step").read()) if os.path.exists("step") else 0
should_stop = torch.zeros(1)
while not should_stop:
    model.zero_grad()
    model(torch.full((1, 1), dist.get_rank() + 1.0)).sum().backward()
    step += 1
    if dist.get_rank() == 0:
        with open("step.new", "w") as file:
            file.write(str(step))
        os.replace("step.new", "step")
    print(f"step {step} attempt {os.environ['EAGERLY_ATTEMPT']} rank {dist.get_rank()} pid {os.getpid()}",
          f"gradient {model.module.weight.grad.item()} master {os.environ['MASTER_ADDR']}")
    time.sleep(0.1)
    should_stop.fill_(os.path.exists("done"))
    dist.all_reduce(should_stop)
dist.destroy_process_group()
"""

JAX = """
import os, time, jax, numpy as np, eagerly as eg
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
jax.distributed.initialize(num_processes=size, process_id=rank, cluster_detection_method="deactivate")
agent = eg.Agent.from_env()
agent.insert(f"rank/{rank}", "")
agent.barrier("start")
loss = lambda weight, x: weight * x
step = jax.pmap(lambda x, stop: jax.lax.pmean((jax.grad(loss)(1.0, x), stop), "i"), axis_name="i")
while True:
    gradient, stop = map(np.asarray, step(np.array([rank + 1.0]), np.array([float(os.path.exists("done"))])))
    print(f"attempt {os.environ['EAGERLY_ATTEMPT']} rank {rank} pid {os.getpid()} gradient {gradient.item()}")
    if stop.item():
        break
    time.sleep(0.1)
"""


class Hosts:
    """Starts processes on the hosts 10.77.0.1 to 10.77.0.3. The first has the coordinator."""

    def __init__(self, processes):
        self._processes = processes
        issue(processes.folder, "10.77.0.1", "127.0.0.1")
        isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", HOSTS, "-"]
        holder = processes.start(*isolated, "sh", "-c", 'echo "ready $$"; exec sleep 900')
        self._pid = holder.expect(r"ready (\d+)")[1]

    def start(self, number, *command, hostname="localhost", **env):
        enter = ["nsenter", "-t", self._pid, "--user", "--net", "--mount", "--preserve-credentials"]
        host = [] if number == 1 else ["ip", "netns", "exec", f"host{number}"]
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && cd "$1" && shift && exec "$@"', hostname]
        return self._processes.start(*enter, *host, *named, self._processes.folder, *command, **env)

    def coordinator(self):
        flags = ["--listen", "0.0.0.0:7411", "--heartbeat-timeout", 4, *TLS_FLAGS]
        server = self.start(1, *EAGERLY, "coordinator", *flags)
        server.expect("listening on")
        return server

    def node(self, number, flags, **options):
        address = "127.0.0.1:7411" if number == 1 else "10.77.0.1:7411"
        meeting = ["-n", 1, "--run", "job", "--coordinator", address, *TLS_FLAGS]
        return self.start(number, *EAGERLY, "run", *meeting, *flags.split(), sys.executable, "train.py", **options)


@pytest.fixture
def hosts(processes):
    return Hosts(processes)


def test_ddp_survives_a_kill_a_restart_of_the_coordinator_and_the_loss_of_the_first_node(hosts, processes):
    (processes.folder / "train.py").write_text(TORCH)
    coordinator = hosts.coordinator()
    # The first node reaches the coordinator over loopback, and every host's name resolves to loopback.
    first = hosts.node(1, "--nnodes 2 --max-restarts 1")
    first.expect("waiting for 1 more node")
    second = hosts.node(2, "--nnodes 2 --max-restarts 1")
    pid = second.expect(r"attempt 1 rank 1 pid (\d+) gradient 1.5 master 10.77.0.1")[1]

    os.kill(int(pid), signal.SIGKILL)
    second.expect("attempt 2 rank 1 .* gradient 1.5")

    coordinator.kill()
    step = int((processes.folder / "step").read_text())
    second.expect(f"step {step + 3} attempt 2")
    hosts.coordinator()
    third = hosts.node(3, "--nnodes 2 --max-restarts 1")
    third.expect("waiting as a spare")

    # After a restart, the coordinator is slow to declare a death, so this node leaves as a preempted machine would.
    first.signal(signal.SIGTERM)
    resumed_at = int(second.expect(r"step (\d+) attempt 3 rank 0 .* gradient 1.5 master 10.77.0.2")[1])
    assert resumed_at > step
    (processes.folder / "done").touch()
    assert (second.finish(), third.finish()) == (0, 0), second.output + third.output


def test_an_elastic_jax_job_survives_a_partition_and_a_kill_of_the_first_node(hosts, processes):
    (processes.folder / "train.py").write_text(JAX)
    hosts.coordinator()

    def start(number):
        # JAX's collectives on CPUs listen at the address of the host's name.
        flags = "--nnodes 1:2 --max-restarts 0 --stop-timeout 0.5"
        return hosts.node(number, flags, hostname=f"10.77.0.{number}", JAX_PLATFORMS="cpu")

    nodes = [start(2), start(3)]
    ranks = [node.expect(r"rank (\d) pid \d+ gradient 1.5")[1] for node in nodes]
    first, second = nodes if ranks == ["0", "1"] else reversed(nodes)
    port = f"port{nodes.index(second) + 2}"

    assert hosts.start(1, "ip", "link", "set", port, "down").finish() == 0
    first.expect("because the node .* was lost")
    first.expect(r"rank 0 pid \d+ gradient 1.0")
    assert hosts.start(1, "ip", "link", "set", port, "up").finish() == 0
    second.expect("attempt .* starts on 2 nodes")
    second.expect(r"rank 1 pid \d+ gradient 1.5")

    first.kill()
    second.expect(r"rank 0 pid \d+ gradient 1.0")
    (processes.folder / "done").touch()
    assert second.finish() == 0, second.output
