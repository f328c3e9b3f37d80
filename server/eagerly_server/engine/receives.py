"""Where a transfer meets the instruction that receives it, whichever comes first."""

import time
from typing import Any

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.execution.transfers import Key
from eagerly_protos.worker_pb2 import Abandon, Failure
from eagerly_server.engine import limits
from eagerly_server.engine.jobs import Promise, Scheduler


class Receives:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._arrived: dict[Key, Any] = {}
        self._awaited: dict[Key, tuple[int, Promise, float]] = {}
        self._abandoned: dict[int, Abandon] = {}

    def __len__(self) -> int:
        return len(self._arrived) + len(self._awaited)

    def expect(self, source: int, key: Key) -> Any:
        """The value, a failure, or a promise of one of them."""
        if key in self._arrived:
            return self._arrived.pop(key)
        if failure := self._failure(source, key):
            return failure
        promise = Promise()
        self._awaited[key] = source, promise, time.monotonic()
        return promise

    def arrive(self, source: int, key: Key, parcel: list[Any]) -> None:
        """It takes the value out of the list, so that the op that waits for it may find that it has it alone."""
        if key in self._awaited:
            self._scheduler.fulfil(self._awaited.pop(key)[1], parcel.pop())
        elif not self._failure(source, key):
            if len(self._arrived) >= limits.MAX_UNCLAIMED_TRANSFERS:
                raise ResourceExhaustedError("The context was sent too many tensors that no instruction receives")
            self._arrived[key] = parcel.pop()

    def abandon(self, notice: Abandon) -> None:
        if notice.below >= self._abandoned.get(notice.source, notice).below:
            self._abandoned[notice.source] = notice
        for key, (source, *_) in list(self._awaited.items()):
            if failure := self._failure(source, key):
                self.arrive(source, key, [failure])

    def waiting_since(self) -> float | None:
        """From any thread: when the oldest receive that is still waiting began."""
        return min((since for *_, since in self._awaited.copy().values()), default=None)

    def clear(self) -> None:
        self._arrived.clear()
        self._awaited.clear()

    def _failure(self, source: int, key: Key) -> Failure | None:
        notice = self._abandoned.get(source)
        return notice.failure if notice is not None and (key[0] or key[1]) < notice.below else None
