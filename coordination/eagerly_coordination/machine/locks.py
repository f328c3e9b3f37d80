"""A run's locks. Each is granted in order of arrival, with a fencing number that is higher than all earlier ones.

A *run* is one namespace of keys, locks, members and barriers, and an *agent* is a client of the coordinator. A resource
that a lock protects can use the fencing number to reject a former holder. A grant's reply is stored (`remember=True`),
so that a resent request gets it again and does not queue behind itself.
"""

from collections import defaultdict
from collections.abc import Mapping

from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine.calls import Call, RemoteAgent, WaitQueues
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.journal import Journal
from eagerly_core.errors import DeadlineExceededError
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2


class Locks:
    """The held locks of one run, and the calls that wait for them."""

    def __init__(self, run: str, effects: EffectCollector, journal: Journal, agents: Mapping[str, RemoteAgent]) -> None:
        self._run = run
        self._effects = effects
        self._journal = journal
        self._agents = agents
        # The name of each held lock, keyed by its holder's id and then by the number of the request that acquired it.
        self._names_by_agent = defaultdict[str, dict[int, str]](dict)
        self.held: dict[str, state_pb2.Lock] = {}
        self.waiting = WaitQueues()

    def restore(self, records: Mapping[str, bytes]) -> None:
        """Load the stored locks."""
        for name, data in records.items():
            self._index_lock(name, state_pb2.Lock.FromString(data))

    def acquire(self, call: Call, command: pb.Key) -> None:
        """Handle a `lock` request: grant the lock if it is free, and otherwise queue the call."""
        name = checked_name(command.name, "lock's name")
        if name not in self.held:
            self._grant(name, call)
            return

        def on_timeout() -> None:
            call.fail(
                DeadlineExceededError(f"Timed out waiting for the lock {name!r}, which {self.holder(name)} holds.")
            )

        self.waiting.hold(name, call, f"waiting for the lock {name!r}", on_timeout)

    def holder(self, name: str) -> str:
        """Return the label of the agent that holds the lock."""
        return self._agents[self.held[name].agent].label

    def release(self, agent_id: str, request: int) -> None:
        """Release the lock that this request acquired, if any, and grant it to the first waiter."""
        name = self._names_by_agent.get(agent_id, {}).pop(request, None)
        if name is None:
            return
        del self.held[name]
        self._effects.store(self._run, RecordKind.LOCK, name, record=None)
        if name in self.waiting.queues:
            self._grant(name, next(iter(self.waiting.queues[name])))

    def release_all(self, agent_id: str) -> None:
        """Release every lock that the agent holds."""
        for request in list(self._names_by_agent.get(agent_id, ())):
            self.release(agent_id, request)
        self._names_by_agent.pop(agent_id, None)

    def _grant(self, name: str, call: Call) -> None:
        """Give the lock to the call. The fencing number is the run's next revision, which an empty event takes."""
        fence = self._journal.record(pb.Event())
        lock = state_pb2.Lock(agent=call.agent.id, request=call.number, fence=fence, granted=call.agent.clock.now)
        self._index_lock(name, lock)
        self._effects.store(self._run, RecordKind.LOCK, name, lock)
        call.answer(pb.Reply(integer=lock.fence), remember=True)

    def _index_lock(self, name: str, lock: state_pb2.Lock) -> None:
        self.held[name] = lock
        self._names_by_agent[lock.agent][lock.request] = name
