"""A run's revision counter, its recent events, and the watches that receive them.

A *run* is one namespace of keys, locks, members and barriers, and a *member* is a client that has registered as a
task. Every change to a key or a member, and every grant of a lock, gets the next revision. A watch subscribes to a
*topic*, which is a directory of keys or `MEMBERS`. Recent events are kept, so that a watch can resume from its last
revision after a reconnect.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from eagerly_coordination import limits
from eagerly_coordination.machine.calls import Call, WaitQueues
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_core.errors import OutOfRangeError
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import Event, Reply

MEMBERS = "/members"
"""The topic of a watch on members. It cannot clash with a directory, because no directory starts with a slash."""


class Journal:
    """Numbers the changes of one run, and sends them to its watches.

    Attributes:
        floor: The number after which the run's revisions and incarnations start. It is 0 unless the coordinator has
            started from a backup (`restoring.py`).
    """

    def __init__(self, run: str, effects: EffectCollector, floor: int) -> None:
        self.floor = floor
        self._run = run
        self._effects = effects
        self._state = state_pb2.Journal(revision=floor)
        self._events: deque[Event] = deque()
        # Both costs are numbers of events, in which a large event counts as several (`limits.event_cost`).
        self._kept_cost = 0
        self._cost_since_progress = 0
        self._watches = WaitQueues()

    @property
    def revision(self) -> int:
        """The revision of the run's latest change, or `floor` if nothing has changed."""
        return self._state.revision

    def restore(self, state: bytes | None, events: Iterable[bytes]) -> None:
        """Load the stored revision counter and the stored events."""
        self._state.MergeFromString(state or b"")
        self._events.extend(sorted(map(Event.FromString, events), key=lambda event: event.revision))
        self._kept_cost = sum(map(_cost, self._events))

    def raise_floor(self, floor: int) -> None:
        """Skip to the revision after a higher floor. No watch can resume across the gap, so the kept events go."""
        for event in self._events:
            self._effects.store(self._run, RecordKind.EVENT, str(event.revision), record=None)
        self._events.clear()
        self.floor, self._kept_cost = floor, 0
        self._state.revision, self._state.watched = floor + 1, False
        self._effects.store(self._run, RecordKind.JOURNAL, name="", record=self._state)

    def record(self, event: Event) -> int:
        """Give an event the next revision, send it to the watches of its topics, and return the revision."""
        state = self._state
        state.revision = event.revision = state.revision + 1
        self._effects.store(self._run, RecordKind.JOURNAL, name="", record=state)
        # Events are kept only so that watches can resume, so a run that has never been watched keeps none.
        if state.watched:
            self._keep(event)
            for topic in _topics(event):
                self._push(self._watches.calls(topic), [event])
            self._report_progress(_cost(event))
        return event.revision

    def record_together(self, events: Sequence[Event]) -> None:
        """Give the events consecutive revisions, and send each watch its share of them in one reply.

        A connection that breaks therefore never leaves a watcher with only some of the events.
        """
        state = self._state
        for event in events:
            state.revision = event.revision = state.revision + 1
            self._effects.store(self._run, RecordKind.JOURNAL, name="", record=state)
        if state.watched:
            by_topic = defaultdict[str, list[Event]](list)
            for event in events:
                self._keep(event)
                for topic in filter(self._watches.queues.__contains__, _topics(event)):
                    by_topic[topic].append(event)
            for topic, topic_events in by_topic.items():
                self._push(self._watches.calls(topic), topic_events)
            self._report_progress(sum(map(_cost, events)))

    def watch(self, call: Call, topic: str, after: int | None, snapshot: Iterable[Event]) -> None:
        """Start a watch with the events after revision `after`, or with `snapshot` if `after` is None.

        Raises:
            OutOfRangeError: The events after that revision are no longer kept.
        """
        if after is None:
            events = sorted(snapshot, key=lambda event: event.revision)
        elif self.revision - len(self._events) <= after <= self.revision:
            events = [event for event in self._events if event.revision > after and topic in _topics(event)]
        else:
            raise OutOfRangeError(
                f"This watch missed events: it stopped at revision {after}, and the coordinator keeps only those "
                f"after {self.revision - len(self._events)}. Start a new watch, which begins with a snapshot."
            )
        self._watches.hold(topic, call, activity="", on_timeout=None)
        if not self._state.watched:
            self._state.watched = True
            self._effects.store(self._run, RecordKind.JOURNAL, name="", record=self._state)
        call.send_events(events, self.revision)

    def _keep(self, event: Event) -> None:
        """Store an event, and delete the oldest events that exceed the limit."""
        self._events.append(event)
        self._kept_cost += _cost(event)
        self._effects.store(self._run, RecordKind.EVENT, str(event.revision), event)
        while self._kept_cost > limits.KEPT_EVENTS:
            oldest = self._events.popleft()
            self._kept_cost -= _cost(oldest)
            self._effects.store(self._run, RecordKind.EVENT, str(oldest.revision), record=None)

    def _report_progress(self, cost: int) -> None:
        """Send every watch the current revision from time to time.

        Otherwise the watch of a quiet directory in a busy run would fall behind the kept events, and could not resume.
        """
        self._cost_since_progress += cost
        if self._cost_since_progress >= limits.KEPT_EVENTS // 4:
            self._cost_since_progress = 0
            for queue in self._watches.queues.values():
                self._push(queue, events=[])

    def _push(self, watches: Iterable[Call], events: list[Event]) -> None:
        for call in watches:
            call.agent.send(Reply(number=call.number, events=events, integer=self.revision), pushed=True)


def _cost(event: Event) -> int:
    """Return how much the event counts against `limits.KEPT_EVENTS`."""
    return limits.event_cost(event.ByteSize())


def _topics(event: Event) -> Iterator[str]:
    """Yield the topics whose watches receive the event: `MEMBERS`, or every directory above its key."""
    if event.HasField("member"):
        yield MEMBERS
    directory = event.key
    while directory:
        directory = directory.rpartition("/")[0]
        yield directory
