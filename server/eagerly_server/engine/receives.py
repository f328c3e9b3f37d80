"""Where a transfer meets the instruction that receives it, whichever comes first.

Tasks may leave a cancelled loop at different turns, and then some of its transfers never meet. So what has come for a
call is kept only while this task may still begin a receive in it.
"""

import time
from collections import Counter
from typing import Any, NamedTuple

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.execution.transfers import Key
from eagerly_protos.worker_pb2 import Abandon, Failure
from eagerly_server.engine import limits
from eagerly_server.engine.jobs import Promise, Scheduler, Tokens

_DECLINED = object()


class _Awaited(NamedTuple):
    source: int
    promise: Promise
    tokens: Tokens
    since: float


class Receives:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._unclaimed: dict[int, dict[int, Any]] = {}  # By call, then by transfer.
        self._unclaimed_count = 0
        self._awaited: dict[Key, _Awaited] = {}
        self._abandoned: dict[int, Abandon] = {}
        self._holds = Counter[int]()
        self._latest_call = 0

    def __len__(self) -> int:
        return self._unclaimed_count + len(self._awaited)

    def hold(self, call: int) -> None:
        """Until `let_go`, receives may begin in this call. Calls are first held in the order of their ids."""
        self._holds[call] += 1
        self._latest_call = max(call, self._latest_call)

    def let_go(self, call: int) -> None:
        if others := self._holds.pop(call) - 1:
            self._holds[call] = others
        else:
            self._unclaimed_count -= len(self._unclaimed.pop(call, ()))

    def expect(self, source: int, key: Key, tokens: Tokens) -> Any:
        """The value, a failure, or a promise of one of them."""
        if (found := self._claim(key)) is not None or (found := self._failure(source, key)):
            return found
        promise = Promise()
        self._awaited[key] = _Awaited(source, promise, tokens, time.monotonic())
        return promise

    def decline(self, key: Key) -> None:
        """Drops the transfer, whether it has come or is yet to."""
        if self._claim(key) is None:
            self._keep(key, _DECLINED)

    def arrive(self, source: int, key: Key, parcel: list[Any]) -> None:
        """It takes the value out of the list, so that the op that waits for it may find that it has it alone."""
        if key in self._awaited:
            self._scheduler.fulfil(self._awaited.pop(key).promise, parcel.pop())
        elif self._claim(key) is not _DECLINED and not (self._is_over(key[0]) or self._failure(source, key)):
            self._keep(key, parcel.pop())

    def cancel(self, token: int) -> None:
        self._awaited = {key: it for key, it in self._awaited.items() if token not in it.tokens}

    def abandon(self, notice: Abandon) -> None:
        if notice.below >= self._abandoned.get(notice.source, notice).below:
            self._abandoned[notice.source] = notice
        for key, awaited in list(self._awaited.items()):
            if failure := self._failure(awaited.source, key):
                self.arrive(awaited.source, key, [failure])

    def waiting_since(self) -> float | None:
        """From any thread: when the oldest receive that is still waiting began."""
        return min((it.since for it in self._awaited.copy().values()), default=None)

    def clear(self) -> None:
        self._unclaimed.clear()
        self._unclaimed_count = 0
        self._awaited.clear()

    def _keep(self, key: Key, value: Any) -> None:
        if self._unclaimed_count >= limits.MAX_UNCLAIMED_TRANSFERS:
            raise ResourceExhaustedError("The context was sent too many tensors that no instruction receives")
        self._unclaimed.setdefault(key[0], {})[key[1]] = value
        self._unclaimed_count += 1

    def _claim(self, key: Key) -> Any:
        of_call = self._unclaimed.get(key[0])
        found = of_call.pop(key[1], None) if of_call else None
        self._unclaimed_count -= found is not None
        return found

    def _is_over(self, call: int) -> bool:
        return 0 < call <= self._latest_call and call not in self._holds

    def _failure(self, source: int, key: Key) -> Failure | None:
        notice = self._abandoned.get(source)
        return notice.failure if notice is not None and (key[0] or key[1]) < notice.below else None
