"""The server's side of the direct link, which is a plain socket that replaces a gRPC streaming call.

A caller first makes the gRPC call `Negotiate`, and gets this port's number and two random secrets. It connects and
shows the first secret, the ticket. The server answers with the second, the nonce, which proves that it made the offer.
The socket is then served as a comm, a two-way stream of frames. `connector` has the caller's side.
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping

import grpc

from eagerly_core.errors import EagerlyError
from eagerly_core.network.server_tls import SocketTls
from eagerly_core.transport import io_loop, sockets
from eagerly_core.transport.cipher import Cipher
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.grpc_comm import GRPC_ERRORS
from eagerly_core.transport.socket_comm import HANDSHAKE_S, TICKET_BYTES, SocketComm
from eagerly_protos.link_pb2 import Ask, Offer

SERVICE = "eagerly.link.Link"
MAX_HANDSHAKES = 4096
"""The number of connections that may be open without having shown a ticket. Further ones are closed at once."""

LINGER_S = 1.0
"""The `Negotiate` call stays open this long after its socket has closed.

The caller shuts its socket down when the call ends, so without this delay it could miss the last frame.
"""

_ACCEPT_RETRY_S = 0.1

CallServer = Callable[[Comm, grpc.aio.ServicerContext[bytes, bytes]], Awaitable[None]]
"""Serves one comm, given the gRPC call that opened it, and returns when it is done with the comm."""


class DirectPort:
    """Issues tickets to callers that have passed gRPC's checks, and admits one connection for each ticket.

    Args:
        listener: A listening socket, which `close` closes.
        grpc_port: The server's gRPC port.
        servers: The streaming methods that can use the direct link, by full name.
        tls: The server's TLS settings, or None.
        silence_s: A connection is given up when the caller's machine has acknowledged nothing for this long.
    """

    def __init__(
        self,
        listener: socket.socket,
        grpc_port: int,
        servers: Mapping[str, CallServer],
        tls: SocketTls | None,
        silence_s: float,
    ) -> None:
        self._listener, self._grpc_port, self._servers = listener, grpc_port, servers
        self._tls, self._silence_s = tls, silence_s
        self._loop = asyncio.get_running_loop()
        self._tickets: dict[bytes, asyncio.Future[SocketComm]] = {}
        self._handshakes: set[SocketComm] = set()
        self._resume_accepting()

    async def negotiate(self, request: bytes, call: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        """Serve the `Negotiate` call. The socket is served inside it, so the socket closes when the call ends."""
        serve = self._servers.get(Ask.FromString(request).method)
        if serve is None or not sockets.has_spare_descriptors(len(self._tickets)):
            return
        ticket, nonce = secrets.token_bytes(TICKET_BYTES), secrets.token_bytes(TICKET_BYTES)
        offer = Offer(port=self._listener.getsockname()[1], grpc_port=self._grpc_port, ticket=ticket, nonce=nonce)
        redeemed = self._tickets[ticket] = self._loop.create_future()
        try:
            with contextlib.suppress(*GRPC_ERRORS):
                await call.write(offer.SerializeToString())
            comm = await redeemed
            comm.trust(call.peer())
            await comm.write(nonce)
            await serve(comm, call)
        finally:
            self._tickets.pop(ticket, None)
            if redeemed.done() and not redeemed.cancelled():
                redeemed.result().close()
        await asyncio.sleep(LINGER_S)

    def close(self) -> None:
        """Stop listening, and close the connections that have not shown a ticket."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for comm in self._handshakes:
            comm.close()

    def _resume_accepting(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(sockets.BACKLOG):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # Out of descriptors, the listener stays readable, so pause or the loop would spin.
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_ACCEPT_RETRY_S, self._resume_accepting)
                return
            if len(self._handshakes) >= MAX_HANDSHAKES:
                connection.close()
                continue
            cipher = None if self._tls is None else Cipher(self._tls.context(), server_name=None)
            self._handshakes.add(comm := SocketComm(connection, self._silence_s, cipher, is_server=True))
            io_loop.spawn(self._admit(comm))

    async def _admit(self, comm: SocketComm) -> None:
        redeemed = None
        with contextlib.suppress(OSError, EagerlyError):
            async with asyncio.timeout(HANDSHAKE_S):
                await comm.start()
                redeemed = self._tickets.pop(await comm.read(), None)
        self._handshakes.remove(comm)
        if redeemed is None or redeemed.cancelled():
            comm.close()
        else:
            redeemed.set_result(comm)
