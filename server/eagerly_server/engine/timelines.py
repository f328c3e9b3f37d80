"""What an engine did and when, while its client is profiling."""

from time import monotonic
from typing import Any

from eagerly_protos.worker_pb2 import Span, Stats

MAX_SPANS = 300_000


class Timeline:
    def __init__(self) -> None:
        self._spans: list[tuple[Any, ...]] = []
        self._dropped = 0

    def add(self, lane: Span.Lane.ValueType, name: str, start: float, **details: int) -> None:
        """From any thread. The span ends now."""
        if len(self._spans) < MAX_SPANS:
            self._spans.append((lane, name, start, monotonic(), details))
        else:
            self._dropped += 1

    def write_into(self, stats: Stats) -> None:
        stats.dropped_spans = self._dropped
        for lane, name, start, end, details in self._spans:
            stats.spans.add(lane=lane, name=name[:100], start=start, end=end, **details)
