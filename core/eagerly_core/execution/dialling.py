"""The calling end of a conversation with a worker, which calls again whenever the call breaks."""

import math
import threading
import time
from typing import Protocol

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution.conversations import Conversation, RefusedError, parse
from eagerly_core.network import options
from eagerly_core.network.links import Link
from eagerly_core.network.outbox import Bulk, Sender
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_core.network.tls_diagnosis import FAILURES_TO_GIVE_UP, TlsError
from eagerly_core.network.wires import Payload
from eagerly_protos.worker_pb2 import Frame, Open, Welcome

REFUSED_GRACE_S = 2.0
"""Where nothing listens, the process is gone or a proxy is restarting, so the whole keep-alive is not waited out."""
FIRST_ATTEMPT_S = 2.0
MAX_BACKOFF_S = 0.25


class Listener(Protocol):
    """Called on the dialler's threads. `on_welcome` may raise, to end the conversation."""

    def on_welcome(self, welcome: Welcome) -> None: ...

    def on_break(self) -> None: ...

    def on_end(self, error: errors.EagerlyError) -> None: ...


class Dialler:
    def __init__(
        self,
        address: Address,
        method: str,
        opening: Open,
        credentials: Credentials,
        conversation: Conversation,
        listener: Listener,
    ) -> None:
        opening.protocol = PROTOCOL
        self.trouble = ""
        """Why the last attempt failed, while there is no call."""
        self._address = address
        self._method = method
        self._opening = opening
        self._credentials = credentials
        self._conversation = conversation
        self._listener = listener
        self._keep_alive_s = opening.settings.keep_alive or math.inf
        self._link: Link | None = None
        self._was_welcomed = False
        self._has_ever_connected = False
        self._consecutive_tls_failures = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="eagerly-dialler", daemon=True)

    @property
    def is_refused(self) -> bool:
        """Whether the last attempt found nothing listening at the address."""
        return not self._consecutive_tls_failures and "refused" in self.trouble

    def start(self, *, is_patient: bool = False) -> None:
        """A patient dialler waits for its first welcome until it is closed, or until TLS fails."""
        self._lost_at = math.inf if is_patient else time.monotonic()
        self._thread.start()

    def close(self, grace_s: float = 0) -> None:
        """Gives the other end so long to end the call. Hold no lock that the listener or the conversation takes."""
        self._closed.set()
        if grace_s and self._conversation.is_connected:
            self._thread.join(grace_s)
        if self._link is not None:
            self._link.close()
        self._conversation.close()

    def _run(self) -> None:
        try:
            self._keep_calling()
        except RefusedError as refused:
            self._listener.on_end(refused.error)
        except errors.EagerlyError as error:
            self._listener.on_end(error)
        finally:
            self._conversation.close()

    def _keep_calling(self) -> None:
        backoff_s, attempt_s, refused_at = 0.0, FIRST_ATTEMPT_S, math.inf
        while not self._closed.wait(backoff_s):
            try:
                self._call(min(attempt_s, max(self._lost_at + self._keep_alive_s - time.monotonic(), 0.1)))
            except errors.UnavailableError as error:
                is_silent = "Locally cancelled" in str(error)
                self.trouble = "it does not answer" if is_silent else str(error)
                self._consecutive_tls_failures = (
                    self._consecutive_tls_failures + 1 if isinstance(error, TlsError) else 0
                )
            # After a connection that worked, a TLS failure may pass: the server may be restarting with new files.
            if self._consecutive_tls_failures >= FAILURES_TO_GIVE_UP and not self._has_ever_connected:
                raise errors.UnavailableError(self.trouble)
            now = time.monotonic()
            if self._was_welcomed:
                self._lost_at, backoff_s, attempt_s, refused_at = now, 0.0, FIRST_ATTEMPT_S, math.inf
            else:
                backoff_s, attempt_s = min(2 * backoff_s + 0.005, MAX_BACKOFF_S), attempt_s + is_silent
                refused_at = min(refused_at, now) if self.is_refused else math.inf
            self._listener.on_break()
            if now - self._lost_at >= self._keep_alive_s or now - max(refused_at, self._lost_at) >= REFUSED_GRACE_S:
                raise errors.UnavailableError(
                    f"it has been out of reach for {now - self._lost_at:.0f} s ({self.trouble})"
                )

    def _call(self, answer_within_s: float) -> None:
        """Raises why the call ended."""
        conversation, introductions = self._conversation, list[bytes]()
        call, self._opening.received = conversation.begin_call()
        introductions.append(Frame(open=self._opening).SerializeToString())
        self._was_welcomed = False
        has_resumed = is_over = False

        def take(only_small: bool) -> bytes | Bulk | None:
            if has_resumed:
                return conversation.take(call, only_small)
            return None if is_over else introductions.pop() if introductions else b""

        def on_frame(data: bytes, payload: Payload | None) -> None:
            nonlocal has_resumed
            if has_resumed:
                conversation.receive(call, data, payload)
                return
            welcome = parse(data).welcome
            watchdog.cancel()
            self._was_welcomed = self._has_ever_connected = True
            self._opening.instance, self.trouble = welcome.instance, ""
            conversation.resume(call, welcome.received)
            self._listener.on_welcome(welcome)
            has_resumed = True
            conversation.outbox.bell.ring()

        silence_s, sender = min(self._keep_alive_s / 2, options.WORKER_SILENCE_S), Sender(conversation.outbox, take)
        link = self._link = Link(self._address, self._method, sender, on_frame, self._credentials, silence_s)
        watchdog = threading.Timer(0 if self._closed.is_set() else answer_within_s, link.close)
        watchdog.daemon = True
        watchdog.start()
        try:
            link.run()
        finally:
            watchdog.cancel()
            is_over = True
            conversation.end_call(call)
