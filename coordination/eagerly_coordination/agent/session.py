"""An agent's session with the coordinator: its unanswered requests, and how they resume on a new connection.

Requests are numbered. Each one is sent, in order, on every connection until it is answered. The coordinator remembers
its reply to a write until the agent acknowledges it, so a write that is sent twice takes effect once. A watch stays
unanswered for as long as it is open, and records the last revision that it saw, so it resumes without a gap.

Each connection begins with a *hello*, the message in which the agent (the client) identifies itself. The coordinator
answers with a reply whose number is 0: either a welcome or an error. If the agent registers as a task, the welcome
carries its *incarnation*, which counts that task's registrations. An `end` request cancels the wait, watch or lock that
an earlier request began, and a `settle` request gives up an item of a work queue. Both are called *releases*.

Users' threads only add and remove entries of the table of unanswered requests. The I/O thread owns everything else.
"""

import asyncio
import contextlib
import copy
from collections import deque
from collections.abc import Callable
from functools import partial

from eagerly_coordination.agent.stacks import format_stacks
from eagerly_coordination.agent.unsupported import unsupported_error
from eagerly_core import errors
from eagerly_core.error_wire import decode_error
from eagerly_core.interrupts import OptimisticLock
from eagerly_core.network import forks
from eagerly_core.transport import io_loop
from eagerly_core.transport.comm import MERGE_BYTES, Comm, CommHandler
from eagerly_core.transport.states import ConnectionFailedError
from eagerly_core.waiting import Deadline
from eagerly_protos.coordination_pb2 import Hello, Replies, Reply, Request, Requests

Outcome = Reply | errors.EagerlyError

_RELEASE_RETRY_S = 1.0
"""The delay before a release that failed, as when the coordinator's storage is full, is sent again."""


class PendingCall:
    """A request that awaits its reply.

    Attributes:
        request: The message. `AgentSession.submit` gives it its number.
        deadline: Set if the coordinator may hold the request. The remaining time is sent with it.
        deliver: Called on the I/O thread with the outcome, or with each outcome of a watch. It must not block.
        partial_reply: The parts that have arrived of a reply that is too long for one message.
    """

    __slots__ = ("deadline", "deliver", "partial_reply", "request")

    def __init__(self, request: Request, deadline: Deadline | None, deliver: Callable[[Outcome], object]) -> None:
        self.request = request
        self.deadline = deadline
        self.deliver = deliver
        self.partial_reply: Reply | None = None


class AgentSession:
    """Implements the transport's `Session` for the coordinator's protocol.

    Args:
        hello: The greeting, which this session updates for each attempt.
        on_end: Called on the I/O thread when the reconnector stops, with the error if the coordinator gave one.

    Attributes:
        incarnation: The incarnation from the welcome. It is 0 before the welcome, and for an agent that has no task.
        final_error: What every call raises once the session has ended.
        unanswered: The calls that await a reply, by number.
    """

    def __init__(self, hello: Hello, on_end: Callable[[errors.EagerlyError | None], None]) -> None:
        self.hello = hello
        self.incarnation = 0
        self.final_error: errors.EagerlyError | None = None
        self.unanswered: dict[int, PendingCall] = {}
        self._on_end = on_end
        # `begin` returns this lock's version. `commit` runs its steps and adds 1, unless the version has changed.
        self._numbering = OptimisticLock()
        self._comm: Comm | None = None
        self._stack_reporter: asyncio.Task[None] | None = None  # One report answers all requests that wait for it.

    @property
    def last_number(self) -> int:
        """The number of the latest request. Each `submit` commits once, so this equals the numbering lock's version."""
        return self._numbering.begin()

    def submit(self, call: PendingCall) -> None:
        """Number a request and send it. Any thread may call this. Raises `final_error` if that is set.

        Numbering the request and adding it to the table is one atomic step, which is retried if another thread took the
        number first. The sender therefore never sees a number whose request is not yet in the table.
        """
        forks.claim_grpc()
        is_added = False
        while not is_added:
            version = self._numbering.begin()
            set_number = partial(setattr, call.request, "number", version + 1)
            is_added = self._numbering.commit(
                version, set_number, partial(self.unanswered.__setitem__, version + 1, call)
            )
        if self.final_error is not None:
            self.unanswered.pop(version + 1, None)
            raise errors.copy(self.final_error)
        if (comm := self._comm) is not None:
            comm.flush()

    def withdraw(self, call: PendingCall) -> None:
        """Give up on a request, and end any wait, watch or lock that it began. Any thread may call this."""
        number = call.request.number
        # A release is never withdrawn, or a lock or an item whose release was interrupted would stay held.
        if number and not _is_release(call.request) and not forks.is_forked():
            self.unanswered.pop(number, None)
            self.submit_end(number)

    def submit_end(self, number: int) -> None:
        """Ask the coordinator to end the wait, watch, lock or delivery of request `number`. This does not wait."""
        self._submit_release(Request(end=number))

    def fail_all(self, error: errors.EagerlyError) -> None:
        """End the session, and fail the unanswered calls and all later ones."""
        self.final_error = self.final_error or error
        for number in list(self.unanswered):
            if (call := self.unanswered.pop(number, None)) is not None:
                call.deliver(errors.copy(self.final_error))

    def greeting(self) -> bytes:
        """Return the hello for a new connection, which tells the coordinator which requests are still unanswered."""
        self.hello.attempt += 1
        self.hello.issued = self.last_number
        self.hello.unanswered[:] = list(self.unanswered)
        return Requests(hello=self.hello).SerializeToString()

    def accept(self, answer: bytes) -> None:
        """Handle the coordinator's first frame, and discard incomplete replies from the previous connection."""
        for call in list(self.unanswered.values()):
            call.partial_reply = None
        self.receive(answer)

    async def run(self, comm: Comm) -> None:
        """Exchange requests and replies on a connection until it closes."""
        self._comm = comm
        try:
            await comm.run(_RequestSender(self))
        finally:
            self._comm = None

    def status_changed(self) -> None:
        """Do nothing, because waiting callers read the reconnector's status themselves."""

    def ended(self, error: errors.EagerlyError | None) -> None:
        """Tell the session's owner that the reconnector has stopped."""
        self._on_end(error)

    def receive(self, frame: bytes, unacknowledged: deque[int] | None = None) -> None:
        """Handle a frame of replies.

        Args:
            frame: A serialized `Replies` message.
            unacknowledged: Collects the numbers of the replies that the coordinator keeps until they are acknowledged.

        Raises:
            ConnectionFailedError: The coordinator is unavailable for now, so the agent must connect again.
            EagerlyError: The coordinator refused or evicted the agent.
        """
        for reply in Replies.FromString(frame).replies[:]:
            if reply.number:
                self._handle_reply(reply, unacknowledged)
            elif reply.HasField("error"):
                error = decode_error(reply.error)
                raise ConnectionFailedError(str(error)) if isinstance(error, errors.UnavailableError) else error
            elif reply.wants_stacks:
                self._stack_reporter = self._stack_reporter or io_loop.spawn(self._report_stacks())
            else:
                # This is a welcome. Later hellos name the attempt on which the agent was first accepted.
                self.hello.welcomed = self.hello.welcomed or self.hello.attempt
                self.incarnation = reply.integer

    def _handle_reply(self, reply: Reply, unacknowledged: deque[int] | None) -> None:
        """Merge the parts of a long reply, and deliver the reply to its call once it is complete."""
        call = self.unanswered.get(reply.number)
        if call is None:
            return
        if call.partial_reply is not None:
            call.partial_reply.events.extend(reply.events)
            call.partial_reply.partial, call.partial_reply.integer = reply.partial, reply.integer
            reply = call.partial_reply
        call.partial_reply = reply if reply.partial else None
        if reply.partial:
            return
        has_failed = reply.HasField("error")
        if call.request.HasField("watch") and not has_failed:
            call.request.watch.after = reply.integer  # The revision from which a resent watch resumes.
        else:
            self.unanswered.pop(reply.number, None)
        if reply.remembered and unacknowledged is not None:
            unacknowledged.append(reply.number)
        if has_failed and _is_release(call.request):  # The coordinator could not store the release.
            asyncio.get_running_loop().call_later(_RELEASE_RETRY_S, self._submit_release, copy.copy(call.request))
        call.deliver(_read_error(call.request, reply) if has_failed else reply)

    def _submit_release(self, request: Request) -> None:
        """Send a release without waiting for the answer. If the session has ended, there is nothing to release."""
        with contextlib.suppress(errors.EagerlyError):
            self.submit(PendingCall(request, deadline=None, deliver=lambda _: None))

    async def _report_stacks(self) -> None:
        """Send this process's stacks. If that fails, the coordinator tells the requester that no answer came."""
        try:
            with contextlib.suppress(errors.EagerlyError, OSError):
                request = Request(report_stacks=await io_loop.run_blocking(format_stacks))
                self.submit(PendingCall(request, deadline=None, deliver=lambda _: None))
        finally:
            self._stack_reporter = None


def _is_release(request: Request) -> bool:
    """Return whether the request gives up something that an earlier request began or acquired."""
    return request.HasField("end") or request.HasField("settle")


def _read_error(request: Request, reply: Reply) -> errors.EagerlyError:
    """Return a reply's error. The coordinator uses UnimplementedError only for a command that it does not know."""
    error = decode_error(reply.error)
    return unsupported_error(request) if isinstance(error, errors.UnimplementedError) else error


class _RequestSender(CommHandler):
    """Sends a session's requests on one connection: first those that were unanswered when it opened, then new ones."""

    def __init__(self, session: AgentSession) -> None:
        self._session = session
        self._last_queued = session.last_number
        self._unsent = deque(number for number in list(session.unanswered) if number <= self._last_queued)
        # Acknowledgements that are lost with the connection do no harm, because the next hello lists the requests
        # that are still unanswered, and so acknowledges all others.
        self._unacknowledged = deque[int]()

    def next_frame(self) -> bytes:
        """Return the next requests and acknowledgements as one frame, or no bytes if there is nothing to send.

        Concatenated protobuf messages parse as one merged message, so each request is serialized separately.
        """
        session, unsent, messages, size = self._session, self._unsent, [], 0
        if (last_number := session.last_number) > self._last_queued:
            unsent.extend(range(self._last_queued + 1, last_number + 1))
            self._last_queued = last_number
        while unsent and size < MERGE_BYTES:
            if (call := session.unanswered.get(unsent.popleft())) is not None:
                if call.deadline is not None:
                    if call.deadline.is_finite:
                        call.request.timeout = call.deadline.remaining
                    if call.request.number <= session.hello.issued:  # The request is older than this connection.
                        call.request.waited = call.deadline.elapsed
                message = Requests()
                message.requests.append(call.request)
                while self._unacknowledged:
                    message.received.append(self._unacknowledged.popleft())
                messages.append(message.SerializeToString())
                size += len(messages[-1])
        return b"".join(messages)

    def frame_received(self, frame: bytes, payload_size: int) -> None:
        """Pass a frame of replies to the session."""
        self._session.receive(frame, self._unacknowledged)
