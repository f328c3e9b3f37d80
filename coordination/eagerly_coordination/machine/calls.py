"""The state machine's view of an agent, of one request that awaits its reply, and of queues of waiting requests.

An *agent* is a client of the coordinator. It belongs to one *run*, a namespace of keys, locks, members and barriers,
and is a *member* if it has registered as a task. A *stream* is one connection of an agent, and its *attempt number*
counts that agent's connections. Replies and writes are not performed here, but are queued in an `EffectCollector`.
"""

from collections.abc import Callable, Iterable

from eagerly_coordination import limits
from eagerly_coordination.machine.clock import Clock, Timer
from eagerly_coordination.machine.effects import EffectCollector, RecordKind, StreamId
from eagerly_core.error_wire import encode_error
from eagerly_core.errors import EagerlyError, FailedPreconditionError, ResourceExhaustedError
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import Event, Reply, Request


class RemoteAgent:
    """The coordinator's state for one agent, which lasts across the agent's reconnects.

    Attributes:
        id: The random id that the agent chose.
        run: The name of the agent's run.
        task: The agent's task, or the empty string if the agent is not a member.
        host: The name of the agent's machine, or the empty string if the agent did not report it.
        pid: The id of the agent's process, or 0 if the agent did not report it.
        can_stop: Whether the agent has `should_stop`. Workers and the agents of older releases do not.
        stream: The current stream, or None while the agent is disconnected.
        welcomed: The attempt number of the stream on which the agent was admitted.
        last_attempt: The highest attempt number that has been accepted.
        last_number: The highest request number that has been handled on the current stream.
        expiry: The timer that evicts the agent if it does not reconnect.
        waits: The calls that are held, keyed by request number.
        remembered: The stored replies that the agent has not acknowledged, keyed by request number.
    """

    def __init__(self, agent_id: str, run: str, task: str, effects: EffectCollector, clock: Clock) -> None:
        self.id = agent_id
        self.run = run
        self.task = task
        self.host = ""
        self.pid = 0
        self.can_stop = False
        self.effects = effects
        self.clock = clock
        self.stream: StreamId | None = None
        self.welcomed = 0
        self.last_attempt = 0
        self.last_number = 0
        self.issued_before = 0  # The number of the last request that the agent issued before the current stream.
        self.expiry: Timer | None = None
        self.waits: dict[int, Call] = {}
        self.remembered: dict[int, Reply] = {}
        # The agent's `report_error` and `leave` requests whose commit failed. A closing agent never sends them again,
        # so they are carried over to the machine that is rebuilt after the failure.
        self.unstored_report: Request | None = None
        self.unstored_leave: Request | None = None

    @property
    def label(self) -> str:
        """The agent's name in messages: its task, or else the start of its id."""
        return self.task or f"agent {self.id[:8]}"

    def welcome(self, attempt: int) -> None:
        """Record and store that the agent was admitted on the stream with this attempt number."""
        self.welcomed = attempt
        record = state_pb2.Agent(task=self.task, welcomed=attempt, host=self.host, pid=self.pid, can_stop=self.can_stop)
        self.effects.store(self.run, RecordKind.AGENT, self.id, record)

    def require_member(self, action: str) -> None:
        """Raise FailedPreconditionError if the agent has no task. `action` completes "Only a member can ..."."""
        if not self.task:
            raise FailedPreconditionError(f"Only a member can {action}. Create the Agent with task='/job:NAME/task:N'.")

    def send(self, reply: Reply, pushed: bool = False) -> None:
        """Queue a reply on the current stream, or drop it if there is none. `pushed` marks a watch's event."""
        if self.stream is not None:
            self.effects.outgoing.append((self.stream, reply, pushed))

    def remember(self, reply: Reply) -> None:
        """Store a reply, so that a repeat of its request gets the same reply and has no second effect."""
        reply.remembered = True
        self.remembered[reply.number] = reply
        self.effects.store(self.run, RecordKind.REPLY, f"{self.id}/{reply.number}", reply)

    def forget(self, numbers: Iterable[int]) -> None:
        """Discard the remembered replies to these requests, which the agent will not send again."""
        for number in numbers:
            if self.remembered.pop(number, None) is not None:
                self.effects.discard(self.run, RecordKind.REPLY, f"{self.id}/{number}")

    def withdraw_waits(self) -> None:
        """Withdraw all of the agent's held calls without answering them."""
        for call in list(self.waits.values()):
            call.withdraw()


class Call:
    """One request that is being handled. Its handler answers it at once, or holds it and answers later.

    Attributes:
        activity: What a held call is waiting for, as shown to other agents. It is empty for a watch.
        command: The name of the request's command, such as "get".
        number: The request's number, which its replies carry.
        started: When the machine received the request.
        timeout: The seconds that the call may wait, or None for no limit.
        waited_before: The seconds for which a resent request had waited before `started`, as its agent reports.
    """

    __slots__ = (
        "_on_withdraw",
        "_timer",
        "activity",
        "agent",
        "command",
        "number",
        "started",
        "timeout",
        "waited_before",
    )

    def __init__(self, agent: RemoteAgent, number: int, command: str, timeout: float | None) -> None:
        self.agent = agent
        self.command = command
        self.number = number
        self.timeout = timeout
        self.started = agent.clock.now
        self.waited_before = 0.0
        self.activity = ""
        self._on_withdraw: Callable[[], object] | None = None
        self._timer: Timer | None = None

    @property
    def is_resent(self) -> bool:
        """Whether the agent issued this request before its current stream, and so may have sent it already."""
        return self.number <= self.agent.issued_before

    @property
    def issued(self) -> float:
        """When the agent first made the request. Unlike `started`, this survives reconnects and restarts."""
        return self.started - self.waited_before

    def check_wait_limit(self) -> None:
        """Raise ResourceExhaustedError if the agent may not have another held call."""
        if len(self.agent.waits) >= limits.MAX_WAITS_PER_AGENT:
            raise ResourceExhaustedError(
                f"This agent already has {limits.MAX_WAITS_PER_AGENT:,} waits and watches open, which is the limit."
            )

    def hold(self, activity: str, on_withdraw: Callable[[], object], on_timeout: Callable[[], None] | None) -> None:
        """Keep the call open to answer it later. This may raise, so call it before storing the call anywhere.

        Args:
            activity: Tells other agents what this agent is waiting for.
            on_withdraw: Called when the wait ends for any reason. It must remove every reference to the call.
            on_timeout: Called when the call's timeout passes, and must answer the call. None sets no timer.
        """
        self.check_wait_limit()
        self.activity = activity
        self._on_withdraw = on_withdraw
        self.agent.waits[self.number] = self
        if self.timeout is not None and on_timeout is not None:
            self._timer = self.agent.clock.after(self.timeout, on_timeout)

    def withdraw(self) -> None:
        """End the wait without a reply. This does nothing if the call is not held."""
        if self._on_withdraw is not None:
            on_withdraw, self._on_withdraw = self._on_withdraw, None
            del self.agent.waits[self.number]
            self.agent.clock.cancel(self._timer)
            self.agent.effects.waits.append((self.command, self.agent.clock.now - self.started))
            on_withdraw()

    def answer(self, reply: Reply, *, remember: bool = False) -> None:
        """End any wait and send the reply. Pass `remember` if the request must not take effect twice."""
        self.withdraw()
        reply.number = self.number
        if remember:
            self.agent.remember(reply)
        self.agent.send(reply)

    def fail(self, error: EagerlyError, *, remember: bool = False) -> None:
        """Answer the call with an error."""
        self.answer(Reply(error=encode_error(error)), remember=remember)

    def send_events(self, events: Iterable[Event], revision: int) -> None:
        """Reply with any number of events, in parts that each fit in a message. A held call stays held."""
        part, size = Reply(number=self.number), 0
        for event in events:
            if size >= limits.PART_BYTES:
                part.partial = True
                self.agent.send(part)
                part, size = Reply(number=self.number), 0
            part.events.append(event)
            size += event.ByteSize()
        part.integer = revision
        self.agent.send(part)


class WaitQueues:
    """Queues of held calls, keyed by name, each in order of arrival. A queue is deleted when it becomes empty."""

    def __init__(self) -> None:
        self.queues: dict[str, dict[Call, None]] = {}  # Each inner dict is an ordered set.

    def hold(self, name: str, call: Call, activity: str, on_timeout: Callable[[], None] | None) -> None:
        """Hold the call as `Call.hold` does, and keep it in the named queue until its wait ends."""
        call.hold(activity, lambda: self._remove(name, call), on_timeout)
        self.queues.setdefault(name, {})[call] = None

    def calls(self, name: str) -> list[Call]:
        """Return a copy of the named queue, so that the calls can be answered while iterating."""
        return list(self.queues.get(name, ()))

    def _remove(self, name: str, call: Call) -> None:
        del self.queues[name][call]
        if not self.queues[name]:
            del self.queues[name]
