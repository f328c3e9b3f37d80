"""Where a coordinator keeps its records."""

from collections.abc import Iterable
from typing import Protocol

from eagerly_coordination.machine.effects import Changes, Record


class Storage(Protocol):
    @property
    def durable(self) -> bool:
        """Whether records outlive the process. If not, the coordinator does not bother to commit them."""

    async def load(self) -> Iterable[Record]:
        """Every record, as of the last commit that succeeded."""

    async def commit(self, changes: Changes) -> None:
        """Returns once all of the changes are durable, or raises an EagerlyError with none of them made.

        The messages in `changes` may be altered as soon as this first yields, so serialise them before that.
        """

    async def close(self) -> None: ...
