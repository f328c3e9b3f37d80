"""The rendezvous, where a transfer meets the instruction that receives it, whichever comes first.

A *transfer* is a tensor, or a failure in its place, that another task sends. Its key is a pair: the id of the function
call that it belongs to, or 0 outside any call, and its own id.

Tasks may leave a cancelled loop at different iterations, and then some of its transfers are never received. A value
that arrives for a call is therefore kept only while this task may still issue a receive in that call.
"""

from typing import Any, NamedTuple

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.execution.transfers import TransferKey
from eagerly_protos.worker_pb2 import Abandon, Failure
from eagerly_server.engine import limits
from eagerly_server.engine.jobs import Promise, Scheduler, Tokens

_DECLINED = object()
"""Stands in the table of unclaimed values for a transfer that must be dropped when it arrives."""


class _Awaited(NamedTuple):
    """A receive whose value has not arrived."""

    source: int
    promise: Promise
    tokens: Tokens
    since: float


class Rendezvous:
    """Matches arrivals with receives. Its length is the number of unmatched arrivals and receives."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._unclaimed: dict[int, dict[int, Any]] = {}  # Early arrivals, keyed by call id and then by transfer id.
        self._unclaimed_count = 0
        self._awaited: dict[TransferKey, _Awaited] = {}
        self._abandoned: dict[int, Abandon] = {}  # The widest notice so far, keyed by the sending task.
        self._holds = dict[int, int]()  # For each call, how many of its frames, branches and loops are unfinished.
        self._latest_call = 0

    def __len__(self) -> int:
        return self._unclaimed_count + len(self._awaited)

    def hold(self, call: int) -> None:
        """Keep the call's arrivals until a matching `release`. Calls must first be held in the order of their ids."""
        self._holds[call] = self._holds.get(call, 0) + 1
        self._latest_call = max(call, self._latest_call)

    def release(self, call: int) -> None:
        """Undo one `hold`. After the last, the call's unclaimed and future arrivals are dropped."""
        if others := self._holds.pop(call) - 1:
            self._holds[call] = others
        else:
            self._unclaimed_count -= len(self._unclaimed.pop(call, ()))

    def expect(self, source: int, key: TransferKey, tokens: Tokens, now: float) -> Any:
        """Issue a receive. Return the value, a failure, or a promise of one of them."""
        if (found := self._claim(key)) is not None or (found := self._failure(source, key)):
            return found
        promise = Promise()
        self._awaited[key] = _Awaited(source, promise, tokens, now)
        return promise

    def decline(self, key: TransferKey) -> None:
        """Drop the transfer, now if it has arrived and otherwise when it does."""
        if self._claim(key) is None:
            self._keep(key, _DECLINED)

    def arrive(self, source: int, key: TransferKey, value: Any) -> None:
        """Give the value to its receive, or keep it if that receive may still be issued."""
        if key in self._awaited:
            self._scheduler.fulfil(self._awaited.pop(key).promise, value)
        elif self._claim(key) is not _DECLINED and not (self._is_over(key[0]) or self._failure(source, key)):
            self._keep(key, value)

    def cancel(self, token: int) -> None:
        """Forget the receives that were issued under the token. The scheduler fails their jobs."""
        self._awaited = {key: awaited for key, awaited in self._awaited.items() if token not in awaited.tokens}

    def abandon(self, notice: Abandon) -> None:
        """Fail the present and future receives of the transfers that the notice says will never arrive."""
        if notice.below >= self._abandoned.get(notice.source, notice).below:
            self._abandoned[notice.source] = notice
        for key, awaited in list(self._awaited.items()):
            if failure := self._failure(awaited.source, key):
                self.arrive(awaited.source, key, failure)

    def waiting_since(self) -> float | None:
        """Return when the oldest waiting receive was issued, if there is one. Any thread may call this."""
        return min((awaited.since for awaited in self._awaited.copy().values()), default=None)

    def clear(self) -> None:
        """Drop every arrival and receive."""
        self._unclaimed.clear()
        self._unclaimed_count = 0
        self._awaited.clear()

    def _keep(self, key: TransferKey, value: Any) -> None:
        if self._unclaimed_count >= limits.MAX_UNCLAIMED_TRANSFERS:
            raise ResourceExhaustedError("The context was sent too many tensors that no instruction receives")
        self._unclaimed.setdefault(key[0], {})[key[1]] = value
        self._unclaimed_count += 1

    def _claim(self, key: TransferKey) -> Any:
        of_call = self._unclaimed.get(key[0])
        found = of_call.pop(key[1], None) if of_call else None
        self._unclaimed_count -= found is not None
        return found

    def _is_over(self, call: int) -> bool:
        """Return whether the call has finished here. Calls start in id order, so a higher id is still to come."""
        return 0 < call <= self._latest_call and call not in self._holds

    def _failure(self, source: int, key: TransferKey) -> Failure | None:
        """Return the failure of an abandoned transfer. Inside a call, the call's id decides whether it is abandoned."""
        notice = self._abandoned.get(source)
        return notice.failure if notice is not None and (key[0] or key[1]) < notice.below else None
