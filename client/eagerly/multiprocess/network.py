"""A private network in which each task is a host of its own, and which a test can partition.

Each task gets a network namespace with one address, and one link to a router, which is a further namespace. The router
has a routing table for each host's packets. To cut two hosts apart, each one's table gets a `blackhole` route to the
other. That drops packets of every protocol without an answer, so connections stall as they do when a cable is pulled.

The coordinator runs in this process, on the machine's own loopback address, which the tasks cannot reach. So the
network has one more host, which stands for the coordinator. This process holds listening sockets that were created in
that host's namespace, and relays their connections to the real coordinator (see `relay`).

A process with threads cannot enter a user namespace, which is what gives an ordinary user the right to build a network.
So the program `network_main` builds it and sends back file descriptors, and `nsenter` starts commands inside it. The
namespaces have no names and no link to the machine's own network. Only those descriptors and the tasks keep them in
existence, so the kernel removes everything when this process and its tasks are gone, however they end.
"""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping

from eagerly.multiprocess import network_main
from eagerly.multiprocess.relay import Relay
from eagerly.processes.launch import LaunchResources, tasks_by_rank
from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import TaskName
from eagerly_core.cluster.spec import ClusterSpec
from eagerly_core.errors import FailedPreconditionError, InternalError, ResourceExhaustedError

MAX_TASKS = 250
COORDINATOR = "coordinator"
"""Names the coordinator's host, where other hosts are named by their tasks."""

_PREFIX = "198.18.0"  # RFC 2544 reserves this range for test networks.
_COORDINATOR_HOST = f"{_PREFIX}.253"
_ROUTER_HOST = f"{_PREFIX}.254"
_SUBNET = f"{_PREFIX}.0/24"
_AGENT_PORT = 7411
_JAX_PORT = 7412
_COMMAND_TIMEOUT_S = 60


class Network:
    """The namespaces of one group of tasks. Its owner must not call `cut`, `heal` and `close` concurrently.

    Args:
        tasks: The task names in order of rank.

    Attributes:
        hosts: The IP address of each task, and of `COORDINATOR`.
        listeners: The listening sockets of the coordinator's host, by port.

    Raises:
        FailedPreconditionError: This system does not allow the namespaces, or lacks a program that they need.
        ResourceExhaustedError: There are more than `MAX_TASKS` tasks.
    """

    def __init__(self, tasks: list[str]) -> None:
        if len(tasks) > MAX_TASKS:
            raise ResourceExhaustedError(f"isolate_network=True allows at most {MAX_TASKS} tasks, not {len(tasks):,}.")
        if not sys.platform.startswith("linux"):
            raise FailedPreconditionError(f"isolate_network=True needs Linux, and this system is {sys.platform}.")
        self._ip = _find_program("ip", package="iproute2")
        self._nsenter = _find_program("nsenter", package="util-linux")
        self._unshare = _find_program("unshare", package="util-linux")
        self.hosts = {task: f"{_PREFIX}.{rank + 1}" for rank, task in enumerate(tasks)}
        self.hosts[COORDINATOR] = _COORDINATOR_HOST
        self._cuts: set[tuple[str, str]] = set()  # The source and destination addresses of each blackhole route.
        with contextlib.ExitStack() as opened:
            descriptors = iter(self._build(tasks, opened))
            user, self._router = next(descriptors), next(descriptors)
            self._namespaces = {task: (next(descriptors), next(descriptors)) for task in tasks}
            self.listeners = {
                port: opened.enter_context(socket.socket(fileno=os.dup(next(descriptors))))
                for port in (_AGENT_PORT, _JAX_PORT)
            }
            # A privileged process needs no new user namespace, and the kernel refuses to enter the current one.
            self._user = None if os.path.samestat(os.fstat(user), os.stat("/proc/self/ns/user")) else user
            self._opened = opened.pop_all()

    def command_prefix(self, task: str) -> list[str]:
        """Return arguments to put before a command to run it on a task's host. They exec it, and start no child."""
        network, uts_namespace = self._namespaces[task]
        prefix = [*self._enter(network), f"--uts={_path_of(uts_namespace)}"]
        if self._user is None:
            return prefix
        # The user is root in the network's user namespace. A second one inside it gives the task the user's own ids.
        return [*prefix, self._unshare, f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}"]

    def cut(self, hosts: Iterable[str], others: Iterable[str]) -> None:
        """Drop all packets between two groups of hosts, in both directions, in addition to earlier cuts."""
        pairs = {(self.hosts[host], self.hosts[other]) for host, other in itertools.product(hosts, others)}
        added = (pairs | {(destination, source) for source, destination in pairs}) - self._cuts
        self._change_routes("add", added)
        self._cuts |= added

    def heal(self) -> None:
        """Remove every cut."""
        self._change_routes("delete", self._cuts)
        self._cuts = set()

    def close(self) -> None:
        """Release the namespaces, which the kernel removes once no task is in them. Closing again has no effect."""
        self._opened.close()

    def _build(self, tasks: list[str], opened: contextlib.ExitStack) -> list[int]:
        """Run `network_main`, and return the file descriptors that it sent, which `opened` will close."""
        channel, child_end = socket.socketpair()
        layout = network_main.Layout(
            channel=child_end.fileno(),
            ip_program=self._ip,
            subnet=_SUBNET,
            router=_ROUTER_HOST,
            tasks=[self.hosts[task] for task in tasks],
            coordinator=_COORDINATOR_HOST,
            ports=[_AGENT_PORT, _JAX_PORT],
        )
        # Without the site packages, no `.pth` file can start a thread.
        command = [sys.executable, "-I", "-S", network_main.__file__, json.dumps(layout._asdict())]
        with channel:
            with child_end:
                builder = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pass_fds=[layout.channel])
            try:
                descriptors = list(_receive_descriptors(channel, opened))
                _, reason = builder.communicate(timeout=_COMMAND_TIMEOUT_S)
            finally:
                builder.kill()
                builder.wait()
        if builder.returncode:
            raise FailedPreconditionError(
                f"This system does not allow the network namespaces that isolate_network=True needs "
                f"({reason.strip()}). Allow unprivileged user namespaces, or run as root. In Docker, pass --privileged."
            )
        return descriptors

    def _enter(self, network: int) -> list[str]:
        """Return an `nsenter` command for a network namespace, which also gives the right to configure it."""
        user = [] if self._user is None else [f"--user={_path_of(self._user)}", "--preserve-credentials"]
        return [self._nsenter, *user, f"--net={_path_of(network)}"]

    def _change_routes(self, verb: str, pairs: set[tuple[str, str]]) -> None:
        if not pairs:
            return
        commands = [
            f"route {verb} blackhole {destination} table {network_main.routing_table(source)}"
            for source, destination in pairs
        ]
        finished = subprocess.run(
            [*self._enter(self._router), self._ip, "-batch", "-"],
            input="\n".join(commands),
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_S,
        )
        if finished.returncode:
            raise InternalError(f"Cannot {verb} the routes of a partition: {finished.stderr.strip()}")


class IsolatedResources(LaunchResources):
    """The coordinator, key namespace and addresses of a group of tasks that are hosts of a `Network`.

    Args:
        jobs: The number of tasks in each job.

    Attributes:
        network: The tasks' network.
    """

    def __init__(self, jobs: Mapping[str, int]) -> None:
        with contextlib.ExitStack() as opened:
            self.network = opened.enter_context(contextlib.closing(Network(tasks_by_rank(jobs))))
            super().__init__(jobs)
            opened.callback(super().close)
            # A Unix socket is reachable from every network namespace, so no partition would cut JAX's connection to it.
            # The socket's path is therefore deleted, and a relay reaches the socket through this descriptor.
            jax_socket = self.unlink_jax_socket()
            opened.callback(os.close, jax_socket)
            opened.callback(Relay(self.network.listeners[_AGENT_PORT], Address.parse(self.address)).close)
            opened.callback(Relay(self.network.listeners[_JAX_PORT], _path_of(jax_socket)).close)
            self._opened = opened.pop_all()
        addresses: dict[str, list[str]] = {job: [] for job in self.cluster.as_dict()}
        for task in self.tasks:
            job, index = TaskName.parse(task)
            port = Address.parse(self.cluster.as_dict()[job][index]).port
            addresses[job].append(f"{self.network.hosts[task]}:{port}")
        self.cluster = ClusterSpec(addresses)

    def environment(self, task: str, cluster: ClusterSpec | None = None) -> dict[str, str]:
        """Return a task's environment variables, with the network's addresses in place of loopback addresses."""
        return super().environment(task, cluster) | {
            environment.COORDINATOR: f"{_COORDINATOR_HOST}:{_AGENT_PORT}",
            "JAX_COORDINATOR_ADDRESS": f"{_COORDINATOR_HOST}:{_JAX_PORT}",
            "MASTER_ADDR": self.network.hosts[self.tasks[0]],
            # These replace inherited values, which would name interfaces and proxies that the tasks do not have.
            "GLOO_SOCKET_IFNAME": network_main.INTERFACE,
            "NCCL_SOCKET_IFNAME": network_main.INTERFACE,
            "no_grpc_proxy": _SUBNET,
        }

    def close(self) -> None:
        """Stop the relays and the coordinator, and release the network."""
        self._opened.close()


def _find_program(name: str, package: str) -> str:
    """Return a program's path. The `sbin` folders are searched too, because an ordinary user's PATH lacks them."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise FailedPreconditionError(f"isolate_network=True needs the program `{name}`. Install {package}.")
    return os.path.abspath(path)


def _path_of(descriptor: int) -> str:
    """Return a path by which this process and its children can open what a file descriptor refers to."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _receive_descriptors(channel: socket.socket, opened: contextlib.ExitStack) -> Iterator[int]:
    """Yield the file descriptors that arrive on a Unix socket until it closes, and have `opened` close them."""
    channel.settimeout(_COMMAND_TIMEOUT_S)
    while True:
        data, descriptors, _, _ = socket.recv_fds(channel, bufsize=1, maxfds=1)
        if not data:
            return
        if not descriptors:  # The kernel discards a descriptor that the receiver has no room for.
            raise ResourceExhaustedError("isolate_network=True ran out of file descriptors. Raise `ulimit -n`.")
        opened.callback(os.close, descriptors[0])
        os.set_inheritable(descriptors[0], False)
        yield descriptors[0]
