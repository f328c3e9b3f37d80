"""The client's side of a watch: a buffer of unread events, and the blocking iterator that reads it.

A watch follows a directory of keys, or the *members*, which are the tasks that have registered with the coordinator.
The coordinator first sends a snapshot of them, and then each change. The I/O thread appends these events to an
`EventBuffer`, and never waits for the reader. If the reader falls too far behind, the watch is cancelled, and the
reader gets an error after the events that were buffered.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

from eagerly_coordination import limits
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.agent.session import Outcome, PendingCall
from eagerly_core import errors
from eagerly_core.transport import io_loop
from eagerly_core.waiting import Deadline, Notifier
from eagerly_protos import coordination_pb2 as pb

T = TypeVar("T")


class EventBuffer:
    """Starts a watch and holds its unread events. The I/O thread appends and readers pop, so there is no lock.

    *Cost* is measured in events: a small event costs 1, and a large one counts as several, so that a limit on cost also
    bounds memory. `_received_cost` and `_read_cost` are running totals. Only the I/O thread writes the first, and only
    readers write the second. Their difference is the cost of the unread events, which `MAX_UNREAD_EVENTS` bounds.

    Attributes:
        has_snapshot: Whether the first reply, or an error, has arrived.
        is_closed: Whether the user has closed the watch.
        on_update: Called from any thread when `is_readable` may have changed. The reader sets it to wake itself.
        call: The watch's request in the session.
    """

    def __init__(self, connection: Connection, request: pb.Request, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = Deadline(timeout).timeout
        self._description = "a change of members" if request.watch.HasField("members") else "a change of keys"
        # Each event is paired with the value that `_received_cost` had once the event was counted. Popping the event
        # makes that value the new `_read_cost`.
        self._events: deque[tuple[pb.Event, int]] = deque()
        self._received_cost = self._read_cost = 0
        self._error: errors.EagerlyError | None = None
        self.has_snapshot = False
        self.is_closed = False
        self.on_update: Callable[[], object] = lambda: None
        self.call = PendingCall(request, deadline=None, deliver=self._deliver)
        connection.session.submit(self.call)

    @property
    def is_readable(self) -> bool:
        """Whether a reader can stop waiting, because there is an event or an error, or the watch is closed."""
        return bool(self._events or self._error or self.is_closed)

    def pop(self) -> pb.Event | None:
        """Return the next event, or None if there is none yet. A failed watch raises after its last event."""
        error = self._error  # Read first, because it is set after the last event is appended.
        try:
            event, self._read_cost = self._events.popleft()
        except IndexError:
            if error:
                raise errors.copy(error) from None
            return None
        return event

    def wait_intervals(self) -> Iterator[float]:
        """Yield numbers of seconds to wait for the next event, and raise when the watch's timeout has passed.

        It is normal for a watch to be idle, so this wait logs no "Still waiting" warnings.
        """
        deadline = Deadline(self._timeout)
        for interval_s in self._connection.wait_intervals(self._description, Deadline(timeout=None, quiet=True)):
            if not deadline.remaining:
                break
            yield min(interval_s, deadline.remaining)
        raise errors.DeadlineExceededError(f"Timed out after {self._timeout:g} s waiting for {self._description}.")

    def close(self) -> None:
        """Cancel the watch at the coordinator and wake its reader."""
        self.is_closed = True
        self._connection.session.withdraw(self.call)
        self.on_update()

    def _deliver(self, outcome: Outcome) -> None:
        """Store a reply's events or error, and wake the reader. Runs on the I/O thread."""
        if isinstance(outcome, errors.EagerlyError):
            self._error = outcome
        elif self._received_cost - self._read_cost < limits.MAX_UNREAD_EVENTS or not outcome.events:
            for event in outcome.events:
                # The snapshot costs nothing, because the limit applies only to a reader that falls behind.
                self._received_cost += limits.event_cost(event.ByteSize()) if self.has_snapshot else 0
                self._events.append((event, self._received_cost))
        else:
            self._error = errors.OutOfRangeError(
                f"This watch missed events: it fell {limits.MAX_UNREAD_EVENTS:,} behind. Start a new watch, "
                "which begins with a snapshot, and read it faster."
            )
            self._connection.session.withdraw(self.call)
        self.has_snapshot = True
        self.on_update()


class WatchBase(Generic[T]):
    """The part of a watch that the blocking and asyncio iterators share. Garbage collection cancels the watch.

    Args:
        connection: The agent's connection.
        request: The message that starts the watch.
        read: Converts each event to the value that the iterator yields.
        timeout: Seconds to wait for each event, or None for no limit.
    """

    __slots__ = ("__del__", "__dict__", "__weakref__")

    def __init__(
        self,
        connection: Connection,
        request: pb.Request,
        read: Callable[[pb.Event], T],
        timeout: float | None,
    ) -> None:
        self._read = read
        self._buffer = EventBuffer(connection, request, timeout)
        # Python discards an exception that is raised in a finalizer, so a Ctrl-C that arrived during a `__del__` method
        # would be lost. A callable that is written in C runs no signal handlers. Naming `__del__` in `__slots__` lets
        # each instance store such a callable as its own finalizer. Garbage collection can start in the middle of a
        # socket write, so the finalizer sends nothing itself, and asks the I/O thread to withdraw the request.
        self.__del__ = io_loop.scheduling(functools.partial(connection.session.withdraw, self._buffer.call))

    def close(self) -> None:
        """Cancel the watch and end its iteration. Any thread may call this."""
        self._buffer.close()


class Watch(WatchBase[T]):
    """A blocking iterator over a snapshot and then every change. Iteration ends when the watch is closed.

    The constructor waits for the snapshot, so every change that is made after it returns is a separate event.
    """

    def __init__(
        self,
        connection: Connection,
        request: pb.Request,
        read: Callable[[pb.Event], T],
        timeout: float | None,
    ) -> None:
        super().__init__(connection, request, read, timeout)
        self._updated = Notifier()
        self._buffer.on_update = self._updated.notify_all
        self._wait(connection.wait_intervals("a watch's snapshot", deadline=None), lambda: self._buffer.has_snapshot)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._buffer.is_closed:
            if (event := self._buffer.pop()) is not None:
                return self._read(event)
            self._wait(self._buffer.wait_intervals(), lambda: self._buffer.is_readable)
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, wait_intervals: Iterator[float], is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._updated.wait_for(is_ready, next(wait_intervals))
