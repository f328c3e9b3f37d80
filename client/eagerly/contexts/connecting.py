"""`connect`, which resolves a cluster or a coordinator's address to workers and opens a context on them.

The coordinator is eagerly's server for keys and membership, and an agent is a client of it. It keeps a registry of the
workers in each run, which is the namespace of one launch of a program.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Literal

from eagerly.contexts.context import Context, open_context
from eagerly.contexts.discovery import await_workers, live_workers
from eagerly.contexts.targets import Cluster, ClusterView
from eagerly.processes.local_cluster import LocalCluster, tokens_of
from eagerly.runtime.state import CURRENT
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.checks import checked_name
from eagerly_core import environment, errors
from eagerly_core.cluster.names import check_job_sizes
from eagerly_core.cluster.spec import cluster_of
from eagerly_core.network import forks
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.network.tokens import Token
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Settings

Target = LocalCluster | Cluster | str
"""What `connect` accepts: a local cluster, a fixed list of workers, or a coordinator's address."""

CONNECT_TIMEOUT_S = 60.0
KEEP_ALIVE_S = 15.0
# Placing an op may query the coordinator's registry of workers, so those queries get a short timeout.
_REGISTRY_TIMEOUT_S = 2.0


def connect(
    target: Target | None = None,
    *,
    token: Token | None = None,
    tls: TLS | None = None,
    run: str | None = None,
    sync: bool = False,
    placement: Literal["silent", "explicit"] = "silent",
    wait_for: Mapping[str, int] | None = None,
    timeout: float | None = CONNECT_TIMEOUT_S,
    keep_alive: float = KEEP_ALIVE_S,
    operation_timeout: float | None = None,
    direct: bool | None = None,
) -> Context:
    """Connect to a cluster's workers, and return a context through which ops can run on them.

    The new context becomes current for the calling thread or asyncio task, and for those that have entered no other.
    Close it, or use it in a `with` statement, to free its tensors on the workers.

    Args:
        target: What to connect to. A `ClusterSpec`, a `ServerDef` or a dict of job names to addresses is a fixed list
            of workers. A coordinator's address or a `LocalCluster` means the workers that are registered with that
            coordinator, now or later. The default is the address in EAGERLY_COORDINATOR, or else 127.0.0.1:7411.
        token: The shared secret that the servers require, or the `pathlib.Path` of a token file, which is read again
            for each connection. The default is a `LocalCluster`'s, or else EAGERLY_TOKEN_FILE or EAGERLY_TOKEN.
        tls: The certificates to use, if the servers use TLS. The default is a `LocalCluster`'s.
        run: The name of the run, which separates its keys, workers and named variables from those of other runs. The
            default is a `LocalCluster`'s, or else EAGERLY_RUN, or else "default".
        sync: Whether every op waits for its result and raises its own error. This is slower, but helps debugging.
        placement: With "silent", an op's inputs are copied to its task. With "explicit", an op refuses inputs from
            another task.
        wait_for: How many workers each job needs, such as `{"worker": 2}`. By default, the call waits for all workers
            of a fixed list, and for none if the target is a coordinator.
        timeout: Seconds to wait for the coordinator and the workers, or None for no limit.
        keep_alive: Seconds within which a broken connection can be resumed. After that, the worker's tensors are lost.
            0 means no limit.
        operation_timeout: The longest time in seconds that an op may wait for a key. By default, there is no limit
            unless the `ServerDef` sets one.
        direct: Whether to try a direct TCP link to each server, which is faster than gRPC. The default is True unless
            EAGERLY_DIRECT is 0.

    Returns:
        The open context.

    Raises:
        InvalidArgumentError: An argument is invalid, or a server is not the task that the cluster says it is.
        UnavailableError: A required server could not be reached. For workers, `.missing` gives each one's reason.
        DeadlineExceededError: Too few workers registered in time. `.missing` maps each absent task to the reason.
        UnauthenticatedError: A server rejected the token.
        FailedPreconditionError: The call is inside a traced function or a worker's device scope.

    Example:
        ```python
        import eagerly as eg

        with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster):
            with eg.device("/job:worker/task:0"):
                print(eg.xp.ones(3) * 2)
        ```
    """
    forks.claim_grpc()
    _check_arguments(placement, keep_alive)
    check_job_sizes(wait_for or {})
    deadline, coordinator = Deadline(timeout), environment.coordinator()
    if isinstance(target, LocalCluster):
        token, tls, run = token or tokens_of(target), tls or target.tls, run or target.run
        target = target.coordinator_address
    credentials, run = Credentials.resolve(token, tls, direct), checked_name(environment.run(run), "run's name")
    credentials.for_channel()  # Raises now if a TLS file is unusable.
    is_fixed_cluster = not (target is None or isinstance(target, str))
    if not is_fixed_cluster:
        coordinator = str(target or coordinator or environment.DEFAULT_COORDINATOR)
    make_agent = functools.partial(_make_agent, coordinator, run, credentials)
    members = {}
    if target is None or isinstance(target, str):
        with make_agent(timeout) as agent:
            members = await_workers(agent, wait_for or {}, deadline)
        # `wait_for=None` would require every registered worker to answer, whereas {} requires none.
        target, wait_for = cluster_of(live_workers(members)), wait_for or {}
    view = ClusterView(target)
    operation_timeout_s = Deadline(operation_timeout or view.config.operation_timeout_in_ms / 1000 or None).timeout
    settings = Settings(
        run=run, keep_alive=keep_alive, operation_timeout=operation_timeout_s, trusted_ca=credentials.trusted_ca()
    )
    make_own_agent = functools.partial(make_agent, CONNECT_TIMEOUT_S)
    context = Context(view, credentials, settings, make_own_agent, is_sync=sync, is_explicit=placement == "explicit")
    make_registry_agent = None if is_fixed_cluster else functools.partial(make_agent, _REGISTRY_TIMEOUT_S)
    open_context(context, wait_for, deadline, make_registry_agent, members.values())
    return context


def _check_arguments(placement: str, keep_alive: float) -> None:
    if placement not in ("silent", "explicit"):
        raise errors.InvalidArgumentError(f"placement is {placement!r}. Use 'silent' or 'explicit'.")
    if not (isinstance(keep_alive, int | float) and (keep_alive == 0 or 0.1 <= keep_alive <= 1e6)):
        raise errors.InvalidArgumentError(f"keep_alive is {keep_alive!r}. Give seconds from 0.1 to 1,000,000, or 0.")
    scope = CURRENT.get()
    if scope.trace is not None or scope.request.job not in (None, "localhost"):
        raise errors.FailedPreconditionError("Call connect() outside any traced function or worker's device scope.")


def _make_agent(address: str | None, run: str, credentials: Credentials, timeout: float | None) -> Agent:
    """Connect a new agent to the coordinator. Raises if the context has no coordinator's address."""
    if address is None:
        raise errors.FailedPreconditionError(
            f"This context has no coordinator. Connect to a coordinator's address, or set {environment.COORDINATOR}."
        )
    return Agent(
        address, run=run, token=credentials.token, tls=credentials.tls, direct=credentials.direct, timeout=timeout
    )
