"""The direct link: a comm, or two-way stream of frames, over a plain non-blocking socket.

The I/O thread does all the reading. Waking it to write would cost more than a small op does, so any thread that has a
frame writes that frame itself, under the write lock, as far as the socket accepts it without blocking.

A signal handler can interrupt such a write, and then raise or run for a long time. In either case, nobody knows how
many bytes were sent. So the lock is released only by a write that finishes. An unfinished write forfeits the
connection: the interrupted thread shuts the socket down, or else the I/O thread does when it finds the lock stuck.
The comm's owner then resumes on a new connection after the last frame that arrived, so nothing is lost or repeated.
"""

import asyncio
import contextlib
import socket
import threading

from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.network import tcp
from eagerly_core.network.options import MAX_MESSAGE_BYTES
from eagerly_core.transport import codec, io_loop
from eagerly_core.transport.cipher import Cipher
from eagerly_core.transport.comm import Comm, CommHandler, refuse_payload
from eagerly_core.transport.states import ConnectionFailedError

TICKET_BYTES = 32
"""The size of the ticket and the nonce, the secrets with which the caller and the server prove who they are.

They are the first frames, so no longer frame is accepted before `trust` is called.
"""

HANDSHAKE_S = 5.0
"""The time limit for the TLS handshake and the exchange of the ticket and the nonce."""

# After this many reads, or this many written bytes, a comm lets the loop serve other sockets.
_READS_PER_TURN = 16
_BYTES_PER_TURN = 4 << 20
_LOCK_WAIT_S = 0.01
_LOCK_WAITS_UNTIL_STUCK = 50
_scratch = memoryview(bytearray(1 << 16))  # All comms share it, because each read is consumed at once.


class SocketComm(Comm):
    """One end of a direct link.

    The write lock guards `_unsent`, the cipher and calls of the handler's `next_frame`. The I/O thread owns the rest.

    Args:
        connection: A connected socket, which this comm closes.
        silence_s: The connection is given up when the other machine has acknowledged nothing for this long.
        cipher: The TLS state, or None for plaintext.
        is_server: Whether this is the server's end, where the event loop busy-polls between requests. In a client,
            polling would take the GIL from the user's thread.
    """

    def __init__(self, connection: socket.socket, silence_s: float, cipher: Cipher | None, *, is_server: bool) -> None:
        super().__init__(peer="")  # `trust` names the peer.
        self._loop = io_loop.event_loop()
        self._socket, self._silence_s, self._cipher, self._is_server = connection, silence_s, cipher, is_server
        self._decoder = codec.FrameDecoder(TICKET_BYTES)
        self._ciphertext = bytearray()
        self._write_lock = threading.Lock()
        self._failed_lock_waits = 0
        self._unsent: list[bytes | memoryview] = []
        self._handler: CommHandler | None = None
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._is_reading = self._is_awaiting_writable = self._is_stopped = self._is_closed = False
        self._health_check = self._loop.call_later(silence_s / 2, self._check_health)
        self.resources.callback(self._close_socket)

    async def start(self) -> None:
        """Configure the socket, and complete any TLS handshake."""
        self._socket.setblocking(False)
        tcp.tune(self._socket, self._silence_s)
        self._decrypt()  # With no input yet, this makes a TLS client send its first handshake message.
        while self._cipher is not None and not self._cipher.is_established:
            await self._wait_for_input()

    def trust(self, peer: str) -> None:
        """Accept frames of any permitted size, now that the other end has proved who it is."""
        self.peer, self._decoder.max_frame_bytes = peer, MAX_MESSAGE_BYTES

    async def read(self) -> bytes:
        """Wait for the next frame from the socket, and return it."""
        while (message := self._decoder.next_frame(refuse_payload)) is None:
            await self._wait_for_input()
        frame, _ = message
        return frame

    async def write(self, frame: bytes) -> None:
        """Send one frame on the socket."""
        while not self._lock_on_loop():
            if self._is_closed or self._failed_lock_waits >= _LOCK_WAITS_UNTIL_STUCK:
                return  # The next `read` or `run` raises the comm's error.
            await asyncio.sleep(0)
        self._enqueue(codec.encode(frame))
        self._write_lock.release()
        self._flush_on_loop()
        while self._is_awaiting_writable:
            self._changed.clear()
            await self._changed.wait()

    async def run(self, handler: CommHandler) -> None:
        """Pass frames between the socket and the handler until `stop` is called."""
        self._handler = None if self._is_stopped else handler
        try:
            self._deliver_frames()
            self._flush_on_loop()
            while not self._is_stopped:
                await self._wait_for_input()
        finally:
            self.stop()
        if self._error is not None:
            raise self._error

    def flush(self) -> None:
        """Send queued frames from the calling thread if that does not block, and otherwise from the I/O thread."""
        if io_loop.is_current():
            self._flush_on_loop()
            return
        try:
            # The holder may only be waiting for the GIL, which this thread gives up by waiting.
            if self._write_lock.acquire(timeout=_LOCK_WAIT_S):
                is_finished = self._write_frames(budget_bytes=1)  # This allows one system call.
                self._write_lock.release()
                if is_finished:
                    return
        except BaseException:
            self.shut_down()
            raise
        io_loop.call_soon(self._flush_on_loop)

    def set_reading(self, is_enabled: bool) -> None:
        """Pause or resume reading from the socket."""
        if is_enabled != self._is_reading and not self._is_closed:
            self._is_reading = is_enabled
            if is_enabled:
                self._loop.add_direct_reader(self._socket.fileno(), self._on_readable)
            else:
                self._loop.remove_direct_reader(self._socket.fileno())

    def stop(self) -> None:
        """Make `run` return."""
        self._is_stopped, self._handler = True, None
        self.set_reading(False)
        self._changed.set()

    def shut_down(self) -> None:
        """Break the connection. Frames that have already arrived are still delivered. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        # Only a read notices the shutdown, so resume reading if the handler has paused it.
        io_loop.call_soon(lambda: self.set_reading(self._handler is not None or self._is_reading))

    async def _wait_for_input(self) -> None:
        if self._error is None:
            self.set_reading(True)
            self._changed.clear()
            await self._changed.wait()
        if self._error is not None:
            raise self._error

    def _on_readable(self) -> None:
        try:
            for _ in range(_READS_PER_TURN):
                may_have_more = self._receive()
                self._deliver_frames()
                if not (may_have_more and self._is_reading):
                    return
        except Exception as error:
            self._fail(error)

    def _receive(self) -> bool:
        """Read once from the socket into the decoder, and return whether the socket may have more."""
        if self._cipher is None and (target := self._decoder.payload_target) is not None:
            count = self._receive_into(target)
            self._decoder.advance(count)
            return count == len(target)
        count = self._receive_into(_scratch)
        if self._cipher is None:
            self._decoder.feed(_scratch[:count])
        else:
            self._ciphertext += _scratch[:count]
            self._decrypt()
        return count == len(_scratch)

    def _receive_into(self, target: memoryview) -> int:
        try:
            count = self._socket.recv_into(target)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise ConnectionFailedError(f"the connection broke: {error.strerror}") from None
        if not count:
            raise ConnectionFailedError("the connection closed")
        return count

    def _decrypt(self) -> None:
        if self._cipher is None or not self._lock_on_loop():
            return
        try:
            self._decoder.feed(self._cipher.decrypt(self._ciphertext))
            self._ciphertext.clear()
            self._enqueue(b"")  # This queues any handshake messages that the cipher has produced.
        except OSError as error:
            raise ConnectionFailedError(f"TLS failed: {error}") from error
        finally:
            self._write_lock.release()
        if self._unsent:
            self._flush_on_loop()

    def _deliver_frames(self) -> None:
        if self._handler is None:  # Wake the coroutine in `start` or `read`. It resumes reading if it needs more.
            self.set_reading(False)
            self._changed.set()
        while (handler := self._handler) and (message := self._decoder.next_frame(handler.payload_buffer)):
            frame, payload_size = message
            handler.frame_received(frame, payload_size)
            if self._is_server and not payload_size:
                self._loop.poller.note_request()

    def _flush_on_loop(self) -> None:
        if not self._lock_on_loop():
            return
        try:
            is_finished = self._write_frames(_BYTES_PER_TURN)
        finally:
            self._write_lock.release()
        self._await_writable(not is_finished)

    def _write_frames(self, budget_bytes: int) -> bool:
        """Send about `budget_bytes`, and return whether nothing is left. The caller must hold the write lock."""
        try:
            return self._send_frames(budget_bytes)
        except BlockingIOError:
            return False
        except OSError as error:
            reraise_if_from_signal_handler(error)
            self.shut_down()
            return True

    def _send_frames(self, budget_bytes: int) -> bool:
        unsent = self._unsent
        while True:
            if not unsent:
                handler = self._handler
                frame = None if handler is None else handler.next_frame()
                if not frame:
                    return True
                if isinstance(frame, bytes):
                    self._enqueue(codec.encode(frame))
                else:
                    self._enqueue(codec.encode(frame.head, len(frame.payload)))
                    self._enqueue(frame.payload)
            if budget_bytes <= 0:
                return False
            count = self._socket.sendmsg(unsent)
            budget_bytes -= count
            while unsent and count >= len(unsent[0]):
                count -= len(unsent.pop(0))
            if unsent:
                unsent[0] = memoryview(unsent[0])[count:]
                return False

    def _enqueue(self, plaintext: bytes | memoryview) -> None:
        if data := plaintext if self._cipher is None else self._cipher.encrypt(plaintext):
            self._unsent.append(data)

    def _await_writable(self, is_needed: bool) -> None:
        if is_needed != self._is_awaiting_writable:
            self._is_awaiting_writable = is_needed
            if is_needed:
                self._loop.add_writer(self._socket.fileno(), self._flush_on_loop)
            else:
                self._loop.remove_writer(self._socket.fileno())
                if self._handler is None:
                    self._changed.set()

    def _lock_on_loop(self) -> bool:
        """Take the write lock, or else arrange to retry, and give up the connection if the lock stays held."""
        if self._is_closed:
            return False
        if self._write_lock.acquire(timeout=_LOCK_WAIT_S):
            self._failed_lock_waits = 0
            return True
        self._failed_lock_waits += 1
        if self._failed_lock_waits < _LOCK_WAITS_UNTIL_STUCK:
            self._loop.call_soon(self._retry)
        else:
            self._fail(ConnectionFailedError("a write to it was interrupted"))
        return False

    def _retry(self) -> None:
        try:
            if self._ciphertext:
                self._decrypt()
                self._deliver_frames()
            if not self._ciphertext:
                self._flush_on_loop()
        except Exception as error:
            self._fail(error)

    def _check_health(self) -> None:
        self._health_check = self._loop.call_later(self._silence_s / 2, self._check_health)
        if tcp.is_unanswered(self._socket, self._silence_s):
            self.shut_down()
        self._flush_on_loop()  # This finds a stuck lock even if nobody writes again.

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.stop()

    def _close_socket(self) -> None:
        self._fail(ConnectionFailedError("the connection closed"))
        self._await_writable(False)
        self._is_closed = True
        self._health_check.cancel()
        self._decoder = codec.FrameDecoder(max_frame_bytes=0)  # This frees any partly received tensor.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._write_lock.acquire(timeout=_LOCK_WAIT_S):
            self._unsent.clear()
            self._socket.close()
        else:  # A writer may be about to use the descriptor, so its number must not be reused yet.
            self._loop.call_later(1.0, self._socket.close)
