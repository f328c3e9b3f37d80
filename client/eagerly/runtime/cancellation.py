"""Cancellation tokens, which cancel function calls and blocking ops on whichever tasks they were sent to.

A stream is the ordered queue of instructions from this client to one task. A token remembers the streams that carried
its work, so that `cancel` can notify those tasks.
"""

import operator
from collections.abc import Iterable
from typing import Self

from eagerly.runtime.state import TOKENS
from eagerly.streams import failures
from eagerly.streams.buffer import next_id
from eagerly.streams.stream import Stream
from eagerly_core.errors import CancelledError
from eagerly_core.execution.programs import CANCEL_SCOPE
from eagerly_core.execution.transfers import new_failure
from eagerly_core.interrupts import WeakValues, exit_method, set_unless_interrupted, update_effect
from eagerly_protos.worker_pb2 import Cancel, Failure


class CancellationToken:
    """Cancels the function calls, key ops and Python calls that were issued inside its `with` block.

    The block applies to the thread or asyncio task that entered it, and blocks can be nested. After `cancel`, work that
    has not yet run fails with CancelledError. A kernel that is already running is not stopped.

    ```python
    import eagerly as eg

    double = eg.function(lambda x: x * 2)
    with eg.CancellationToken() as token:
        y = double(eg.xp.ones(3))
    token.cancel()  # If the call had not run yet, reading y raises eg.errors.CancelledError.
    ```
    """

    def __init__(self) -> None:
        self._cancel_message = Cancel(token=next_id(), failure=new_failure(CancelledError("It was cancelled.")))
        self._is_cancelled = False
        self._streams = WeakValues[int, Stream]()  # The streams that got work under this token, by number.

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._is_cancelled

    def cancel(self) -> None:
        """Cancel the unfinished work that was issued under this token. Any thread may call this method.

        The method does not wait. The token stays cancelled, so a later call inside its block raises CancelledError.
        """
        self._is_cancelled = True
        for stream in self._streams.values():
            stream.cancel(self._cancel_message)
            self._streams.discard(stream.number)

    def __enter__(self) -> Self:
        set_unless_interrupted(TOKENS, (*TOKENS.get(), self))
        return self

    # Leaving the block drops the last token from `TOKENS`, in a way that an interrupt cannot prevent.
    __exit__ = staticmethod(exit_method(update_effect(TOKENS, operator.itemgetter(slice(-1)))))


def failure_of(token: CancellationToken) -> Failure:
    """Return the failure with which the token's ops end if it is cancelled."""
    return token._cancel_message.failure


def raise_if_cancelled() -> None:
    """Raise CancelledError if one of the thread's current tokens has been cancelled."""
    token_instruction(streams=[])


def token_instruction(streams: Iterable[Stream]) -> tuple[int, ...]:
    """Return the instruction that makes the thread's current tokens apply to the next one, or () if there are none.

    Args:
        streams: The streams that will get the instruction. Each token remembers them, in order to notify them.

    Raises:
        CancelledError: One of the tokens has already been cancelled.
    """
    tokens = TOKENS.get()
    for token in tokens:
        for stream in streams:  # This comes before the check, so a concurrent `cancel` cannot miss a stream.
            token._streams.setdefault(stream.number, stream)
        if token._is_cancelled:
            raise failures.as_error(token._cancel_message.failure)
    # The words are the instruction's code, its source location and result id (both unused), and the counted operands.
    return (CANCEL_SCOPE, 0, 0, len(tokens), *[token._cancel_message.token for token in tokens]) if tokens else ()
