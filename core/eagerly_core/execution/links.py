"""Links between a client and a worker, or between two workers.

A link is a session, which counts and keeps the frames that are exchanged, together with a comm, which is the one
connection that carries them now. When a comm breaks, the session resumes on a new one. The link is lost if that takes
longer than the keep-alive, a time limit that the client chooses.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution.sessions import ResumableSession, decode, decode_or_raise_refusal
from eagerly_core.execution.transfers import Inbox, Sendable
from eagerly_core.network import options
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.connector import Connector
from eagerly_core.transport.reconnector import Reconnector
from eagerly_core.transport.states import ConnectionState, RetryPolicy
from eagerly_protos.worker_pb2 import Frame, Open, Welcome

REFUSED_GRACE_S = 2.0
"""A link is lost after its connections have been refused for this long, even if its keep-alive is longer.

A refusal usually means that the worker's process is gone. The grace period covers a proxy that is restarting.
"""

_DELIVERY_POLL_S = 0.002


class WorkerRestartedError(errors.AbortedError):
    """The worker refused to resume a session because it is not the process that began it. This class is internal."""


class Link:
    """Either end of a link. Any thread may call `send` and `flush`. The I/O thread owns the rest.

    Args:
        inbox: Assembles the tensors that arrive.
        on_frame: Handles each frame that arrives, given the size of its payload.
    """

    def __init__(self, inbox: Inbox, on_frame: Callable[[Frame, int], object]) -> None:
        self.session = ResumableSession(inbox, on_frame)
        self._comm: Comm | None = None
        self._is_closed = False

    @property
    def has_comm(self) -> bool:
        """Whether a comm carries the link now."""
        return self._comm is not None

    def send(self, item: Sendable) -> None:
        """Queue a frame or a long transfer, and flush. After `close`, the item is dropped."""
        if not self._is_closed:
            self.session.queue(item)
            self.flush()

    def flush(self) -> None:
        """Send what is queued, without blocking, if there is a connection."""
        if (comm := self._comm) is not None:
            comm.flush()

    async def carry(self, comm: Comm, peer_received: int, welcome: Welcome | None = None) -> None:
        """Resume on a comm, and exchange frames until it breaks, a newer comm replaces it, or the link is closed.

        Args:
            comm: The new connection.
            peer_received: The number of frames that the other end has received.
            welcome: On the worker's side, the first frame to send. Its count of received frames is filled in here.
        """
        handler = self.session.resume(peer_received, comm.flush)
        if self._comm is not None:
            self._comm.stop()
        self._comm = comm
        try:
            if welcome is not None:
                welcome.received = self.session.received
                await comm.write(Frame(welcome=welcome).SerializeToString())
            await comm.run(handler)
        finally:
            if self._comm is comm:
                self._comm = None

    async def wait_until_delivered(self) -> None:
        """Wait until everything that is queued has arrived, or the link is closed. The caller sets a time limit."""
        if not self._is_closed:
            self.session.request_acknowledgement()
            self.flush()
        while self.session.has_unacknowledged_pieces and not self._is_closed:
            await asyncio.sleep(_DELIVERY_POLL_S)

    def close(self) -> None:
        """Stop exchanging frames for good, and drop those that are unsent."""
        self._is_closed = True
        if self._comm is not None:
            self._comm.stop()
        self.session.clear()


class LinkOwner(Protocol):
    """Receives the events of an `OutgoingLink` on the I/O thread."""

    def link_welcomed(self, welcome: Welcome) -> None:
        """Check the worker's welcome, on the first connection and on each later one. Raising ends the link."""

    def link_changed(self) -> None:
        """React to a change of the link's `status`."""

    def link_ended(self, error: errors.EagerlyError) -> None:
        """React to the loss of the link. This is not called after `close`."""


class OutgoingLink(Link):
    """The calling end of a link. Start its `reconnector`, which calls this object back for each new connection.

    Args:
        owner: Receives the link's events.
        address: The worker's address.
        method: The gRPC method, `EXECUTE` or `DELIVER`.
        opening: The first message of each connection. It names the client's context, and holds the keep-alive.
        credentials: The token and TLS settings.
        state: WAITING if the worker may not have started yet, and otherwise CONNECTING.
        inbox: As for `Link`.
        on_frame: As for `Link`.
    """

    def __init__(
        self,
        owner: LinkOwner,
        address: Address,
        method: str,
        opening: Open,
        credentials: Credentials,
        state: ConnectionState,
        inbox: Inbox,
        on_frame: Callable[[Frame, int], object],
    ) -> None:
        super().__init__(inbox, on_frame)
        opening.protocol = PROTOCOL
        self._owner, self._opening, self._peer_received = owner, opening, 0
        keep_alive_s = opening.settings.keep_alive or math.inf
        connector = Connector(method, credentials, min(keep_alive_s / 2, options.WORKER_SILENCE_S))
        policy = RetryPolicy(
            attempt_s=2.0, attempt_growth=0.4, max_backoff_s=0.25, outage_s=keep_alive_s, refused_s=REFUSED_GRACE_S
        )
        self.reconnector = Reconnector(self, connector, [address], policy, state)
        self.status = self.reconnector.status

    def close(self) -> None:
        """Close the link and stop reconnecting."""
        super().close()
        self.reconnector.close()

    def greeting(self) -> bytes:
        """Return the first frame of a connection, which says how many frames have been received."""
        self._opening.received = self.session.received
        return Frame(open=self._opening).SerializeToString()

    def accept(self, answer: bytes) -> None:
        """Handle the worker's answer to the greeting. Raise an error if the worker refused or has restarted."""
        # A worker picks a random instance number each time it starts. The number 0 means that none was given.
        if self._opening.instance and decode(answer).refusing_instance not in (0, self._opening.instance):
            raise WorkerRestartedError("it restarted")
        welcome = decode_or_raise_refusal(answer).welcome
        self._opening.instance, self._peer_received = welcome.instance, welcome.received
        self._owner.link_welcomed(welcome)

    async def run(self, comm: Comm) -> None:
        """Exchange frames on an accepted connection until it ends."""
        await self.carry(comm, self._peer_received)

    def status_changed(self) -> None:
        """Tell the owner that the state of the connection has changed."""
        self._owner.link_changed()

    def ended(self, error: errors.EagerlyError | None) -> None:
        """Close the link after the reconnector has stopped for good, and tell the owner why."""
        super().close()
        self._owner.link_ended(error or errors.UnavailableError(self.status.describe_outage()))
