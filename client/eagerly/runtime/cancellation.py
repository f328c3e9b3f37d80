"""Tokens that cancel function calls and waiting ops, wherever those have got to."""

import operator
from collections.abc import Iterable
from typing import Self

from eagerly.runtime.state import TOKENS
from eagerly.streams import failures
from eagerly.streams.stream import Stream, next_id
from eagerly_core.errors import CancelledError
from eagerly_core.execution.programs import CANCEL_SCOPE
from eagerly_core.execution.transfers import new_failure
from eagerly_core.interrupts import WeakValues, exit_method, set_or_restore, update_effect
from eagerly_protos.worker_pb2 import Cancel, Failure


class CancellationToken:
    """Covers the function calls, key ops and Python calls that this thread issues in a `with` block.

    After `cancel`, from any thread, what has not yet run fails with CancelledError. A running kernel is not stopped.
    """

    def __init__(self) -> None:
        self._cancel_message = Cancel(token=next_id(), failure=new_failure(CancelledError("It was cancelled.")))
        self._is_cancelled = False
        self._streams = WeakValues[int, Stream]()

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        for stream in self._streams.values():
            stream.cancel(self._cancel_message)
            self._streams.discard(stream.number)

    def __enter__(self) -> Self:
        set_or_restore(TOKENS, (*TOKENS.get(), self))
        return self

    __exit__ = staticmethod(exit_method(update_effect(TOKENS, operator.itemgetter(slice(-1)))))


def failure_of(token: CancellationToken) -> Failure:
    """Return the failure with which the token's ops end, or an empty one if it has not been cancelled."""
    return Failure() if token._cancel_message is None else token._cancel_message.failure


def cancel_scope_prefix(streams: Iterable[Stream]) -> tuple[int, ...]:
    """Return the words that put the next instruction for these streams under the current tokens."""
    tokens = TOKENS.get()
    for token in tokens:
        for stream in streams:  # This comes before the check, so a concurrent `cancel` cannot miss a stream.
            token._streams.setdefault(stream.number, stream)
        if token._is_cancelled:
            raise failures.as_error(token._cancel_message.failure)
    return (CANCEL_SCOPE, 0, 0, len(tokens), *[token._cancel_message.token for token in tokens]) if tokens else ()
