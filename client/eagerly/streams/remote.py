"""A context on one worker: the conversation with it, and what follows when it is lost."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from eagerly.streams.local import local_stream
from eagerly.streams.stream import LOCK, RELEASE_EVERY_S, Stream, next_id
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import EXECUTE
from eagerly_core.execution.conversations import Conversation
from eagerly_core.execution.dialling import Dialler
from eagerly_core.execution.programs import CLIENT, EVERY_ID
from eagerly_core.execution.transfers import Delivery, Inbox, Key, frames_for
from eagerly_core.network.outbox import Outbox
from eagerly_core.network.security import Credentials
from eagerly_core.network.wires import Payload
from eagerly_protos import worker_pb2 as pb

FAREWELL_S = 1.0


@dataclass
class Family:
    """What the streams of one context share."""

    credentials: Credentials
    settings: pb.Settings
    may_talk: Callable[[str, str], bool]
    on_trouble: Callable[[], None]
    changed: threading.Condition = field(default_factory=threading.Condition)
    open: dict[int, "RemoteStream"] = field(default_factory=dict)
    bytes_sent: int = 0
    bytes_received: int = 0


class RemoteStream(Stream):
    """It keeps dialling until it is first welcomed, refused or closed, or until TLS fails."""

    def __init__(self, task: str, address: Address, family: Family) -> None:
        self._outbox = Outbox(self._next_frame, RELEASE_EVERY_S)
        super().__init__(f"{task} at {address}", next_id(), self._outbox.bell)
        self.task = task
        self.address = address
        self.welcome: pb.Welcome | None = None
        self._family = family
        self._context = secrets.randbits(64)
        self._introduced = {CLIENT}
        self._local = local_stream()
        self._inbox = Inbox(self._deliver)
        self._conversation = Conversation(self._outbox, self._take)
        opening = pb.Open(context=self._context, settings=family.settings)
        self._dialler = Dialler(address, EXECUTE, opening, family.credentials, self._conversation, self)
        family.open[self.number] = self
        self._dialler.start(is_patient=True)

    @property
    def is_connected(self) -> bool:
        return self._conversation.is_connected and self.welcome is not None and not self.loss

    @property
    def trouble(self) -> str:
        return self._dialler.trouble

    @property
    def is_refused(self) -> bool:
        """Whether the last attempt found nothing listening at the worker's address."""
        return self._dialler.is_refused

    def post(self, key: Key, value: Delivery) -> None:
        self._family.bytes_sent += getattr(value, "nbytes", 0)
        self._outbox.put(frames_for(key, value), bool)  # The caller then rings, or hurries.

    def hurry(self) -> None:
        self._outbox.hurry()

    def reaches(self, target: Stream) -> bool:
        with LOCK:
            peer = self._family.open.get(target.number)
            if peer and peer.number not in self._introduced and self._family.may_talk(self.task, peer.task):
                address, context = str(peer.address), peer._context
                self._batch.peers.add(
                    number=peer.number, task=peer.task, address=address, context=context, source=self.number
                )
                self._introduced.add(peer.number)
            return target.number in self._introduced

    def abandon(self, notice: pb.Abandon) -> None:
        self._outbox.put(pb.Frame(abandons=[notice]).SerializeToString())

    def cancel(self, notice: pb.Cancel) -> None:
        self._outbox.put(pb.Frame(cancels=[notice]).SerializeToString())

    def close(self, error: errors.EagerlyError) -> None:
        """From now on, whatever needs this task raises the error, or the one that came first. Then call `hang_up`."""
        with LOCK:
            if self._family.open.pop(self.number, None) is None:
                return
            notice = pb.Abandon(source=self.number, below=EVERY_ID, failure=self.lose(error))
            for other in (self._local, *self._family.open.values()):
                other.abandon(notice)
        self._outbox.put(pb.Frame(close=True).SerializeToString())
        self.on_break()

    def hang_up(self) -> None:
        self._dialler.close(FAREWELL_S)

    def restarted(self) -> errors.EagerlyError:
        return errors.AbortedError(
            f"This needs a tensor that was lost when task {self.task} restarted. New ops there work: make it again."
        )

    def on_welcome(self, welcome: pb.Welcome) -> None:
        if welcome.task != self.task:
            raise errors.InvalidArgumentError(
                f"the worker there is {welcome.task}. Give the client and the workers the same cluster"
            )
        with self._family.changed:
            self.welcome = welcome
            self._family.changed.notify_all()

    def on_break(self) -> None:
        self._family.on_trouble()
        with self._family.changed:
            self._family.changed.notify_all()

    def on_end(self, error: errors.EagerlyError) -> None:
        cause = str(error).rstrip(".")
        if isinstance(error, errors.UnimplementedError):
            error = errors.InvalidArgumentError()
            cause = (
                "the server there is not an eagerly worker. If it is a coordinator, give connect() its address alone"
            )
        if self.welcome is None:
            self.close(type(error)(f"Cannot connect to {self.label}: {cause}."))
        elif cause == "it restarted":
            self.close(self.restarted())
        else:
            self.close(type(error)(f"Lost {self.label}, and the tensors on it: {cause}."))

    def _next_frame(self) -> bytes:
        frame = self.cut()
        return b"" if frame is None else frame.SerializeToString()

    def _take(self, frame: pb.Frame, payload: Payload | None) -> None:
        for failure in frame.failures:
            self.report_failure(failure)
        self._inbox.take(frame.chunks, payload)
        for broken in frame.broken_links:
            with LOCK:
                if peer := self._family.open.get(broken.peer):
                    peer.mirrors_valid_from = next_id()
                    peer.abandon(pb.Abandon(source=self.number, below=peer.mirrors_valid_from, failure=broken.failure))
        if frame.finished:
            self.report_finished(frame.finished)

    def _deliver(self, key: Key, value: Delivery) -> None:
        self._family.bytes_received += getattr(value, "nbytes", 0)
        if not self.answer(key, value):
            self._local.engine.arrive(self.number, key, value)
            self._local.engine.attend()
