"""Accepts comms, which are two-way streams of frames, for a worker or a coordinator.

A comm is a gRPC streaming call, or a direct link: a plain socket, on a second port, that replaces such a call.
"""

import asyncio
import functools
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from eagerly_core.cluster.addresses import Address
from eagerly_core.network import options, serving
from eagerly_core.network.security import Credentials
from eagerly_core.network.server_tls import SocketTls
from eagerly_core.transport import channels, direct_port, io_loop, sockets
from eagerly_core.transport.authentication import HEALTH_SERVICE, Authenticator, CommServer
from eagerly_core.transport.direct_port import CallServer, DirectPort
from eagerly_core.transport.grpc_comm import GrpcComm
from eagerly_core.transport.grpc_port import GrpcPort

# These sizes are the ones that gRPC's measurements start from.
_FIXED_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]

_Call = grpc.aio.ServicerContext[bytes, bytes]


class OpenService(grpc.GenericRpcHandler):
    """Another system's gRPC methods, which share a listener's port and need no token.

    Attributes:
        prefix: The beginning of the full name of each of the methods.
        max_message_bytes: The size of the largest request.
    """

    prefix: str
    max_message_bytes: int


class Listener:
    """A gRPC server with a token check, health checks, reflection and a direct port. Use it on the I/O thread.

    Args:
        credentials: The token and TLS settings, and whether to offer the direct link.
        ping_silence_s: A caller that answers no gRPC ping for this long is disconnected.
        socket_silence_s: A direct link is closed when the caller's machine has acknowledged nothing for this long.
        max_calls: The limit on concurrent gRPC calls, or None.
        has_fixed_window: Whether gRPC's flow-control window has a fixed size. This suits many callers that each send
            little, because gRPC otherwise follows most of their messages with a ping to measure the bandwidth.
        read_only_methods: The full names of the methods that a read-only token may call.
        open_service: Further methods to serve to any caller.
    """

    def __init__(
        self,
        credentials: Credentials,
        ping_silence_s: float,
        socket_silence_s: float,
        max_calls: int | None = None,
        *,
        has_fixed_window: bool = False,
        read_only_methods: Collection[str] = (),
        open_service: OpenService | None = None,
    ) -> None:
        channels.start_grpc()
        self._credentials, self._socket_silence_s = credentials, socket_silence_s
        self._direct_port: DirectPort | None = None
        self._authenticator = Authenticator(
            credentials, read_only_methods, [open_service.prefix] if open_service else []
        )
        self._following_files: asyncio.Task[None] | None = None
        self._grpc_port: GrpcPort | None = None
        settings = dict(options.for_server(ping_silence_s) + (_FIXED_WINDOW if has_fixed_window else []))
        if open_service is not None:
            settings["grpc.max_receive_message_length"] = open_service.max_message_bytes
        self._new_server = functools.partial(
            grpc.aio.server,
            handlers=[open_service] if open_service else [],
            interceptors=[self._authenticator] if credentials.token else [],
            options=list(settings.items()),
            maximum_concurrent_rpcs=max_calls,
        )

    async def start(
        self,
        address: Address,
        service: str,
        streams: Mapping[str, CommServer],
        unary: Mapping[str, Callable[[bytes, _Call], Awaitable[bytes]]] | None = None,
    ) -> Address:
        """Serve a gRPC service, and return the address with the port that was bound.

        Args:
            address: Where to listen. Port 0 means any free port.
            service: The service's full name.
            streams: The function that serves each streaming method's comms, keyed by the method's short name.
            unary: The handler of each unary method, keyed by the method's short name.
        """
        self._grpc_port = GrpcPort(self._new_server, self._credentials.tls, address)
        address = self._grpc_port.address
        checked = {
            name: functools.partial(self._authenticator.serve, f"/{service}/{name}", serve)
            for name, serve in streams.items()
        }
        on_grpc = {name: functools.partial(_serve_on_grpc, serve) for name, serve in checked.items()}
        health_service = health.aio.HealthServicer()
        await health_service.set(service, health_pb2.HealthCheckResponse.SERVING)
        if self._credentials.direct:
            servers = {f"/{service}/{name}": serve for name, serve in checked.items()}
            tls = SocketTls(self._credentials.tls, ssl.CERT_REQUIRED) if self._credentials.tls else None
            listener = await sockets.listen(address)
            self._direct_port = DirectPort(listener, address.port, servers, tls, self._socket_silence_s)

        def add_services(server: grpc.aio.Server) -> None:
            serving.add_service(server, service, **on_grpc, **(unary or {}))
            reflection.enable_server_reflection([service, HEALTH_SERVICE, reflection.SERVICE_NAME], server)
            health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
            if self._direct_port is not None:
                serving.add_service(server, direct_port.SERVICE, Negotiate=self._direct_port.negotiate)

        await self._grpc_port.start(add_services)
        if self._credentials.files:
            self._following_files = io_loop.spawn(self._authenticator.follow_files(self.apply_tls))
        return address

    async def apply_tls(self) -> None:
        """Make new gRPC connections use the TLS files that were loaded last. The other ports do that by themselves."""
        if self._grpc_port is not None:
            await self._grpc_port.apply_tls()

    async def stop(self, grace_s: float) -> None:
        """Refuse new calls, give open calls `grace_s` seconds to end, and then cancel them."""
        if self._grpc_port is not None:
            await self._grpc_port.stop(grace_s)
        if self._following_files is not None:
            self._following_files.cancel()
        if self._direct_port is not None:
            self._direct_port.close()


async def _serve_on_grpc(serve: CallServer, _requests: object, call: _Call) -> None:
    await serve(GrpcComm(call, call.peer(), is_server=True), call)
