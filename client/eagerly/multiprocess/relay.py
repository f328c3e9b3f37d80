"""Forwards the connections of a listening socket to a server, which may be in another network namespace."""

import asyncio
import contextlib
import socket

from eagerly_core.cluster.addresses import Address
from eagerly_core.transport import io_loop

_CHUNK_BYTES = 64 << 10


class Relay:
    """Copies bytes in both directions between each accepted connection and a new connection to a server.

    It runs on the I/O thread, and adds no traffic of its own, so the pings of both ends still detect a silent peer.

    Args:
        listener: A listening TCP socket, which `close` closes.
        target: The server's TCP address, or the path of its Unix socket.
    """

    def __init__(self, listener: socket.socket, target: Address | str) -> None:
        self._target = target
        self._writers: set[asyncio.StreamWriter] = set()  # Both sides of every open connection.
        self._server = io_loop.run(lambda: asyncio.start_server(self._serve, sock=listener, backlog=socket.SOMAXCONN))

    def close(self) -> None:
        """Stop listening, and drop all connections."""
        if not io_loop.is_gone():
            io_loop.run(self._close)

    async def _close(self) -> None:
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            self._track(client_writer, opened)
            if isinstance(self._target, Address):
                server_reader, server_writer = await asyncio.open_connection(*self._target)
            else:
                server_reader, server_writer = await asyncio.open_unix_connection(self._target)
            self._track(server_writer, opened)
            await asyncio.gather(_copy(client_reader, server_writer), _copy(server_reader, client_writer))

    def _track(self, writer: asyncio.StreamWriter, opened: contextlib.ExitStack) -> None:
        self._writers.add(writer)
        opened.callback(self._writers.remove, writer)
        opened.callback(writer.close)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy bytes until the reader ends or either side fails. Then close the writer, which ends the opposite copy."""
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
