"""`connect`: from whatever names a cluster to a context on each of its workers."""

import functools
from collections.abc import Mapping
from typing import Literal

from eagerly.contexts.context import Context, disconnect
from eagerly.contexts.discovery import await_workers
from eagerly.processes.local_cluster import LocalCluster
from eagerly.runtime.topology import LOCALHOST, Topology, local_places, places_of
from eagerly.streams import failures
from eagerly.streams.remote import RemoteStream
from eagerly_coordination.agent.blocking import Agent
from eagerly_core import environment, errors
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import TaskName, check_job_sizes, describe_missing
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import ClusterSpec, Jobs, addresses, require_known_ports
from eagerly_core.network import forks
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.waiting import Deadline

CONNECT_S = 60.0

Target = LocalCluster | ClusterSpec | ServerDef | Jobs | str


def connect(
    target: Target | None = None,
    *,
    token: str | None = None,
    tls: TLS | None = None,
    run: str | None = None,
    sync: bool = False,
    placement: Literal["silent", "explicit"] = "silent",
    wait_for: Mapping[str, int] | None = None,
    timeout: float | None = CONNECT_S,
) -> Context:
    """Connects to a cluster, or to the workers that have registered with the coordinator at an address.

    `wait_for={"worker": 2}` waits until that many have. With `sync`, every op waits for its result and raises its
    own error. With `placement="explicit"`, an op refuses inputs from another task in place of copying them.
    """
    forks.claim_grpc()
    if placement not in ("silent", "explicit"):
        raise errors.InvalidArgumentError(f"placement is {placement!r}. Use 'silent' or 'explicit'.")
    check_job_sizes(wait_for or {})
    deadline, coordinator = Deadline(timeout), environment.coordinator()
    if isinstance(target, LocalCluster):
        coordinator, token, run = target.coordinator_address, token or target.token, run or target.run
        target = target.spec
    elif target is None or isinstance(target, str):
        coordinator, target = target or coordinator or environment.DEFAULT_COORDINATOR, None
    make_agent = functools.partial(_agent_at, coordinator, run, token, tls)
    if target is None:
        with make_agent(timeout) as agent:
            target = await_workers(agent, wait_for or {}, deadline)
    server_def = target if isinstance(target, ServerDef) else ServerDef(target, "")
    own_task, config = server_defs.own_task(server_def) or LOCALHOST, server_defs.config(server_def)
    require_known_ports(server_def.cluster, own_task)
    workers = addresses(server_def.cluster)
    if server_def.job_name:
        workers.pop(own_task, None)
    if LOCALHOST in workers:
        raise errors.InvalidArgumentError(f"{LOCALHOST} is always the client itself. Give that job another name.")
    streams = _open_streams(workers, Credentials.resolve(token, tls), deadline)
    topology = Topology(
        local_places(own_task, tuple(server_defs.device_names(config))),
        is_sync=sync,
        is_explicit=placement == "explicit",
        is_soft=config.allow_soft_placement,
        logs_placement=config.log_device_placement,
    )
    for task, stream in zip(workers, streams, strict=True):
        topology.remote += places_of(task, stream.devices, stream, topology)
    return Context(topology, streams, functools.partial(make_agent, CONNECT_S))


def _agent_at(address: str | None, run: str | None, token: str | None, tls: TLS | None, timeout: float | None) -> Agent:
    if address is None:
        raise errors.FailedPreconditionError(
            f"This context has no coordinator. Connect to a coordinator's address, or set {environment.COORDINATOR}."
        )
    return Agent(address, run=run, token=token, tls=tls, timeout=timeout)


def _open_streams(
    workers: Mapping[TaskName, Address], credentials: Credentials, deadline: Deadline
) -> list[RemoteStream]:
    siblings: dict[int, RemoteStream] = {}
    streams = [RemoteStream(str(task), address, credentials, siblings) for task, address in workers.items()]

    def missing() -> dict[str, str]:
        return {it.task: f"at {it.address}: {it.trouble}" for it in streams if not it.settled.is_set()}

    try:
        for stream in streams:
            any(map(stream.settled.wait, deadline.slices(lambda: describe_missing(missing()))))
            if stream.loss:
                raise failures.read(stream.loss)
        if absent := missing():
            raise errors.UnavailableError(
                f"Cannot connect within {deadline.timeout:g} s to {describe_missing(absent)}. Check that each is "
                "running, and its address.",
                missing=absent,
            )
    except BaseException:
        disconnect(streams)
        raise
    return streams
