"""A run's membership: which tasks are expected, which have registered, and why a task is absent.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *member*
is an agent that has registered as a task. Each registration of a task is a new *incarnation*. An *evaluator* is a task
of TensorFlow's `evaluator` job, and a *default* barrier is one whose callers list no tasks.
"""

from collections.abc import Iterable, Iterator, Mapping, Set

from eagerly_coordination import limits
from eagerly_coordination.checks import check_jobs
from eagerly_coordination.machine import absences
from eagerly_coordination.machine.calls import RemoteAgent
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.journal import Journal
from eagerly_core.cluster.names import EVALUATOR, fold_tasks, is_evaluator, tasks_of
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.text import shortened
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import Event, Hello, Member
from eagerly_protos.errors_pb2 import Absence, Error


class Registry:
    """The settings and the member records of one run.

    Attributes:
        settings: The run's stored record: its jobs, its recent deaths, whether it is strict, and any failure. A
            *strict* run (`recoverable=False`) fails as a whole when one member dies or fails.
        expected: The tasks of the jobs that the run's agents have declared.
        records: The record of each task that has registered, for its latest incarnation.
        alive: The tasks that have registered and have not departed.
        departed: The tasks that have left, died or failed, as an ordered set with the oldest first.
    """

    def __init__(
        self, run: str, effects: EffectCollector, clock: Clock, journal: Journal, agents: Mapping[str, RemoteAgent]
    ) -> None:
        self._run = run
        self._effects = effects
        self._clock = clock
        self._journal = journal
        self._agents = agents
        self.settings = state_pb2.Run()
        self.expected: frozenset[str] = frozenset()
        self._expected_by_default: frozenset[str] = frozenset()  # The expected tasks that default barriers wait for.
        self.records: dict[str, state_pb2.Member] = {}
        self.alive: set[str] = set()
        self.alive_evaluators: set[str] = set()  # A subset of `alive`.
        self.departed: dict[str, None] = {}

    @property
    def is_exclusive(self) -> bool:
        """Whether only the expected tasks and evaluators may join, because an agent has declared jobs explicitly."""
        return bool(self.expected) and not self.settings.jobs_are_inferred

    def restore(self, settings: bytes | None, members: Iterable[bytes]) -> None:
        """Load the stored settings and member records."""
        self.settings.ParseFromString(settings or b"")
        self._expect(frozenset(tasks_of(dict(self.settings.jobs))))
        for record in sorted(map(state_pb2.Member.FromString, members), key=lambda record: record.member.since):
            self._index_member(record)

    def store_settings(self) -> None:
        """Store `settings`. This must be called after every change to them."""
        self._effects.store(self._run, RecordKind.RUN, name="", record=self.settings)

    def declare(self, hello: Hello) -> bool:
        """Record what a new agent says about the run, or refuse the agent and change nothing.

        An agent either lists the jobs explicitly or infers them from its environment. Inferred jobs do not stop other
        tasks from joining, and are replaced if a later agent lists jobs explicitly.

        Returns:
            Whether the run's jobs have changed.
        """
        is_inferred = not (hello.jobs or self.is_exclusive)
        jobs = dict(hello.inferred_jobs if is_inferred else hello.jobs)
        has_new_jobs = bool(jobs) and not self._has_jobs(jobs)
        expected = self._check_new_jobs(jobs, is_inferred) if has_new_jobs else self.expected
        is_exclusive = not is_inferred if has_new_jobs else self.is_exclusive
        if hello.task and is_exclusive and hello.task not in expected and not is_evaluator(hello.task):
            raise InvalidArgumentError(
                f"{hello.task} is not in the run {self._run!r}, whose tasks are {fold_tasks(expected)}. "
                "Check the task's name, or give this job a run of its own."
            )
        if has_new_jobs or (hello.strict and not self.settings.strict):
            if has_new_jobs:
                self._expect(expected)
                self.settings.jobs.clear()
                self.settings.jobs.update(jobs)
                self.settings.jobs_are_inferred = is_inferred
            self.settings.strict |= hello.strict
            self.store_settings()
        return has_new_jobs

    def register(self, hello: Hello) -> None:
        """Record that the hello's task is alive, as its next incarnation."""
        previous = self.records.get(hello.task)
        member = Member(
            task=hello.task,
            state=Member.ALIVE,
            incarnation=max(previous.member.incarnation if previous else 0, self._journal.floor) + 1,
            address=hello.address,
            error=previous.member.error if previous else "",
            version=hello.version,
            host=hello.host,
            pid=hello.pid,
        )
        self._publish(state_pb2.Member(member=member, agent=hello.agent))
        self._effects.log_entries.append((self._run, f"{hello.task} joined as incarnation {member.incarnation}"))

    def advertise(self, task: str, address: str) -> None:
        """Change a member's address, and notify the watches on members."""
        self.records[task].member.address = address
        self._publish(self.records[task])

    def depart(self, task: str, state: Member.State.ValueType, error: Error | None) -> None:
        """Record that a member has left, died or failed. `error` is the cause, or None if it left normally."""
        record = self.records[task]
        record.member.state = state
        if error is not None:
            record.error.CopyFrom(error)
            record.member.error, record.member.error_code = error.message, error.code
        self._publish(record)
        self._effects.log_entries.append((self._run, f"{task} is gone ({self._reason(task)})"))
        if error is not None:
            self.settings.deaths.append(with_truncated_error(record.member))
            del self.settings.deaths[: -limits.KEPT_DEATHS]
            self.store_settings()
        # Expected tasks are never forgotten. Their number is bounded already, and a forgotten task would be reported as
        # never registered.
        if task not in self.expected and len(self.departed) > limits.KEPT_DEPARTED_MEMBERS + len(self.expected):
            self._forget_oldest_departed()

    def forget_departed(self, agent_prefix: str) -> None:
        """Erase the departed members whose agents' ids start with the prefix.

        If no member is alive, this also clears the failure of a strict run, so that tasks can join the run again.
        """
        for task in [task for task in self.departed if self.records[task].agent.startswith(agent_prefix)]:
            self._forget(task)
            if self.settings.HasField("error") and not self.alive:
                self.settings.ClearField("error")
                self.store_settings()

    def default_participants(self) -> Set[str]:
        """Return the participants of a default barrier.

        They are the expected tasks and, unless the run is exclusive, all others that have registered and not left.
        Evaluators are left out, unless the run declares no other job.
        """
        if self.is_exclusive:
            return self._expected_by_default
        return self._expected_by_default | {
            task
            for task, record in self.records.items()
            if record.member.state != Member.LEFT and not is_evaluator(task)
        }

    def takes_part_by_default(self, task: str) -> bool:
        """Return whether default barriers and `alive_tasks` calls wait for this member."""
        return not is_evaluator(task) or task in self._expected_by_default

    def snapshot(self) -> Iterator[Event]:
        """Return an event with the current state of each member."""
        return (Event(revision=self._journal.revision, member=record.member) for record in self.records.values())

    def explain(self, tasks: Set[str], copies: int = 1) -> list[Absence]:
        """Return the reason why each of these tasks has not done what other tasks are waiting for.

        Args:
            tasks: The absent tasks.
            copies: The number of replies that will carry the result. With more copies, the reasons are cut shorter.
        """
        # The tasks share one error's limit, which shrinks with every 16 copies. Each reason keeps 200 characters.
        max_characters = limits.MAX_ERROR_CHARACTERS // max(len(tasks), 1) // (1 + copies // 16) + 200
        reasons = {task: self._reason(task)[:max_characters] for task in self.records.keys() & tasks}
        unregistered = absences.fold_unregistered(frozenset(tasks).difference(reasons))
        return absences.in_order([*absences.fold(reasons), *unregistered])

    def _expect(self, tasks: frozenset[str]) -> None:
        self.expected = tasks
        self._expected_by_default = frozenset(task for task in tasks if not is_evaluator(task)) or tasks

    def _has_jobs(self, jobs: Mapping[str, int]) -> bool:
        """Return whether the run has declared each of these jobs with the same size. The evaluator is not compared."""
        declared = self.settings.jobs
        return bool(declared) and all(declared.get(job) == size for job, size in jobs.items() if job != EVALUATOR)

    def _forget_oldest_departed(self) -> None:
        # A member that has failed but is still connected keeps its record, which holds the error for its requests.
        undeclared = (task for task in self.departed if task not in self.expected)
        oldest = next((task for task in undeclared if self.records[task].agent not in self._agents), None)
        if oldest is not None:
            self._forget(oldest)

    def _forget(self, task: str) -> None:
        del self.departed[task], self.records[task]
        self._effects.store(self._run, RecordKind.MEMBER, task, record=None)

    def _reason(self, task: str) -> str:
        """Describe what a registered task is doing, or how it departed."""
        record = self.records[task]
        if record.member.state == Member.LEFT:
            return "left"
        if record.member.state != Member.ALIVE:
            return f"{Member.State.Name(record.member.state).lower()}: {record.member.error}"
        agent = self._agents[record.agent]
        if agent.unstored_leave is not None:
            return "left"
        if agent.stream is None:
            return "disconnected, and may yet come back"
        return next((call.activity for call in agent.waits.values() if call.activity), "alive but late")

    def _check_new_jobs(self, jobs: dict[str, int], is_inferred: bool) -> frozenset[str]:
        """Return the tasks of newly declared jobs, or raise if they conflict with the run's jobs or members."""
        check_jobs(jobs)
        if self.is_exclusive or (self.settings.jobs and is_inferred):
            raise InvalidArgumentError(
                f"This agent declares the jobs {dict(sorted(jobs.items()))}, but the run {self._run!r} has the jobs "
                f"{dict(sorted(self.settings.jobs.items()))}. Give each job, and each attempt, a run of its own."
            )
        expected = frozenset(tasks_of(jobs))
        if not is_inferred and (outsiders := {task for task in self.alive - expected if not is_evaluator(task)}):
            raise InvalidArgumentError(
                f"This agent declares the jobs {jobs}, but the run {self._run!r} already has the members "
                f"{fold_tasks(outsiders)}. Give each job a run of its own."
            )
        return expected

    def _publish(self, record: state_pb2.Member) -> None:
        """Timestamp and store a changed member record, and notify the watches on members."""
        record.member.since = self._clock.now
        self._index_member(record)
        self._effects.store(self._run, RecordKind.MEMBER, record.member.task, record)
        self._journal.record(Event(member=record.member))

    def _index_member(self, record: state_pb2.Member) -> None:
        """Update `records`, `alive`, `alive_evaluators` and `departed` from a member's record."""
        task = record.member.task
        self.records[task] = record
        self.alive.discard(task)
        self.alive_evaluators.discard(task)
        self.departed.pop(task, None)
        if record.member.state == Member.ALIVE:
            self.alive.add(task)
            if is_evaluator(task):
                self.alive_evaluators.add(task)
        else:
            self.departed[task] = None


def with_truncated_error(member: Member) -> Member:
    """Return a copy of the member for status reports, with its error cut to 1,000 characters."""
    short = Member()
    short.CopyFrom(member)
    short.error = shortened(member.error, 1000)
    return short
