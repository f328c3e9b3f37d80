"""The limits that a run's keys and queued items share. A *run* is one namespace of the coordinator."""

from eagerly_coordination import limits
from eagerly_core.errors import ResourceExhaustedError


class Quota:
    """How many keys and queued items one run has, and their size with their names."""

    __slots__ = ("_run", "count", "size_bytes")

    def __init__(self, run: str) -> None:
        self._run = run
        self.count = 0
        self.size_bytes = 0

    def check(self, count: int, size_bytes: int) -> None:
        """Raise ResourceExhaustedError unless the run may grow by this many keys or items, and this many bytes."""
        if self.count + count > limits.MAX_KEYS_PER_RUN or self.size_bytes + size_bytes > limits.MAX_BYTES_PER_RUN:
            raise ResourceExhaustedError(
                f"The run {self._run!r} is at its limit of {limits.MAX_KEYS_PER_RUN:,} keys and queued items, or "
                f"{limits.MAX_BYTES_PER_RUN >> 30} GiB. Delete the keys that are no longer needed, or finish items."
            )

    def add(self, count: int, size_bytes: int) -> None:
        """Record growth, or with negative numbers a removal."""
        self.count += count
        self.size_bytes += size_bytes
