"""A gRPC port whose TLS certificate can change while its calls continue.

gRPC's own way to do this, `dynamic_ssl_server_credentials`, calls Python for every handshake from gRPC's thread pool.
While an op holds the GIL, a few incoming connections then block the whole pool, which also answers pings, and the peers
take a busy process for dead. So each gRPC server here has a fixed certificate, and a change replaces the server. The
old one shuts down gracefully with no time limit: it releases the port and takes no new calls, and it serves its open
calls until they end. The new one binds the port a few milliseconds later, and a caller that is refused meanwhile
retries.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import grpc

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import UnavailableError
from eagerly_core.network import server_tls, serving
from eagerly_core.network.security import ReloadingTLS
from eagerly_core.network.tls_files import TlsContents
from eagerly_core.transport import io_loop
from eagerly_core.waiting import MAX_TIMEOUT_S

_RELEASE_TIMEOUT_S = 1.0
_RELEASE_POLL_S = 0.002

_log = logging.getLogger("eagerly.credentials")


class GrpcPort:
    """Owns the listening gRPC server, and the replaced ones that still have open calls. Use it on the I/O thread.

    Args:
        new_server: Returns a server that has no services, and is neither bound nor started.
        tls: The TLS settings, or None for plaintext.
        address: Where to listen. The attribute `address` has the port that was bound.
    """

    def __init__(self, new_server: Callable[[], grpc.aio.Server], tls: ReloadingTLS | None, address: Address) -> None:
        self._new_server, self._tls = new_server, tls
        self._served = self._latest = server_tls.load(tls) if tls else None  # They differ if gRPC refused the latest.
        self._server: grpc.aio.Server | None = new_server()
        self.address = serving.bind(self._server, address, tls, self._served)
        self._add_services: Callable[[grpc.aio.Server], None] | None = None  # Set while the port is open.
        self._replaced: set[grpc.aio.Server] = set()
        self._changing = asyncio.Lock()

    async def start(self, add_services: Callable[[grpc.aio.Server], None]) -> None:
        """Start serving. `add_services` is called with this server, and with each one that replaces it."""
        assert self._server is not None
        self._add_services = add_services
        add_services(self._server)
        await self._server.start()

    async def apply_tls(self) -> None:
        """Replace the server if the loaded TLS files have changed, or if an earlier replacement could not bind."""
        async with self._changing:
            if not (self._tls and self._add_services) or (self._server and self._tls.files.current == self._latest):
                return
            self._latest = self._tls.files.current
            await self._release_port()
            server = self._new_server()
            self._add_services(server)
            try:
                self._bind(server, self._latest)
            except UnavailableError as error:
                _log.error("%s", error)
                return
            await server.start()
            self._server = server

    async def stop(self, grace_s: float) -> None:
        """Refuse new calls, give open calls `grace_s` seconds to end, and then cancel them."""
        async with self._changing:
            self._add_services = None
        await asyncio.gather(*(server.stop(grace_s) for server in (self._server, *self._replaced) if server))

    def _bind(self, server: grpc.aio.Server, contents: TlsContents) -> None:
        try:
            serving.bind(server, self.address, self._tls, contents)
            self._served = contents
        except UnavailableError:  # gRPC has a TLS library of its own, which supports fewer kinds of key than Python's.
            serving.bind(server, self.address, self._tls, self._served)
            _log.warning("Keeping the previous credentials for gRPC, which cannot use the new TLS files.")

    async def _release_port(self) -> None:
        """Make the current server stop listening, and wait briefly for gRPC to close the port in the background."""
        server, self._server = self._server, None
        if server is not None:
            self._replaced.add(server)
            io_loop.spawn(server.stop(MAX_TIMEOUT_S)).add_done_callback(lambda _: self._replaced.remove(server))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                while not _is_free(self.address):
                    await asyncio.sleep(_RELEASE_POLL_S)


def _is_free(address: Address) -> bool:
    try:
        serving.try_binding(address)
    except OSError:
        return False
    return True
