"""Watches: events that have arrived and are yet to be read, and the iterators over them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

from eagerly_coordination import limits
from eagerly_coordination.agent.connection import Connection, Exchange, Outcome
from eagerly_core import errors
from eagerly_core.waiting import Deadline
from eagerly_protos import coordination_pb2 as pb

T = TypeVar("T")


class Backlog:
    """Filled by the connection's thread, which it never holds up."""

    def __init__(self, connection: Connection, request: pb.Request, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = Deadline(timeout).timeout
        self._subject = "a change of members" if request.watch.HasField("members") else "a change of keys"
        self._lock = threading.Lock()
        self._events: deque[tuple[pb.Event, int]] = deque()
        self._weight = 0
        self._error: errors.EagerlyError | None = None
        self.has_snapshot = False
        self.is_closed = False
        self.on_news: Callable[[], object] = lambda: None
        self.exchange = Exchange(request, None, self._deliver)
        connection.submit(self.exchange)

    @property
    def has_news(self) -> bool:
        return bool(self._events or self._error or self.is_closed)

    def pop(self) -> pb.Event | None:
        """The next event, or None if there is none yet. Raises once the watch has broken and been read out."""
        with self._lock:
            if not self._events:
                if self._error:
                    raise errors.copy(self._error)
                return None
            event, weight = self._events.popleft()
            self._weight -= weight
            return event

    def pauses(self) -> Iterator[float]:
        """Lengths of time to wait for the next event. A quiet watch is no stall, so nothing is logged."""
        deadline = Deadline(self._timeout)
        for pause in self._connection.pauses(self._subject, Deadline(None, quiet=True)):
            if not deadline.remaining:
                break
            yield min(pause, deadline.remaining)
        raise errors.DeadlineExceededError(f"Timed out after {self._timeout:g} s waiting for {self._subject}.")

    def close(self) -> None:
        self.is_closed = True
        self._connection.withdraw(self.exchange)
        self.on_news()

    def _deliver(self, outcome: Outcome) -> None:
        with self._lock:
            if isinstance(outcome, errors.EagerlyError):
                self._error = outcome
            elif self._weight < limits.MAX_UNREAD_EVENTS or not outcome.events:
                for event in outcome.events:
                    # The snapshot is as large as it is; the limit is on falling behind.
                    weight = limits.event_weight(event.ByteSize()) if self.has_snapshot else 0
                    self._events.append((event, weight))
                    self._weight += weight
            else:
                self._weight = 2 * limits.MAX_UNREAD_EVENTS + self._weight  # Stays full while it is read out.
                self._error = errors.OutOfRangeError(
                    f"This watch missed events: it fell {limits.MAX_UNREAD_EVENTS:,} behind. Start a new watch, "
                    "which begins with a snapshot, and read it faster."
                )
                self._connection.abandoned.append(self.exchange)
            self.has_snapshot = True
        self.on_news()


class WatchBase(Generic[T]):
    def __init__(
        self,
        connection: Connection,
        request: pb.Request,
        read: Callable[[pb.Event], T],
        timeout: float | None,
    ) -> None:
        self._read = read
        self._backlog = Backlog(connection, request, timeout)
        weakref.finalize(self, connection.abandoned.append, self._backlog.exchange)

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._backlog.close()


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
        self._news = threading.Event()
        self._backlog.on_news = self._news.set
        self._wait(connection.pauses("a watch's snapshot", None), lambda: self._backlog.has_snapshot)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._backlog.is_closed:
            if (event := self._backlog.pop()) is not None:
                return self._read(event)
            self._wait(self._backlog.pauses(), lambda: self._backlog.has_news)
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, pauses: Iterator[float], is_ready: Callable[[], bool]) -> None:
        while True:
            self._news.clear()
            if is_ready():
                return
            self._news.wait(next(pauses))
