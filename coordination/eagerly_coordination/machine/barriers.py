"""The barriers of a run, which is one namespace of keys, locks, members and barriers.

A barrier's name can be used repeatedly, and each use is a *round*. Every participant's nth call belongs to the nth
round. When a round fails, a participant that had not arrived has therefore *missed* that round, and its next call
returns the failure at once. Otherwise that participant would stay one round behind the others.

The first arrival's timeout is the deadline of the whole round. A later arrival with a shorter timeout fails alone. Open
rounds are not stored: after the coordinator restarts, its clients, the *agents*, send their arrivals again. Only the
outcome of each barrier's latest round and the counts of missed rounds are stored.

A reply that is sent with `remember=True` is stored, so that a resent request gets it again and joins no later round.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine import absences
from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.clock import Clock, Timer
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.history import History
from eagerly_coordination.machine.registry import Registry
from eagerly_core import errors
from eagerly_core.cluster.names import canonical_task, fold_tasks, is_evaluator
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2
from eagerly_protos.errors_pb2 import Error


@dataclass
class Round:
    """One use of a barrier that has not yet passed or failed.

    Attributes:
        name: The barrier's name.
        participants: The tasks that must arrive.
        is_default: Whether the first caller listed no tasks, so that tasks which join the run also become participants.
        opened: When the round was created.
        timer: Fails the round when the first arrival's timeout passes.
        is_reopened: Whether a resent arrival opened the round. The original first arrival is then unknown, so the round
            has no timer, and fails when the last resent arrival times out.
        arrivals: The waiting calls, keyed by task.
        timed_out: The tasks whose own calls timed out. They already have an error, so they do not miss the round.
    """

    name: str
    participants: set[str]
    is_default: bool
    opened: float
    timer: Timer | None = None
    is_reopened: bool = False
    arrivals: dict[str, list[Call]] = field(default_factory=dict)
    timed_out: set[str] = field(default_factory=set)

    @property
    def absent(self) -> set[str]:
        """The participants that are not waiting at the barrier."""
        return self.participants - self.arrivals.keys()


class Barriers:
    """The open rounds, latest outcomes and missed rounds of one run's barriers."""

    def __init__(self, run: str, effects: EffectCollector, clock: Clock, registry: Registry, history: History) -> None:
        self._run = run
        self._effects = effects
        self._clock = clock
        self._registry = registry
        self._history = history
        self.open: dict[str, Round] = {}
        self._finished: OrderedDict[str, state_pb2.Barrier] = OrderedDict()
        self._missed: dict[str, dict[str, int]] = {}  # The number of missed rounds, keyed by barrier and then by task.
        self._missed_size = 0  # The number of pairs of a barrier and a task in `_missed`.

    def restore(self, finished: Mapping[str, bytes], missed: Mapping[str, bytes]) -> None:
        """Load the stored outcomes and the stored counts of missed rounds."""
        records = {name: state_pb2.Barrier.FromString(data) for name, data in finished.items()}
        self._finished.update(sorted(records.items(), key=lambda item: item[1].order))
        for task_and_name, data in missed.items():
            task, _, name = task_and_name.partition(" ")
            self._missed.setdefault(name, {})[task] = state_pb2.MissedRounds.FromString(data).count
        self._missed_size = len(missed)

    def arrive(self, call: Call, command: pb.Arrival) -> None:
        """Handle a `barrier` request: join or open the current round, or report a round that the task missed."""
        call.agent.require_member("wait at a barrier")
        call.check_wait_limit()
        name, task = checked_name(command.name, "barrier's name"), call.agent.task
        named = set(command.tasks[:])
        if not named and not self._registry.takes_part_by_default(task):
            raise errors.InvalidArgumentError(
                f"{task} cannot wait at the barrier {name!r}, because a default barrier leaves out evaluators. "
                "Have every participant list it in `tasks`."
            )
        current = self.open.get(name)
        if current is None:
            current = self._new_round(name, named)
        # A call that lists no tasks always matches a default round. Any other call must mean the round's participants.
        elif (named or not current.is_default) and (
            named or self._registry.default_participants()
        ) != current.participants:
            raise errors.InvalidArgumentError(
                f"The barrier {name!r} is waiting for {fold_tasks(current.participants)}, but {task} calls it with "
                f"{fold_tasks(named) or 'all tasks'}. Every participant must give the same tasks."
            )
        if task not in current.participants:
            raise errors.InvalidArgumentError(
                f"{task} cannot wait at the barrier {name!r}, whose tasks are {fold_tasks(current.participants)}. "
                "Add it to `tasks`."
            )
        if task in self._missed.get(name, ()):
            self._report_missed_round(call, current)
        else:
            self._join(call, current)

    def cancel(self, call: Call, command: pb.Key) -> None:
        """Handle a `cancel_barrier` request: fail the open round, or the first round of an unused barrier."""
        name = checked_name(command.name, "barrier's name")
        current = self.open.get(name)
        if current is None and name in self._finished:
            outcome = "passed" if self._finished[name].passed else "failed"
            raise errors.FailedPreconditionError(f"Cannot cancel the barrier {name!r}: it has already {outcome}.")
        current = current or self._new_round(name, named=set())
        unregistered = current.absent - self._registry.records.keys()
        self._fail(current, errors.CancelledError, f"was cancelled by {call.agent.label}", also_missed_by=unregistered)
        call.answer(pb.Reply(), remember=True)

    def on_joined(self, tasks: Collection[str]) -> None:
        """Add tasks that have just registered or been declared to every open round with default participants."""
        for current in self.open.values():
            if current.is_default:
                current.participants.update(filter(self._registry.takes_part_by_default, tasks))

    def on_departed(self, task: str) -> None:
        """Fail every open round in which this task, which has left, died or failed, is a participant."""
        for current in [open_round for open_round in self.open.values() if task in open_round.participants]:
            self._fail(current, errors.InternalError, "cannot complete")

    def forget_missed_rounds(self, task: str) -> None:
        """Clear the task's missed rounds, so that after a restart it is in the same round as the others."""
        for name in [name for name, tasks in self._missed.items() if task in tasks]:
            self._set_missed(name, task, count=0)

    def _new_round(self, name: str, named: set[str]) -> Round:
        """Validate the listed participants and return a round for them. An empty set means the default ones."""
        undeclared, is_exclusive = named - self._registry.expected, self._registry.is_exclusive
        if unknown := {
            task for task in undeclared if task != canonical_task(task) or (is_exclusive and not is_evaluator(task))
        }:
            raise errors.InvalidArgumentError(
                f"The barrier {name!r} names {fold_tasks(unknown)}, but the tasks of the run {self._run!r} are "
                f"{fold_tasks(self._registry.default_participants())}."
            )
        return Round(name, named or set(self._registry.default_participants()), not named, self._clock.now)

    def _join(self, call: Call, current: Round) -> None:
        task, is_first = call.agent.task, current.name not in self.open
        if current.timer is not None and call.timeout is not None:
            round_deadline, _ = current.timer
            needs_timer = call.started + call.timeout < round_deadline  # Otherwise the round ends first.
        else:
            needs_timer = not is_first or call.is_resent  # The first arrival's timeout becomes the round's timer below.
        call.hold(
            f"waiting at the barrier {current.name!r}",
            on_withdraw=lambda: self._withdraw(call, current),
            on_timeout=(lambda: self._time_out_call(call, current)) if needs_timer else None,
        )
        self.open[current.name] = current
        current.arrivals.setdefault(task, []).append(call)
        current.timed_out.discard(task)
        if len(current.arrivals) == len(current.participants):
            self._finish(current, error=None)
        elif is_first and self._has_departed_participant(current):
            self._fail(current, errors.InternalError, "cannot complete")
        elif is_first and call.is_resent:
            current.is_reopened = True
        elif is_first and call.timeout is not None:
            current.timer = self._clock.after(
                call.timeout, lambda: self._fail(current, errors.DeadlineExceededError, "timed out")
            )

    def _has_departed_participant(self, current: Round) -> bool:
        return not current.participants.isdisjoint(self._registry.departed.keys())

    def _withdraw(self, call: Call, current: Round) -> None:
        """Remove one arrival from an open round, and discard the round if no arrival remains."""
        if self.open.get(current.name) is not current:
            return
        calls = current.arrivals[call.agent.task]
        calls.remove(call)
        if not calls:
            del current.arrivals[call.agent.task]
        if not current.arrivals:
            self._close(current)

    def _time_out_call(self, call: Call, current: Round) -> None:
        """Fail a call whose own timeout has passed. The last resent call of a reopened round fails the round too."""
        others = (other for calls in current.arrivals.values() for other in calls if other is not call)
        if current.is_reopened and call.is_resent and not any(other.is_resent for other in others):
            self._fail(current, errors.DeadlineExceededError, "timed out")
            return
        current.timed_out.add(call.agent.task)
        # The reply is remembered, because a resent arrival would open a new round and fail it for the other tasks.
        error = self._error(current, errors.DeadlineExceededError, "timed out", current.absent)
        call.answer(pb.Reply(error=error), remember=True)

    def _report_missed_round(self, call: Call, current: Round) -> None:
        """Answer the call with the barrier's latest failure, and count one missed round as reported."""
        name, task = current.name, call.agent.task
        self._set_missed(name, task, self._missed[name][task] - 1)
        error = self._finished[name].last_failure
        # If participants have departed since the timeout, their departure is the more useful error for a late task.
        if error.code == errors.DeadlineExceededError.code.value[0] and self._has_departed_participant(current):
            departed = current.participants & self._registry.departed.keys()
            error = self._error(current, errors.InternalError, "cannot complete", departed)
        call.answer(pb.Reply(error=error), remember=True)

    def _fail(
        self, current: Round, error_class: type[errors.EagerlyError], outcome: str, also_missed_by: Iterable[str] = ()
    ) -> None:
        """Fail the round, and record that its absent live participants and `also_missed_by` have missed it."""
        absent = current.absent
        for task in sorted((absent & self._registry.alive).union(also_missed_by) - current.timed_out):
            self._set_missed(current.name, task, self._missed.get(current.name, {}).get(task, 0) + 1)
        self._finish(current, error := self._error(current, error_class, outcome, absent))
        self._effects.log_entries.append((self._run, error.message))
        is_cancelled = error_class is errors.CancelledError
        kind = pb.HistoryEntry.BARRIER_CANCELLED if is_cancelled else pb.HistoryEntry.BARRIER_FAILED
        self._history.record(kind, error.message)

    def _error(self, current: Round, error_class: type[errors.EagerlyError], outcome: str, absent: set[str]) -> Error:
        missing = self._registry.explain(absent, len(current.participants))
        return absences.error(error_class, f"The barrier {current.name!r} {outcome}", missing)

    def _finish(self, current: Round, error: Error | None) -> None:
        """Answer every arrival and store the round's outcome. An `error` of None means that the barrier passed."""
        self._close(current)
        failure = error
        for calls in current.arrivals.values():
            for call in calls:
                call.answer(pb.Reply(error=failure), remember=True)
        order = next(reversed(self._finished.values())).order + 1 if self._finished else 1
        earlier = self._finished.pop(current.name, None)
        # A task that missed an earlier round must still get that round's error, although this round has passed.
        if failure is None and earlier and current.name in self._missed:
            failure = earlier.last_failure
        record = state_pb2.Barrier(order=order, passed=error is None, last_failure=failure)
        self._finished[current.name] = record
        self._effects.store(self._run, RecordKind.BARRIER, current.name, record)
        while len(self._finished) > limits.KEPT_FINISHED_BARRIERS or self._missed_size > limits.KEPT_MISSED_ROUNDS:
            self._forget_oldest()

    def _close(self, current: Round) -> None:
        self.open.pop(current.name, None)
        self._clock.cancel(current.timer)

    def _forget_oldest(self) -> None:
        name, _ = self._finished.popitem(last=False)
        self._effects.store(self._run, RecordKind.BARRIER, name, record=None)
        for task in list(self._missed.get(name, ())):
            self._set_missed(name, task, count=0)

    def _set_missed(self, name: str, task: str, count: int) -> None:
        """Set and store the number of failed rounds that have not yet been reported to the task."""
        tasks = self._missed.setdefault(name, {})
        self._missed_size += bool(count) - (task in tasks)
        if count:
            tasks[task] = count
        else:
            del tasks[task]
        if not tasks:
            del self._missed[name]
        record = state_pb2.MissedRounds(count=count) if count else None
        self._effects.store(self._run, RecordKind.MISSED, f"{task} {name}", record)
