"""The states of a client's connection, the reasons for which it fails, and when to retry. This module does no I/O.

A session is an exchange with a server that outlasts any one connection. An outage is a period in which the session has
no connection, including the period before its first one.
"""

import enum
import math
from dataclasses import dataclass

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import UnavailableError

TLS_FAILURES_TO_GIVE_UP = 2
"""One TLS failure is not proof, because a server may start or stop between the failed attempt and its diagnosis."""

_FIRST_BACKOFF_S = 0.005
_SHORTEST_ATTEMPT_S = 0.1


class FailureReason(enum.Enum):
    """Why a connection attempt, or an open connection, failed."""

    REFUSED = enum.auto()  # Nothing listens at the address, so the process is gone or has not started.
    SILENT = enum.auto()  # No answer came in time, so the process is frozen or the network drops packets.
    TLS = enum.auto()  # The TLS handshake failed.
    BROKEN = enum.auto()  # Any other failure, such as a reset connection or an unknown host name.


class ConnectionFailedError(UnavailableError):
    """A failure after which a new connection may succeed. Users get its message in a plain `UnavailableError`."""

    def __init__(self, message: str, reason: FailureReason = FailureReason.BROKEN) -> None:
        super().__init__(message)
        self.reason = reason


class ConnectionState(enum.Enum):
    """The state of a session's connection."""

    WAITING = enum.auto()  # It has never connected, and the server may not have started yet.
    CONNECTING = enum.auto()  # It has never connected, and the server is known to have started.
    CONNECTED = enum.auto()
    RECONNECTING = enum.auto()
    CLOSED = enum.auto()


class ConnectionEvent(enum.Enum):
    """What can change a connection's state. Closing it, or a refusal by the server, ends it from any state."""

    WELCOMED = enum.auto()  # The server accepted the session.
    FAILED = enum.auto()
    TLS_REJECTED = enum.auto()  # TLS failed repeatedly at every address.
    EXPIRED = enum.auto()  # The outage has passed one of the limits in the `RetryPolicy`.


TRANSITIONS = {
    (ConnectionState.WAITING, ConnectionEvent.WELCOMED): ConnectionState.CONNECTED,
    (ConnectionState.WAITING, ConnectionEvent.TLS_REJECTED): ConnectionState.CLOSED,
    (ConnectionState.CONNECTING, ConnectionEvent.WELCOMED): ConnectionState.CONNECTED,
    (ConnectionState.CONNECTING, ConnectionEvent.TLS_REJECTED): ConnectionState.CLOSED,
    (ConnectionState.CONNECTING, ConnectionEvent.EXPIRED): ConnectionState.CLOSED,
    (ConnectionState.CONNECTED, ConnectionEvent.FAILED): ConnectionState.RECONNECTING,
    (ConnectionState.RECONNECTING, ConnectionEvent.WELCOMED): ConnectionState.CONNECTED,
    (ConnectionState.RECONNECTING, ConnectionEvent.EXPIRED): ConnectionState.CLOSED,
}
"""Other pairs change nothing. TLS failures do not end a reconnect, as the server may be renewing a certificate."""


@dataclass(frozen=True)
class RetryPolicy:
    """How a session retries.

    Attributes:
        attempt_s: The time limit for one connection attempt, at the start of an outage.
        attempt_growth: The fraction of the outage's length that is added to `attempt_s`.
        max_backoff_s: The longest pause between two attempts.
        outage_s: The length of outage after which the session expires.
        refused_s: The session also expires after connections have been refused for this long.
    """

    attempt_s: float
    attempt_growth: float
    max_backoff_s: float
    outage_s: float = math.inf
    refused_s: float = math.inf


class ConnectionStatus:
    """Applies `TRANSITIONS` and a `RetryPolicy` to the outcomes of attempts. Only the I/O thread changes it.

    Attributes:
        state: The current state.
        failure: The latest failure, or None while connected and before the first attempt has ended.
        outage_start: The monotonic time at which the current, or latest, outage began.
        backoff_s: The pause before the next attempt.
    """

    def __init__(self, state: ConnectionState, policy: RetryPolicy, address_count: int, now: float) -> None:
        self.state = state
        self.failure: ConnectionFailedError | None = None
        self.outage_start = now
        self.backoff_s = 0.0
        self._policy = policy
        self._outage_s = 0.0
        self._address_count = address_count
        self._repeats = 0  # The number of consecutive failures with the latest reason, and when the first one was.
        self._repeating_since = now
        self._tls_failures: dict[Address, str] = {}

    @property
    def is_connected(self) -> bool:
        """Whether the server has accepted the session on the current connection."""
        return self.state is ConnectionState.CONNECTED

    @property
    def reason(self) -> FailureReason | None:
        """The reason of the latest failure."""
        failure = self.failure
        return None if failure is None else failure.reason

    def describe_outage(self) -> str:
        """Say why the connection was given up, in words that can follow a colon."""
        if self.reason is FailureReason.TLS and self._outage_s < self._policy.outage_s:
            return str(self.failure)
        return f"it has been out of reach for {self._outage_s:.0f} s ({self.failure})"

    def describe_tls_failures(self) -> str:
        """Return a sentence for each address at which the latest attempt failed because of TLS."""
        return " ".join(f"At {address}, {cause}." for address, cause in sorted(self._tls_failures.copy().items()))

    def attempt_timeout_s(self, now: float) -> float:
        """Return the time limit for an attempt that starts now."""
        policy, outage_s = self._policy, now - self.outage_start
        remaining_s = policy.outage_s - outage_s if (self.state, ConnectionEvent.EXPIRED) in TRANSITIONS else math.inf
        return min(policy.attempt_s + policy.attempt_growth * outage_s, max(remaining_s, _SHORTEST_ATTEMPT_S))

    def record_welcome(self) -> None:
        """Record that the server has accepted the session."""
        self.failure, self.backoff_s, self._tls_failures = None, 0.0, {}
        self._apply(ConnectionEvent.WELCOMED)

    def record_failure(self, address: Address, failure: ConnectionFailedError, now: float) -> None:
        """Record a failed attempt or a broken connection. Afterwards, the state is CLOSED if it is time to give up."""
        if self.is_connected:
            self.outage_start = now
        if failure.reason is not self.reason:
            self._repeats, self._repeating_since = 0, now
        self._repeats += 1
        self._outage_s = now - self.outage_start
        self.failure = ConnectionFailedError(str(failure), failure.reason)  # The copy keeps no traceback alive.
        self.backoff_s = min(2 * self.backoff_s + _FIRST_BACKOFF_S, self._policy.max_backoff_s)
        self._tls_failures.pop(address, None)
        self._apply(ConnectionEvent.FAILED)
        if failure.reason is FailureReason.TLS:
            self._tls_failures[address] = str(failure)
            if self._repeats >= TLS_FAILURES_TO_GIVE_UP * self._address_count:
                self._apply(ConnectionEvent.TLS_REJECTED)
        is_gone = failure.reason is FailureReason.REFUSED and now - self._repeating_since >= self._policy.refused_s
        if is_gone or self._outage_s >= self._policy.outage_s:
            self._apply(ConnectionEvent.EXPIRED)

    def _apply(self, event: ConnectionEvent) -> None:
        self.state = TRANSITIONS.get((self.state, event), self.state)
