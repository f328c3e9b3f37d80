"""The public `Coordinator` class, which validates the server's options, and starts and stops its parts."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Self

import grpc

from eagerly_coordination import ATTACH, SERVICE
from eagerly_coordination.checks import check_jobs, checked_name
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_coordination.serving.streams import serve_agent
from eagerly_coordination.storage import open_storage
from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.network.tokens import Token
from eagerly_core.transport import io_loop
from eagerly_core.transport.listener import Listener
from eagerly_core.waiting import MAX_TIMEOUT_S

CLOSED_STREAM_GRACE_S = 2.0  # How long an agent has to reconnect after its stream closes.
_STOP_GRACE_S = 0.5


class Coordinator:
    """A server that holds the keys, locks, members and barriers of any number of runs.

    A run is one namespace of those objects. The server's clients are called agents, and a member is an agent that has
    registered as a task.

    The server runs on a background thread of this process. Call `start`, or use the coordinator as a context manager. A
    member whose connection closes has 2 s to reconnect, or half of `heartbeat_timeout` if that is less.

    The options that begin with `stock_` also make it serve the coordination protocols of unmodified JAX and TensorFlow,
    on a second address that has no authentication or encryption.

    Args:
        address: The `host:port` to listen on. Port 0 picks a free port.
        state: Where the state is stored: the path of a SQLite file, or `etcd://host:port,.../prefix`. None or
            `"memory"` keeps the state in memory only.
        run_ttl: A run that has had no agent for this many seconds is removed. By default, runs are kept.
        heartbeat_timeout: The seconds of silence after which a member is declared dead, from 0.1 to 86,400.
        token: The secret that callers must present, or the `pathlib.Path` of a file with one on each line, which is
            read again every second. The default comes from EAGERLY_TOKEN_FILE or EAGERLY_TOKEN, if one is set.
        read_only_token: A secret, or the `pathlib.Path` of a file of them, that opens only the status and the metrics.
        tls: The certificates for TLS. By default, connections are not encrypted.
        insecure: Whether to allow listening beyond loopback without TLS and authentication.
        direct: Whether to offer agents the direct link, a plain socket that is faster than gRPC. By default, the link
            is offered unless `EAGERLY_DIRECT` is 0.
        http: The `host:port` for the health check, the metrics and the status page. By default, they are not served.
        stock_listen: The `host:port` or `unix:` address on which to serve JAX and TensorFlow. It needs `stock_jobs`.
        stock_jobs: The number of JAX or TensorFlow tasks in each job, such as `{"worker": 4}`.
        stock_run: The run that those tasks join. By default, it is `EAGERLY_RUN`, or else the default run.
        stock_strict: Whether the failure of one of those tasks fails all of them at once.
        stock_grace: The seconds that a JAX or TensorFlow task has to reach a barrier after a peer dies. A task that
            does not may be stuck in a collective, so it is sent an error that makes its framework end the process. The
            default is three heartbeat timeouts, and `math.inf` never ends a task.

    Raises:
        InvalidArgumentError: An option is invalid, or an address is beyond loopback and unprotected.

    Example:
        ```python
        import eagerly as eg

        with eg.Coordinator() as coordinator, eg.Agent(coordinator.address) as agent:
            agent.insert("config/rate", "0.1")
            assert agent.get("config/rate") == b"0.1"
        ```
    """

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        state: str | os.PathLike[str] | None = None,
        run_ttl: float | None = None,
        heartbeat_timeout: float = 10,
        token: Token | None = None,
        read_only_token: Token | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
        direct: bool | None = None,
        http: str | None = None,
        stock_listen: str | None = None,
        stock_jobs: Mapping[str, int] | None = None,
        stock_run: str | None = None,
        stock_strict: bool = False,
        stock_grace: float | None = None,
    ) -> None:
        self._address = Address.parse(address, "The coordinator's address")
        self._credentials = Credentials.resolve(token, tls, direct, read_only_token)
        self._credentials.check_exposure(self._address, insecure)
        self._heartbeat_timeout_s = _checked_seconds("heartbeat_timeout", heartbeat_timeout, least=0.1, most=86400)
        self._http = self._credentials.checked_http(http, insecure)
        self._state = state
        self._run_ttl_s = None if run_ttl is None else _checked_seconds("run_ttl", run_ttl, least=0)
        # The `compat` package serves the JAX and TensorFlow clients that the `stock_` options describe.
        self._compat_address = _checked_compat_address(stock_listen, stock_jobs, insecure)
        self._compat_settings = (
            checked_name(environment.run(stock_run), "run's name"),
            dict(stock_jobs or {}),
            bool(stock_strict),
        )
        self._compat_grace_s = None if stock_grace is None else _checked_seconds("stock_grace", stock_grace, least=0)
        self._running: AsyncExitStack | None = None
        self._listener: Listener | None = None

    @property
    def address(self) -> str:
        """The `host:port` that agents connect to. After `start`, it has the port that was actually bound."""
        return str(self._address)

    @property
    def stock_address(self) -> str | None:
        """The address that JAX and TensorFlow connect to, or None if `stock_listen` was not given."""
        return None if self._compat_address is None else str(self._compat_address)

    @property
    def http_address(self) -> str | None:
        """The `host:port` of the metrics and the status page, or None if `http` was not given."""
        return None if self._http is None else str(self._http)

    def start(self) -> Self:
        """Open the storage and start listening.

        With etcd, the coordinator stands by in the background until it becomes the leader.

        Returns:
            This coordinator.

        Raises:
            FailedPreconditionError: The coordinator is already running, or another coordinator is using its state file.
            EagerlyError: An address cannot be bound, or the stored state cannot be used.
        """
        if self._running:
            raise FailedPreconditionError(f"The coordinator at {self.address} is already running.")
        io_loop.run(self._start)
        return self

    def stop(self) -> None:
        """Disconnect all agents, stop listening and close the storage. This does nothing if it is not running."""
        running, self._running = self._running, None
        if running and not io_loop.is_gone():
            io_loop.run(running.aclose)

    def reload_credentials(self) -> None:
        """Read the token files and TLS files now, and log what is in use to the logger "eagerly.credentials".

        A running server does this by itself every second, and then logs only changes. If a file is unusable, the
        previous credentials stay in use.
        """
        self._credentials.reload_and_log()
        if listener := self._listener:
            io_loop.run(listener.apply_tls)

    def __enter__(self) -> Self:
        """Start the coordinator unless it is already running, and return it."""
        return self if self._running else self.start()

    def __exit__(self, *_: object) -> None:
        """Stop the coordinator."""
        self.stop()

    async def _start(self) -> None:
        """Start each part on the I/O thread. If one part fails, stop those that have started."""
        # The heartbeat timeout has two parts. A ping times out and closes the silent stream, and then the agent has the
        # usual grace period in which to reconnect.
        grace_s = min(CLOSED_STREAM_GRACE_S, self._heartbeat_timeout_s / 2)
        service = CoordinatorService(open_storage(self._state), grace_s, self._run_ttl_s)
        listener = self._listener = Listener(
            self._credentials,
            ping_silence_s=self._heartbeat_timeout_s - grace_s,
            # A direct link's socket can be dropped while its gRPC call still answers pings. TCP's own probes find that.
            socket_silence_s=self._heartbeat_timeout_s,
            has_fixed_window=True,
            read_only_methods=[ATTACH],
        )
        servers: list[Listener | grpc.aio.Server] = [listener]
        async with AsyncExitStack() as started:
            started.push_async_callback(_stop, service, servers)
            await service.start()
            self._address = await listener.start(
                self._address, SERVICE, {"Attach": functools.partial(serve_agent, service)}
            )
            if self._compat_address is not None:
                servers.append(await self._start_compat_listener(service, self._compat_address))
            if self._http is not None:
                from eagerly_coordination.monitoring import endpoints

                website = endpoints.serve(service, self._http, self._credentials, self._address)
                self._http = website.address
                started.callback(website.close)
            self._running = started.pop_all()

    async def _start_compat_listener(self, service: CoordinatorService, address: Address | str) -> grpc.aio.Server:
        from eagerly_coordination.compat import job, listener

        settings = job.JobSettings(*self._compat_settings, self._heartbeat_timeout_s, self._compat_grace_s)
        server, bound = await listener.listen(service, address, settings)
        self._compat_address = bound if isinstance(address, str) else Address.parse(bound)
        return server


async def _stop(service: CoordinatorService, servers: list[Listener | grpc.aio.Server]) -> None:
    await service.stop()
    for server in servers:
        await server.stop(_STOP_GRACE_S)


def _checked_compat_address(text: str | None, jobs: Mapping[str, int] | None, insecure: bool) -> Address | str | None:
    """Validate `stock_listen` and `stock_jobs`. Return an `Address`, a `unix:` address as a string, or None."""
    check_jobs(jobs or {})
    has_address, has_tasks = text is not None, any((jobs or {}).values())
    if has_address != has_tasks:
        raise InvalidArgumentError(
            "JAX and TensorFlow clients need both an address and the size of their job, as in "
            "--stock-listen 127.0.0.1:7412 --stock-job worker=4 (stock_listen= and stock_jobs=)."
        )
    if text is None or text.startswith("unix:"):
        return text
    address = Address.parse(text, "stock_listen")
    if not (address.is_loopback or insecure):
        raise InvalidArgumentError(
            f"JAX and TensorFlow clients carry no token and no TLS, so anybody who reaches {address} can use their "
            "run. On a network that you trust, pass insecure=True (--insecure)."
        )
    return address


def _checked_seconds(option: str, value: float, least: float, most: float = math.inf) -> float:
    if not (isinstance(value, int | float) and least <= value <= most):
        raise InvalidArgumentError(f"{option} is {value!r}. Give a number of seconds from {least:g} to {most:g}.")
    return float(min(value, MAX_TIMEOUT_S))
