"""The tasks' timelines on one clock, in the Trace Event format."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from eagerly.runtime.dispatch import drain
from eagerly.streams.sites import describe_site
from eagerly.streams.stream import Stream
from eagerly_core.errors import DeadlineExceededError, FailedPreconditionError
from eagerly_core.execution import programs
from eagerly_core.files import access, urls
from eagerly_protos.worker_pb2 import Span, Stats

CLOCK_PROBES = 5
AFTER_AN_ERROR_S = 1.0
"""How long each task is waited for when the block raised, perhaps because that task is stuck."""

_LANES = {Span.OP: "ops", Span.ERRAND: "keys, files and calls", Span.SEND: "sends", Span.RECEIVE: "arrivals"}
_recording = threading.Lock()


@contextlib.contextmanager
def profile(streams: Sequence[Stream], path: str | os.PathLike[str]) -> Iterator[None]:
    if not _recording.acquire(blocking=False):
        raise FailedPreconditionError("A profile is already being recorded in this process. End that one first.")
    try:
        yield from _record(streams, urls.normalise(path))
    finally:
        _recording.release()


def _record(streams: Sequence[Stream], url: str) -> Iterator[None]:
    access.write(url, [b"{}"])  # So that a bad path fails before the work, and not after.
    drain(streams)
    began, patience_s = time.monotonic(), None
    origins = {stream: _clock_ahead_s(stream) + began for stream in streams}
    try:
        yield
    except BaseException:
        patience_s = AFTER_AN_ERROR_S
        raise
    finally:
        events = [
            event
            for at, it in enumerate(streams, 1)
            for event in _events(at, it, _timeline(it, patience_s), origins[it], streams)
        ]
        access.write(url, [json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()])


def _timeline(stream: Stream, patience_s: float | None) -> Stats | None:
    try:
        return drain([stream], programs.END_TIMELINE, patience_s).get(stream)
    except DeadlineExceededError:
        return None


def _clock_ahead_s(stream: Stream) -> float:
    """It also starts the task's timeline. The quickest round trip gives the best estimate."""
    estimates = []
    for _ in range(CLOCK_PROBES):
        asked, answer, answered = time.monotonic(), drain([stream], programs.START_TIMELINE), time.monotonic()
        estimates.append((answered - asked, answer.get(stream, Stats()).now - (asked + answered) / 2))
    return min(estimates)[1]


def _events(
    process: int, stream: Stream, stats: Stats | None, origin_s: float, streams: Sequence[Stream]
) -> Iterator[Any]:
    if stats is None:
        why = "lost" if stream.loss else "still busy"
        yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{stream.label} ({why})"}}
        return
    labels = {it.number: it.label for it in streams}
    dropped = f" (its last {stats.dropped_spans:,} events were dropped)" if stats.dropped_spans else ""
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": stream.label + dropped}}
    for lane, name in _LANES.items():
        yield {"ph": "M", "pid": process, "tid": process * 10 + lane, "name": "thread_name", "args": {"name": name}}
    sites = {site: " ".join(describe_site(site).split()) for site in {span.site for span in stats.spans}}
    for span in stats.spans:
        # Receives overlap, which a lane cannot show, so each is drawn at its arrival with how long it was awaited.
        start = span.end if span.lane == Span.RECEIVE else span.start
        where = {"pid": process, "tid": process * 10 + span.lane, "ts": (start - origin_s) * 1e6}
        details: dict[str, Any] = {"line": sites[span.site]}
        if span.lane in (Span.SEND, Span.RECEIVE):
            details = {
                "bytes": span.bytes,
                "peer": labels.get(span.peer, "?"),
                "awaited_ms": (start - span.start) * 1e3,
            }
        yield {"ph": "X", "name": span.name, "dur": max((span.end - start) * 1e6, 0.5), "args": details, **where}
        if span.lane in (Span.SEND, Span.RECEIVE):
            phase, target = ("s", span.peer) if span.lane == Span.SEND else ("f", stream.number)
            yield {
                "ph": phase,
                "bp": "e",
                "cat": "transfer",
                "name": "transfer",
                "id": hash((span.call, span.transfer, target)) % 2**48,
                **where,
            }
