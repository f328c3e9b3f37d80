"""One context's links to other workers. A link opens at the first send, and again at the first after a break."""

import threading
from collections.abc import Callable, Iterator

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import DELIVER
from eagerly_core.execution.transfers import new_failure
from eagerly_core.network import options
from eagerly_core.network.links import GrpcLink, Link
from eagerly_core.network.outbox import Outbox
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_protos.worker_pb2 import BrokenLink, Frame, Open, Peer


class Peers:
    def __init__(self, task: str, credentials: Credentials, on_broken: Callable[[BrokenLink], None]) -> None:
        self._task = task
        self._credentials = credentials
        self._on_broken = on_broken
        self._known: dict[int, Peer] = {}
        self._links: dict[int, tuple[Link, Outbox]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def introduce(self, peer: Peer) -> None:
        self._known[peer.number] = peer

    def send(self, number: int, frames: bytes | Iterator[bytes]) -> None:
        # Under the lock, so that whatever goes into a link does so before its break is reported.
        with self._lock:
            if not self._is_closed:
                _, outbox = self._links.get(number) or self._open(self._known[number])
                outbox.put(frames)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for link, _ in self._links.values():
                link.close()

    def _open(self, peer: Peer) -> tuple[Link, Outbox]:
        outbox = Outbox()
        outbox.put(Frame(open=Open(protocol=PROTOCOL, context=peer.context, source=peer.source)).SerializeToString())
        address = Address.parse(peer.address)
        link = GrpcLink(address, DELIVER, iter(outbox), lambda _: None, self._credentials, options.WORKER_SILENCE_S)
        self._links[peer.number] = link, outbox
        threading.Thread(target=self._watch, args=(peer, link, outbox), name="eagerly-peer", daemon=True).start()
        return link, outbox

    def _watch(self, peer: Peer, link: Link, outbox: Outbox) -> None:
        try:
            link.run()
        except errors.EagerlyError as cause:
            with self._lock:
                del self._links[peer.number]
                outbox.close()
            error = errors.UnavailableError(f"{self._task} cannot send to {peer.task} at {peer.address}: {cause}.")
            self._on_broken(BrokenLink(peer=peer.number, failure=new_failure(error)))
