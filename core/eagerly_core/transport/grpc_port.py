"""A gRPC port whose TLS certificate can change while its calls continue.

gRPC's own way to do this, `dynamic_ssl_server_credentials`, calls Python for every handshake from gRPC's thread pool.
While a long computation holds the GIL, a few incoming connections then block the whole pool. That pool also answers
pings, so the peers would conclude that the process has died when it is only busy.

So each gRPC server here has a fixed certificate, and a change replaces the server. The old one shuts down gracefully
with no time limit: it releases the port and takes no new calls, and it serves its open calls until they end. The new
one binds the port a few milliseconds later, and a caller that is refused meanwhile retries.

Use this module only on the *I/O thread*, which is the background thread that runs the process's event loop.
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
    """Owns the listening gRPC server, and the replaced ones that still have open calls.

    Args:
        new_server: Returns a server that has no services, and is neither bound nor started.
        tls: The TLS settings, or None for plaintext.
        address: Where to listen. The attribute `address` has the port that was bound.
    """

    def __init__(self, new_server: Callable[[], grpc.aio.Server], tls: ReloadingTLS | None, address: Address) -> None:
        self._new_server = new_server
        self._tls = tls
        # The contents of the TLS files that the server presents, and the newest ones that it has tried to present.
        # They differ if gRPC refused the newest.
        self._contents_in_use = self._contents_last_tried = server_tls.load(tls) if tls else None
        self._server: grpc.aio.Server | None = new_server()
        self.address = serving.bind(self._server, address, tls, self._contents_in_use)
        self._add_services: Callable[[grpc.aio.Server], None] = lambda _: None  # `start` replaces it.
        self._is_open = False
        self._draining_servers: set[grpc.aio.Server] = set()
        self._replacement_lock = asyncio.Lock()

    async def start(self, add_services: Callable[[grpc.aio.Server], None]) -> None:
        """Start serving. `add_services` is called with this server, and with each one that replaces it."""
        assert self._server is not None
        self._add_services = add_services
        self._is_open = True
        add_services(self._server)
        await self._server.start()

    async def apply_tls(self) -> None:
        """Replace the server if the loaded TLS files have changed, or if an earlier replacement could not bind."""
        async with self._replacement_lock:
            if self._tls is None or not self._is_open:
                return
            if self._server is not None and self._tls.files.current == self._contents_last_tried:
                return
            self._contents_last_tried = self._tls.files.current
            await self._release_port()
            server = self._new_server()
            self._add_services(server)
            try:
                self._bind(server, self._contents_last_tried)
            except UnavailableError as error:
                _log.error("%s", error)
                return
            await server.start()
            self._server = server

    async def stop(self, grace_s: float) -> None:
        """Refuse new calls, give open calls `grace_s` seconds to end, and then cancel them."""
        async with self._replacement_lock:
            self._is_open = False
        await asyncio.gather(*(server.stop(grace_s) for server in (self._server, *self._draining_servers) if server))

    def _bind(self, server: grpc.aio.Server, contents: TlsContents) -> None:
        """Bind with the new contents, or with the previous ones if gRPC refuses the new ones."""
        serving.check_available(self.address)  # A busy port raises here, so the next `apply_tls` tries again.
        if serving.try_adding_port(server, self.address, self._tls, contents) is not None:
            self._contents_in_use = contents
        else:  # gRPC has a TLS library of its own, which supports fewer kinds of key than Python's.
            serving.bind(server, self.address, self._tls, self._contents_in_use)
            _log.warning("Keeping the previous credentials for gRPC, which cannot use the new TLS files.")

    async def _release_port(self) -> None:
        """Make the current server stop listening, and wait briefly for gRPC to close the port in the background."""
        server, self._server = self._server, None
        if server is not None:
            self._draining_servers.add(server)
            stop_task = io_loop.spawn(server.stop(MAX_TIMEOUT_S))
            stop_task.add_done_callback(lambda _: self._draining_servers.remove(server))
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
