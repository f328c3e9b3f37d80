"""The tables in which a value that a `_Send` op has stored meets the request that fetches it.

There is one table for each *step*, which is one call of a function that spans tasks. A context's single ops share one
step, whose id is the context's. A request carries no context id, and often arrives before its step has begun here, so
whichever comes first creates the table. Values outlive the function that sent them, until the caller cleans the step
up.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from eagerly_core import errors
from eagerly_core.waiting import REPORT_EVERY_S
from eagerly_server.tensorflow.attributes import SerialisedAttributes, attribute

MAX_STEPS = 100_000
DEFAULT_TIMEOUT_S = 600.0
"""How long a transfer may wait, unless the worker's `operation_timeout_in_ms` is set."""

DEAD: Any = object()
"""Stands for the value on an edge of a branch that was not taken."""

_log = logging.getLogger("eagerly.worker")


class _StepTable:
    """The transfers of one step. A key has a future from when it is sent or requested until it has been received."""

    def __init__(self) -> None:
        self.transfers: dict[str, asyncio.Future[Any]] = {}
        self.failure: errors.EagerlyError | None = None
        self.context_id: int | None = None
        self.user_count = 0  # The functions that are running in this step, and the requests that are waiting.
        self.last_used = time.monotonic()


class TransferWatch:
    """Logs transfers that have waited long, and ends those that pass the deadline, without a timer for each."""

    def __init__(self, task: str, timeout_s: float) -> None:
        self._task = task
        self.timeout_s = timeout_s
        self._waiting: dict[asyncio.Future[Any], tuple[str, float]] = {}  # Each wait's key and start, oldest first.
        self._reported_at = 0.0

    async def wait(self, arrival: asyncio.Future[Any], key: str) -> Any:
        """Return the result of the future, or raise DeadlineExceededError with the transfer's description."""
        self._waiting[arrival] = key, time.monotonic()
        try:
            return await arrival
        finally:
            del self._waiting[arrival]

    def check(self) -> None:
        """Fail the waits that have passed the deadline, and warn of the oldest of the others. Call this regularly."""
        now = time.monotonic()
        for arrival, (key, start) in self._waiting.items():
            if now - start < min(self.timeout_s, REPORT_EVERY_S):
                break
            if now - start >= self.timeout_s and not arrival.done():
                message = (
                    f"{self._task} gave up after {self.timeout_s:g} s of waiting for {describe_key(key)}. The sender "
                    "may be stuck or stopped. If it is only slow, raise operation_timeout_in_ms in this task's "
                    "ServerDef."
                )
                _log.warning("%s", message)
                arrival.set_exception(errors.DeadlineExceededError(message))
            elif now - self._reported_at >= REPORT_EVERY_S:
                self._reported_at = now
                _log.warning("Still waiting after %.0f s for %s", now - start, describe_key(key))


class StepTables:
    """All of a worker's rendezvous tables, by step id. The I/O thread owns them."""

    def __init__(self, watch: TransferWatch) -> None:
        self._watch = watch
        self._tables: dict[int, _StepTable] = {}

    def send(self, step_id: int, key: str, value: Any) -> None:
        """Store a value, or hand it to the request that is waiting for it. This never waits."""
        with self.using(step_id) as table:
            transfer = table.transfers.setdefault(key, asyncio.Future())
            if transfer.done() and not transfer.cancelled():
                raise errors.AbortedError(f"{describe_key(key)} was sent twice")
            if not transfer.done():
                transfer.set_result(value)

    async def receive(self, step_id: int, key: str) -> Any:
        """Wait until a value has been sent, and take it. Raise the step's error if the step has failed."""
        with self.using(step_id) as table:
            if key in table.transfers and not table.transfers[key].done():
                raise errors.AbortedError(f"{describe_key(key)} was requested twice")
            transfer = table.transfers.setdefault(key, asyncio.Future())
            try:
                return transfer.result() if transfer.done() else await self._watch.wait(transfer, key)
            finally:
                table.transfers.pop(key, None)

    @contextlib.contextmanager
    def using(self, step_id: int, context_id: int | None = None) -> Iterator[_StepTable]:
        """Keep a step's table for the duration of the block, and record its context if that is given."""
        table = self._tables.get(step_id)
        if table is None:
            if len(self._tables) >= MAX_STEPS:
                raise errors.ResourceExhaustedError(f"this task is at its limit of {MAX_STEPS:,} unfinished steps")
            table = self._tables[step_id] = _StepTable()
        if table.failure is not None:
            raise errors.copy(table.failure)
        if context_id is not None:
            table.context_id = context_id
        table.user_count += 1
        try:
            yield table
        finally:
            table.user_count -= 1
            table.last_used = time.monotonic()
            if not (table.user_count or table.transfers or table.failure) and self._tables.get(step_id) is table:
                del self._tables[step_id]

    def fail(self, step_id: int, error: errors.EagerlyError) -> None:
        """Drop a step's values, and make its waiting and later requests raise the error."""
        if table := self._tables.get(step_id):
            table.failure = table.failure or errors.copy(error)
            for transfer in table.transfers.values():
                if not transfer.done():
                    transfer.set_exception(errors.copy(error))
            table.transfers.clear()

    def remove(self, step_id: int, reason: str) -> None:
        """Remove a step's table, and abort any request that is still waiting in it."""
        if step_id in self._tables:
            self.fail(step_id, errors.AbortedError(f"The step {step_id} ended, because {reason}."))
            del self._tables[step_id]

    def remove_context(self, context_id: int, reason: str) -> None:
        """Remove the tables of a context's steps."""
        for step_id in [step_id for step_id, table in self._tables.items() if table.context_id == context_id]:
            self.remove(step_id, reason)

    def remove_all(self, reason: str) -> None:
        """Remove every table."""
        for step_id in list(self._tables):
            self.remove(step_id, reason)

    def remove_abandoned(self) -> None:
        """Remove the tables that have long been unused, as when their caller died.

        A short timeout does not shorten this time, because a slow receiver would then lose a value that was sent.
        """
        cutoff = time.monotonic() - max(self._watch.timeout_s, DEFAULT_TIMEOUT_S)
        for step_id in [step_id for step_id, table in self._tables.items() if table.last_used < cutoff]:
            if not self._tables[step_id].user_count:
                self.remove(step_id, "it was abandoned")


def key_prefix(attributes: SerialisedAttributes) -> str:
    """Return the key of a `_Send` or `_Recv` op, up to its last part, which is "frame:iteration"."""
    incarnation = attribute(attributes, "send_device_incarnation") % 2**64  # It is signed here, and unsigned in a key.
    sender, receiver, name = (attribute(attributes, name) for name in ("send_device", "recv_device", "tensor_name"))
    return f"{sender};{incarnation:016x};{receiver};{name};"


def describe_key(key: str) -> str:
    """Describe a transfer for a message."""
    fields = [*key[:2000].split(";"), "", "", ""]  # A malformed key may have too few fields.
    sender, _incarnation, receiver, name = fields[:4]
    return f"the tensor {name!r} from {sender!r} to {receiver!r}"
