"""Checks callers' tokens on a server, keeps the server's credentials current, and enforces a token's withdrawal.

A comm, which is a two-way stream of frames, presents its token once, when it opens. So the server remembers each comm's
token, and ends the comm once that token is no longer in its file. The caller then reconnects with the tokens in its own
file, and its session resumes as after any broken connection.

After an ordinary rotation, every long-lived comm has the withdrawn token. They are therefore ended one at a time, so
that their callers do not all reconnect at once.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

import grpc

from eagerly_core.network.security import Credentials
from eagerly_core.network.tokens import Access
from eagerly_core.transport import direct_port, io_loop
from eagerly_core.transport.comm import Comm

HEALTH_SERVICE = "grpc.health.v1.Health"
BAD_TOKEN = "The token is missing or wrong. Pass the server's token as token=, --token-file or EAGERLY_TOKEN"
RELOAD_EVERY_S = 1.0
DISCONNECT_EVERY_S = 0.01

CommServer = Callable[[Comm], Awaitable[None]]
"""Serves one comm, and returns when it is done with it."""

_Call = grpc.aio.ServicerContext[bytes, bytes]
_Grant = tuple[str, Access]  # The authorization header that a comm presented, and what it allowed then.

_log = logging.getLogger("eagerly.credentials")


class Authenticator(grpc.aio.ServerInterceptor):
    """Admits calls by their tokens, and tracks the open comms. Only the I/O thread's event loop may use it.

    Args:
        credentials: The server's credentials.
        read_only_methods: The full names of the gRPC methods that a read-only token may call.
        open_prefixes: A method whose full name begins with one of these needs no token.
    """

    def __init__(
        self, credentials: Credentials, read_only_methods: Collection[str], open_prefixes: Collection[str]
    ) -> None:
        self._credentials = credentials
        self._read_only_methods = read_only_methods
        self._open_prefixes = (f"/{HEALTH_SERVICE}/", *open_prefixes)  # Health probes carry no token.
        self._comms: dict[_Grant, set[Comm]] = {}
        self._reload_lock = asyncio.Lock()  # Callers with wrong tokens occupy at most one of the blocking threads.

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        """Return the handler of a call, or a handler that refuses the call."""
        if details.method.startswith(self._open_prefixes):
            return await continuation(details)
        authorization = _authorization(details.invocation_metadata)
        if self._credentials.access(authorization) is None and self._credentials.token_files:
            await self._reload(self._credentials.reload_tokens)  # The caller may have read a new token first.
        access = self._credentials.access(authorization)
        if self._allows(access, details.method):
            return await continuation(details)
        if access is None:
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, BAD_TOKEN)
        if details.method.startswith(f"/{direct_port.SERVICE}/"):  # This status makes the caller continue on gRPC.
            return _refusal(grpc.StatusCode.UNIMPLEMENTED, "A read-only token does not open the direct link")
        return _refusal(
            grpc.StatusCode.PERMISSION_DENIED,
            f"The token is read-only, so it shows status and metrics but cannot call {details.method}. "
            "Use a token from the server's --token-file",
        )

    async def serve(self, method: str, serve: CommServer, comm: Comm, call: _Call) -> None:
        """Serve a comm for as long as the token of its gRPC call keeps its access."""
        authorization = _authorization(call.invocation_metadata())
        access = self._credentials.access(authorization)
        # The token may have been withdrawn since the call began, while the caller held an unused ticket.
        if access is None or not self._allows(access, method):
            return
        comm.is_read_only = access is Access.READ_ONLY
        # A server without a token ignores the header, so all of its comms share one grant.
        grant = (authorization if self._credentials.token else "", access)
        comms = self._comms.setdefault(grant, set())
        comms.add(comm)
        try:
            await serve(comm)
        finally:
            comms.remove(comm)
            if not comms:
                del self._comms[grant]

    async def follow_files(self, after_reload: Callable[[], Awaitable[None]]) -> None:
        """Reload the credentials periodically, and end the comms whose token was withdrawn. This never returns."""
        missing_before: set[_Grant] = set()
        disconnect_task: asyncio.Task[None] | None = None  # It can take minutes, and reloading must go on meanwhile.
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            await self._reload(self._credentials.reload)
            await after_reload()
            missing = set(filter(self._is_withdrawn, self._comms))
            # A token must be missing twice, because one reading may have seen only the first lines of the file.
            withdrawn = missing & missing_before
            if withdrawn and (disconnect_task is None or disconnect_task.done()):
                disconnect_task = io_loop.spawn(self._disconnect(withdrawn))
            missing_before = missing

    def _allows(self, access: Access | None, method: str) -> bool:
        return access is Access.FULL or (access is Access.READ_ONLY and method in self._read_only_methods)

    def _is_withdrawn(self, grant: _Grant) -> bool:
        authorization, access = grant
        return self._credentials.access(authorization) is not access

    async def _reload(self, reload: Callable[[], None]) -> None:
        async with self._reload_lock:
            with contextlib.suppress(OSError):  # No thread could be started. The next period tries again.
                await io_loop.run_blocking(reload)

    async def _disconnect(self, grants: set[_Grant]) -> None:
        comms = [
            (grant, comm) for grant in grants for comm in self._comms.get(grant, ()) if not comm.is_token_withdrawn
        ]
        if comms:
            _log.info("Closing %d connection(s) whose token was withdrawn, so that they present another.", len(comms))
        for grant, comm in comms:
            if comm in self._comms.get(grant, ()) and self._is_withdrawn(grant):
                comm.is_token_withdrawn = True
                comm.stop()
                await asyncio.sleep(DISCONNECT_EVERY_S)


def _authorization(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    return str(dict(metadata or ()).get("authorization", ""))


def _refusal(code: grpc.StatusCode, reason: str) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def refuse(_requests: object, call: _Call) -> None:
        await call.abort(code, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)
