"""The direct link's socket. One thread may read it while another writes."""

import contextlib
import io
import select
import socket
import ssl
import struct
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.network.options import MAX_MESSAGE_BYTES
from eagerly_core.network.vigils import Vigil

LENGTHS = struct.Struct("<II")

_BUFFER_BYTES = 1 << 16


class Payload(NamedTuple):
    """Bytes that are still in the socket. Whoever takes the frame must read all of them."""

    size: int
    source: io.BufferedIOBase

    def read_into(self, destination: memoryview) -> None:
        if self.source.readinto(destination) != self.size:
            raise ConnectionResetError("the connection closed")


Frames = Generator[tuple[bytes, Payload | None], None, None]


class Wire:
    """Its methods raise OSError. The socket is closed when the last thread that reads or writes it is done."""

    def __init__(self, connection: socket.socket, tls: ssl.SSLContext | None, server_name: str | None) -> None:
        """`server_name` is None on the server's side."""
        self.socket = connection
        self._source = _Source(connection)
        self._tls = None if tls is None else _Tls(connection, self._source, tls, server_name)
        self._reader = io.BufferedReader(self._tls or self._source, _BUFFER_BYTES)
        self._is_server, self._is_trusted = server_name is None, False
        self._users, self._closing = 0, threading.RLock()
        self.backlog = b""
        """What `offer` could not write at once."""

    def read(self, most_bytes: int = MAX_MESSAGE_BYTES) -> tuple[bytes, Payload | None]:
        reader = self._reader
        lengths = reader.read(LENGTHS.size)
        if len(lengths) == LENGTHS.size:
            size, payload_size = LENGTHS.unpack(lengths)
            if size > most_bytes and self._is_trusted:  # To send it again would not help.
                raise ResourceExhaustedError(f"a message of {size:,} bytes is over the limit of {most_bytes:,}")
            if size <= most_bytes and len(frame := reader.read(size)) == size:
                return frame, Payload(payload_size, reader) if payload_size else None
        raise ConnectionResetError("the connection closed")

    def __iter__(self) -> Frames:
        with self._in_use():
            while True:
                frame, payload = self.read()
                if self._is_server and payload is None:  # A client's thread would take the GIL from the user's.
                    self._source.vigil.note_arrival()
                yield frame, payload

    def trust(self) -> None:
        """Ends the time limit of the introductions. From here on, gRPC's pings tell whether the other end lives."""
        self.socket.settimeout(None)
        self._is_trusted = True

    def write(self, frame: bytes, payload: memoryview | bytes = b"") -> None:
        """An empty frame writes only the backlog."""
        backlog, self.backlog = self.backlog, b""
        if data := backlog + (self._sealed(LENGTHS.pack(len(frame), len(payload)) + frame) if frame else b""):
            self.socket.sendall(data)
        if payload:
            self.socket.sendall(self._sealed(payload))

    def offer(self, frame: bytes) -> None:
        """Never waits. Call it only with no backlog."""
        data = self.backlog = self._sealed(LENGTHS.pack(len(frame), 0) + frame)
        try:
            self.backlog = data[self.socket.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            return

    def shut(self) -> None:
        """From any thread: ends every read and write."""
        with contextlib.suppress(OSError), self._closing:
            self.socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For a thread that the link cannot do without."""
        with self._in_use():
            try:
                yield
            finally:
                self.shut()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """A closed socket's number is given out again, so no thread may be left using it."""
        with self._closing:
            self._users += 1
        try:
            yield
        finally:
            with self._closing:
                self._users -= 1
                if not self._users:
                    self.socket.close()

    def _sealed(self, data: Any) -> Any:
        return data if self._tls is None else self._tls.seal(data)


class _Source(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self.vigil = Vigil()
        self._socket, self._poller = connection, select.poll()
        self._poller.register(connection, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > _BUFFER_BYTES:  # It is a payload's destination, so all of it will come.
            return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
        while self.vigil.goes_on() and not self._poller.poll(0):
            pass
        return self._socket.recv_into(buffer)


class _Tls(io.RawIOBase):
    """An SSLSocket cannot be read and written at once, so this keeps the cipher apart from the socket."""

    def __init__(
        self, connection: socket.socket, source: _Source, context: ssl.SSLContext, server_name: str | None
    ) -> None:
        self._socket, self._source, self._lock = connection, source, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._cipher = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        while not self._shakes_hands():
            self._take_in()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with contextlib.suppress(ssl.SSLWantReadError), self._lock:
                count: Any = self._cipher.read(len(buffer), buffer)
                return int(count)
            self._take_in()

    def seal(self, data: Any) -> bytes:
        with self._lock:
            self._cipher.write(data)
            return self._outgoing.read()

    def _shakes_hands(self) -> bool:
        try:
            self._cipher.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._socket.sendall(self._outgoing.read())
        return True

    def _take_in(self) -> None:
        if not (data := self._source.read(_BUFFER_BYTES)):
            raise ConnectionResetError("the connection closed")
        with self._lock:
            self._incoming.write(data)
