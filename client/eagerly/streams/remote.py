"""A context on one worker: the link to it, and what follows when it is lost."""

import secrets
import threading
from collections.abc import Iterator

from eagerly.streams.local import local_stream
from eagerly.streams.stream import LOCK, RELEASE_EVERY_S, Stream, next_id
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import EXECUTE
from eagerly_core.execution.programs import CLIENT
from eagerly_core.execution.transfers import Delivery, Inbox, Key, frames_for
from eagerly_core.network import options
from eagerly_core.network.links import GrpcLink, Link
from eagerly_core.network.outbox import Outbox
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_protos import worker_pb2 as pb

MAX_BACKOFF_S = 0.25
_EVERY_ID = 2**63 - 1


class RemoteStream(Stream):
    """It keeps dialling until it is welcomed, refused or closed. `settled` is set when any of those happens."""

    def __init__(
        self, task: str, address: Address, credentials: Credentials, siblings: dict[int, "RemoteStream"]
    ) -> None:
        self._outbox = Outbox(self._next_frame, RELEASE_EVERY_S)
        super().__init__(f"{task} at {address}", next_id(), self._outbox.queue)
        self.task = task
        self.address = address
        self.devices: list[str] = []
        self.trouble = "no answer"
        self.settled = threading.Event()
        self.bytes_sent = self.bytes_received = 0
        self._credentials = credentials
        self._siblings = siblings
        self._context = secrets.randbits(64)
        self._introduced = {CLIENT}
        self._link: Link | None = None
        self._local = local_stream()
        siblings[self.number] = self
        self._thread = threading.Thread(target=self._attend, name="eagerly-stream", daemon=True)
        self._thread.start()

    def post(self, key: Key, value: Delivery) -> None:
        self.bytes_sent += getattr(value, "nbytes", 0)
        self._outbox.put(frames_for(key, value))

    def reaches(self, target: Stream) -> bool:
        with LOCK:
            if target.number not in self._introduced and (peer := self._siblings.get(target.number)):
                self._batch.peers.add(
                    number=peer.number,
                    task=peer.task,
                    address=str(peer.address),
                    context=peer._context,
                    source=self.number,
                )
                self._introduced.add(peer.number)
            return target.number in self._introduced

    def abandon(self, notice: pb.Abandon) -> None:
        self._outbox.put(pb.Frame(abandons=[notice]).SerializeToString())

    def close(self, error: errors.EagerlyError) -> None:
        """From now on, whatever needs this task raises the error, or the one that came first."""
        with LOCK:
            if self._siblings.pop(self.number, None) is None:
                return
            notice = pb.Abandon(source=self.number, below=_EVERY_ID, failure=self.lose(error))
            for other in (self._local, *self._siblings.values()):
                other.abandon(notice)
        if self._link is not None:
            self._link.close()
        self._outbox.close()
        self.settled.set()

    def join(self) -> None:
        self._thread.join(options.WORKER_SILENCE_S)

    def _next_frame(self) -> bytes:
        frame = self.cut()
        return b"" if frame is None else frame.SerializeToString()

    def _attend(self) -> None:
        backoff_s = 0.005
        while True:
            try:
                self._converse()
            except errors.EagerlyError as error:
                self.trouble = str(error)
                if self.devices:
                    self.close(errors.UnavailableError(f"Lost {self.label}, and the tensors on it: {error}."))
                elif not isinstance(error, errors.UnavailableError):
                    self.close(_refusal(self.label, error))
            if self.settled.wait(backoff_s):
                return
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)

    def _converse(self) -> None:
        answered = threading.Event()

        def outgoing() -> Iterator[bytes]:
            yield pb.Frame(open=pb.Open(protocol=PROTOCOL, context=self._context)).SerializeToString()
            answered.wait()
            if self.devices:
                yield from self._outbox

        def on_frame(data: bytes) -> None:
            frame = pb.Frame.FromString(data)
            if not self.devices:
                self._accept(frame.welcome)
                answered.set()
            self._take(frame, inbox)

        inbox, silence_s = Inbox(self._deliver), options.WORKER_SILENCE_S
        with LOCK:
            if self.loss:
                return
            link = self._link = GrpcLink(self.address, EXECUTE, outgoing(), on_frame, self._credentials, silence_s)
        try:
            link.run()
        finally:
            answered.set()

    def _accept(self, welcome: pb.Welcome) -> None:
        if welcome.task != self.task:
            raise errors.InvalidArgumentError(
                f"the worker there is {welcome.task}. Give the client and the workers the same cluster"
            )
        self.devices = list(welcome.devices)
        self.settled.set()

    def _take(self, frame: pb.Frame, inbox: Inbox) -> None:
        for failure in frame.failures:
            self.report_failure(failure)
        inbox.take(frame.chunks)
        for broken in frame.broken_links:
            with LOCK:
                if peer := self._siblings.get(broken.peer):
                    peer.mirrors_valid_from = next_id()
                    peer.abandon(pb.Abandon(source=self.number, below=peer.mirrors_valid_from, failure=broken.failure))
        if frame.HasField("finished"):
            self.report_finished(frame.finished)

    def _deliver(self, key: Key, value: Delivery) -> None:
        self.bytes_received += getattr(value, "nbytes", 0)
        if not self.answer(key, value):
            self._local.engine.arrive(self.number, key, value)


def _refusal(label: str, error: errors.EagerlyError) -> errors.EagerlyError:
    if isinstance(error, errors.UnimplementedError):
        return errors.InvalidArgumentError(
            f"Cannot connect to {label}: the server there is not an eagerly worker. If it is a coordinator, pass "
            "its address alone to connect()."
        )
    return type(error)(f"Cannot connect to {label}: {error}.")
