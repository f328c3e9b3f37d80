"""The state machine's entry points, which handle agents' streams and pass each request to its handler.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *member*
is an agent that has registered as a task. A *stream* is one connection of an agent, and begins with a `Hello`. The
machine's *effects* are the records to store and the replies to send. `lifecycle.py` decides which runs and agents
exist.

The machine's driver (`serving/service.py`) calls `advance` with the time, then any of `connect`, `receive` and
`disconnect`, then `take_effects`. It must commit the changes before it sends the replies. If a commit fails, it must
build a new machine from the records that are stored. `backlog.py` describes the one exception, for storage that is
full.

A closing agent sends `leave`, perhaps after `report_error`, and never repeats these *final requests*. If their commit
fails, the driver therefore passes the final requests of that commit and of the old machine to `inherit_final_requests`.
The new machine never declares such an agent dead, and lets it leave when the driver calls `complete_departures`, once
storage accepts writes again.
"""

import math
from collections.abc import Iterable
from typing import Any

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine import read_only, status
from eagerly_coordination.machine.calls import Call, RemoteAgent
from eagerly_coordination.machine.clock import RECOVERY_GRACE_S, Clock
from eagerly_coordination.machine.effects import BackupRequest, EffectCollector, Effects, FinalRequest, Record, StreamId
from eagerly_coordination.machine.lifecycle import Lifecycle, evicted_error
from eagerly_coordination.machine.run import Handler
from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_protos import coordination_pb2 as pb

_HELLO_NUMBER = 0  # Requests are numbered from 1, and a reply with the number 0 answers the hello.


class Machine:
    """The state of all runs and agents of one coordinator.

    Args:
        records: The stored records from which to restore the state.
        now: The current time, in seconds.
        grace_s: How long a disconnected agent has to reconnect before it is evicted.
        run_ttl_s: How long a run with no agents is kept. None keeps it for ever.
    """

    def __init__(self, records: Iterable[Record], now: float, grace_s: float, run_ttl_s: float | None) -> None:
        self._effects = EffectCollector()
        self._clock = Clock(now)
        self._grace_s = grace_s
        self._recovering_until = now  # An agent that disconnects before this time gets `RECOVERY_GRACE_S`.
        self._lifecycle = Lifecycle(records, self._effects, self._clock, run_ttl_s)
        self.runs = self._lifecycle.runs
        self._handlers: dict[str, Handler] = {
            "leave": self._leave,
            "forget": self._forget,
            "status": self._status,
            "list_runs": self._list_runs,
            "remove_run": self._remove_run,
            "backup": self._pass_on_backup_request,
        }

    def advance(self, now: float, *, after_pause: bool = False, after_stall: bool = False) -> None:
        """Move the time forward, and fire the timers that are due.

        Args:
            now: The current time, in seconds.
            after_pause: Whether agents could not be served since the previous call, because the coordinator's process
                or its storage was slow. That time does not count towards a key's ttl or an item's lease.
            after_stall: Whether the coordinator's process did not run for so long that agents may have disconnected,
                and could not reconnect. They get a new and longer grace period. A stall is also a pause.
        """
        if after_pause or after_stall:
            pause_s = max(now - self._clock.now, 0.0)
            time_to_reconnect_s = min(pause_s, RECOVERY_GRACE_S) if after_stall else 0.0
            self._clock.paused_s += pause_s + time_to_reconnect_s
        if after_stall:
            self._clock.now = max(self._clock.now, now)
            self._recovering_until = now + self._grace_s
            for agent in self._lifecycle.agents.values():
                if agent.stream is None:
                    self._lifecycle.start_grace_period(agent, RECOVERY_GRACE_S)
        self._clock.advance(now)

    def connect(self, hello: pb.Hello) -> None:
        """Accept a new stream from a new or returning agent, or reply with the reason for refusing it."""
        stream, writes = StreamId(hello.agent, hello.attempt), self._effects.write_counts
        try:
            agent = self._lifecycle.agents.get(hello.agent) or self._lifecycle.admit(hello)
            if hello.attempt <= agent.last_attempt:
                raise _superseded()
            # `welcomed` is the attempt number of the stream on which the agent was admitted, or 0 before that. A
            # delayed first hello can admit an evicted agent again, without the replies that were stored for it. The
            # agent's next hello reveals this, because its `welcomed` differs from the one recorded here.
            if hello.welcomed not in (0, agent.welcomed):
                raise evicted_error(hello.task, "it was evicted while it was away")
        except errors.EagerlyError as error:
            self._effects.outgoing.append((stream, pb.Reply(error=encode_error(error)), False))
            self._effects.attribute_writes(stream, _HELLO_NUMBER, writes)
            return
        if agent.stream is not None:
            self._lifecycle.close_stream(agent, _superseded())
        self._clock.cancel(agent.expiry)
        if not hello.welcomed:
            agent.welcome(hello.attempt)
        agent.stream, agent.last_attempt, agent.last_number = stream, hello.attempt, 0
        agent.issued_before = hello.issued if hello.welcomed else 0
        # Discard the stored replies that the agent has received, which are those that it does not list as unanswered.
        received = agent.remembered.keys() - hello.unanswered[:]
        agent.forget([number for number in received if number <= hello.issued])
        record = self.runs[agent.run].registry.records.get(agent.task)
        agent.send(pb.Reply(integer=record.member.incarnation if record else 0))
        self._effects.attribute_writes(stream, _HELLO_NUMBER, writes)

    def receive(self, stream: StreamId, message: pb.Requests) -> None:
        """Handle a message's acknowledgements and requests. Superseded streams and repeated requests are ignored."""
        agent = self._lifecycle.agents.get(stream.agent)
        if agent is None or agent.stream != stream:
            return
        agent.forget(message.received[:])  # Slicing a protobuf field gives a list, which is faster to iterate.
        for request in message.requests[:]:
            if agent.stream == stream and request.number > agent.last_number:
                agent.last_number, writes = request.number, self._effects.write_counts
                self._handle(agent, request)
                self._effects.attribute_writes(stream, request.number, writes)

    def disconnect(
        self, stream: StreamId, death: errors.EagerlyError | None = None, *, is_forced: bool = False
    ) -> None:
        """Withdraw the waits of a stream that has closed, and start its agent's grace period.

        Args:
            stream: The stream that has closed.
            death: The cause, if the agent is known never to reconnect. The agent is then evicted at once.
            is_forced: Whether the coordinator closed the stream to make the agent present a new token. The agent may be
                too busy to reconnect at once, so it gets the longer grace period.
        """
        agent = self._lifecycle.agents.get(stream.agent)
        if agent is None or agent.stream != stream:
            return
        agent.stream = None
        agent.withdraw_waits()
        if death is not None:
            self._lifecycle.remove_agent(agent, death)
        else:
            is_blameless = is_forced or self._clock.now < self._recovering_until
            self._lifecycle.start_grace_period(agent, RECOVERY_GRACE_S if is_blameless else self._grace_s)

    def answer_read_only(self, stream: StreamId, hello: pb.Hello, requests: Iterable[pb.Request]) -> None:
        """Answer the requests of an agent with a read-only token, of which the machine keeps nothing."""
        if hello.agent in self._lifecycle.agents:  # Otherwise that agent would believe that it still holds its locks.
            raise errors.PermissionDeniedError("The token is read-only, so it cannot resume an agent with full access.")
        agent = RemoteAgent(stream.agent, hello.run, "", self._effects, self._clock)
        agent.stream = stream
        is_absent = hello.run not in self.runs
        if is_absent:  # The handlers describe a run that does not exist as an empty one.
            self.runs[hello.run] = self._lifecycle.new_run(hello.run)
        try:
            for request in requests:
                if request.WhichOneof("command") in ("end", "leave"):  # The agent has nothing to end or to leave.
                    agent.send(pb.Reply(number=request.number))
                elif refusal := read_only.refusal(request):
                    agent.send(pb.Reply(number=request.number, error=encode_error(refusal)))
                else:
                    self._handle(agent, request)
        finally:
            if is_absent:
                del self.runs[hello.run]

    def take_effects(self) -> Effects:
        """Return the changes and replies that have accumulated since the previous call."""
        return self._effects.take()

    def take_final_requests(self) -> list[FinalRequest]:
        """Return the final requests that `take_effects` has not returned. Call this only to discard the machine."""
        inherited = [
            (agent.id, request)
            for agent in self._lifecycle.agents.values()
            for request in (agent.unstored_report, agent.unstored_leave)
            if request is not None
        ]
        return inherited + self._effects.take().final_requests

    def inherit_final_requests(self, final_requests: Iterable[FinalRequest]) -> None:
        """Accept the final requests of an earlier machine whose commit failed. This changes no record."""
        for agent_id, request in final_requests:
            if (agent := self._lifecycle.agents.get(agent_id)) is None:
                continue
            if request.HasField("leave"):
                agent.unstored_leave, self._lifecycle.leaving[agent_id] = request, agent
                self._clock.cancel(agent.expiry)
            else:
                agent.unstored_report = request

    @property
    def has_departures(self) -> bool:
        """Whether any inherited `leave` request is waiting for `complete_departures`."""
        return bool(self._lifecycle.leaving)

    def complete_departures(self) -> None:
        """Remove every agent whose `leave` request was inherited from an earlier machine."""
        for agent in list(self._lifecycle.leaving.values()):
            self._lifecycle.complete_departure(agent)

    @property
    def is_backup(self) -> bool:
        """Whether the records are a backup. The driver must then commit `restore_backup` before it gives any input."""
        return self._lifecycle.backup is not None

    def restore_backup(self) -> None:
        """Turn a backup into ordinary state, as `Lifecycle.restore_backup` describes."""
        self._lifecycle.restore_backup()

    def _handle(self, agent: RemoteAgent, request: pb.Request) -> None:
        """Resend a request's stored reply, or run its handler. An error from the handler becomes the reply."""
        if request.number in agent.remembered:
            agent.send(agent.remembered[request.number])
            return
        command = request.WhichOneof("command") or ""
        call = Call(agent, request.number, command, request.timeout if request.HasField("timeout") else None)
        if request.number <= agent.issued_before and 0 < request.waited < math.inf:
            call.waited_before = request.waited
        self._effects.commands.append(command or "unknown")
        argument = getattr(request, command, None)
        if command == "report_error":
            self._effects.final_requests.append((agent.id, request))
        try:
            if call.timeout is not None and not call.timeout >= 0:  # This form also refuses NaN.
                raise errors.InvalidArgumentError(f"timeout is {call.timeout}. Give a number of seconds.")
            if len(agent.remembered) >= limits.MAX_REMEMBERED_REPLIES_PER_AGENT:
                raise errors.ResourceExhaustedError("This agent has too many replies that it has not acknowledged.")
            if command in self._handlers:
                self._handlers[command](call, argument)
            else:
                self.runs[agent.run].handle(call, command, argument)
        except errors.EagerlyError as error:
            call.fail(error)

    def _leave(self, call: Call, _: Any) -> None:
        call.answer(pb.Reply())
        call.agent.unstored_leave = pb.Request(number=call.number, leave=pb.Nothing())
        self._lifecycle.complete_departure(call.agent)

    def _forget(self, call: Call, prefix: str) -> None:
        """Remove the run's other agents whose ids start with the prefix, and erase their member records."""
        run = self.runs[call.agent.run]
        checked_name(prefix, "prefix")
        for agent in [
            agent for agent in run.agents.values() if agent.id.startswith(prefix) and agent is not call.agent
        ]:
            self._lifecycle.remove_agent(agent, death=None)
        run.registry.forget_departed(prefix)
        call.answer(pb.Reply(), remember=True)

    def _status(self, call: Call, _: Any) -> None:
        call.answer(pb.Reply(status=status.describe(self.runs[call.agent.run], self._clock.now)))

    def _pass_on_backup_request(self, call: Call, part: int) -> None:
        assert call.agent.stream is not None
        self._effects.backup_requests.append(BackupRequest(call.agent.stream, call.number, part))

    def _list_runs(self, call: Call, _: Any) -> None:
        runs = [run for _, run in sorted(self.runs.items()) if not run.is_empty]
        call.answer(pb.Reply(runs=[status.summarize(run, self._clock.now) for run in runs]))

    def _remove_run(self, call: Call, command: pb.RemoveRun) -> None:
        run = self.runs.get(command.name)
        if run is None or run.is_empty:
            run_names = [name for name, other in self.runs.items() if not other.is_empty]
            raise errors.NotFoundError(f"There is no run {command.name!r}.{errors.suggest(command.name, run_names)}")
        others = len(run.agents.keys() - {call.agent.id})
        if others and not command.force:
            raise errors.FailedPreconditionError(
                f"The run {run.name!r} is in use by {others} agent(s). Stop them, or pass --force to evict them."
            )
        call.answer(pb.Reply(), remember=True)
        self._lifecycle.drop_run(run)


def _superseded() -> errors.EagerlyError:
    return errors.UnavailableError("a later connection of this agent has replaced this connection")
