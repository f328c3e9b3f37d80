"""Tokens that cancel function calls and waiting ops, wherever those have got to."""

import operator
from collections.abc import Iterable
from typing import Self

from eagerly.runtime.state import TOKENS
from eagerly.streams import failures
from eagerly.streams.stream import LOCK, Stream, next_id
from eagerly_core.errors import CancelledError
from eagerly_core.execution.programs import UNDER
from eagerly_core.execution.transfers import new_failure
from eagerly_core.interrupts import WeakValues, exit_method, set_or_restore, update_effect
from eagerly_protos.worker_pb2 import Cancel, Failure


class CancellationToken:
    """Covers the function calls, key ops and Python calls that this thread issues in a `with` block.

    After `cancel`, from any thread, what has not yet run fails with CancelledError. A running kernel is not stopped.
    """

    def __init__(self) -> None:
        self._number = next_id()
        self._notice: Cancel | None = None
        self._streams = WeakValues[int, Stream]()

    @property
    def is_cancelled(self) -> bool:
        return self._notice is not None

    def cancel(self) -> None:
        with LOCK:
            if self._notice is None:
                self._notice = Cancel(token=self._number, failure=new_failure(CancelledError("It was cancelled.")))
                for stream in self._streams.values():
                    stream.cancel(self._notice)

    def __enter__(self) -> Self:
        set_or_restore(TOKENS, (*TOKENS.get(), self))
        return self

    __exit__ = staticmethod(exit_method(update_effect(TOKENS, operator.itemgetter(slice(-1)))))


def failure_of(token: CancellationToken) -> Failure:
    """Return the failure with which the token's ops end, or an empty one if it has not been cancelled."""
    return Failure() if token._notice is None else token._notice.failure


def cover(streams: Iterable[Stream]) -> tuple[int, ...]:
    """The words to put before an instruction for these streams. Hold the lock until it has entered."""
    tokens = TOKENS.get()
    for token in tokens:
        if token._notice is not None:
            raise failures.as_error(token._notice.failure)
        for stream in streams:
            token._streams.setdefault(stream.number, stream)
    return (UNDER, 0, 0, len(tokens), *[token._number for token in tokens]) if tokens else ()
