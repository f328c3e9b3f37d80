"""One context's links to other workers. A link connects at the first send, and is replaced when it is lost.

A *context* is what this worker holds for one client, and a *peer* is another worker to which it sends tensors. A link
is *lost* when it has given up reconnecting.
"""

import dataclasses
import functools
import secrets
from collections.abc import Callable

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import DELIVER
from eagerly_core.execution.links import OutgoingLink
from eagerly_core.execution.transfers import Inbox, Sendable, new_failure
from eagerly_core.network.security import Credentials
from eagerly_core.transport import io_loop
from eagerly_core.transport.states import ConnectionState
from eagerly_protos.worker_pb2 import BrokenLink, Open, Peer, Settings, Welcome
from eagerly_server.engine import limits


class Peers:
    """The workers that a client has introduced. Any thread may call `send`. The I/O thread owns the rest.

    A tensor can go into a link just as that link is lost. Its receiver does not wait forever: this worker reports the
    loss to the client, which tells the peer to give up on every tensor that the client has so far asked this worker to
    send there.

    Args:
        task: This worker's task, for error messages.
        settings: The client's settings, which say how long a link may try to reconnect, and may give a CA to trust.
        credentials: This worker's credentials.
        on_broken: Tells the client that a link was lost.
    """

    def __init__(
        self, task: str, settings: Settings, credentials: Credentials, on_broken: Callable[[BrokenLink], None]
    ) -> None:
        self._task = task
        self._keep_alive_s = settings.keep_alive
        self._credentials = dataclasses.replace(credentials, fallback_ca=settings.trusted_ca)
        self._on_broken = on_broken
        self._links: dict[int, _PeerLink] = {}

    def introduce(self, peer: Peer) -> None:
        """Record how to reach a worker, unless it is known already."""
        if len(self._links) >= limits.MAX_PEERS:
            raise errors.ResourceExhaustedError(f"The context is at its limit of {limits.MAX_PEERS:,} peers")
        if peer.number not in self._links:
            # The message is copied, because a protobuf submessage keeps the whole frame that it came in alive.
            self._add_link(Peer.FromString(peer.SerializeToString()))

    def send(self, number: int, frames: Sendable) -> None:
        """Send frames to a peer. Frames for a forgotten peer are dropped, since nobody is left to wait for them."""
        if (peer := self._links.get(number)) is not None:
            peer.link.send(frames)
            if not peer.is_used:
                peer.is_used = True
                io_loop.call_soon(peer.link.reconnector.start)

    def forget(self, number: int) -> None:
        """Close the link to a peer that the client has given up on. Unlike a lost link, it is not replaced."""
        if (peer := self._links.pop(number, None)) is not None:
            peer.link.close()

    async def wait_until_delivered(self) -> None:
        """Wait until every peer has received what was sent to it."""
        for peer in list(self._links.values()):
            if peer.is_used:
                await peer.link.wait_until_delivered()

    def close(self) -> None:
        """Close every link."""
        for number in list(self._links):
            self.forget(number)

    def _add_link(self, peer: Peer) -> None:
        # `source` is the number by which the peer knows this worker.
        opening = Open(context=peer.context, source=peer.source, link=secrets.randbits(64))
        opening.settings.keep_alive = self._keep_alive_s
        on_lost = functools.partial(self._replace_link, peer)
        self._links[peer.number] = _PeerLink(Address.parse(peer.address), opening, self._credentials, on_lost)

    def _replace_link(self, peer: Peer, cause: errors.EagerlyError) -> None:
        """Replace a lost link with a new, unconnected one, and report the loss to the client."""
        self._add_link(peer)
        error = errors.UnavailableError(f"{self._task} cannot send to {peer.task} at {peer.address}: {cause}.")
        self._on_broken(BrokenLink(peer=peer.number, failure=new_failure(error)))


class _PeerLink:
    """Owns a link on which tensors go out and only acknowledgements come back."""

    def __init__(
        self, address: Address, opening: Open, credentials: Credentials, on_lost: Callable[[errors.EagerlyError], None]
    ) -> None:
        self.is_used = False  # The link connects only when the first frame is sent.
        self._on_lost = on_lost
        self.link = OutgoingLink(
            self, address, DELIVER, opening, credentials, ConnectionState.CONNECTING, Inbox(_ignore), _ignore
        )

    def link_welcomed(self, welcome: Welcome) -> None:
        pass

    def link_changed(self) -> None:
        pass

    def link_ended(self, error: errors.EagerlyError) -> None:
        self._on_lost(error)


def _ignore(*_: object) -> None:
    pass
