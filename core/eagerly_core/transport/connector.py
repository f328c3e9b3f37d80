"""Opens comms, which are two-way streams of frames, to a server.

A comm is a direct link (a plain socket, which is faster) where that is possible, and otherwise a gRPC streaming call.

The direct link begins with the gRPC call `Negotiate`, whose answer is a port and two random secrets: a ticket and a
nonce. The caller connects to that port, shows the ticket, and checks that the server answers with the nonce. The gRPC
call then stays open and idle, and the socket is shut down when the call ends. So for either kind of comm, gRPC checks
the cluster's token, and gRPC's pings, which are answered without the GIL, tell whether the peer is alive.
"""

import asyncio
import contextlib
import hmac
import logging
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import EagerlyError, UnauthenticatedError, UnavailableError, UnimplementedError
from eagerly_core.network import tokens
from eagerly_core.network.security import Credentials
from eagerly_core.transport import channels, sockets
from eagerly_core.transport.cipher import Cipher
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.grpc_comm import GRPC_ERRORS, GrpcComm, translate
from eagerly_core.transport.socket_comm import HANDSHAKE_S, SocketComm
from eagerly_core.transport.states import ConnectionFailedError
from eagerly_protos.link_pb2 import Ask, Offer

T = TypeVar("T")
_Metadata = tuple[tuple[str, str], ...]

NEGOTIATE = "/eagerly.link.Link/Negotiate"
DIRECT_CONNECT_S = 0.5
RETRY_DIRECT_AFTER_S = 600.0
MAX_UNREACHABLE_PORTS = 10_000

_unreachable_until: dict[Address, float] = {}  # The monotonic time until which each failed direct port is not tried.
_negotiating: set[object] = set()  # The `Negotiate` calls in progress, each of which is about to need a descriptor.
_log = logging.getLogger("eagerly")


@dataclass(frozen=True)
class Connector:
    """Calls one gRPC method of any server.

    Attributes:
        method: The method's full name.
        credentials: The token, the TLS files, and whether to use the direct link.
        silence_s: A connection counts as broken when the server has answered no ping for this long.
    """

    method: str
    credentials: Credentials
    silence_s: float

    async def connect(self, address: Address, greeting: bytes) -> tuple[Comm, bytes]:
        """Open a comm, send a first frame, and return the comm with the server's first frame.

        Raises:
            ConnectionFailedError: The server cannot be reached. The error has a typed reason.
            EagerlyError: The server refused the call, for example because of the token.
        """
        return await self._with_each_token(lambda metadata: self._connect(address, greeting, metadata))

    async def call(self, address: Address, request: bytes, timeout_s: float) -> bytes:
        """Call a unary method once, and return its response. Raises an `EagerlyError` if the call fails."""
        return await self._with_each_token(lambda metadata: self._call(address, request, timeout_s, metadata))

    async def _with_each_token(self, attempt: Callable[[_Metadata], Awaitable[T]]) -> T:
        """Make an attempt with each of this process's tokens in turn, until the server does not refuse the token."""
        choices = [(("authorization", f"Bearer {token}"),) for token in tokens.reload(self.credentials.token)]
        for metadata in choices[:-1]:
            with contextlib.suppress(UnauthenticatedError):
                return await attempt(metadata)
        return await attempt(choices[-1] if choices else ())

    async def _connect(self, address: Address, greeting: bytes, metadata: _Metadata) -> tuple[Comm, bytes]:
        with contextlib.ExitStack() as resources:
            channel = resources.enter_context(channels.borrow(self.method, address, self.credentials, self.silence_s))
            try:
                comm = await self._open_direct(channel, address, metadata)
                comm = comm or self._open_grpc(channel.grpc, address, metadata)
                resources.enter_context(comm.resources)
                await comm.write(greeting)
                answer = await comm.read()
            except ConnectionFailedError as failure:
                raise await channel.diagnose() or failure from None
            comm.resources = resources.pop_all()
            return comm, answer

    async def _call(self, address: Address, request: bytes, timeout_s: float, metadata: _Metadata) -> bytes:
        try:
            with channels.borrow(self.method, address, self.credentials, self.silence_s) as channel:
                method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.grpc.unary_unary(self.method)
                try:
                    return await method(request, timeout=timeout_s, metadata=metadata)
                except GRPC_ERRORS as error:
                    failure = translate(error)
                diagnosis = await channel.diagnose() if isinstance(failure, ConnectionFailedError) else None
                raise diagnosis or failure
        except ConnectionFailedError as error:
            raise UnavailableError(str(error)) from None

    def _open_grpc(self, channel: grpc.aio.Channel, address: Address, metadata: _Metadata) -> Comm:
        call: grpc.aio.StreamStreamCall[bytes, bytes]
        call = channel.stream_stream(self.method)(metadata=metadata)
        comm = GrpcComm(call, str(address), is_server=False)
        comm.resources.callback(call.cancel)
        return comm

    async def _open_direct(self, channel: channels.SharedChannel, address: Address, metadata: _Metadata) -> Comm | None:
        if not (self.credentials.direct and sockets.has_spare_descriptors(len(_negotiating))):
            return None
        negotiate = channel.grpc.unary_stream(NEGOTIATE, Ask.SerializeToString, Offer.FromString)
        call = negotiate(Ask(method=self.method), metadata=metadata)
        _negotiating.add(call)
        with contextlib.ExitStack() as unless_opened, contextlib.ExitStack() as always:
            always.callback(_negotiating.remove, call)
            unless_opened.callback(call.cancel)
            try:
                offer = await call.read()
            except GRPC_ERRORS as error:
                if isinstance(failure := translate(error), UnimplementedError):
                    return None
                raise failure from None
            # If the port that was dialled is not the server's own, the call came through a proxy, so keep to gRPC.
            if not isinstance(offer, Offer) or offer.grpc_port != address.port:
                return None
            comm = await self._try_offer(channel, Address(address.host, offer.port), offer)
            if comm is not None:
                call.add_done_callback(lambda _: comm.shut_down())
                comm.resources.enter_context(unless_opened.pop_all())
            return comm

    async def _try_offer(self, channel: channels.SharedChannel, port: Address, offer: Offer) -> SocketComm | None:
        if time.monotonic() < _unreachable_until.get(port, 0):
            return None
        try:
            return await self._redeem(port, offer, await channel.ssl_context())
        except (OSError, EagerlyError) as error:
            # A firewall in front of the direct port is normal. A certificate that only gRPC accepts merits a warning.
            level = logging.WARNING if isinstance(error.__cause__, ssl.SSLCertVerificationError) else logging.DEBUG
            _log.log(level, "Keeping to gRPC, since the direct link to %s failed: %s", port, error)
        if len(_unreachable_until) >= MAX_UNREACHABLE_PORTS:
            _unreachable_until.clear()
        _unreachable_until[port] = time.monotonic() + RETRY_DIRECT_AFTER_S
        return None

    async def _redeem(self, port: Address, offer: Offer, tls: ssl.SSLContext | None) -> SocketComm:
        cipher = None if tls is None else Cipher(tls, port.host)
        comm = SocketComm(await sockets.connect(port, DIRECT_CONNECT_S), self.silence_s, cipher, is_server=False)
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await comm.start()
                await comm.write(offer.ticket)
                if not hmac.compare_digest(await comm.read(), offer.nonce):
                    raise ConnectionFailedError("another server has that port")
        except BaseException:
            comm.close()
            raise
        comm.trust(str(port))
        return comm
