"""No storage: the state lives in the machine alone, and goes with the process."""

from collections.abc import Iterable

from eagerly_coordination.machine.effects import Changes, Record


class MemoryStorage:
    durable = is_shared = False
    generation = 0

    def is_current(self) -> bool:
        return True

    async def check(self) -> None:
        pass

    async def load(self) -> Iterable[Record]:
        return ()

    async def commit(self, changes: Changes) -> None:
        pass

    async def close(self) -> None:
        pass
