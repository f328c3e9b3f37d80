"""The spans that an engine records while its client is profiling.

A *span* is the interval that one op, send or receive took. Its *lane* says which kind of work it was.
"""

from typing import Any

from eagerly_protos.worker_pb2 import Span, Stats

MAX_SPANS = 300_000


class Timeline:
    """Collects up to `MAX_SPANS` spans, and counts the rest as dropped."""

    def __init__(self) -> None:
        self._spans: list[tuple[Any, ...]] = []
        self._dropped = 0

    def add(self, lane: Span.Lane.ValueType, name: str, start: float, end: float, **details: int) -> None:
        """Record a span. The details are further fields of the `Span` message."""
        if len(self._spans) < MAX_SPANS:
            self._spans.append((lane, name, start, end, details))
        else:
            self._dropped += 1

    def write_into(self, stats: Stats) -> None:
        """Add the recorded spans to a reply for the client."""
        stats.dropped_spans = self._dropped
        for lane, name, start, end, details in self._spans:
            stats.spans.add(lane=lane, name=name[:100], start=start, end=end, **details)
