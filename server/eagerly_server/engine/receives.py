"""Where a transfer meets the instruction that receives it, whichever comes first."""

from typing import Any

from eagerly_core.execution.transfers import Key
from eagerly_protos.worker_pb2 import Abandon, Failure
from eagerly_server.engine.jobs import Promise, Scheduler


class Receives:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._arrived: dict[Key, Any] = {}
        self._awaited: dict[Key, tuple[int, Promise]] = {}
        self._abandoned: dict[int, Abandon] = {}

    def expect(self, source: int, key: Key) -> Any:
        """The value, a failure, or a promise of one of them."""
        if key in self._arrived:
            return self._arrived.pop(key)
        if failure := self._failure(source, key):
            return failure
        promise = Promise()
        self._awaited[key] = source, promise
        return promise

    def arrive(self, source: int, key: Key, value: Any) -> None:
        if key in self._awaited:
            self._scheduler.fulfil(self._awaited.pop(key)[1], value)
        elif not self._failure(source, key):
            self._arrived[key] = value

    def abandon(self, notice: Abandon) -> None:
        if notice.below >= self._abandoned.get(notice.source, notice).below:
            self._abandoned[notice.source] = notice
        for key, (source, _) in list(self._awaited.items()):
            if failure := self._failure(source, key):
                self.arrive(source, key, failure)

    def clear(self) -> None:
        self._arrived.clear()
        self._awaited.clear()

    def _failure(self, source: int, key: Key) -> Failure | None:
        notice = self._abandoned.get(source)
        return notice.failure if notice is not None and (key[0] or key[1]) < notice.below else None
