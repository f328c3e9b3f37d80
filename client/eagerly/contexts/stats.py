"""What `Context.stats` and `Context.cache_stats` return."""

import dataclasses
from collections.abc import Mapping

from eagerly_core.cluster.names import DeviceName, canonical_task
from eagerly_core.errors import NotFoundError


@dataclasses.dataclass(frozen=True)
class TaskStats:
    """What a task holds for this context, how many kernels it has run, and the tensor bytes that it has moved."""

    tensors: int
    bytes: int
    ops: int
    bytes_sent: int
    bytes_received: int


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """Ops defined on tasks, placements of ops, each function's registered parts, and open local transfers."""

    kernels: int
    placements: int
    functions: dict[str, int]
    open_transfers: int


class StatsByTask(dict[str, TaskStats]):
    """A dict by task name, which also takes any other spelling of a task, or a device."""

    def __init__(self, by_task: Mapping[str, TaskStats], local_task: str) -> None:
        super().__init__(by_task)
        self._local_task = local_task

    def __missing__(self, name: str) -> TaskStats:
        is_local = DeviceName.parse(name)._replace(type=None, number=None).matches(DeviceName("localhost", 0, 0))
        task = self._local_task if is_local else canonical_task(name)
        if task not in self:
            raise NotFoundError(f"There are no figures for {name!r}, only for {', '.join(self)}.")
        return self[task]
