"""An agent as the machine knows it, and one of its requests on the way to a reply."""

from collections.abc import Callable, Iterable

from eagerly_coordination import limits
from eagerly_coordination.machine.clock import Clock, Timer
from eagerly_coordination.machine.effects import EffectCollector, Outgoing, RecordKind, StreamId
from eagerly_core.error_wire import encode_error
from eagerly_core.errors import EagerlyError, FailedPreconditionError, ResourceExhaustedError
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import Event, Reply, Request


class RemoteAgent:
    def __init__(self, agent_id: str, run: str, task: str, effects: EffectCollector, clock: Clock) -> None:
        self.id = agent_id
        self.run = run
        self.task = task
        self.effects = effects
        self.clock = clock
        self.stream: StreamId | None = None
        self.welcomed = 0
        self.last_attempt = 0
        self.last_number = 0
        self.issued_before = 0  # The number of its last request before this stream.
        self.expiry: Timer | None = None
        self.waits: dict[int, Call] = {}
        self.remembered: dict[int, Reply] = {}
        # Its farewells to an earlier machine, whose commit failed.
        self.unstored_report: Request | None = None
        self.unstored_leave: Request | None = None

    @property
    def label(self) -> str:
        return self.task or f"agent {self.id[:8]}"

    def welcome(self, attempt: int) -> None:
        self.welcomed = attempt
        self.effects.store(self.run, RecordKind.AGENT, self.id, state_pb2.Agent(task=self.task, welcomed=attempt))

    def require_member(self, action: str) -> None:
        if not self.task:
            raise FailedPreconditionError(f"Only a member can {action}. Create the Agent with task='/job:NAME/task:N'.")

    def send(self, reply: Reply, pushed: bool = False) -> None:
        if self.stream is not None:
            self.effects.outgoing.append(Outgoing(self.stream, reply, pushed))

    def remember(self, reply: Reply) -> None:
        reply.remembered = True
        self.remembered[reply.number] = reply
        self.effects.store(self.run, RecordKind.REPLY, f"{self.id}/{reply.number}", reply)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if self.remembered.pop(number, None) is not None:
                self.effects.discard(self.run, RecordKind.REPLY, f"{self.id}/{number}")

    def withdraw_waits(self) -> None:
        for call in list(self.waits.values()):
            call.withdraw()


class Call:
    """A handler answers a call at once, or holds it and answers later."""

    __slots__ = ("_on_withdraw", "_timer", "activity", "agent", "command", "number", "started", "timeout")

    def __init__(self, agent: RemoteAgent, number: int, command: str, timeout: float | None) -> None:
        self.agent = agent
        self.command = command
        self.number = number
        self.timeout = timeout
        self.started = agent.clock.now
        self.activity = ""
        self._on_withdraw: Callable[[], object] | None = None
        self._timer: Timer | None = None

    @property
    def is_resent(self) -> bool:
        return self.number <= self.agent.issued_before

    def check_wait_limit(self) -> None:
        if len(self.agent.waits) >= limits.MAX_WAITS_PER_AGENT:
            raise ResourceExhaustedError(
                f"This agent already has {limits.MAX_WAITS_PER_AGENT:,} waits and watches open, which is the limit."
            )

    def hold(self, activity: str, on_withdraw: Callable[[], object], on_timeout: Callable[[], None] | None) -> None:
        """Call this before noting the call anywhere, since it may refuse.

        `activity` tells others what this agent is doing. `on_withdraw` must remove every note of the call.
        """
        self.check_wait_limit()
        self.activity = activity
        self._on_withdraw = on_withdraw
        self.agent.waits[self.number] = self
        if self.timeout is not None and on_timeout is not None:
            self._timer = self.agent.clock.after(self.timeout, on_timeout)

    def withdraw(self) -> None:
        if self._on_withdraw is not None:
            on_withdraw, self._on_withdraw = self._on_withdraw, None
            del self.agent.waits[self.number]
            self.agent.clock.cancel(self._timer)
            self.agent.effects.waits.append((self.command, self.agent.clock.now - self.started))
            on_withdraw()

    def answer(self, reply: Reply, *, remember: bool = False) -> None:
        self.withdraw()
        reply.number = self.number
        if remember:
            self.agent.remember(reply)
        self.agent.send(reply)

    def fail(self, error: EagerlyError, *, remember: bool = False) -> None:
        self.answer(Reply(error=encode_error(error)), remember=remember)

    def send_events(self, events: Iterable[Event], revision: int) -> None:
        """Replies with any number of events, in parts that fit in a message. A held call stays held."""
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
    """Held calls by name, in order of arrival. An empty room takes no space."""

    def __init__(self) -> None:
        self.queues: dict[str, dict[Call, None]] = {}

    def hold(self, name: str, call: Call, activity: str, on_timeout: Callable[[], None] | None) -> None:
        call.hold(activity, lambda: self._remove(name, call), on_timeout)
        self.queues.setdefault(name, {})[call] = None

    def calls(self, name: str) -> list[Call]:
        return list(self.queues.get(name, ()))

    def _remove(self, name: str, call: Call) -> None:
        del self.queues[name][call]
        if not self.queues[name]:
            del self.queues[name]
