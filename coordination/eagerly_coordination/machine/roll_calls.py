"""Waits that concern a run's whole membership: until all have registered, and until all alive have asked."""

from collections import Counter

from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.registry import Registry
from eagerly_core import errors
from eagerly_core.cluster.names import TaskName, describe_missing
from eagerly_core.error_wire import encode_missing
from eagerly_protos import coordination_pb2 as pb


class RollCalls:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.waiting_for_all: dict[Call, None] = {}
        self.asking_who_is_alive: dict[Call, None] = {}
        self._calls_by_task = Counter[str]()

    def wait_for_all(self, call: Call, _: pb.Nothing) -> None:
        if not self._registry.expected:
            raise errors.FailedPreconditionError(
                "Nobody has declared which tasks this run expects. Create an Agent with jobs={'worker': N}."
            )

        def give_up() -> None:
            call.fail(self._error(errors.DeadlineExceededError, "Timed out waiting for all tasks", self.unregistered()))

        call.hold("waiting for all tasks to register", lambda: self.waiting_for_all.pop(call), give_up)
        self.waiting_for_all[call] = None
        self.reconsider()

    def alive_tasks(self, call: Call, _: pb.Nothing) -> None:
        call.caller.require_member("take part in alive_tasks")

        def give_up() -> None:
            call.fail(self._error(errors.DeadlineExceededError, "Timed out in alive_tasks", self.yet_to_ask()))

        call.hold("waiting in alive_tasks", lambda: self._stop_asking(call), give_up)
        self.asking_who_is_alive[call] = None
        self._calls_by_task[call.caller.task] += 1
        self.reconsider()

    def reconsider(self) -> None:
        """Call after every change of membership."""
        if self.waiting_for_all:
            self._reconsider_waiting_for_all()
        if self._calls_by_task and len(self._calls_by_task) == len(self._registry.alive):
            alive = encode_missing(dict.fromkeys(sorted(self._registry.alive, key=TaskName.parse), ""))
            for call in list(self.asking_who_is_alive):
                call.answer(pb.Reply(tasks=alive), remember=True)

    def unregistered(self) -> set[str]:
        return set(self._registry.expected - self._registry.records.keys())

    def yet_to_ask(self) -> set[str]:
        return self._registry.alive - self._calls_by_task.keys()

    def _reconsider_waiting_for_all(self) -> None:
        registry = self._registry
        departed = registry.departed.keys() & registry.expected if registry.departed else set()
        if lost := {task for task in departed if registry.records[task].member.state != pb.Member.LEFT}:
            error = self._error(errors.InternalError, "Not all tasks can be present", lost | self.unregistered())
            for call in list(self.waiting_for_all):
                call.fail(error)
        elif len(registry.alive) + len(departed) == len(registry.expected):
            for call in list(self.waiting_for_all):
                call.answer(pb.Reply(), remember=True)

    def _stop_asking(self, call: Call) -> None:
        del self.asking_who_is_alive[call]
        self._calls_by_task[call.caller.task] -= 1
        if not self._calls_by_task[call.caller.task]:
            del self._calls_by_task[call.caller.task]

    def _error(self, error_class: type[errors.EagerlyError], what: str, absent: set[str]) -> errors.EagerlyError:
        missing = self._registry.explain(absent, len(self._registry.alive))
        return error_class(f"{what}. Missing: {describe_missing(missing)}.", missing=missing)
