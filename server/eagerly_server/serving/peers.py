"""One context's links to other workers. A link opens at the first send, and anew at the first after it is lost."""

import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import DELIVER
from eagerly_core.execution.conversations import Conversation
from eagerly_core.execution.dialling import Dialler
from eagerly_core.execution.transfers import new_failure
from eagerly_core.network.outbox import Outbox, Sendable
from eagerly_core.network.security import Credentials
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import BrokenLink, Open, Peer, Settings, Welcome
from eagerly_server.engine import limits


class PeerLink:
    def __init__(
        self, peer: Peer, settings: Settings, credentials: Credentials, on_end: Callable[[errors.EagerlyError], None]
    ) -> None:
        self.on_end = on_end
        self.conversation = Conversation(Outbox(), lambda *_: None)
        opening = Open(context=peer.context, source=peer.source, link=secrets.randbits(64))
        opening.settings.keep_alive = settings.keep_alive
        self.dialler = Dialler(Address.parse(peer.address), DELIVER, opening, credentials, self.conversation, self)
        self.dialler.start()

    def on_welcome(self, welcome: Welcome) -> None:
        pass

    def on_break(self) -> None:
        pass


class Peers:
    def __init__(
        self, task: str, settings: Settings, credentials: Credentials, on_broken: Callable[[BrokenLink], None]
    ) -> None:
        self._task = task
        self._settings = settings
        self._credentials = dataclasses.replace(credentials, lent_ca=settings.trusted_ca)
        self._on_broken = on_broken
        self._known: dict[int, Peer] = {}
        self._links: dict[int, PeerLink] = {}
        self._lock = threading.Lock()

    def introduce(self, peer: Peer) -> None:
        if len(self._known) >= limits.MAX_PEERS:
            raise errors.ResourceExhaustedError(f"The context is at its limit of {limits.MAX_PEERS:,} peers")
        self._known[peer.number] = Peer.FromString(peer.SerializeToString())  # Lets go of the frame around it.

    def send(self, number: int, frames: Sendable) -> None:
        """What is for a peer that has been forgotten is dropped, since nobody is left to wait for it."""
        # Under the lock, so that whatever goes into a link does so before its loss is reported.
        with self._lock:
            if peer := self._known.get(number):
                if number not in self._links:
                    on_end = functools.partial(self._report, peer)
                    self._links[number] = PeerLink(peer, self._settings, self._credentials, on_end)
                outbox = self._links[number].conversation.outbox
                outbox.put(frames, outbox.hurry)

    def forget(self, number: int) -> None:
        with self._lock:
            self._known.pop(number, None)
            link = self._links.pop(number, None)
        if link is not None:
            link.dialler.close()

    def flush(self, deadline: Deadline) -> None:
        for link in list(self._links.values()):
            link.conversation.flush(deadline.remaining)

    def close(self) -> None:
        for number in list(self._known):
            self.forget(number)

    def _report(self, peer: Peer, cause: errors.EagerlyError) -> None:
        with self._lock:
            self._links.pop(peer.number, None)
        error = errors.UnavailableError(f"{self._task} cannot send to {peer.task} at {peer.address}: {cause}.")
        self._on_broken(BrokenLink(peer=peer.number, failure=new_failure(error)))
