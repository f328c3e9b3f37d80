"""Preemption notices, and the members' agreement on the step at which they all stop.

A *run* is one namespace of the coordinator, and a *member* is a client that has registered in it as a task.
`agent/preemption.py` is the member's side.

1. A member *enrols* at its first `should_stop`, and leaves an `await_notice` request open. It then passes steps without
   any request. An agreement never waits for a member that has not enrolled.
2. A *notice* applies to every live member that has `should_stop` and no earlier notice. It answers their open requests.
3. Each enrolled member reports the last step that it passed, and passes no other until it has the decision. A member
   that enrols now reports the step before its first one.
4. Once every enrolled member has reported or departed, the *stop step* is the highest reported step plus one. So no
   live member has passed it. If no member has enrolled, the notice waits for the first one.

Enrolments, notices and stop steps are stored. Reports are not, because a member resends its report until it has the
decision.

A job may restart under the same run name while some of its old members still count as alive, and the old notice must
not stop the new job. So a task that joins later gets the notice only while the notice is *open* and one of its members
is connected. A notice closes when an enrolled member departs, when one of its tasks registers again, or when there is a
newer notice. It is deleted when its last member departs.

No member is connected just after the coordinator has restarted either. So a report for an open and undecided notice,
which shows that the old job is still running, extends the notice to the tasks that joined in the meantime.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine.calls import Call, RemoteAgent, WaitQueues
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.history import History
from eagerly_coordination.machine.registry import Registry
from eagerly_core import errors
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.error_wire import decode_missing
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import HistoryEntry, Nothing, Reply, RunStatus


@dataclass(slots=True)
class _Agreement:
    """One notice, and the progress of the agreement that it began.

    Attributes:
        number: Identifies the notice among those of its run. A newer notice has a higher number.
        notice: The stored record.
        alive: The live members to which the notice applies.
        departed: The tasks to which the notice applied, and which have not registered again.
        unreported: The enrolled members whose reports the decision waits for.
        highest_step: The highest step that has been reported, or None before the first report.
        may_omit_members: Whether a task may have joined while none of the notice's members was connected.
    """

    number: int
    notice: state_pb2.Notice
    alive: set[str] = field(default_factory=set)
    departed: set[str] = field(default_factory=set)
    unreported: set[str] = field(default_factory=set)
    highest_step: int | None = None
    may_omit_members: bool = False

    @property
    def is_decided(self) -> bool:
        return self.notice.HasField("stop_step")


class Preemptions:
    """The notices of one run. Each has a live member of its own, so the limit on agents also bounds their number."""

    def __init__(
        self,
        run: str,
        effects: EffectCollector,
        clock: Clock,
        registry: Registry,
        history: History,
        agents: Mapping[str, RemoteAgent],
    ) -> None:
        self._run = run
        self._effects = effects
        self._clock = clock
        self._registry = registry
        self._history = history
        self._agents = agents
        self._agreements: dict[int, _Agreement] = {}  # Keyed by number, with the oldest first.
        self._agreement_by_task: dict[str, _Agreement] = {}  # Keyed by the tasks in `alive` and `departed`.
        self._enrolled: set[str] = set()
        self._awaiting_notice = WaitQueues()  # Keyed by task.
        self._awaiting_decision = WaitQueues()  # Keyed by task.

    def restore(self, notices: Mapping[str, bytes], participants: Mapping[str, bytes]) -> None:
        """Load the stored notices, keyed by number, and participants, keyed by task. The registry must be loaded."""
        for number in sorted(map(int, notices)):
            notice = state_pb2.Notice.FromString(notices[str(number)])
            self._agreements[number] = _Agreement(number, notice, may_omit_members=True)
        for task, data in participants.items():
            record = state_pb2.Participant.FromString(data)
            if record.is_enrolled:
                self._enrolled.add(task)
            if record.notice:
                self._include(self._agreements[record.notice], task)

    def preempt(self, call: Call, task: str) -> None:
        """Handle a notice for `task`, or for the run if `task` is empty."""
        if task and checked_name(task, "task's name") not in self._registry.alive:
            raise errors.NotFoundError(
                f"{task} is not a live member of the run {self._run!r}.{errors.suggest(task, self._registry.alive)}"
            )
        # A member that is stopping may get a second notice, which must not reach the tasks that have restarted since.
        is_stopping = task in self._enrolled and task in self._agreement_by_task
        tasks = [] if is_stopping else self._members_without_notice()
        if tasks:
            self._begin(task, tasks)
        elif not self._agreements:
            raise errors.FailedPreconditionError(
                f"The run {self._run!r} has no live member that can call should_stop. Check the run's name."
            )
        call.answer(Reply(), remember=True)

    def await_notice(self, call: Call, _: Nothing) -> None:
        """Answer once the member must report its step: when a notice applies to it, or it or its run has failed."""
        call.agent.require_member("call should_stop")
        task = call.agent.task
        if (
            task in self._agreement_by_task
            or task not in self._registry.alive
            or self._registry.settings.HasField("error")
        ):
            call.answer(Reply())
        else:
            self._awaiting_notice.hold(task, call, activity="", on_timeout=None)

    def report_step(self, call: Call, step: int) -> None:
        """Enrol the member. If a notice applies to it, count its report, and answer once there is a stop step."""
        call.agent.require_member("call should_stop")
        if not -1 <= step <= limits.MAX_STEP:
            raise errors.InvalidArgumentError(f"The step {step} is not between 0 and {limits.MAX_STEP}.")
        call.check_wait_limit()
        task = call.agent.task
        if task not in self._enrolled:
            self._enrolled.add(task)
            self._store_participant(task)
        if (agreement := self._agreement_by_task.get(task)) is None:
            call.answer(Reply())
        elif agreement.is_decided:
            call.answer(Reply(stop_step=agreement.notice.stop_step))
        else:
            activity = "waiting in should_stop for the other members' steps"
            self._awaiting_decision.hold(task, call, activity, lambda: call.fail(self._timeout_error(agreement)))
            if agreement.may_omit_members and not agreement.notice.is_closed:
                agreement.may_omit_members = False
                self._notify(agreement, self._members_without_notice())
            agreement.unreported.discard(task)
            agreement.highest_step = step if agreement.highest_step is None else max(step, agreement.highest_step)
            self._decide_if_complete(agreement)

    def on_joined(self, agent: RemoteAgent) -> None:
        """Apply the open notice, if there is one, to a member that joins late and is not part of a restarted job."""
        if not self._agreements:
            return
        if earlier := self._agreement_by_task.pop(agent.task, None):
            earlier.departed.remove(agent.task)
            self._close(earlier)
        latest = next(reversed(self._agreements.values()))
        if agent.can_stop and not latest.notice.is_closed:
            if any(self._agent(task).stream for task in latest.alive):
                self._include(latest, agent.task)
            else:
                latest.may_omit_members = True
        if earlier or agent.task in self._agreement_by_task:
            self._store_participant(agent.task)

    def on_departed(self, task: str) -> None:
        """Stop waiting for a member that has left, died, failed or been replaced."""
        self.request_report(task)  # A failed member is still connected.
        if task in self._enrolled:
            self._enrolled.remove(task)
            self._store_participant(task)
            if task in self._agreement_by_task:
                self._close(self._agreement_by_task[task])
        if (agreement := self._agreement_by_task.get(task)) is None:
            return
        agreement.alive.remove(task)
        agreement.departed.add(task)
        agreement.unreported.discard(task)
        if agreement.alive:
            self._decide_if_complete(agreement)
        else:
            self._delete(agreement)

    def request_report(self, task: str) -> None:
        """Make a member report its step. If it or its run has failed, its `should_stop` then raises that error."""
        for call in self._awaiting_notice.calls(task):
            call.answer(Reply())

    def describe(self, copies: int) -> Iterator[RunStatus.Preemption]:
        """Yield the status of each notice, with the newest first. `copies` is as in `Registry.explain`."""
        for agreement in reversed(self._agreements.values()):
            yield RunStatus.Preemption(
                task=agreement.notice.task,
                since=agreement.notice.since,
                stop_step=agreement.notice.stop_step if agreement.is_decided else None,
                missing=self._registry.explain(agreement.unreported, copies),
            )

    def _begin(self, source: str, tasks: list[str]) -> None:
        """Create a notice that `source` received, and tell the members to which it applies."""
        if latest := next(reversed(self._agreements.values()), None):
            self._close(latest)
        number = latest.number + 1 if latest else 1
        agreement = self._agreements[number] = _Agreement(number, state_pb2.Notice(task=source, since=self._clock.now))
        self._store_notice(agreement)
        self._record(f"{source or 'the run'} got a preemption notice")
        self._notify(agreement, tasks)

    def _members_without_notice(self) -> list[str]:
        """Return the live members that have `should_stop` and no notice."""
        return sorted(
            task for task in self._registry.alive - self._agreement_by_task.keys() if self._agent(task).can_stop
        )

    def _notify(self, agreement: _Agreement, tasks: list[str]) -> None:
        """Apply a notice to these live members, and ask them for their steps."""
        for task in tasks:
            self._include(agreement, task)
            self._store_participant(task)
            self.request_report(task)

    def _include(self, agreement: _Agreement, task: str) -> None:
        self._agreement_by_task[task] = agreement
        if task in self._registry.alive:
            agreement.alive.add(task)
        else:
            agreement.departed.add(task)
        if task in self._enrolled and not agreement.is_decided:
            agreement.unreported.add(task)

    def _decide_if_complete(self, agreement: _Agreement) -> None:
        if agreement.is_decided or agreement.unreported or agreement.highest_step is None:
            return
        stop_step = agreement.notice.stop_step = agreement.highest_step + 1
        self._store_notice(agreement)
        self._record(f"the members agreed to stop at step {stop_step}")
        for task in sorted(agreement.alive):
            for call in self._awaiting_decision.calls(task):
                call.answer(Reply(stop_step=stop_step))

    def _close(self, agreement: _Agreement) -> None:
        if not agreement.notice.is_closed:
            agreement.notice.is_closed = True
            self._store_notice(agreement)

    def _delete(self, agreement: _Agreement) -> None:
        del self._agreements[agreement.number]
        self._effects.store(self._run, RecordKind.NOTICE, str(agreement.number), record=None)
        for task in sorted(agreement.departed):
            del self._agreement_by_task[task]
            self._store_participant(task)

    def _timeout_error(self, agreement: _Agreement) -> errors.EagerlyError:
        return errors.DeadlineExceededError(
            f"should_stop timed out after a preemption notice, because {fold_tasks(agreement.unreported)} did not "
            "report a step. A process cannot report while it is stopped, is disconnected or holds the GIL.",
            missing=decode_missing(self._registry.explain(agreement.unreported, copies=len(agreement.alive))),
        )

    def _agent(self, task: str) -> RemoteAgent:
        """Return the agent of a live member."""
        return self._agents[self._registry.records[task].agent]

    def _record(self, text: str) -> None:
        self._effects.log_entries.append((self._run, text))
        self._history.record(HistoryEntry.PREEMPTION, text)

    def _store_notice(self, agreement: _Agreement) -> None:
        self._effects.store(self._run, RecordKind.NOTICE, str(agreement.number), agreement.notice)

    def _store_participant(self, task: str) -> None:
        """Store whether the task is enrolled and which notice applies to it, or delete the record if it is empty."""
        agreement = self._agreement_by_task.get(task)
        record = state_pb2.Participant(is_enrolled=task in self._enrolled, notice=agreement.number if agreement else 0)
        self._effects.store(self._run, RecordKind.PARTICIPANT, task, record if record.ByteSize() else None)
