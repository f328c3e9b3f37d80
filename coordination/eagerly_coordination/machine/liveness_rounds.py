"""The two requests that wait on a run's membership: `wait_for_all` and `alive_tasks`.

A *run* is one namespace of keys, locks, members and barriers. A *member* is a client, or *agent*, that has registered
as a task. The *expected* tasks are those of the jobs that agents have declared. An *evaluator* is a task of
TensorFlow's `evaluator` job, for which the other tasks do not wait by default.

`wait_for_all` completes when every expected task has registered. An `alive_tasks` round completes when every live task
has called it, and all of those tasks then get the same list. Successful replies are stored (`remember=True`), so a
request that is resent after a reconnect gets the same answer and does not wait again.
"""

from eagerly_coordination.machine import absences
from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.registry import Registry
from eagerly_core import errors
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos.errors_pb2 import Error


class LivenessRounds:
    """The `wait_for_all` and `alive_tasks` calls that are waiting in one run."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.waiting_for_all: dict[Call, None] = {}  # An ordered set.
        self.alive_tasks_rounds: dict[frozenset[str], dict[str, list[Call]]] = {}
        """The waiting calls of each open round.

        The outer key, named `among` below, is the set of tasks that the callers ask about, or the empty set if they ask
        about all tasks. The inner key is the calling task.
        """

    def wait_for_all(self, call: Call, _: pb.Nothing) -> None:
        """Hold the call until every expected task has registered, or until one of them dies or fails."""
        if not self._registry.expected:
            raise errors.FailedPreconditionError(
                "Nobody has declared which tasks this run expects. Create an Agent with jobs={'worker': N}."
            )

        def on_timeout() -> None:
            error = self._error(errors.DeadlineExceededError, "Timed out waiting for all tasks", self.unregistered())
            call.answer(pb.Reply(error=error))

        call.hold("waiting for all tasks to register", lambda: self.waiting_for_all.pop(call), on_timeout)
        self.waiting_for_all[call] = None
        self.reevaluate()

    def alive_tasks(self, call: Call, command: pb.Tasks) -> None:
        """Hold the call until every live task that it asks about has made the same call."""
        call.agent.require_member("take part in alive_tasks")
        among, task = frozenset(command.names), call.agent.task
        if among and task not in among:
            raise errors.InvalidArgumentError(
                f"{task} called alive_tasks with a list of tasks that leaves out {task}. Add the caller to the list."
            )
        # A round over all tasks does not wait for evaluators, so an evaluator cannot be one of its callers.
        if not among and not self._registry.takes_part_by_default(task):
            raise errors.InvalidArgumentError(
                f"{task} cannot call alive_tasks, which leaves out evaluators. Use members() to see who is alive."
            )

        def on_timeout() -> None:
            error = self._error(errors.DeadlineExceededError, "Timed out in alive_tasks", self.absent_from_round(among))
            call.answer(pb.Reply(error=error))

        call.hold("waiting in alive_tasks", lambda: self._withdraw_from_round(among, call), on_timeout)
        self.alive_tasks_rounds.setdefault(among, {}).setdefault(task, []).append(call)
        self.reevaluate()

    def reevaluate(self) -> None:
        """Answer the calls that can now complete. This must be called after every change of membership."""
        if self.waiting_for_all:
            self._reevaluate_wait_for_all()
        for among, arrivals in list(self.alive_tasks_rounds.items()):
            # Every caller is a live task of its round, so equal counts mean that all of those tasks have called.
            if len(arrivals) == len(alive := self._alive(among)):
                # The reply lists the live tasks in the compact format of absent ones: ranges, here with empty reasons.
                answer = absences.in_order(absences.fold(reasons=dict.fromkeys(alive, "")))
                for call in [call for calls in arrivals.values() for call in calls]:
                    call.answer(pb.Reply(tasks=answer), remember=True)

    def unregistered(self) -> set[str]:
        """Return the expected tasks that have never registered."""
        return set(self._registry.expected - self._registry.records.keys())

    def absent_from_round(self, among: frozenset[str]) -> set[str]:
        """Return the live tasks that have not yet joined the open `alive_tasks` round for `among`."""
        return self._alive(among) - self.alive_tasks_rounds[among].keys()

    def _alive(self, among: frozenset[str]) -> set[str]:
        """Return the live tasks in `among`, or if it is empty, all live tasks that take part by default."""
        registry = self._registry
        if among:
            return registry.alive & among
        # Evaluators take part by default only if the run has declared no other job.
        left_out = {task for task in registry.alive_evaluators if not registry.takes_part_by_default(task)}
        return registry.alive - left_out if left_out else registry.alive  # Avoid copying a large set on every call.

    def _reevaluate_wait_for_all(self) -> None:
        registry = self._registry
        departed = registry.departed.keys() & registry.expected if registry.departed else set()
        if lost := {task for task in departed if registry.records[task].member.state != pb.Member.LEFT}:
            error = self._error(errors.InternalError, "Not all tasks can be present", lost | self.unregistered())
            for call in list(self.waiting_for_all):
                call.answer(pb.Reply(error=error))
        elif len(registry.records) >= len(registry.expected) and not self.unregistered():
            for call in list(self.waiting_for_all):
                call.answer(pb.Reply(), remember=True)

    def _withdraw_from_round(self, among: frozenset[str], call: Call) -> None:
        arrivals = self.alive_tasks_rounds[among]
        arrivals[call.agent.task].remove(call)
        if not arrivals[call.agent.task]:
            del arrivals[call.agent.task]
        if not arrivals:
            del self.alive_tasks_rounds[among]

    def _error(self, error_class: type[errors.EagerlyError], summary: str, absent: set[str]) -> Error:
        return absences.error(error_class, summary, self._registry.explain(absent, copies=len(self._registry.alive)))
