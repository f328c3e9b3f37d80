"""Profiling: collects each task's timeline, aligns the tasks' clocks, and writes a Trace Event file for Perfetto.

A timeline is the list of timed spans that a task records. Each task is reached through its stream, the ordered queue of
instructions from this client.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from eagerly.runtime.dispatch import drain
from eagerly.runtime.state import PROFILING
from eagerly.streams.locations import describe_location
from eagerly.streams.stream import Stream, Waiter
from eagerly_core.errors import DeadlineExceededError, FailedPreconditionError
from eagerly_core.execution import programs
from eagerly_core.files import access, urls
from eagerly_core.interrupts import InterruptSafeBlock
from eagerly_protos.worker_pb2 import Span, Stats

CLOCK_PROBES = 5
TIMEOUT_AFTER_ERROR_S = 1.0
"""How long to wait for each task's timeline if the block raised, because the cause may be that the task is stuck."""

_TRACK_NAMES = {Span.OP: "ops", Span.BLOCKING_OP: "keys, files and calls", Span.SEND: "sends", Span.RECEIVE: "arrivals"}


class Profile(contextlib.ContextDecorator, InterruptSafeBlock):
    """Records the tasks' timelines during one `with` block, and then writes them to a file.

    `InterruptSafeBlock` leaves a block by calling its *exit effect*, a C callable that Ctrl-C cannot skip. Ending the
    timelines takes Python code, so the exit effect here resumes a generator that holds that code. Unlike a function, a
    generator can already be inside a `try` statement at the first point at which a signal handler can run. An interrupt
    during the exit may therefore leave the file unwritten, but it leaves no task recording.
    """

    def __init__(self, streams: Sequence[Stream], path: str | os.PathLike[str]) -> None:
        self._streams = streams
        self._path = path
        self._origins_s: dict[Stream, float] = {}  # Each task's clock at the start of the block.
        self._timelines: dict[Stream, Waiter] = {}  # The pending request for each task's timeline.
        self._recording = self._record()

    def __enter__(self) -> None:
        try:
            next(self._recording)
        except BaseException:
            self._recording.close()
            raise

    def _recreate_cm(self) -> "Profile":
        """Give each call of a decorated function a profile of its own."""
        return Profile(self._streams, self._path)

    def _exit_effect(self) -> Callable[[], object]:
        return functools.partial(next, self._recording, None)

    def _after_exit(self, error_class: object, error: BaseException | None, traceback: object, /) -> None:
        """Collect the timelines, and write the file."""
        events: list[Any] = []
        for pid, stream in enumerate(self._streams, 1):
            stats = _await_timeline(stream, self._timelines[stream], None if error is None else TIMEOUT_AFTER_ERROR_S)
            events += _events(pid, stream, stats, self._origins_s[stream], self._streams)
        access.write(self._url, [json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()])

    def _record(self) -> Generator[None, None, None]:
        """Start the timelines, yield for the length of the block, and ask the tasks to end them."""
        try:
            if PROFILING.setdefault("owner", self) is not self:
                raise FailedPreconditionError(
                    "A profile is already being recorded in this process. End that one first."
                )
            self._url = urls.normalise(self._path)
            access.write(self._url, [b"{}"])  # A bad path should fail before the work, and not after it.
            drain(self._streams)
            began = time.monotonic()
            self._origins_s = {stream: _clock_offset_s(stream) + began for stream in self._streams}
            yield
            self._stop()
        except BaseException:  # This also repeats a `_stop` that was interrupted.
            try:
                self._stop()
            finally:
                if PROFILING.get("owner") is self:
                    del PROFILING["owner"]
            raise

    def _stop(self) -> None:
        """Ask each task to end its timeline, without waiting for the replies. Calling this again is harmless."""
        if PROFILING.get("owner") is self:
            for stream in self._streams:
                if stream not in self._timelines:
                    self._timelines[stream] = stream.request(programs.SYNC, programs.END_TIMELINE)
            del PROFILING["owner"]


def _await_timeline(stream: Stream, waiter: Waiter, timeout: float | None) -> Stats | None:
    """Return a task's timeline, or None if the task is lost or does not answer in time."""
    try:
        outcome = stream.wait(waiter, "the queued ops", timeout)
    except DeadlineExceededError:
        return None
    return outcome if isinstance(outcome, Stats) else None


def _clock_offset_s(stream: Stream) -> float:
    """Start a task's timeline, and return how many seconds its clock is ahead of this process's clock.

    The estimate assumes that the task read its clock halfway through a round trip, so the fastest round trip is used.
    """
    estimates = []
    for _ in range(CLOCK_PROBES):
        asked, answer, answered = time.monotonic(), drain([stream], programs.START_TIMELINE), time.monotonic()
        round_trip_s, offset_s = answered - asked, answer.get(stream, Stats()).now - (asked + answered) / 2
        estimates.append((round_trip_s, offset_s))
    _, offset_s = min(estimates)
    return offset_s


def _events(pid: int, stream: Stream, stats: Stats | None, origin_s: float, streams: Sequence[Stream]) -> Iterator[Any]:
    """Yield the trace events of one task, which the viewer shows as a process with one track for each type of span.

    The format's "ph" field is the type of an event: "M" names a process or track, "X" is a span, and "s" and "f" are
    the start and the end of the arrow that joins a send to its receive.

    Args:
        pid: The process number that represents the task in the file.
        stream: The task's stream.
        stats: The task's timeline, or None if the task did not send one.
        origin_s: The task's clock at the start of the profile.
        streams: The streams of all profiled tasks, for naming the peers of transfers.
    """
    if stats is None:
        reason = "lost" if stream.failure else "still busy"
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"{stream.label} ({reason})"}}
        return
    labels = {peer.number: peer.label for peer in streams}
    dropped = f" (its last {stats.dropped_spans:,} events were dropped)" if stats.dropped_spans else ""
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": stream.label + dropped}}
    for lane, name in _TRACK_NAMES.items():
        yield {"ph": "M", "pid": pid, "tid": pid * 10 + lane, "name": "thread_name", "args": {"name": name}}
    locations = {
        location: " ".join(describe_location(location).split()) for location in {span.location for span in stats.spans}
    }
    for span in stats.spans:
        # Receives overlap, which one track cannot show. So each is drawn at its arrival, and its details give the wait.
        start = span.end if span.lane == Span.RECEIVE else span.start
        position = {"pid": pid, "tid": pid * 10 + span.lane, "ts": (start - origin_s) * 1e6}
        details: dict[str, Any] = {"line": locations[span.location]}
        if span.lane in (Span.SEND, Span.RECEIVE):
            details = {
                "bytes": span.bytes,
                "peer": labels.get(span.peer, "?"),
                "awaited_ms": (start - span.start) * 1e3,
            }
        yield {"ph": "X", "name": span.name, "dur": max((span.end - start) * 1e6, 0.5), "args": details, **position}
        if span.lane in (Span.SEND, Span.RECEIVE):
            phase, target = ("s", span.peer) if span.lane == Span.SEND else ("f", stream.number)
            yield {
                "ph": phase,
                "bp": "e",  # Attach the arrow to the span that encloses this time.
                "cat": "transfer",
                "name": "transfer",
                # Both ends of the arrow must compute the same id. 48 bits fit exactly in a JavaScript number.
                "id": hash((span.call, span.transfer, target)) % 2**48,
                **position,
            }
