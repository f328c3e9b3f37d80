"""The tasks' timelines on one clock, in the Trace Event format."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from eagerly.runtime.dispatch import drain
from eagerly.streams.sites import describe_site
from eagerly.streams.stream import Stream
from eagerly_core.execution import programs
from eagerly_core.files import access, urls
from eagerly_protos.worker_pb2 import Span, Stats

CLOCK_PROBES = 5

_LANES = {Span.OP: "ops", Span.ERRAND: "keys, files and calls", Span.SEND: "sends", Span.RECEIVE: "arrivals"}


@contextlib.contextmanager
def profile(streams: Sequence[Stream], path: str | os.PathLike[str]) -> Iterator[None]:
    url = urls.normalise(path)
    access.write(url, [b"{}"])  # So that a bad path fails before the work, and not after.
    drain(streams)
    began = time.monotonic()
    origins = {stream: _clock_ahead_s(stream) + began for stream in streams}
    try:
        yield
    finally:
        answers = drain(streams, programs.END_TIMELINE)
        events = [
            event
            for at, (it, stats) in enumerate(answers.items(), 1)
            for event in _events(at, it, stats, origins[it], streams)
        ]
        access.write(url, [json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()])


def _clock_ahead_s(stream: Stream) -> float:
    """It also starts the task's timeline. The quickest round trip gives the best estimate."""
    estimates = []
    for _ in range(CLOCK_PROBES):
        asked, answer, answered = time.monotonic(), drain([stream], programs.START_TIMELINE), time.monotonic()
        estimates.append((answered - asked, answer.get(stream, Stats()).now - (asked + answered) / 2))
    return min(estimates)[1]


def _events(process: int, stream: Stream, stats: Stats, origin_s: float, streams: Sequence[Stream]) -> Iterator[Any]:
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
