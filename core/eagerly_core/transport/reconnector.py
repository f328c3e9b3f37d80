"""The one reconnect loop, which keeps a session attached to its server.

A session is the state of an exchange that outlasts any one connection. A comm is one such connection.
"""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.transport import io_loop
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.connector import Connector
from eagerly_core.transport.states import (
    ConnectionFailedError,
    ConnectionState,
    ConnectionStatus,
    FailureReason,
    RetryPolicy,
)

_jitter = random.Random()  # Drawing from `random`'s global generator would disturb a user's seeded sequence.


class Session(Protocol):
    """The calling end of an exchange that outlasts any one connection. Its methods run on the I/O thread.

    If `accept` or `run` raises `ConnectionFailedError`, a new connection is opened. Any other error ends the session.
    """

    def greeting(self) -> bytes:
        """Return the first frame for a new connection, which tells the server where to resume."""

    def accept(self, answer: bytes) -> None:
        """Check the server's first frame."""

    async def run(self, comm: Comm) -> None:
        """Exchange frames on the comm. Returning ends the session without an error."""

    def status_changed(self) -> None:
        """React to an accepted or failed connection, which the reconnector's `status` now shows."""

    def ended(self, error: errors.EagerlyError | None) -> None:
        """React to the end of the session. The error is None if `run` returned or the retry policy gave up."""


class Reconnector:
    """Connects a session to each address in turn, until the session ends, the policy gives up, or `close` is called.

    Attributes:
        status: The state of the connection. Any thread may read it.
        address: The address of the current, or latest, attempt.
    """

    def __init__(
        self,
        session: Session,
        connector: Connector,
        addresses: Sequence[Address],
        policy: RetryPolicy,
        state: ConnectionState,
    ) -> None:
        self.status = ConnectionStatus(state, policy, len(addresses), monotonic())
        self.address = addresses[0]
        self._session, self._connector, self._addresses = session, connector, addresses
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begin to connect, unless this has been started or closed before. Call this on the I/O thread."""
        if self._task is None and self.status.state is not ConnectionState.CLOSED:
            self.status.outage_start = monotonic()
            self._task = io_loop.spawn(self._run())

    def close(self) -> None:
        """Drop the connection, without a call of the session's `ended`. Call this on the I/O thread."""
        self.status.state = ConnectionState.CLOSED
        if self._task is not None:
            self._task.cancel()

    async def wait_closed(self, timeout_s: float) -> None:
        """Wait for at most `timeout_s` seconds until the session has ended and its connection is closed."""
        if self._task is not None:
            await asyncio.wait([self._task], timeout=timeout_s)

    async def _run(self) -> None:
        outcome: errors.EagerlyError | None = None
        try:
            await self._retry_until_closed()
        except errors.EagerlyError as error:
            outcome = errors.copy(error)
        except Exception as error:
            outcome = errors.InternalError(f"a message from it could not be handled ({error!r})")
        self.status.state = ConnectionState.CLOSED
        self._session.ended(outcome)

    async def _retry_until_closed(self) -> None:
        for self.address in itertools.cycle(self._addresses):  # noqa: B020
            try:
                await self._connect_and_run()
                return
            except ConnectionFailedError as failure:
                self.status.record_failure(self.address, failure, monotonic())
            except errors.UnauthenticatedError:
                # A session that once worked waits for its token file, which may be updated later than the server's.
                if not (self.status.state is ConnectionState.RECONNECTING and self._connector.credentials.token_files):
                    raise
                cause = ConnectionFailedError("it no longer accepts any token in this process's token file")
                self.status.record_failure(self.address, cause, monotonic())
            if self.status.state is ConnectionState.CLOSED:
                return
            self._session.status_changed()
            await asyncio.sleep(self.status.backoff_s * _jitter.uniform(0.5, 1.0))

    async def _connect_and_run(self) -> None:
        limit = asyncio.timeout(self.status.attempt_timeout_s(monotonic()))
        try:
            async with limit:
                comm, answer = await self._connector.connect(self.address, self._session.greeting())
        except TimeoutError:
            raise ConnectionFailedError("it does not answer", FailureReason.SILENT) from None
        with contextlib.closing(comm):
            self._session.accept(answer)
            self.status.record_welcome()
            self._session.status_changed()
            await self._session.run(comm)
