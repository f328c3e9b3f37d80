"""Coordinator: the server's options, start and stop."""

import math
import os
from collections.abc import Awaitable, Callable
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from eagerly_coordination import SERVICE
from eagerly_coordination.serving import loop
from eagerly_coordination.serving.service import Service
from eagerly_coordination.storage import open_storage
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.network import options, serving
from eagerly_core.network.security import TLS, Credentials

CLOSED_STREAM_GRACE_S = 2.0
_STOP_GRACE_S = 0.5


class Coordinator:
    """Holds the keys, members and barriers of any number of runs.

    `state` is the path of a SQLite file, or None to keep everything in memory. A run that has had no agent for
    `run_ttl` seconds is removed.

    A member whose connection closes has 2 s to come back; one that goes silent is dead after `heartbeat_timeout`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        state: str | os.PathLike[str] | None = None,
        run_ttl: float | None = None,
        heartbeat_timeout: float = 10,
        token: str | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
    ) -> None:
        self._address = Address.parse(address, "The coordinator's address")
        self._credentials = Credentials.resolve(token, tls)
        self._credentials.check_exposure(self._address, insecure)
        self._heartbeat_timeout_s = _checked_seconds("heartbeat_timeout", heartbeat_timeout, 0.1, 86400)
        self._state = state
        self._run_ttl_s = None if run_ttl is None else _checked_seconds("run_ttl", run_ttl, 0)
        self._running: tuple[grpc.aio.Server, Service] | None = None

    @property
    def address(self) -> str:
        """Where it listens. Once started, this has the real port."""
        return str(self._address)

    def start(self) -> Self:
        if self._running:
            raise FailedPreconditionError(f"The coordinator at {self.address} is already running.")
        loop.run(self._start())
        return self

    def stop(self) -> None:
        """Does nothing unless it is running."""
        running, self._running = self._running, None
        if running:
            loop.run(self._stop(*running))

    def __enter__(self) -> Self:
        return self if self._running else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _start(self) -> None:
        # A silent stream is first closed by a ping's time-out, and then has the grace of any closed stream.
        grace_s = min(CLOSED_STREAM_GRACE_S, self._heartbeat_timeout_s / 2)
        service = Service(open_storage(self._state), grace_s, self._run_ttl_s)
        try:
            await service.start()
            self._running = await self._listen(service, grace_s), service
        except BaseException:
            await service.stop()
            raise

    async def _listen(self, service: Service, grace_s: float) -> grpc.aio.Server:
        server = grpc.aio.server(
            interceptors=[_TokenCheck(self._credentials)],
            options=options.for_server(self._heartbeat_timeout_s - grace_s),
        )
        serving.add_service(server, SERVICE, Attach=service.attach)
        health_service = health.aio.HealthServicer()
        await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        self._address = serving.bind(server, self._address, self._credentials)
        await server.start()
        return server

    async def _stop(self, server: grpc.aio.Server, service: Service) -> None:
        await service.stop()
        await server.stop(_STOP_GRACE_S)


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if serving.admits(self._credentials, details):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, serving.BAD_TOKEN)


def _checked_seconds(option: str, value: float, least: float, most: float = math.inf) -> float:
    if not (isinstance(value, int | float) and least <= value <= most):
        raise InvalidArgumentError(f"{option} is {value!r}. Give a number of seconds from {least:g} to {most:g}.")
    return value
