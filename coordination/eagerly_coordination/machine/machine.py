"""The machine's verbs, and the life of agents and runs.

Its driver calls `advance` with the time, then any of `connect`, `receive` and `disconnect`, then `take_effects`.
It must commit the changes before it sends the replies. If a commit fails, it must build a new machine from
the records that are stored. `backlog.py` describes the one exception, for storage that is full.

An agent whose `leave` was in a failed commit has gone, and will not ask again. So the driver passes the farewells of
that commit and of the old machine to `inherit_farewells`. The new machine never declares such an agent dead, and lets
it leave when the driver calls `complete_departures`, once storage accepts writes again.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from eagerly_coordination import ADMINISTRATIVE_RUN, limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine import status
from eagerly_coordination.machine.calls import Call, RemoteAgent
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.effects import Collector, Effects, Farewell, Outgoing, Record, StreamId
from eagerly_coordination.machine.run import Handler, Run
from eagerly_core import errors
from eagerly_core.cluster.names import canonical_task
from eagerly_core.error_wire import encode_error
from eagerly_protos import coordination_pb2 as pb

LENIENT_GRACE_S = 60.0
"""How long agents have to come back when the break was the coordinator's own doing."""


class Machine:
    def __init__(self, records: Iterable[Record], now: float, grace_s: float, run_ttl_s: float | None) -> None:
        self._effects = Collector()
        self._clock = Clock(now)
        self._grace_s = grace_s
        self._run_ttl_s = run_ttl_s
        self._lenient_until = now
        self.runs: dict[str, Run] = {}
        self._callers: dict[str, RemoteAgent] = {}
        self._leaving: dict[str, RemoteAgent] = {}  # The callers that have an `unstored_leave`.
        self._handlers: dict[str, Handler] = {
            "leave": self._leave,
            "forget": self._forget,
            "status": self._status,
            "list_runs": self._list_runs,
            "remove_run": self._remove_run,
        }
        self._restore(records)

    def advance(self, now: float, *, after_stall: bool = False) -> None:
        """Moves time on. `after_stall` says that the coordinator itself was not running in between."""
        if after_stall:
            self._clock.now = max(self._clock.now, now)
            self._lenient_until = now + self._grace_s
            for caller in self._callers.values():
                if caller.stream is None:
                    self._await_return(caller, LENIENT_GRACE_S)
        self._clock.advance(now)

    def connect(self, hello: pb.Hello) -> None:
        stream, writes = StreamId(hello.agent, hello.attempt), self._effects.write_counts
        try:
            caller = self._callers.get(hello.agent) or self._admit(hello)
            if hello.attempt <= caller.last_attempt:
                raise _superseded()
            # A hello that was long on its way can admit an agent again after its eviction, with no replies kept.
            if hello.welcomed not in (0, caller.welcomed):
                raise _evicted(hello.task, "it was evicted while it was away")
        except errors.EagerlyError as error:
            self._effects.outgoing.append(Outgoing(stream, pb.Reply(error=encode_error(error)), False))
            self._effects.note_writer(stream, 0, writes)
            return
        self._hang_up(caller, _superseded())
        if not hello.welcomed:
            caller.welcome(hello.attempt)
        caller.stream, caller.last_attempt, caller.last_number = stream, hello.attempt, 0
        caller.issued_before = hello.issued if hello.welcomed else 0
        caller.forget([number for number in caller.remembered.keys() - hello.unanswered if number <= hello.issued])
        record = self.runs[caller.run].registry.records.get(caller.task)
        caller.send(pb.Reply(integer=record.member.incarnation if record else 0))
        self._effects.note_writer(stream, 0, writes)

    def receive(self, stream: StreamId, message: pb.Requests) -> None:
        caller = self._callers.get(stream.agent)
        if caller is None or caller.stream != stream:
            return
        caller.forget(message.received[:])
        for request in message.requests[:]:
            if caller.stream == stream and request.number > caller.last_number:
                caller.last_number, writes = request.number, self._effects.write_counts
                self._handle(caller, request)
                self._effects.note_writer(stream, request.number, writes)

    def disconnect(self, stream: StreamId, death: errors.EagerlyError | None = None) -> None:
        """`death` is for an agent that is known never to come back."""
        caller = self._callers.get(stream.agent)
        if caller is None or caller.stream != stream:
            return
        caller.stream = None
        caller.withdraw_waits()
        if death is not None:
            self._dismiss(caller, death)
        else:
            self._await_return(caller, LENIENT_GRACE_S if self._clock.now < self._lenient_until else self._grace_s)

    def take_effects(self) -> Effects:
        return self._effects.take()

    def take_farewells(self) -> list[Farewell]:
        """Return the farewells that this machine has not handed out in effects. Call it only to discard the machine."""
        inherited = [
            (caller.id, request)
            for caller in self._callers.values()
            for request in (caller.unstored_report, caller.unstored_leave)
            if request is not None
        ]
        return inherited + self._effects.take().farewells

    def inherit_farewells(self, farewells: Iterable[Farewell]) -> None:
        """Take note of farewells whose commit failed. This changes no record."""
        for agent, request in farewells:
            if (caller := self._callers.get(agent)) is None:
                continue
            if request.HasField("leave"):
                caller.unstored_leave, self._leaving[agent] = request, caller
                self._clock.cancel(caller.expiry)
            else:
                caller.unstored_report = request

    @property
    def has_departures(self) -> bool:
        """Whether `complete_departures` has anything to do."""
        return bool(self._leaving)

    def complete_departures(self) -> None:
        """Let every agent leave whose `leave` was inherited."""
        for caller in list(self._leaving.values()):
            self._complete_departure(caller)

    def _restore(self, records: Iterable[Record]) -> None:
        by_run = defaultdict[str, dict[str, dict[str, bytes]]](lambda: defaultdict(dict))
        for run_name, kind, name, data in records:
            by_run[run_name][kind][name] = data
        for run_name, run_records in by_run.items():
            run = self.runs[run_name] = Run(run_name, self._effects, self._clock)
            run.restore(run_records)
            self._callers |= run.callers
            self._tend_if_idle(run)
        for caller in self._callers.values():
            self._await_return(caller, LENIENT_GRACE_S)

    def _handle(self, caller: RemoteAgent, request: pb.Request) -> None:
        if request.number in caller.remembered:
            caller.send(caller.remembered[request.number])
            return
        command = request.WhichOneof("command") or ""
        call = Call(caller, request.number, command, request.timeout if request.HasField("timeout") else None)
        self._effects.commands.append(command or "unknown")
        argument = getattr(request, command, None)
        if command == "report_error":
            self._effects.farewells.append((caller.id, request))
        try:
            if call.timeout is not None and not call.timeout >= 0:
                raise errors.InvalidArgumentError(f"timeout is {call.timeout}. Give a number of seconds.")
            if len(caller.remembered) >= limits.MAX_REMEMBERED_REPLIES_PER_AGENT:
                raise errors.ResourceExhaustedError("This agent has too many replies that it has not acknowledged.")
            if command in self._handlers:
                self._handlers[command](call, argument)
            else:
                self.runs[caller.run].handle(call, command, argument)
        except errors.EagerlyError as error:
            call.fail(error)

    def _admit(self, hello: pb.Hello) -> RemoteAgent:
        if hello.welcomed:
            raise self._unknown_agent(hello)
        checked_name(hello.agent, "agent's id")
        checked_name(hello.run, "run's name")
        checked_name(f"{hello.task} {hello.address} {hello.version}", "agent's description")
        if hello.task and hello.task != canonical_task(hello.task):
            raise errors.InvalidArgumentError(f"Spell the task {hello.task!r} as {canonical_task(hello.task)!r}.")
        is_new_run = hello.run not in self.runs and hello.run != ADMINISTRATIVE_RUN
        if len(self._callers) >= limits.MAX_AGENTS or (is_new_run and len(self.runs) >= limits.MAX_RUNS):
            raise errors.ResourceExhaustedError(
                f"This coordinator is at its limit of {limits.MAX_AGENTS:,} agents or {limits.MAX_RUNS:,} runs. "
                "Remove old runs with `eagerly runs rm`, or set --run-ttl."
            )
        # A predecessor that has left must not count as replaced, which would fail a strict run.
        record = self.runs[hello.run].registry.records.get(hello.task) if hello.run in self.runs else None
        if record and record.agent in self._leaving:
            self._complete_departure(self._leaving[record.agent])
        run = self.runs.get(hello.run) or Run(hello.run, self._effects, self._clock)
        if predecessor := run.vet(hello):
            self._dismiss(predecessor, errors.AbortedError("replaced by a new incarnation"), replaced=True)
        self.runs[run.name] = run
        self._clock.cancel(run.expiry)
        run.idle_since = None
        caller = self._callers[hello.agent] = run.admit(hello)
        return caller

    def _unknown_agent(self, hello: pb.Hello) -> errors.EagerlyError:
        record = self.runs[hello.run].registry.records.get(hello.task) if hello.run in self.runs else None
        if record is None:
            why = "it was away too long, its run was removed, or the coordinator restarted without its state"
        elif record.agent != hello.agent:
            why = "replaced by a new incarnation"
        else:
            why = "it left" if record.member.state == pb.Member.LEFT else record.member.error
        return _evicted(hello.task, why)

    def _await_return(self, caller: RemoteAgent, grace_s: float) -> None:
        death = errors.UnavailableError(
            f"its connection closed or went silent, and it was not back within {grace_s:g} s"
        )
        self._clock.cancel(caller.expiry)
        if caller.unstored_leave is None:
            caller.expiry = self._clock.after(grace_s, lambda: self._dismiss(caller, death))

    def _hang_up(self, caller: RemoteAgent, error: errors.EagerlyError) -> None:
        caller.send(pb.Reply(error=encode_error(error)))
        caller.stream = None
        caller.withdraw_waits()
        self._clock.cancel(caller.expiry)

    def _dismiss(self, caller: RemoteAgent, death: errors.EagerlyError | None, replaced: bool = False) -> None:
        self._hang_up(caller, _evicted(caller.task, str(death or "it left")))
        del self._callers[caller.id]
        self._leaving.pop(caller.id, None)
        run = self.runs[caller.run]
        run.remove(caller, death, replaced)
        self._tend_if_idle(run)

    def _tend_if_idle(self, run: Run) -> None:
        if run.callers:
            return
        run.idle_since = self._clock.now
        if run.is_blank:
            self._drop(run)
        elif self._run_ttl_s is not None:
            run.expiry = self._clock.after(self._run_ttl_s, lambda: self._drop(run))

    def _drop(self, run: Run) -> None:
        for caller in run.callers.values():
            self._hang_up(caller, _evicted(caller.task, f"the run {run.name!r} was removed"))
            del self._callers[caller.id]
            self._leaving.pop(caller.id, None)
        self._clock.cancel(run.expiry)
        del self.runs[run.name]
        self._effects.drop_run(run.name, run.is_blank)
        if not run.is_blank:
            self._effects.news.append((run.name, "it was removed"))

    def _leave(self, call: Call, _: Any) -> None:
        call.answer(pb.Reply())
        call.caller.unstored_leave = pb.Request(number=call.number, leave=pb.Nothing())
        self._complete_departure(call.caller)

    def _complete_departure(self, caller: RemoteAgent) -> None:
        run, report, leave = self.runs[caller.run], caller.unstored_report, caller.unstored_leave
        assert leave is not None
        # An agent that closes after an exception sends these two requests together. It has failed, and not just left.
        if report is not None and report.number == leave.number - 1 and caller.task in run.registry.alive:
            self._effects.farewells.append((caller.id, report))
            run.fail_member(caller, report.report_error)
        self._effects.farewells.append((caller.id, leave))
        self._dismiss(caller, None)

    def _forget(self, call: Call, prefix: str) -> None:
        run = self.runs[call.caller.run]
        checked_name(prefix, "prefix")
        for caller in [it for it in run.callers.values() if it.id.startswith(prefix) and it is not call.caller]:
            self._dismiss(caller, None)
        run.registry.forget_departed(prefix)
        call.answer(pb.Reply(), remember=True)

    def _status(self, call: Call, _: Any) -> None:
        call.answer(pb.Reply(status=status.describe(self.runs[call.caller.run], self._clock.now)))

    def _list_runs(self, call: Call, _: Any) -> None:
        runs = [run for _, run in sorted(self.runs.items()) if not run.is_blank]
        call.answer(pb.Reply(runs=[status.summarise(run, self._clock.now) for run in runs]))

    def _remove_run(self, call: Call, command: pb.RemoveRun) -> None:
        run = self.runs.get(command.name)
        if run is None or run.is_blank:
            listed = [name for name, each in self.runs.items() if not each.is_blank]
            raise errors.NotFoundError(f"There is no run {command.name!r}.{errors.suggest(command.name, listed)}")
        others = len(run.callers.keys() - {call.caller.id})
        if others and not command.force:
            raise errors.FailedPreconditionError(
                f"The run {run.name!r} is in use by {others} agent(s). Stop them, or pass --force to evict them."
            )
        call.answer(pb.Reply(), remember=True)
        self._drop(run)


def _superseded() -> errors.EagerlyError:
    return errors.UnavailableError("a later connection of this agent has taken this one's place")


def _evicted(task: str, why: str) -> errors.EagerlyError:
    return errors.AbortedError(f"The coordinator no longer knows {task or 'this agent'}: {why}. Create a new Agent.")
