"""The result types of `Context.stats` and `Context.cache_stats`."""

import dataclasses
from collections.abc import Mapping

from eagerly_core.cluster.names import DeviceName, canonical_task
from eagerly_core.errors import NotFoundError


@dataclasses.dataclass(frozen=True)
class TaskStats:
    """One task's memory use, op count and traffic for a context.

    Attributes:
        tensors: The number of tensors that the task holds.
        bytes: The total size of those tensors.
        ops: The number of kernels that the task has run.
        bytes_sent: The total size of the tensors that the task has sent to other tasks.
        bytes_received: The total size of the tensors that it has received from other tasks.
    """

    tensors: int
    bytes: int
    ops: int
    bytes_sent: int
    bytes_received: int


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """The sizes of the client's caches.

    Attributes:
        kernels: The number of op definitions (an op with its attributes) that the context's tasks hold.
        placements: The number of cached decisions on where an op runs.
        functions: For each traced function's name, how many partitions (its parts for single tasks) are registered.
        open_transfers: The number of unfinished transfers on the local task.
    """

    kernels: int
    placements: int
    functions: dict[str, int]
    open_transfers: int


class StatsByTask(dict[str, TaskStats]):
    """A dict keyed by task name. Indexing also accepts other spellings of a task's name, and device names."""

    def __init__(self, by_task: Mapping[str, TaskStats], local_task: str) -> None:
        super().__init__(by_task)
        self._local_task = local_task

    def __missing__(self, name: str) -> TaskStats:
        is_local = DeviceName.parse(name)._replace(type=None, number=None).matches(DeviceName("localhost", 0, 0))
        task = self._local_task if is_local else canonical_task(name)
        if task not in self:
            raise NotFoundError(f"There are no statistics for {name!r}, only for {', '.join(self)}.")
        return self[task]
