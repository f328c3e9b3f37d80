"""Which runs and agents exist: loading them, admitting and evicting agents, and removing runs.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *stream*
is one connection of an agent. An agent exists from its first hello until it leaves, is replaced, or stays disconnected
for longer than its *grace period*. A run exists while it has agents or state, unless it is removed or expires.
"""

from collections import defaultdict
from collections.abc import Iterable

from eagerly_coordination import ADMINISTRATIVE_RUN, limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine.calls import RemoteAgent
from eagerly_coordination.machine.clock import RECOVERY_GRACE_S, Clock
from eagerly_coordination.machine.effects import NO_RUN, EffectCollector, Record, RecordKind
from eagerly_coordination.machine.restoring import floor_after_restore
from eagerly_coordination.machine.run import Run
from eagerly_core import errors
from eagerly_core.cluster.names import canonical_task
from eagerly_core.error_wire import encode_error
from eagerly_core.text import timestamp
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2

_RESTORED = "the coordinator was restored from a backup"


class Lifecycle:
    """The runs and agents of one coordinator, starting with those in the stored records.

    Attributes:
        runs: The runs, keyed by name.
        agents: The agents of all runs, keyed by id.
        leaving: The agents that have an `unstored_leave` from an earlier machine, keyed by id.
        backup: The record that marks the state as a backup, until `restore_backup` is called. Otherwise None.
    """

    def __init__(
        self, records: Iterable[Record], effects: EffectCollector, clock: Clock, run_ttl_s: float | None
    ) -> None:
        self._effects = effects
        self._clock = clock
        self._run_ttl_s = run_ttl_s
        self._floor = state_pb2.Floor()
        self.runs: dict[str, Run] = {}
        self.agents: dict[str, RemoteAgent] = {}
        self.leaving: dict[str, RemoteAgent] = {}
        self.backup: state_pb2.Backup | None = None
        self._restore(records)

    def new_run(self, name: str) -> Run:
        """Return an empty run, which is not yet in `runs`."""
        return Run(name, self._effects, self._clock, self._floor.number)

    def restore_backup(self) -> None:
        """Raise the floor as `restoring.py` describes, and evict every agent, since each may have seen a later state.

        Raises:
            FailedPreconditionError: The clock is behind the backup.
        """
        assert self.backup is not None
        highest_number = max([self._floor.number, *(run.journal.revision for run in self.runs.values())])
        self._floor.number = floor_after_restore(self._clock.now, self.backup.taken, highest_number)
        description = f"{_RESTORED} that was taken at {timestamp(self.backup.taken)}"
        for run in list(self.runs.values()):
            if run.is_empty:
                self.drop_run(run)
                continue
            run.journal.raise_floor(self._floor.number)
            run.history.record(pb.HistoryEntry.RESTORED, description)
            self._effects.log_entries.append((run.name, description))
            for agent in list(run.agents.values()):
                self.remove_agent(agent, errors.AbortedError(_RESTORED))
        self.backup = None
        self._effects.store(NO_RUN, RecordKind.BACKUP, name="", record=None)
        self._effects.store(NO_RUN, RecordKind.FLOOR, name="", record=self._floor)

    def admit(self, hello: pb.Hello) -> RemoteAgent:
        """Validate the hello of an unknown agent and add it to its run, evicting any earlier agent of its task."""
        if hello.welcomed:
            raise self._unknown_agent(hello)
        checked_name(hello.agent, "agent's id")
        checked_name(hello.run, "run's name")
        checked_name(f"{hello.task} {hello.address} {hello.version} {hello.host}", "agent's description")
        if hello.task and hello.task != canonical_task(hello.task):
            raise errors.InvalidArgumentError(f"Spell the task {hello.task!r} as {canonical_task(hello.task)!r}.")
        is_new_run = hello.run not in self.runs and hello.run != ADMINISTRATIVE_RUN
        if len(self.agents) >= limits.MAX_AGENTS or (is_new_run and len(self.runs) >= limits.MAX_RUNS):
            raise errors.ResourceExhaustedError(
                f"This coordinator is at its limit of {limits.MAX_AGENTS:,} agents or {limits.MAX_RUNS:,} runs. "
                "Remove old runs with `eagerly runs rm`, or set --run-ttl."
            )
        # A predecessor that has left must not count as replaced, which would fail a strict run.
        record = self.runs[hello.run].registry.records.get(hello.task) if hello.run in self.runs else None
        if record and record.agent in self.leaving:
            self.complete_departure(self.leaving[record.agent])
        run = self.runs.get(hello.run) or self.new_run(hello.run)
        if predecessor := run.check_admission(hello):
            self.remove_agent(predecessor, errors.AbortedError("replaced by a new incarnation"), replaced=True)
        self.runs[run.name] = run
        self._clock.cancel(run.expiry)
        run.idle_since = None
        agent = self.agents[hello.agent] = run.admit(hello)
        return agent

    def start_grace_period(self, agent: RemoteAgent, grace_s: float) -> None:
        """Schedule the eviction of a disconnected agent, unless it has already asked to leave."""
        death = errors.UnavailableError(
            f"its connection closed or went silent, and it was not back within {grace_s:g} s"
        )
        self._clock.cancel(agent.expiry)
        if agent.unstored_leave is None:
            agent.expiry = self._clock.after(grace_s, lambda: self.remove_agent(agent, death))

    def close_stream(self, agent: RemoteAgent, error: errors.EagerlyError) -> None:
        """End the agent's current stream with an error, withdraw its waits and cancel its eviction."""
        agent.send(pb.Reply(error=encode_error(error)))
        agent.stream = None
        agent.withdraw_waits()
        self._clock.cancel(agent.expiry)

    def remove_agent(self, agent: RemoteAgent, death: errors.EagerlyError | None, replaced: bool = False) -> None:
        """Remove an agent for good. `death` is the cause, or None if the agent left normally."""
        self.close_stream(agent, evicted_error(agent.task, str(death or "it left")))
        del self.agents[agent.id]
        self.leaving.pop(agent.id, None)
        run = self.runs[agent.run]
        run.remove(agent, death, replaced)
        self._expire_if_idle(run)

    def complete_departure(self, agent: RemoteAgent) -> None:
        """Remove an agent that has an `unstored_leave`, after recording any error that it reported as it closed."""
        run, report, leave = self.runs[agent.run], agent.unstored_report, agent.unstored_leave
        assert leave is not None
        # An agent that closes after an exception sends `report_error` directly before `leave`, and counts as failed.
        if report is not None and report.number == leave.number - 1 and agent.task in run.registry.alive:
            self._effects.final_requests.append((agent.id, report))
            run.fail_member(agent, report.report_error)
        self._effects.final_requests.append((agent.id, leave))
        self.remove_agent(agent, death=None)

    def drop_run(self, run: Run) -> None:
        """Evict the run's agents, and delete the run and its records."""
        for agent in run.agents.values():
            self.close_stream(agent, evicted_error(agent.task, f"the run {run.name!r} was removed"))
            del self.agents[agent.id]
            self.leaving.pop(agent.id, None)
        self._clock.cancel(run.expiry)
        run.keys.cancel_timers()
        run.queues.cancel_timers()
        del self.runs[run.name]
        self._effects.drop_run(run.name, run.is_empty)
        if not run.is_empty:
            self._effects.log_entries.append((run.name, "it was removed"))

    def _restore(self, records: Iterable[Record]) -> None:
        by_run = defaultdict[str, dict[str, dict[str, bytes]]](lambda: defaultdict(dict))
        for run_name, kind, name, data in records:
            by_run[run_name][kind][name] = data
        # Each of the records that belong to no run is the only one of its kind, and has an empty name.
        for kind, data_by_name in by_run.pop(NO_RUN, {}).items():
            if kind == RecordKind.FLOOR:
                self._floor.ParseFromString(data_by_name[""])
            elif kind == RecordKind.BACKUP:
                self.backup = state_pb2.Backup.FromString(data_by_name[""])
        for run_name, run_records in by_run.items():
            run = self.runs[run_name] = self.new_run(run_name)
            run.restore(run_records)
            self.agents |= run.agents
            self._expire_if_idle(run)
        for agent in self.agents.values():
            self.start_grace_period(agent, RECOVERY_GRACE_S)

    def _unknown_agent(self, hello: pb.Hello) -> errors.EagerlyError:
        """Return the error for an agent that was connected before, but of which the machine has no record."""
        record = self.runs[hello.run].registry.records.get(hello.task) if hello.run in self.runs else None
        if record is None:
            state_loss = _RESTORED if self._floor.number else "the coordinator restarted without its state"
            reason = f"it was away too long, its run was removed, or {state_loss}"
        elif record.member.incarnation <= self._floor.number:  # The task has not registered since the restore.
            reason = _RESTORED
        elif record.agent != hello.agent:
            reason = "replaced by a new incarnation"
        else:
            reason = "it left" if record.member.state == pb.Member.LEFT else record.member.error
        return evicted_error(hello.task, reason)

    def _expire_if_idle(self, run: Run) -> None:
        """If the run has no agents, drop it now if it is empty, and otherwise when its time to live has passed."""
        if run.agents:
            return
        run.idle_since = self._clock.now
        if run.is_empty:
            self.drop_run(run)
        elif self._run_ttl_s is not None:
            run.expiry = self._clock.after(self._run_ttl_s, lambda: self.drop_run(run))


def evicted_error(task: str, reason: str) -> errors.EagerlyError:
    """Return the error with which every call of an evicted agent fails."""
    return errors.AbortedError(f"The coordinator no longer knows {task or 'this agent'}: {reason}. Create a new Agent.")
