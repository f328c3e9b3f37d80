"""Works out the ranks, addresses and environment variables of the tasks of a job on several machines.

A *node* is one `eagerly run` process, and an *attempt* is one start of all tasks. Every node computes the same ranks
and addresses from the attempt's list of nodes. The tasks of one node have consecutive ranks.
"""

import contextlib
import json
import os
import socket
from collections import Counter
from collections.abc import Sequence

import psutil

from eagerly.processes.job_state import JobState, Node
from eagerly.processes.launch import tasks_by_rank
from eagerly_core import environment, errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import TaskName

SERVICE_PORTS = 2
"""The ports at the start of `Node.ports`, for torch's store and JAX's service. Only the first node's are used."""


def find_route(coordinators: Sequence[Address]) -> tuple[str, str]:
    """Return the IP address from which this machine reaches the coordinator, and the coordinator's IP address."""
    for coordinator in coordinators:
        with contextlib.suppress(OSError):
            candidates = socket.getaddrinfo(coordinator.host, coordinator.port, type=socket.SOCK_DGRAM)
            for family, socket_type, _, _, target in sorted(candidates, key=lambda entry: entry[0] != socket.AF_INET):
                # Connecting a UDP socket sends nothing. It only makes the kernel choose a route.
                with contextlib.suppress(OSError), socket.socket(family, socket_type) as probe:
                    probe.connect(target)
                    return probe.getsockname()[0], probe.getpeername()[0]
    raise errors.UnavailableError(
        f"This machine has no route to the coordinator at {','.join(map(str, coordinators))}. Check that address. "
        "If it will work only later, pass this machine's own address as --advertise."
    )


def total_jobs(nodes: Sequence[Node]) -> dict[str, int]:
    """Return the number of tasks in each job, over all the nodes."""
    return dict(sum((Counter(node.jobs) for node in nodes), Counter[str]()))


def task_environments(state: JobState, node_id: str) -> dict[str, dict[str, str]]:
    """Return the variables of each of a node's tasks in a running attempt, keyed by task name in order of rank."""
    hosts = _reachable_hosts(state.nodes)
    cluster: dict[str, list[str]] = {}
    tasks_of_nodes: list[list[TaskName]] = []
    for node, host in zip(state.nodes, hosts, strict=True):
        tasks_of_nodes.append([])
        for local_name, port in zip(tasks_by_rank(node.jobs), node.ports[SERVICE_PORTS:], strict=True):
            job = TaskName.parse(local_name).job
            addresses = cluster.setdefault(job, [])
            tasks_of_nodes[-1].append(TaskName(job, len(addresses)))
            addresses.append(str(Address(host, port)))

    node_rank = [node.id for node in state.nodes].index(node_id)
    own_tasks, first_rank = tasks_of_nodes[node_rank], sum(map(len, tasks_of_nodes[:node_rank]))
    torch_port, jax_port = state.nodes[0].ports[:SERVICE_PORTS]
    jax_address = Address(hosts[0], jax_port)
    shared = {
        environment.RUN: state.run,
        "EAGERLY_ATTEMPT": str(state.attempt),
        "WORLD_SIZE": str(sum(map(len, tasks_of_nodes))),
        "LOCAL_WORLD_SIZE": str(len(own_tasks)),
        "GROUP_RANK": str(node_rank),
        "GROUP_WORLD_SIZE": str(len(state.nodes)),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": str(torch_port),
        "JAX_COORDINATOR_ADDRESS": str(jax_address),
        "JAX_COORDINATOR_BIND_ADDRESS": str(jax_address) if jax_address.is_loopback else f"[::]:{jax_port}",
    }
    # By default, gloo listens at the address of the machine's host name, which is a loopback address on many systems.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_with(hosts[node_rank])):
        shared["GLOO_SOCKET_IFNAME"] = interface
    return {
        str(task): {
            **shared,
            environment.TASK: str(task),
            "RANK": str(first_rank + local_rank),
            "LOCAL_RANK": str(local_rank),
            environment.TF_CONFIG: json.dumps(
                {"cluster": cluster, "task": {"type": task.job, "index": task.number}, "rpc_layer": "grpc"}
            ),
        }
        for local_rank, task in enumerate(own_tasks)
    }


def _reachable_hosts(nodes: Sequence[Node]) -> list[str]:
    """Return an address for each node that the other nodes can reach.

    A node that reaches the coordinator over loopback knows only its loopback address. It shares the coordinator's
    machine, so it is given the address at which a node on another machine reaches the coordinator.
    """
    routes = (node.coordinator_host for node in nodes)
    external = next((host for host in routes if host and not _is_loopback(host)), None)
    return [external if external and _is_loopback(node.host) else node.host for node in nodes]


def _is_loopback(host: str) -> bool:
    return Address(host, port=0).is_loopback


def _interface_with(host: str) -> str | None:
    """Return the name of this machine's network interface that has the host's address, or None if none has."""
    try:
        wanted = {entry[4][0] for entry in socket.getaddrinfo(host, None)}
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address in wanted for entry in entries)), None)
