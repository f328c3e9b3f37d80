"""The storage of a coordinator whose state lives only in its state machine, and is lost when it stops."""

from collections.abc import Iterable

from eagerly_coordination.machine.effects import Changes, Record


class MemoryStorage:
    """A `Storage` that stores nothing."""

    durable = is_shared = False
    generation = 0

    def is_current(self) -> bool:
        """Return True, because no other coordinator shares this state."""
        return True

    async def check(self) -> None:
        """Do nothing, because there is no store to reach."""

    async def load(self) -> Iterable[Record]:
        """Return no records, so that the coordinator starts empty."""
        return ()

    async def commit(self, changes: Changes) -> None:
        """Discard the changes."""

    async def close(self) -> None:
        """Do nothing, because no resource is held."""
