"""An agent's connection to the coordinator: sending a request, waiting for its reply, and closing.

An agent is a client of the coordinator. It joins a *run*, which is one namespace of keys and barriers, and it is a
*member* of that run if it registers as a task.

A `Connection` pairs an `AgentSession`, which holds the unanswered requests, with a `Reconnector`, which keeps the
session attached to a coordinator. Both run on the process's I/O thread. A user's thread submits a request and sleeps
until the I/O thread delivers the reply, so a broken connection shows only as a delay.

Two limits end a wait. The request's deadline limits how long the coordinator may hold the request, as it does for a key
that does not exist yet. The unreachable timeout limits how long the coordinator may be out of reach.
"""

import asyncio
import atexit
import contextlib
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from eagerly_coordination import ATTACH
from eagerly_coordination.agent import requests, sigterm
from eagerly_coordination.agent.requests import AgentRequest
from eagerly_coordination.agent.session import AgentSession, Outcome, PendingCall
from eagerly_core import VERSION, errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.network import forks, options
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_core.transport import io_loop
from eagerly_core.transport.connector import Connector
from eagerly_core.transport.reconnector import Reconnector
from eagerly_core.transport.states import ConnectionState, RetryPolicy
from eagerly_core.waiting import Deadline, Latch, Notifier, longest_wait_interval_s
from eagerly_protos.coordination_pb2 import Hello, Request

T = TypeVar("T")

LEAVE_TIMEOUT_S = 3.0
"""How long `close` waits for the coordinator to confirm that the agent has left."""

_ONE_COORDINATOR = RetryPolicy(attempt_s=options.COORDINATOR_SILENCE_S, attempt_growth=0, max_backoff_s=0.5)
# A frozen coordinator still accepts connections but never answers. So when there are standby coordinators, each attempt
# is short, and the agent soon tries the next address.
_SEVERAL_COORDINATORS = RetryPolicy(attempt_s=1.0, attempt_growth=0.1, max_backoff_s=0.5)
# The coordinator's timeout error names the missing tasks, so the agent waits this long past a deadline to receive it.
_DEADLINE_GRACE_S = 2.0
_FIRST_WAIT_S = 0.1

_open_connections: set["Connection"] = set()


class Connection:
    """Keeps an `AgentSession` connected until the agent is closed or evicted. Any thread may call its methods.

    The I/O thread runs `_close`, `_on_end` and `_end`, and owns `_is_leaving`.

    Args:
        addresses: The coordinator and its standbys.
        hello: The first message of each connection, which holds the agent's run, task and declared jobs.
        credentials: The token and TLS settings.
        unreachable_timeout_s: How long a call waits for a coordinator that cannot be reached, or None for no limit.
    """

    def __init__(
        self, addresses: Sequence[Address], hello: Hello, credentials: Credentials, unreachable_timeout_s: float | None
    ) -> None:
        forks.claim_grpc()
        credentials.for_channel()  # Raises now if a TLS file is unusable.
        hello.protocol, hello.version, hello.agent = PROTOCOL, VERSION, secrets.token_hex(16)
        # Protobuf refuses the lone surrogates that stand for undecodable bytes in a host name.
        hello.host, hello.pid = socket.gethostname().encode(errors="backslashreplace").decode(), os.getpid()
        self.addresses, self.hello, self.credentials = addresses, hello, credentials
        self.session = AgentSession(hello, self._on_end)
        self._unreachable_timeout_s = Deadline(unreachable_timeout_s).timeout
        self._is_leaving = False
        self._ended = Notifier()
        has_standbys = len(addresses) > 1
        silence_s = options.LEADER_SILENCE_S if has_standbys else options.COORDINATOR_SILENCE_S
        policy = _SEVERAL_COORDINATORS if has_standbys else _ONE_COORDINATOR
        connector = Connector(ATTACH, credentials, silence_s)
        self._reconnector = Reconnector(self.session, connector, addresses, policy, ConnectionState.WAITING)
        self._status = self._reconnector.status
        _open_connections.add(self)
        io_loop.call_soon(self._reconnector.start)

    @property
    def has_ended(self) -> bool:
        """Whether the agent has been closed, evicted or refused."""
        return self.session.final_error is not None

    @property
    def is_connected(self) -> bool:
        """Whether the agent has a working connection to the coordinator at this moment."""
        return self._status.is_connected and not self.has_ended

    def ask(self, agent_request: AgentRequest[T], unreachable_timeout_s: float | None = None) -> T:
        """Send a request, wait for the reply and return its result.

        If the wait is interrupted or times out, the request is withdrawn.

        Args:
            agent_request: A request that a function in `requests` built.
            unreachable_timeout_s: Overrides the connection's unreachable timeout for this call.
        """
        io_loop.forbid_waiting()
        outcome: Latch[Outcome] = Latch()
        call = PendingCall(agent_request.request, agent_request.deadline, outcome.set)
        try:
            self.session.submit(call)
            return agent_request.read(
                outcome.wait(
                    self.wait_intervals(agent_request.description, agent_request.deadline, unreachable_timeout_s)
                )
            )
        finally:
            if not outcome.was_read:
                self.session.withdraw(call)

    def wait_intervals(
        self, description: str, deadline: Deadline | None, unreachable_timeout_s: float | None = None
    ) -> Iterator[float]:
        """Yield successive numbers of seconds to wait for a reply, and raise when it is time to give up.

        The caller does the waiting, so threads and coroutines share this timeout logic. The intervals are short enough
        for the main thread to notice Ctrl-C.

        Args:
            description: Completes "waiting for ..." in log lines and errors.
            deadline: The request's deadline, or None for a request that the coordinator answers at once.
            unreachable_timeout_s: Overrides the connection's unreachable timeout for this wait.

        Raises:
            DeadlineExceededError: The deadline passed, and the coordinator did not send its own timeout error.
            UnavailableError: The coordinator was unreachable, or did not answer, for the unreachable timeout.
        """
        start, status = time.monotonic(), self._status
        unreachable_timeout_s = unreachable_timeout_s or self._unreachable_timeout_s
        if unreachable_timeout_s > _FIRST_WAIT_S:
            yield _FIRST_WAIT_S  # Most replies arrive in this time, which avoids the cost of the code below.
        remaining_s = max(unreachable_timeout_s - (time.monotonic() - start), 0.001)
        limit, grace_s = (deadline, _DEADLINE_GRACE_S) if deadline else (Deadline(remaining_s), 0.0)
        for interval_s in limit.wait_intervals(lambda: description + self._describe_outage(), grace_s):
            end = time.monotonic() + interval_s
            while (now := time.monotonic()) < end:
                unreachable_s = 0.0 if status.is_connected else now - max(status.outage_start, start)
                if unreachable_s >= unreachable_timeout_s:
                    raise self._timeout_error(errors.UnavailableError, description, now - start)
                yield min(end - now, unreachable_timeout_s - unreachable_s, longest_wait_interval_s())
        error_class = errors.DeadlineExceededError if deadline else errors.UnavailableError
        raise self._timeout_error(error_class, description, time.monotonic() - start)

    def close(self, failure: BaseException | None = None) -> None:
        """Leave the run, and wait until that is done. A member first reports the failure, if one is given."""
        self.start_closing(failure, on_closed=lambda: None)
        self.join(2 * LEAVE_TIMEOUT_S)

    def start_closing(self, failure: BaseException | None, on_closed: Callable[[], object]) -> None:
        """Begin to leave the run without waiting, and call `on_closed` when the connection has closed.

        A `failure` is reported first, unless it is a `SystemExit` with status 0. In a forked child this does nothing
        but call `on_closed`, because the connection belongs to the parent.
        """
        if forks.is_forked():
            on_closed()
            return
        sigterm.unsubscribe(self.session)
        is_clean = isinstance(failure, SystemExit) and not failure.code
        report = requests.report_error(failure).request if failure is not None and not is_clean else None
        io_loop.call_soon(lambda: io_loop.spawn(self._close(report)).add_done_callback(lambda _: on_closed()))

    def join(self, timeout_s: float = math.inf) -> None:
        """Wait until the agent has been closed or evicted. On the I/O thread or after a fork, return at once."""
        if not (io_loop.is_current() or forks.is_forked()):
            self._ended.wait_for(lambda: self not in _open_connections, timeout_s)

    async def _close(self, report: Request | None) -> None:
        """Send the error report and the leave request, wait briefly for confirmation, and disconnect."""
        if self.hello.welcomed and not self.has_ended:  # An agent that was never accepted has no run to leave.
            self._is_leaving, confirmed = True, asyncio.Event()
            if report is not None and self.hello.task:
                self.session.submit(PendingCall(report, deadline=None, deliver=lambda _: None))
            self.session.submit(PendingCall(requests.leave(), deadline=None, deliver=lambda _: confirmed.set()))
            # The time for which the coordinator has already been unreachable counts against the wait.
            outage_s = 0.0 if self._status.is_connected else time.monotonic() - self._status.outage_start
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(confirmed.wait(), min(LEAVE_TIMEOUT_S, self._unreachable_timeout_s) - outage_s)
        self._reconnector.close()
        await self._reconnector.wait_closed(LEAVE_TIMEOUT_S)
        self._end(_closed_error())

    def _on_end(self, error: errors.EagerlyError | None) -> None:
        """Translate the reason why the reconnector stopped into the error that all calls raise from now on."""
        address = self._reconnector.address
        if self._is_leaving:  # The coordinator ends the session after a leave request, which is not an eviction.
            error = _closed_error()
        elif error is None:  # The reconnector gave up on connecting, and no coordinator gave a reason.
            error = errors.UnavailableError(
                f"Cannot connect to the coordinator. {self._status.describe_tls_failures()}"
            )
        elif isinstance(error, errors.UnimplementedError):
            error = errors.InvalidArgumentError(
                f"The server at {address} is not a coordinator. Give the address that `eagerly coordinator` prints."
            )
        elif isinstance(error, errors.UnauthenticatedError):
            error = errors.UnauthenticatedError(f"The coordinator at {address} refused this agent. {error}.")
        self._end(error)

    def _end(self, error: errors.EagerlyError) -> None:
        self.session.fail_all(error)
        _open_connections.discard(self)
        self._ended.notify_all()

    def _describe_outage(self) -> str:
        """Return a clause for the "Still waiting" log line if the coordinator is unreachable, or else ""."""
        if self._status.is_connected:
            return ""
        return (
            f", and cannot reach the coordinator at {self._format_addresses()} ({self._status.failure or 'no answer'})"
        )

    def _format_addresses(self) -> str:
        return ",".join(map(str, self.addresses))

    def _timeout_error(
        self, error_class: type[errors.EagerlyError], description: str, waited_s: float
    ) -> errors.EagerlyError:
        addresses = self._format_addresses()
        prefix = f"Gave up after {waited_s:.1f} s of waiting for {description}: the coordinator at {addresses}"
        status = self._status
        if tls_failures := status.describe_tls_failures():
            return error_class(f"{prefix} cannot be reached. {tls_failures}")
        reason = "does not answer" if status.is_connected else f"cannot be reached ({status.failure or 'no answer'})"
        return error_class(f"{prefix} {reason}. Check that it is running, and its address.")


def _closed_error() -> errors.EagerlyError:
    return errors.CancelledError("This agent is closed. Create a new one.")


def find_member_connection(addresses: Sequence[Address], hello: Hello) -> Connection | None:
    """Return this process's open connection that is registered as the hello's task in the hello's run, if any.

    A worker shares that connection, because a second registration of the task would evict the user's Agent. Connections
    that registered with an address are other workers, and are skipped. Among several matches, the latest registration
    wins, and a connection that is still registering counts as the latest.
    """
    wanted = addresses, hello.run, hello.task
    matches = [
        connection
        for connection in list(_open_connections)
        if (connection.addresses, connection.hello.run, connection.hello.task) == wanted
        and not connection.hello.address
    ]
    return max(matches, key=lambda connection: connection.session.incarnation or math.inf, default=None)


@atexit.register
def _close_all() -> None:
    """Close all open agents at exit. They report a failure if an uncaught exception ended the program."""
    # `sys.last_value` is the last uncaught exception. At an interactive prompt (`sys.ps1`), it did not end the program.
    failure = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    connections = list(_open_connections)
    for connection in connections:
        connection.start_closing(failure, on_closed=lambda: None)
    for connection in connections:
        connection.join(2 * LEAVE_TIMEOUT_S)
