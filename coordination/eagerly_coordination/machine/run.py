"""One run: its components, the routing of requests to them, and what happens when an agent joins or departs.

An *agent* is a client of the coordinator, and a *member* is an agent that has registered as a task. A *strict* run
(`recoverable=False`) fails as a whole when one member dies or fails. A reply that is sent with `remember=True` is
stored, so that a resent request gets it again and has no second effect.
"""

from collections.abc import Callable, Mapping
from typing import Any

from eagerly_coordination import limits
from eagerly_coordination.checks import normal_directory
from eagerly_coordination.machine.barriers import Barriers
from eagerly_coordination.machine.calls import Call, RemoteAgent
from eagerly_coordination.machine.clock import Clock, Timer
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.history import History
from eagerly_coordination.machine.journal import MEMBERS, Journal
from eagerly_coordination.machine.keys import Keys
from eagerly_coordination.machine.liveness_rounds import LivenessRounds
from eagerly_coordination.machine.locks import Locks
from eagerly_coordination.machine.preemption import Preemptions
from eagerly_coordination.machine.queues import Queues
from eagerly_coordination.machine.quota import Quota
from eagerly_coordination.machine.registry import Registry
from eagerly_coordination.machine.stacks import StackRequests
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.error_wire import decode_error, decode_missing, encode_error
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2
from eagerly_protos.errors_pb2 import Error

Handler = Callable[[Call, Any], None]


class Run:
    """A namespace of keys, locks, members and barriers, with the agents that use it.

    Attributes:
        agents: The run's agents, keyed by id, including those that are disconnected but not yet evicted.
        idle_since: When the last agent departed, or None while the run has agents.
        expiry: The timer that removes an idle run.
    """

    def __init__(self, name: str, effects: EffectCollector, clock: Clock, floor: int) -> None:
        self.name = name
        self._effects = effects
        self._clock = clock
        self.agents: dict[str, RemoteAgent] = {}
        self.idle_since: float | None = None
        self.expiry: Timer | None = None
        self.journal = Journal(name, effects, floor)
        self.history = History(name, effects, clock)
        quota = Quota(name)
        self.keys = Keys(name, effects, clock, self.journal, quota)
        self.locks = Locks(name, effects, self.journal, self.agents)
        self.queues = Queues(name, effects, clock, self.journal, quota)
        self.registry = Registry(name, effects, clock, self.journal, self.agents)
        self.barriers = Barriers(name, effects, clock, self.registry, self.history)
        self.liveness_rounds = LivenessRounds(self.registry)
        self.preemptions = Preemptions(name, effects, clock, self.registry, self.history, self.agents)
        self.stacks = StackRequests(name, self.registry, self.agents)
        # A member cannot make these requests once it has failed, or once its strict run has failed.
        self._health_checked_handlers: dict[str, Handler] = {
            "insert": self.keys.insert,
            "get": self.keys.get,
            "try_get": self.keys.try_get,
            "list": self.keys.list,
            "delete": self.keys.delete,
            "increment": self.keys.increment,
            "compare_and_swap": self.keys.compare_and_swap,
            "transaction": self.keys.transaction,
            "insert_with_ttl": self.keys.insert_with_ttl,
            "list_page": self.keys.list_page,
            "lock": self.locks.acquire,
            "put": self.queues.put,
            "take": self.queues.take,
            "queue_length": self.queues.length,
            "barrier": self.barriers.arrive,
            "cancel_barrier": self.barriers.cancel,
            "wait_for_all": self.liveness_rounds.wait_for_all,
            "alive_tasks": self.liveness_rounds.alive_tasks,
            "preempt": self.preemptions.preempt,
            "report_step": self.preemptions.report_step,
        }
        self._unchecked_handlers: dict[str, Handler] = {
            "watch": self._watch,
            "members": self._members,
            "history": self._history,
            "report_error": self._report_error,
            "advertise": self._advertise,
            "await_notice": self.preemptions.await_notice,
            "get_stacks": self.stacks.get,
            "report_stacks": self.stacks.report,
            "end": self._end,
            "settle": self.queues.settle,
        }

    @property
    def is_empty(self) -> bool:
        """Whether the run has never had a key, item, lock, member or setting. It is then unlisted and not kept."""
        return not (self.journal.revision > self.journal.floor or self.registry.settings.ByteSize())

    def restore(self, records: Mapping[str, Mapping[str, bytes]]) -> None:
        """Load the run's records, keyed by `RecordKind` and then by name. Every `RecordKind` must have an entry."""
        for agent_id, data in records[RecordKind.AGENT].items():
            record = state_pb2.Agent.FromString(data)
            agent = self.agents[agent_id] = RemoteAgent(agent_id, self.name, record.task, self._effects, self._clock)
            agent.welcomed = agent.last_attempt = record.welcomed
            agent.host, agent.pid, agent.can_stop = record.host, record.pid, record.can_stop
        for name, data in records[RecordKind.REPLY].items():
            reply = pb.Reply.FromString(data)
            agent_id, _, _ = name.rpartition("/")  # A reply's record is named AGENT_ID/REQUEST_NUMBER.
            self.agents[agent_id].remembered[reply.number] = reply
        # A run has at most one JOURNAL record and one RUN record, and their names are empty.
        self.journal.restore(records[RecordKind.JOURNAL].get(""), records[RecordKind.EVENT].values())
        self.keys.restore(records[RecordKind.KEY])
        self.locks.restore(records[RecordKind.LOCK])
        self.queues.restore(records[RecordKind.ITEM], records[RecordKind.DELIVERY])
        self.registry.restore(records[RecordKind.RUN].get(""), records[RecordKind.MEMBER].values())
        self.barriers.restore(records[RecordKind.BARRIER], records[RecordKind.MISSED])
        self.preemptions.restore(records[RecordKind.NOTICE], records[RecordKind.PARTICIPANT])
        members = [record.member for record in self.registry.records.values()]
        self.history.restore(records[RecordKind.HISTORY], [*members, *self.registry.settings.deaths])

    def handle(self, call: Call, command: str, argument: Any) -> None:
        """Pass a request to the handler of its command."""
        if command in self._health_checked_handlers:
            self._check_health(call.agent)
            self._health_checked_handlers[command](call, argument)
        elif command in self._unchecked_handlers:
            self._unchecked_handlers[command](call, argument)
        else:
            raise errors.UnimplementedError("This coordinator does not know that request. Upgrade it.")

    def check_admission(self, hello: pb.Hello) -> RemoteAgent | None:
        """Check that a new agent may join, and record the jobs that it declares.

        Returns:
            The existing agent of the same task, which the new agent replaces, or None.

        Raises:
            AbortedError: The run has failed, or fails now because a live task of a strict run has started again.
            InvalidArgumentError: The agent's task or jobs conflict with those of the run.
        """
        settings = self.registry.settings
        if hello.task and settings.HasField("error"):
            raise errors.AbortedError(
                f"{hello.task} cannot join the run {self.name!r}, which has failed. Start a new run. "
                f"{settings.error.message}"
            )
        was_strict = settings.strict
        if self.registry.declare(hello):
            self.barriers.on_joined(self.registry.expected)
        record = self.registry.records.get(hello.task)
        if was_strict and record and hello.task in self.registry.alive:
            error = errors.AbortedError(
                f"{hello.task} started again, which a run with recoverable=False does not allow."
            )
            self._fail_run(error)
            raise error
        return self.agents.get(record.agent) if record else None

    def admit(self, hello: pb.Hello) -> RemoteAgent:
        """Add an agent that has passed `check_admission`, and register its task if it has one."""
        agent = self.agents[hello.agent] = RemoteAgent(hello.agent, self.name, hello.task, self._effects, self._clock)
        agent.host, agent.pid, agent.can_stop = hello.host, hello.pid, hello.can_stop
        if agent.task:
            self.registry.register(hello)
            self.history.record_member(self.registry.records[agent.task].member)
            self.barriers.on_joined([agent.task])
            self.preemptions.on_joined(agent)
            self.liveness_rounds.reevaluate()
        return agent

    def remove(self, agent: RemoteAgent, death: errors.EagerlyError | None, replaced: bool = False) -> None:
        """Remove an agent together with its waits, remembered replies, locks and ephemeral keys, and return its items.

        Args:
            agent: The agent to remove.
            death: The cause, or None if the agent left normally.
            replaced: Whether a new agent is joining as the same task.
        """
        agent.withdraw_waits()
        agent.forget(list(agent.remembered))
        self.locks.release_all(agent.id)
        self.keys.drop_ephemeral(agent.id)
        if agent.task in self.registry.alive:
            self._depart(agent.task, pb.Member.DEAD if death else pb.Member.LEFT, death, replaced)
        # This follows the departure, so that a member whose strict run has just failed does not get an item.
        self.queues.release_all(agent.id)
        self.stacks.on_removed(agent)
        del self.agents[agent.id]
        self._effects.store(self.name, RecordKind.AGENT, agent.id, record=None)

    def fail_member(self, agent: RemoteAgent, report: Error) -> None:
        """Record the error that a live member has reported."""
        error = errors.class_for(report.code)(report.message[: limits.MAX_ERROR_CHARACTERS])
        _fail_waits(agent, _own_failure(agent.task, error))
        self._depart(agent.task, pb.Member.FAILED, error)

    def _depart(
        self,
        task: str,
        state: pb.Member.State.ValueType,
        cause: errors.EagerlyError | None,
        replaced: bool = False,
    ) -> None:
        """Record a member's departure, and fail the barriers, or the strict run, that depended on the member."""
        self.registry.depart(task, state, encode_error(cause) if cause else None)
        self.history.record_member(self.registry.records[task].member)
        self.barriers.forget_missed_rounds(task)
        self.preemptions.on_departed(task)
        if replaced:  # A new agent is joining as this task, so calls that wait for the task go on waiting.
            return
        self.barriers.on_departed(task)
        if cause and self.registry.settings.strict and not self.registry.settings.HasField("error"):
            missing = decode_missing(self.registry.explain({task}, copies=len(self.agents)))
            self._fail_run(type(cause)(f"The run {self.name!r} has failed. {task}: {missing[task]}", missing=missing))
        self.liveness_rounds.reevaluate()

    def _fail_run(self, error: errors.EagerlyError) -> None:
        """Mark a strict run as failed, and fail the waits of all its members."""
        self.registry.settings.error.CopyFrom(encode_error(error))
        self.registry.store_settings()
        self.history.record(pb.HistoryEntry.RUN_FAILED, str(error))
        for agent in self.agents.values():
            if agent.task:
                _fail_waits(agent, error)
                self.preemptions.request_report(agent.task)

    def _check_health(self, agent: RemoteAgent) -> None:
        """Raise the stored error if the agent is a member, and it or its strict run has failed."""
        if not agent.task:
            return
        if self.registry.settings.HasField("error"):
            raise decode_error(self.registry.settings.error)
        if agent.task not in self.registry.alive:
            raise _own_failure(agent.task, decode_error(self.registry.records[agent.task].error))

    def _report_error(self, call: Call, report: Any) -> None:
        agent = call.agent
        agent.require_member("report an error")
        if agent.task not in self.registry.alive:
            raise errors.FailedPreconditionError(f"{agent.task} has already reported an error.")
        self.fail_member(agent, report)
        call.answer(pb.Reply(), remember=True)

    def _advertise(self, call: Call, address: str) -> None:
        call.agent.require_member("give an address")
        self.registry.advertise(call.agent.task, address and str(Address.parse(address)))
        call.answer(pb.Reply())

    def _watch(self, call: Call, command: pb.Watch) -> None:
        after = command.after if command.HasField("after") else None
        if command.HasField("members"):
            self.journal.watch(call, MEMBERS, after, self.registry.snapshot())
        else:
            directory = normal_directory(command.directory)
            self.journal.watch(call, directory, after, self.keys.snapshot(directory))

    def _members(self, call: Call, _: pb.Nothing) -> None:
        call.send_events(self.registry.snapshot(), self.journal.revision)

    def _history(self, call: Call, _: pb.Nothing) -> None:
        call.answer(pb.Reply(history=self.history.describe()))

    def _end(self, call: Call, number: int) -> None:
        """Handle an `end` request, which ends the wait, watch, lock or delivery that request `number` began."""
        agent = call.agent
        if number in agent.waits:
            agent.waits[number].withdraw()
        agent.forget([number])
        self.locks.release(agent.id, number)
        self.queues.withdraw(agent.id, number)
        call.answer(pb.Reply())


def _fail_waits(agent: RemoteAgent, error: errors.EagerlyError) -> None:
    """Fail the agent's waiting calls. Its watches continue, because they are how a member learns what happened."""
    for call in [call for call in agent.waits.values() if call.activity]:  # Only a watch has no activity.
        call.fail(error)


def _own_failure(task: str, reported: errors.EagerlyError) -> errors.EagerlyError:
    """Return the error for requests from a member that has reported a failure of its own."""
    return type(reported)(f"{task} has reported an error, and must join again with a new Agent: {reported}")
