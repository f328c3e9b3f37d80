"""The stream to one worker: its connection, the frames that arrive on it, and what happens when it is lost.

A *stream* is the client's ordered queue of instructions for one task. It opens a *context* on its worker, which holds
the client's tensors there. The stream's `OutgoingLink` reconnects after a broken connection, and calls the `link_*`
methods on the I/O thread. When the link gives up, the stream is *lost* for good, together with those tensors.
"""

import asyncio
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from eagerly.streams.buffer import next_id
from eagerly.streams.local import local_stream
from eagerly.streams.stream import Stream
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.execution import EXECUTE
from eagerly_core.execution.links import OutgoingLink, WorkerRestartedError
from eagerly_core.execution.programs import CLIENT, EVERY_ID
from eagerly_core.execution.transfers import Delivery, Inbox, TransferKey, frames_for
from eagerly_core.interrupts import Effect
from eagerly_core.network.security import Credentials
from eagerly_core.transport import io_loop
from eagerly_core.transport.states import ConnectionState, FailureReason
from eagerly_core.waiting import Notifier
from eagerly_protos import worker_pb2 as pb

CLOSE_TIMEOUT_S = 1.0
"""How long a worker has to confirm that it has dropped a context."""


@dataclass
class StreamGroup:
    """What the streams that one call of `connect` opened have in common.

    Attributes:
        credentials: The token and TLS settings.
        settings: The run's name, the timeouts and the other settings that are sent to each worker.
        may_communicate: Says whether device filters let two tasks exchange tensors directly.
        on_outage: Called on the I/O thread when a stream's connection fails, or the stream is lost.
        changed: Notified when any stream connects, fails to connect or is lost.
        open: The streams that are not lost, keyed by their numbers.
        bytes_sent: The bytes of the tensors that the client has sent to these workers.
        bytes_received: The bytes of the tensors that the client has received from them.
    """

    credentials: Credentials
    settings: pb.Settings
    may_communicate: Callable[[str, str], bool]
    on_outage: Callable[[], None]
    changed: Notifier = field(default_factory=Notifier)
    open: dict[int, "RemoteStream"] = field(default_factory=dict)
    bytes_sent: int = 0
    bytes_received: int = 0


class RemoteStream(Stream):
    """A worker's stream. It starts to connect as soon as it is created.

    It keeps trying until the worker accepts or rejects it, TLS fails, or the stream is closed.

    Attributes:
        task: The worker's task.
        address: The worker's address.
        context_id: Identifies the context on the worker.
        welcome: The worker's description of itself, once it has answered.
    """

    def __init__(self, task: str, address: Address, group: StreamGroup) -> None:
        super().__init__(f"{task} at {address}", next_id())
        self.task = task
        self.address = address
        self.context_id = secrets.randbits(64)
        self.welcome: pb.Welcome | None = None
        self._group = group
        self._known_peers = {CLIENT}  # The numbers of the tasks to which this worker can send directly.
        self._local = local_stream()
        self._inbox = Inbox(self._deliver)
        open_message = pb.Open(context=self.context_id, settings=group.settings)
        self._link = OutgoingLink(
            self,
            address,
            EXECUTE,
            open_message,
            group.credentials,
            ConnectionState.WAITING,
            self._inbox,
            self._handle_frame,
        )
        group.open[self.number] = self
        self._start()
        io_loop.call_soon(self._link.reconnector.start)

    @property
    def is_connected(self) -> bool:
        """Whether the worker has accepted the stream on a connection that is still open."""
        return self._link.status.is_connected and not self.failure

    @property
    def is_refused(self) -> bool:
        """Whether the latest connection attempt found nothing listening at the worker's address."""
        return self._link.status.reason is FailureReason.REFUSED

    @property
    def outage(self) -> str:
        """Why the link is down at the moment, or the empty string."""
        return str(self._link.status.failure or "")

    @property
    def op_table_version(self) -> int:
        """The version of the worker's op table, or 0 until the worker has answered."""
        return self.welcome.op_table_version if self.welcome else 0

    def delivery_effect(self, key: TransferKey, value: Delivery) -> Effect:
        """Return a callable that queues a value's frames for the worker. Nothing is queued until it is called."""
        self._group.bytes_sent += getattr(value, "nbytes", 0)
        return self._link.session.queueing(frames_for(key, value))

    def reaches(self, target: Stream) -> bool:
        """Return whether this worker can send straight to the target. The first time, tell it the target's address."""
        peer = self._group.open.get(target.number)
        if peer and peer.number not in self._known_peers and self._group.may_communicate(self.task, peer.task):
            address, context = str(peer.address), peer.context_id
            self.entries.append(
                pb.Peer(number=peer.number, task=peer.task, address=address, context=context, source=self.number)
            )
            self._known_peers.add(peer.number)
        return target.number in self._known_peers

    def abandon(self, notice: pb.Abandon) -> None:
        """Tell the worker that some transfers will never arrive. The notice overtakes unsent instructions."""
        self._link.send(pb.Frame(abandons=[notice]).SerializeToString())

    def cancel(self, notice: pb.Cancel) -> None:
        """Tell the worker that a cancellation token was cancelled. The notice overtakes unsent instructions."""
        if self.failure is None:  # In a forked child, the link's socket still belongs to the parent.
            self._link.send(pb.Frame(cancels=[notice]).SerializeToString())

    def lose(self, error: errors.EagerlyError) -> pb.Failure:
        """Mark the stream as lost, and tell the other tasks to fail their receives from this worker."""
        if self.failure is not None:
            return self.failure
        del self._group.open[self.number]
        notice = pb.Abandon(source=self.number, below=EVERY_ID, failure=(failure := super().lose(error)))
        for other in (self._local, *self._group.open.values()):
            other.abandon(notice)
        self.link_changed()
        return failure

    async def disconnect(self) -> None:
        """Tell the worker to drop the context of this lost stream, give it time to confirm, and close the link."""
        if self._link.status.is_connected:
            self._link.send(pb.Frame(close=True).SerializeToString())
            await self._link.reconnector.wait_closed(CLOSE_TIMEOUT_S)
        self._link.close()
        await self._link.reconnector.wait_closed(CLOSE_TIMEOUT_S)

    def restart_error(self) -> errors.EagerlyError:
        """Return the error for the use of a tensor that was on this worker before it restarted."""
        return errors.AbortedError(
            f"This needs a tensor that was lost when task {self.task} restarted. New ops there work: make it again."
        )

    def link_welcomed(self, welcome: pb.Welcome) -> None:
        """Store the worker's description of itself. Raises if the worker is not the expected task."""
        if welcome.task != self.task:
            raise errors.InvalidArgumentError(
                f"the worker there is {welcome.task}. Give the client and the workers the same cluster"
            )
        self.welcome = welcome

    def link_changed(self) -> None:
        """Tell the `StreamGroup` that the link has connected or failed."""
        if not self.is_connected:
            self._group.on_outage()
        self._group.changed.notify_all()

    def link_ended(self, error: errors.EagerlyError) -> None:
        """Mark the stream as lost because the link has given up, with an error that explains the cause."""
        error_class, cause = type(error), str(error).rstrip(".")
        if isinstance(error, errors.UnimplementedError):
            error_class = errors.InvalidArgumentError
            cause = (
                "the server there is not an eagerly worker. If it is a coordinator, give connect() its address alone"
            )
        if self.welcome is None:
            self.lose(error_class(f"Cannot connect to {self.label}: {cause}."))
        elif isinstance(error, WorkerRestartedError):
            self.lose(self.restart_error())
        else:
            self.lose(error_class(f"Lost {self.label}, and the tensors on it: {cause}."))

    def _send_batch(self) -> None:
        self.take_batches(self._queue_batch_effect)
        self._link.flush()

    def _queue_batch_effect(self, frame: pb.Frame) -> Effect:
        return self._link.session.queueing(frame.SerializeToString())

    def _handle_frame(self, frame: pb.Frame, payload_size: int) -> None:
        """Process a frame from the worker. Runs on the I/O thread."""
        for failure in frame.failures[:]:  # Record these first, so that a thread that a value wakes can see them.
            self.report_failure(failure)
        self._inbox.take(frame.chunks, payload_size)
        # The worker's link to a peer broke, so any value that it has sent to that peer so far may never arrive.
        # Ids only increase, so a new id is above all of those transfers, and above the cached copies that they made.
        for broken in frame.broken_links[:]:
            if peer := self._group.open.get(broken.peer):
                peer.mirrors_valid_from = next_id()
                peer.abandon(pb.Abandon(source=self.number, below=peer.mirrors_valid_from, failure=broken.failure))
        if frame.finished:
            self.report_finished(frame.finished)

    def _deliver(self, key: TransferKey, value: Delivery) -> None:
        """Pass a complete value from the worker to the thread that is waiting for it, or else to the local task."""
        self._group.bytes_received += getattr(value, "nbytes", 0)
        if not self.answer(key, value):
            self._local.receive(self.number, key, value)


def close_streams(streams: Collection[RemoteStream], error_for: Callable[[RemoteStream], errors.EagerlyError]) -> None:
    """Close streams, and wait briefly for their workers to confirm.

    From now on, whatever needs a stream's task raises the error from `error_for`, unless the stream was lost before.
    """

    async def close_all() -> None:
        for stream in streams:
            stream.lose(error_for(stream))
        await asyncio.gather(*(stream.disconnect() for stream in streams))

    if streams:
        io_loop.run(close_all)
