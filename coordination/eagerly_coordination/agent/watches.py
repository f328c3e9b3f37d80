"""Watches: events that have arrived and are yet to be read, and the iterators over them."""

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
    """A watch's unread events. The I/O thread appends to it and readers pop from it, so it needs no lock."""

    def __init__(self, connection: Connection, request: pb.Request, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = Deadline(timeout).timeout
        self._description = "a change of members" if request.watch.HasField("members") else "a change of keys"
        self._events: deque[tuple[pb.Event, int]] = deque()
        self._received_cost = self._read_cost = 0  # Running totals. Each event is stored with the total so far.
        self._error: errors.EagerlyError | None = None
        self.has_snapshot = False
        self.is_closed = False
        self.on_update: Callable[[], object] = lambda: None
        self.call = PendingCall(request, None, self._deliver)
        connection.session.submit(self.call)

    @property
    def is_readable(self) -> bool:
        return bool(self._events or self._error or self.is_closed)

    def pop(self) -> pb.Event | None:
        """The next event, or None if there is none yet. Raises once the watch has broken and been read out."""
        error = self._error  # Read first, because it is set after the last event is appended.
        try:
            event, self._read_cost = self._events.popleft()
        except IndexError:
            if error:
                raise errors.copy(error) from None
            return None
        return event

    def wait_intervals(self) -> Iterator[float]:
        """Lengths of time to wait for the next event. A quiet watch is no stall, so nothing is logged."""
        deadline = Deadline(self._timeout)
        for interval_s in self._connection.wait_intervals(self._description, Deadline(None, quiet=True)):
            if not deadline.remaining:
                break
            yield min(interval_s, deadline.remaining)
        raise errors.DeadlineExceededError(f"Timed out after {self._timeout:g} s waiting for {self._description}.")

    def close(self) -> None:
        self.is_closed = True
        self._connection.session.withdraw(self.call)
        self.on_update()

    def _deliver(self, outcome: Outcome) -> None:
        if isinstance(outcome, errors.EagerlyError):
            self._error = outcome
        elif self._received_cost - self._read_cost < limits.MAX_UNREAD_EVENTS or not outcome.events:
            for event in outcome.events:
                # The snapshot is as large as it is; the limit is on falling behind.
                self._received_cost += limits.event_weight(event.ByteSize()) if self.has_snapshot else 0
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
        # A finalizer can run in the middle of a socket write, so the I/O thread does the withdrawing.
        self.__del__ = io_loop.scheduling(functools.partial(connection.session.withdraw, self._buffer.call))

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._buffer.close()


class Watch(WatchBase[T]):
    """An iterator over a snapshot and then every change. It ends when it is closed."""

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
        self._wait(connection.wait_intervals("a watch's snapshot", None), lambda: self._buffer.has_snapshot)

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
