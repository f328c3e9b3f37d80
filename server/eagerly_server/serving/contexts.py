"""A *context*, which is what a worker holds for one client.

It has an *engine*, the state machine that runs the client's instructions, a link to the client, and links to and from
other workers, its *peers*. A *link* outlasts any one connection, or `Comm`, and resumes where the last one broke.
"""

import asyncio
import functools
import math
from collections.abc import Callable

from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.joining import connection_of
from eagerly_core import errors
from eagerly_core.execution.links import Link
from eagerly_core.execution.programs import CLIENT, EVERY_ID
from eagerly_core.execution.transfers import Delivery, Inbox, TransferKey, frames_for
from eagerly_core.ops.table import OP_TABLE_VERSION
from eagerly_core.transport import io_loop
from eagerly_core.transport.comm import Comm
from eagerly_core.transport.states import ConnectionFailedError
from eagerly_core.waiting import MAX_TIMEOUT_S
from eagerly_protos.worker_pb2 import Description, Failure, Frame, Open, Settings, Welcome
from eagerly_server.backends.recycling import Recycler
from eagerly_server.driver import Driver
from eagerly_server.engine import limits
from eagerly_server.engine.events import Arrival
from eagerly_server.engine.memory import MemoryCounter
from eagerly_server.serving.peers import Peers
from eagerly_server.serving.worker import Worker


class WorkerContext:
    """One client's context. The I/O thread owns it, except for the methods of `EngineHost`, which any thread may call.

    Args:
        worker: The settings and state that all contexts share.
        settings: The options that the client sent when it opened the context.
        client: The client's network address, for people to read.
        on_end: Called once, with the reason, when the context ends.

    Attributes:
        engine: The context's engine, for reading its counters.
        end_reason: Why the context has ended, if it has.
    """

    def __init__(
        self, worker: Worker, settings: Settings, client: str, on_end: Callable[[errors.EagerlyError], None]
    ) -> None:
        self.backend, self.allows_python = worker.backend, worker.allows_python
        self.end_reason: errors.EagerlyError | None = None
        self._worker, self._client, self._on_end = worker, client, on_end
        self._keep_alive_s = settings.keep_alive
        self._expiry: asyncio.TimerHandle | None = None
        self._kernel_context = _WorkerKernelContext(worker, settings)
        self._driver = Driver(
            worker.task,
            self,
            on_error=lambda error: io_loop.call_soon(functools.partial(self.end, error)),
            on_exit=self._kernel_context.close,
            budget=worker.budget,
            observe_batch_seconds=worker.observe_batch_seconds,
        )
        self.engine = self._driver.engine
        self._recycler = Recycler()
        self._client_inbox = self._new_inbox(CLIENT)
        self._client_link = Link(self._client_inbox, self._handle_client_frame)
        self._incoming_links: dict[int, tuple[int, Link]] = {}  # Maps a peer's number to the link's id and link.
        self._peers = Peers(
            worker.task, settings, worker.credentials, lambda broken: self._send_to_client(Frame(broken_links=[broken]))
        )

    async def serve_client(self, comm: Comm, opening: Open) -> None:
        """Serve a connection from the client. If it ends and none replaces it, start the keep-alive timer."""
        self._cancel_expiry()
        try:
            await self._serve_connection(self._client_link, comm, opening)
        finally:
            if not (self._client_link.has_comm or self.end_reason) and 0 < self._keep_alive_s < MAX_TIMEOUT_S:
                self._cancel_expiry()
                self._expiry = asyncio.get_running_loop().call_later(self._keep_alive_s, self._expire)

    async def serve_peer(self, comm: Comm, opening: Open) -> None:
        """Serve a connection on which another worker delivers tensors, resuming its link if it has one."""
        link_id, link = self._incoming_links.get(opening.source, (None, None))
        if link is None or link_id != opening.link:
            # A caller sets `instance` only to resume a link, and this worker no longer has that link.
            if opening.instance or len(self._incoming_links) >= limits.MAX_PEERS:
                raise errors.AbortedError("it has given up on this link")
            if link is not None:
                link.close()
            inbox = self._new_inbox(opening.source)
            link = Link(inbox, functools.partial(self._handle_peer_frame, inbox))
            self._incoming_links[opening.source] = opening.link, link
        await self._serve_connection(link, comm, opening)

    async def drain(self) -> None:
        """Finish the work that has been received, and deliver its results. The caller sets a time limit."""
        idle = asyncio.Event()
        self._driver.call_when_idle(lambda: io_loop.call_soon(idle.set))
        await idle.wait()
        await self._peers.wait_until_delivered()
        if self._client_link.has_comm:
            await self._client_link.wait_until_delivered()

    def end(self, reason: errors.EagerlyError) -> None:
        """Stop the engine and close every link. The client and the peers are then sent the reason."""
        if self.end_reason is None:
            self.end_reason = errors.copy(reason)  # The copy has no traceback, whose frames would hold tensors.
            self._on_end(self.end_reason)
            self._cancel_expiry()
            self._driver.stop()
            self._peers.close()
            for link in (self._client_link, *(link for _, link in self._incoming_links.values())):
                link.close()

    def describe(self, memory: MemoryCounter) -> Description.Context:
        """Return what the context holds and is doing. Any thread may call this."""
        description = self.engine.describe(memory)
        description.client, description.run = self._client, self._kernel_context.run
        description.connected = self._client_link.has_comm
        return description

    def kernel_context(self, _number: int, /) -> "_WorkerKernelContext":
        """Return the `KernelContext` for stateful kernels. This engine has only one, so the number is unused."""
        return self._kernel_context

    def send(self, peer: int, key: TransferKey, value: Delivery) -> None:
        """Send a tensor, a failure or statistics to the client or to another worker."""
        if peer == CLIENT:
            self._client_link.send(frames_for(key, value))
        else:
            self._peers.send(peer, frames_for(key, value))

    def report_failure(self, failure: Failure) -> None:
        """Tell the client that an op has failed."""
        self._send_to_client(Frame(failures=[failure]))

    def report_finished(self, cost: int) -> None:
        """Tell the client the total flow-control cost of the finished instructions, which lets it send more."""
        self._send_to_client(Frame(finished=cost))

    async def _serve_connection(self, link: Link, comm: Comm, opening: Open) -> None:
        """Serve one connection, and raise the reason if the context has ended."""
        worker = self._worker
        # This check is outside the `try`, so that an outdated attempt to resume fails without ending the context.
        link.session.check_resumable(opening.received)
        welcome = Welcome(
            task=worker.task, devices=worker.devices, instance=worker.instance, op_table_version=OP_TABLE_VERSION
        )
        try:
            await link.carry(comm, opening.received, welcome)
        except ConnectionFailedError:
            return
        except errors.EagerlyError as error:
            self.end(error)
        if self.end_reason is not None:
            raise errors.copy(self.end_reason)

    def _send_to_client(self, frame: Frame) -> None:
        self._client_link.send(frame.SerializeToString())

    def _new_inbox(self, source: int) -> Inbox:
        """Return an inbox that assembles the transfers from one source and passes them to the engine."""
        budget, events = self._worker.budget, self._driver.inbox
        allocate = budget.allocate if budget else self._recycler.allocate
        return Inbox(lambda key, value: events.append(Arrival(source, key, value)), allocate)

    def _handle_peer_frame(self, inbox: Inbox, frame: Frame, payload_size: int) -> None:
        inbox.take(frame.chunks, payload_size)
        self._driver.run_inline()

    def _handle_client_frame(self, frame: Frame, payload_size: int) -> None:
        """Pass a frame's tensors, batches and notices to the engine, and start executing them."""
        driver = self._driver
        self._client_inbox.take(frame.chunks, payload_size)  # Tensors go first, so their receives need not wait.
        for batch in frame.batches[:]:
            for peer in batch.peers[:]:
                self._peers.introduce(peer)
            driver.submit(batch, batch.ByteSize())
        for notice in frame.abandons[:]:
            driver.inbox.append(notice)
            if notice.below == EVERY_ID:  # Nothing more will come from that peer, because the client has lost it.
                self._forget_peer(notice.source)
        driver.inbox.extend(frame.cancels[:])
        driver.run_inline()
        if frame.close:
            self.end(errors.AbortedError("the context has been closed"))

    def _forget_peer(self, number: int) -> None:
        self._peers.forget(number)
        if incoming := self._incoming_links.pop(number, None):
            incoming[1].close()

    def _cancel_expiry(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()

    def _expire(self) -> None:
        self.end(errors.AbortedError(f"the context expired, after {self._keep_alive_s:g} s without its client"))


class _WorkerKernelContext:
    """Implements `KernelContext` for one client. Key ops run one at a time, so only one thread creates the agent."""

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self.run = settings.run
        self.backend, self.variables = worker.backend, worker.variables
        self.allows_python, self.data_roots = worker.allows_python, worker.data_roots
        self.operation_timeout_s = min(settings.operation_timeout or math.inf, worker.operation_timeout_s or math.inf)
        self._worker = worker
        self._agent: Agent | None = None
        self._is_closed = False

    def keys(self) -> Agent:
        """Return the agent, a client of the coordinator, through which ops use keys. Connect it first if necessary.

        The agent always uses the worker's own coordinator. If a client could choose the address, it could make the
        worker send its secret token there.
        """
        coordinator, credentials = self._worker.coordinator, self._worker.credentials
        if coordinator is None:
            raise errors.FailedPreconditionError("it has no coordinator. Start it with --coordinator")
        if self._agent is None or connection_of(self._agent).has_ended:
            self._agent = Agent(
                coordinator, run=self.run, token=credentials.token, tls=credentials.tls, direct=credentials.direct
            )
            if self._is_closed:  # `close` ran on another thread, and did not see this agent.
                self._agent.close()
        return self._agent

    def close(self) -> None:
        """Close the agent, which ends a key op that is still waiting."""
        self._is_closed = True
        if self._agent is not None:
            self._agent.close()
