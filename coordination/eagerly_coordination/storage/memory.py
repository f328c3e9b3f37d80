"""The storage of a coordinator whose state lives only in its state machine, and is lost when it stops."""

from collections.abc import Iterable
from typing import NoReturn

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_core.errors import FailedPreconditionError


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

    def copy(self) -> NoReturn:
        """Raise FailedPreconditionError, because there are no records to copy."""
        raise FailedPreconditionError(
            "This coordinator keeps its state only in memory, so it cannot be backed up. Start it with --state FILE."
        )

    async def close(self) -> None:
        """Do nothing, because no resource is held."""
