"""What a worker holds for one client: an engine with its thread, and the conversations that feed it."""

import functools
import math
import threading
from collections.abc import Callable

import numpy as np

from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.joining import connection_of
from eagerly_core import errors
from eagerly_core.execution.conversations import Conversation
from eagerly_core.execution.programs import CLIENT, EVERY_ID
from eagerly_core.execution.transfers import Delivery, Inbox, Key, frames_for
from eagerly_core.network.outbox import Outbox
from eagerly_core.network.wires import Payload
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Description, Failure, Frame, Open, Settings
from eagerly_server.driver import Driver
from eagerly_server.engine import limits
from eagerly_server.engine.events import Arrival
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.serving.peers import Peers
from eagerly_server.serving.worker import Worker


class WorkerContext:
    def __init__(
        self, worker: Worker, settings: Settings, client: str, on_end: Callable[[errors.EagerlyError], None]
    ) -> None:
        self.run = settings.run
        self.variables, self.backend, self.allows_python = worker.variables, worker.backend, worker.allows_python
        self.data_roots = worker.data_roots
        self.operation_timeout_s = min(settings.operation_timeout or math.inf, worker.operation_timeout_s or math.inf)
        self.ending: errors.EagerlyError | None = None
        self._worker = worker
        self._client = client
        self._keep_alive_s = settings.keep_alive
        self._on_end = on_end
        self._lock = threading.Lock()
        self._expiry: threading.Timer | None = None
        self._agent: Agent | None = None
        self._inlets: dict[int, tuple[int, Conversation]] = {}  # By source, with the link's number.
        self._driver = Driver(
            worker.task,
            self,
            on_error=self.end,
            on_exit=self._close_agent,
            budget=worker.budget,
            observe_batch_seconds=worker.observe_batch_seconds,
        )
        self.engine = self._driver.engine
        self.conversation = Conversation(Outbox(), functools.partial(self._take, self._inbox(CLIENT)))
        self._peers = Peers(worker.task, settings, worker.credentials, lambda it: self._tell(Frame(broken_links=[it])))

    def inlet(self, opening: Open) -> Conversation:
        """The conversation in which another worker delivers."""
        with self._lock:
            if self.ending:
                raise errors.copy(self.ending)
            link, conversation = self._inlets.get(opening.source, (None, None))
            if conversation is not None and link == opening.link:
                return conversation
            if opening.instance or len(self._inlets) >= limits.MAX_PEERS:
                raise errors.AbortedError("it has given up on this link")
            if conversation is not None:
                conversation.close()
            inbox = self._inbox(opening.source)
            conversation = Conversation(Outbox(), functools.partial(self._take_delivery, inbox))
            self._inlets[opening.source] = opening.link, conversation
            return conversation

    def note_presence(self, is_present: bool) -> None:
        """The keep-alive runs while the client has no call."""
        with self._lock:
            if self._expiry is not None:
                self._expiry.cancel()
            if not is_present and not self.ending and 0 < self._keep_alive_s < threading.TIMEOUT_MAX:
                self._expiry = threading.Timer(self._keep_alive_s, self._expire)
                self._expiry.daemon = True
                self._expiry.start()

    def drain(self, deadline: Deadline) -> None:
        """Finishes what has been received, and delivers its results."""
        idle = threading.Event()
        self._driver.call_when_idle(idle.set)
        idle.wait(deadline.remaining)
        self._peers.flush(deadline)
        if self.conversation.is_connected:
            self.conversation.flush(deadline.remaining)

    def end(self, why: errors.EagerlyError) -> None:
        with self._lock:
            if self.ending:
                return
            self.ending = errors.copy(why)  # Without the traceback, whose frames hold tensors.
        self._on_end(self.ending)
        self.note_presence(False)
        self._driver.stop()
        self._peers.close()
        for conversation in (self.conversation, *(it for _, it in list(self._inlets.values()))):
            conversation.close()

    def describe(self, memory: MemoryCounter) -> Description.Context:
        description = self.engine.describe(memory)
        description.client, description.run = self._client, self.run
        description.connected = self.conversation.is_connected
        return description

    def kernel_context(self, _number: int) -> "WorkerContext":
        return self

    def keys(self) -> Agent:
        """Always the worker's own coordinator, so that a client cannot have it take its token elsewhere."""
        coordinator, credentials = self._worker.coordinator, self._worker.credentials
        if coordinator is None:
            raise errors.FailedPreconditionError("it has no coordinator. Start it with --coordinator")
        if self._agent is None or connection_of(self._agent).has_ended:  # Key ops run one at a time.
            self._agent = Agent(
                coordinator, run=self.run, token=credentials.token, tls=credentials.tls, direct=credentials.direct
            )
            if self.ending:
                self._agent.close()
        return self._agent

    def send(self, peer: int, key: Key, value: Delivery) -> None:
        if peer == CLIENT:
            self.conversation.outbox.put(frames_for(key, value), self.conversation.outbox.hurry)
        else:
            self._peers.send(peer, frames_for(key, value))

    def report_failure(self, failure: Failure) -> None:
        self._tell(Frame(failures=[failure]))

    def report_finished(self, weight: int) -> None:
        self._tell(Frame(finished=weight))

    def _tell(self, frame: Frame) -> None:
        self.conversation.outbox.put(frame.SerializeToString())

    def _inbox(self, source: int) -> Inbox:
        budget = self._worker.budget
        return Inbox(
            lambda key, value: self._driver.inbox.append(Arrival(source, key, value)),
            budget.allocate if budget else np.empty,
        )

    def _take_delivery(self, inbox: Inbox, frame: Frame, payload: Payload | None) -> None:
        inbox.take(frame.chunks, payload)
        self._driver.run_inline()

    def _take(self, inbox: Inbox, frame: Frame, payload: Payload | None) -> None:
        """Never waits for the engine."""
        inbox.take(frame.chunks, payload)  # First, so that the receives in the same frame need not park.
        for batch in frame.batches:
            for peer in batch.peers:
                self._peers.introduce(peer)
            self._driver.submit(batch, batch.ByteSize())
        for notice in frame.abandons:
            self._driver.inbox.append(notice)
            if notice.below == EVERY_ID:
                self._forget(notice.source)
        for cancel in frame.cancels:
            self._driver.inbox.append(cancel)
        self._driver.run_inline()
        if frame.close:
            self.end(errors.AbortedError("the context has been closed"))

    def _forget(self, peer: int) -> None:
        self._peers.forget(peer)
        if inlet := self._inlets.pop(peer, None):
            inlet[1].close()

    def _expire(self) -> None:
        self.end(errors.AbortedError(f"the context expired, after {self._keep_alive_s:g} s without its client"))

    def _close_agent(self) -> None:
        if self._agent is not None:
            self._agent.close()
