"""Work queues, as `Agent.queue` and `AsyncAgent.queue` return them. An agent is a client of the coordinator.

A `take` request holds its item until a `settle` request acknowledges or releases it. The agent's session, which
resends requests until they are answered, never cancels a `settle`. So once that is submitted, it reaches the
coordinator even if the caller is interrupted. If no `settle` was submitted, an `end` request follows the `take`. It
puts back an item that was delivered but never reached the consumer.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.agent.joining import DEFAULT_WAIT_S
from eagerly_coordination.agent.requests import AgentRequest
from eagerly_coordination.checks import checked_name, checked_value
from eagerly_core import errors
from eagerly_core.waiting import Deadline
from eagerly_protos import coordination_pb2 as pb

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Item:
    """An item that was taken from a work queue.

    Attributes:
        value: The value that was put, as bytes even if it was put as a string.
        deliveries: How often the item has been delivered, including this time. It is above 1 if earlier consumers
            raised, died, closed their agents or overran their leases.
    """

    value: bytes
    deliveries: int


class Queue:
    """A durable first-in, first-out queue on the coordinator, whose items stay until a consumer has finished them.

    `Agent.queue` returns it. It is thread-safe.

    Attributes:
        name: Identifies the queue within the run.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = checked_name(name, "queue's name")
        self._connection = connection

    def put(self, value: bytes | str) -> None:
        """Add an item to the back of the queue. It is added exactly once, even if the connection breaks.

        Args:
            value: The value, of at most 32 MiB. A string is stored as UTF-8.

        Raises:
            ResourceExhaustedError: The value is too large, or the queue, the run or the coordinator's storage is full.
        """
        self._connection.ask(_put(self.name, value))

    @contextlib.contextmanager
    def take(self, timeout: float | None = DEFAULT_WAIT_S, *, lease: float | None = None) -> Iterator[Item]:
        """Wait for the first item, and hold it for the duration of a `with` block.

        Leaving the block normally acknowledges the item, which deletes it. The item is delivered again, ahead of later
        items, if the block raises, if this agent closes, dies or is replaced, or if the lease expires. Waiting takers
        get items in order of arrival.

        ```python
        with agent.queue("shards").take(lease=60) as item:
            print(item.value, item.deliveries)
        ```

        Args:
            timeout: Seconds to wait for an item, or None for no limit.
            lease: Seconds for which the block may hold the item, or None for no limit.

        Yields:
            The item, with its `value` and its number of `deliveries`.

        Raises:
            DeadlineExceededError: No item arrived in time.
            FailedPreconditionError: The block ended after the lease had expired, so the item was not acknowledged.
        """
        attempt = _TakeAttempt(self._connection, self.name, timeout, lease)
        with contextlib.closing(attempt):
            item = self._connection.ask(attempt.take)
            try:
                yield item
            except BaseException:
                with contextlib.suppress(errors.EagerlyError):  # This must not hide the block's own exception.
                    self._connection.ask(attempt.settle(acknowledge=False))
                raise
            self._connection.ask(attempt.settle(acknowledge=True))

    def length(self) -> int:
        """Count the items that have been put and not yet acknowledged.

        Returns:
            The number of items that are waiting or held. It is 0 once all work is finished.
        """
        return self._connection.ask(_length(self.name))


class _AsyncAsk(Protocol):
    def __call__(self, agent_request: AgentRequest[T], /) -> Awaitable[T]:
        """Send a request and await its result."""


class AsyncQueue:
    """A work queue for asyncio, with the methods of `Queue` as coroutines. `AsyncAgent.queue` returns it.

    Attributes:
        name: Identifies the queue within the run.
    """

    def __init__(self, connection: Connection, ask: _AsyncAsk, name: str) -> None:
        self.name = checked_name(name, "queue's name")
        self._connection = connection
        self._ask = ask

    async def put(self, value: bytes | str) -> None:
        """Add an item to the back of the queue. It is added exactly once, even if the connection breaks.

        Args:
            value: The value, of at most 32 MiB. A string is stored as UTF-8.

        Raises:
            ResourceExhaustedError: The value is too large, or the queue, the run or the coordinator's storage is full.
        """
        await self._ask(_put(self.name, value))

    @contextlib.asynccontextmanager
    async def take(self, timeout: float | None = DEFAULT_WAIT_S, *, lease: float | None = None) -> AsyncIterator[Item]:
        """Wait for the first item, and hold it for the duration of an `async with` block.

        Leaving the block normally acknowledges the item, which deletes it. The item is delivered again, ahead of later
        items, if the block raises or is cancelled, if this agent closes, dies or is replaced, or if the lease expires.
        Waiting takers get items in order of arrival.

        ```python
        async with agent.queue("shards").take(lease=60) as item:
            print(item.value, item.deliveries)
        ```

        Args:
            timeout: Seconds to wait for an item, or None for no limit.
            lease: Seconds for which the block may hold the item, or None for no limit.

        Yields:
            The item, with its `value` and its number of `deliveries`.

        Raises:
            DeadlineExceededError: No item arrived in time.
            FailedPreconditionError: The block ended after the lease had expired, so the item was not acknowledged.
        """
        attempt = _TakeAttempt(self._connection, self.name, timeout, lease)
        with contextlib.closing(attempt):
            item = await self._ask(attempt.take)
            try:
                yield item
            except BaseException:
                with contextlib.suppress(errors.EagerlyError):  # This must not hide the block's own exception.
                    await self._ask(attempt.settle(acknowledge=False))
                raise
            await self._ask(attempt.settle(acknowledge=True))

    async def length(self) -> int:
        """Count the items that have been put and not yet acknowledged.

        Returns:
            The number of items that are waiting or held. It is 0 once all work is finished.
        """
        return await self._ask(_length(self.name))


class _TakeAttempt:
    """The requests of one `with queue.take()` statement.

    Attributes:
        take: The request that waits for an item.
    """

    def __init__(self, connection: Connection, queue: str, timeout: float | None, lease: float | None) -> None:
        try:
            lease_limit = Deadline(lease)  # A lease is validated and converted in the same way as a timeout.
        except errors.InvalidArgumentError:
            raise errors.InvalidArgumentError(
                f"lease is {lease!r}. Give a number of seconds above 0, or None."
            ) from None
        self._session = connection.session
        self._queue = queue
        self._lease_s = lease_limit.timeout if lease_limit.is_finite else None
        self._settlement = pb.Request()  # A placeholder, whose request number of 0 means that nothing was submitted.
        self.take = AgentRequest(
            pb.Request(take=pb.Take(queue=queue, lease=self._lease_s)),
            f"an item of the queue {queue!r}",
            lambda reply: Item(reply.value, deliveries=reply.integer),
            Deadline(timeout),
        )

    def settle(self, acknowledge: bool) -> AgentRequest[None]:
        """Build the request that deletes or releases the item. Reading its reply raises if the lease had expired."""
        self._settlement = pb.Request(settle=pb.Settle(take=self.take.request.number, acknowledge=acknowledge))
        action = "acknowledgement" if acknowledge else "release"
        return AgentRequest(self._settlement, f"the {action} of {self.take.description}", self._check_was_held)

    def close(self) -> None:
        """Give any item back to its queue, unless it is being settled. This does not wait."""
        # A request has a number only once it has been submitted.
        if self.take.request.number and not self._settlement.number:
            self._session.submit_end(self.take.request.number)

    def _check_was_held(self, reply: pb.Reply) -> None:
        was_held = bool(reply.integer)  # Only an expired lease takes an item away from a live agent.
        if not was_held:
            raise errors.FailedPreconditionError(
                f"The lease of {self._lease_s} s on an item of the queue {self._queue!r} expired before the block "
                "ended, so the item went back to the queue and may be processed twice. Give a longer lease."
            )


def _put(queue: str, value: bytes | str) -> AgentRequest[None]:
    request = pb.Request(put=pb.Put(queue=queue, value=checked_value(value)))
    return AgentRequest(request, f"a put into the queue {queue!r}, which may or may not take effect", lambda _: None)


def _length(queue: str) -> AgentRequest[int]:
    request = pb.Request(queue_length=pb.Key(name=queue))
    return AgentRequest(request, f"the length of the queue {queue!r}", lambda reply: reply.integer)
