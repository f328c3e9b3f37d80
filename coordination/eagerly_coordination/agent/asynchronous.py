"""The asyncio client of the coordinator, which is the server that holds keys, locks, members and barriers.

The connection runs on eagerly's own I/O thread, which hands each reply to the event loop that awaits it. An agent is
therefore not tied to one event loop.
"""

from __future__ import annotations

import asyncio
import builtins
import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar

from eagerly_coordination.agent import preemption, requests
from eagerly_coordination.agent.joining import DEFAULT_WAIT_S, AgentBase
from eagerly_coordination.agent.queues import AsyncQueue
from eagerly_coordination.agent.results import Event, Member, read_event, read_member
from eagerly_coordination.agent.session import Outcome, PendingCall
from eagerly_coordination.agent.watches import WatchBase
from eagerly_core.errors import EagerlyError

T = TypeVar("T")


class AsyncAgent(AgentBase):
    """A client of the coordinator for asyncio, with the methods of `Agent` as coroutines.

    The constructor does not wait. Use `async with`, or await the agent, to wait until it has connected and to see
    connection errors. Cancelling a call also cancels its wait at the coordinator.

    ```python
    import asyncio

    import eagerly as eg


    async def main(address):
        async with eg.AsyncAgent(address) as agent:
            await agent.insert("config/lr", "0.1")
            assert await agent.get("config/lr") == b"0.1"


    with eg.Coordinator() as coordinator:
        asyncio.run(main(coordinator.address))
    ```

    An agent with a `task` is a member of the run: the coordinator tracks whether it is alive, and it can take part in
    barriers. An agent without one is an observer, which can use keys, locks and watches.

    The agent reconnects by itself when the coordinator restarts. Any call can raise `UnavailableError` if the
    coordinator is unreachable for `timeout` seconds, `AbortedError` if this agent was replaced or evicted, and
    `CancelledError` if it was closed.

    Args:
        address: The coordinator's "host:port", or a list or comma-separated string of several for high availability.
            The default is $EAGERLY_COORDINATOR, or else "127.0.0.1:7411".
        run: The name of the run, which is a separate namespace of keys, members and barriers. The default is
            $EAGERLY_RUN, or else "default".
        task: The task to register as, such as "/job:worker/task:0".
        jobs: The number of tasks that the run expects in each job, such as `{"worker": 4}`.
        recoverable: Whether the run continues when a member dies. If false, one death or reported error fails every
            member.
        token: The coordinator's token, or the `pathlib.Path` of a token file, which is read again for each connection.
            The default comes from $EAGERLY_TOKEN_FILE or $EAGERLY_TOKEN.
        tls: The certificates for an encrypted connection.
        timeout: Seconds for which a call waits for an unreachable coordinator, or None for no limit.
        direct: If False, use gRPC only. By default, the agent uses the faster direct link (a plain socket) if the
            coordinator offers one.

    Raises:
        InvalidArgumentError: An argument is malformed.
    """

    async def insert(
        self,
        key: str,
        value: bytes | str,
        *,
        overwrite: bool = False,
        ephemeral: bool = False,
        ttl: float | None = None,
    ) -> None:
        """Store a value under a key.

        Args:
            key: A path such as "config/lr". Leading, trailing and repeated slashes are ignored.
            value: The value, of at most 32 MiB. A string is stored as UTF-8.
            overwrite: Whether to replace the value if the key exists.
            ephemeral: Whether the key is deleted when this agent closes, dies or is replaced.
            ttl: If given, the key is deleted once nobody has written it for this many seconds. A later `insert`
                replaces both `ephemeral` and `ttl`, and other writes keep them. An outage of the coordinator delays the
                deletion.

        Raises:
            AlreadyExistsError: The key exists and `overwrite` is false.
            ResourceExhaustedError: The value is too large, or the run or the coordinator's storage is full.
        """
        await self._ask(requests.insert(key, value, overwrite, ephemeral, ttl))

    async def get(self, key: str, timeout: float | None = DEFAULT_WAIT_S) -> bytes:
        """Wait until a key exists, and return its value.

        Args:
            key: The key to read.
            timeout: Seconds to wait, or None for no limit.

        Returns:
            The value, as bytes even if it was inserted as a string.

        Raises:
            DeadlineExceededError: The key was not inserted in time.
        """
        return await self._ask(requests.get(key, timeout))

    async def try_get(self, key: str) -> bytes | None:
        """Read a key without waiting for it to be inserted.

        Args:
            key: The key to read.

        Returns:
            The value, or None if the key does not exist.
        """
        return await self._ask(requests.try_get(key))

    async def list(
        self, directory: str = "", *, limit: int | None = None, after: str | None = None
    ) -> dict[str, bytes]:
        """Read the keys below a directory, at any depth: all of them, or one page.

        Args:
            directory: A key prefix that ends at a slash. The default selects all keys.
            limit: The most keys to return. A page with fewer keys is the last one.
            after: Return only keys that sort after this full key, which does not have to exist. To read the next page,
                pass the last key of the previous page.

        Returns:
            A dict from each full key to its value, sorted by key.
        """
        return await self._ask(requests.list_keys(directory, limit, after))

    async def delete(self, key: str) -> int:
        """Delete a key and all keys below it.

        Args:
            key: The key or directory to delete. It does not have to exist.

        Returns:
            The number of keys that were deleted.
        """
        return await self._ask(requests.delete(key))

    async def increment(self, key: str, by: int = 1) -> int:
        """Atomically add to a counter.

        Args:
            key: A key whose value is a 64-bit integer in decimal digits. A key that does not exist counts as 0.
            by: The amount to add, which may be negative.

        Returns:
            The counter's new value.
        """
        return await self._ask(requests.increment(key, by))

    async def compare_and_swap(self, key: str, expected: bytes | str | None, value: bytes | str) -> bool:
        """Atomically write a key if its current value is the expected one.

        Args:
            key: The key to write.
            expected: The value that the key must have, or None if the key must not exist.
            value: The new value.

        Returns:
            Whether the value was written.

        Raises:
            ResourceExhaustedError: A value exceeds 32 MiB, or the two together exceed 48 MiB.
        """
        return await self._ask(requests.compare_and_swap(key, expected, value))

    async def transaction(
        self,
        *,
        expect: Mapping[str, bytes | str | None] | None = None,
        write: Mapping[str, bytes | str | None] | None = None,
    ) -> bool:
        """Atomically check several keys, and write several keys if all of the checks pass.

        ```python
        is_claimed = await agent.transaction(expect={"todo/7": "shard"}, write={"todo/7": None, "doing/7": "shard"})
        ```

        Args:
            expect: The value that each key must have, or None if the key must not exist.
            write: The new value of each key, or None to delete that key, but not the keys below it. A key that exists
                keeps its `ephemeral` and `ttl` settings.

        Returns:
            Whether every key was as expected, and so all writes were made. If false, nothing was written.

        Raises:
            InvalidArgumentError: Two spellings of one key, such as "a/b" and "/a/b", have different values.
            ResourceExhaustedError: `expect` or `write` has over 1,000 keys, all keys and values together exceed 48 MiB,
                or the run or the coordinator's storage is full.
        """
        return await self._ask(requests.transaction(expect, write))

    def watch(self, directory: str = "", *, timeout: float | None = None) -> AsyncWatch[Event]:
        """Iterate over the current keys below a directory, and then over every change to them.

        Events come in order of revision, and none is missed or repeated. If the reader falls too far behind, the
        iterator raises `OutOfRangeError`.

        ```python
        async with agent.watch("config") as events:
            async for event in events:
                print(event.key, event.value)
        ```

        Args:
            directory: A key prefix that ends at a slash. The default selects all keys.
            timeout: Seconds to wait for each change, after which the iterator raises `DeadlineExceededError`. None
                means no limit.

        Returns:
            An asynchronous iterator of events, each with a `key`, a `value` (None for a deletion) and a `revision`.
            Call its `close` method, or use it as a context manager, to end the watch.
        """
        return AsyncWatch(self._connection, requests.watch_keys(directory), read_event, timeout)

    @contextlib.asynccontextmanager
    async def lock(self, name: str, timeout: float | None = DEFAULT_WAIT_S) -> AsyncIterator[int]:
        """Hold a named lock for the duration of an `async with` block.

        The lock is granted in order of request and is not re-entrant. It is also released if this agent closes, dies or
        is replaced, which the holder learns only at its next call. Pass the fencing number to the resource that the
        lock protects, so that the resource can reject an earlier holder.

        ```python
        async with agent.lock("checkpoint") as fence:
            await agent.insert("checkpoint/writer", str(fence), overwrite=True)
        ```

        Args:
            name: Identifies the lock within the run.
            timeout: Seconds to wait for the lock, or None for no limit.

        Yields:
            A fencing number, which is greater than that of every earlier holder.

        Raises:
            DeadlineExceededError: The lock was not granted in time.
        """
        lock_request = requests.lock(name, timeout)
        fence = await self._ask(lock_request)
        try:
            yield fence
        except BaseException:
            with contextlib.suppress(EagerlyError):  # A failure to unlock must not hide the block's own exception.
                await self._ask(requests.unlock(lock_request))
            raise
        await self._ask(requests.unlock(lock_request))

    def queue(self, name: str) -> AsyncQueue:
        """Return a work queue, whose items are delivered again until a consumer has finished them.

        ```python
        queue = agent.queue("shards")
        await queue.put("shard-0")
        async with queue.take(timeout=60) as item:
            print(item.value)
        ```

        Args:
            name: Identifies the queue within the run. A queue does not have to be created, and starts empty.

        Returns:
            The queue, which has the methods `put`, `take` and `length`.
        """
        return AsyncQueue(self._connection, self._ask, name)

    async def barrier(
        self, name: str, *, tasks: Iterable[str] | None = None, timeout: float | None = DEFAULT_WAIT_S
    ) -> None:
        """Wait until every participating task has called `barrier` with this name.

        Args:
            name: Identifies the barrier. A name can be reused; each use is a new round.
            tasks: The participants, such as `["/job:worker/task:0"]`. Each participant must pass the same tasks. The
                default is all declared tasks or, if no jobs were declared, all members that have not left.
            timeout: Seconds to wait, or None for no limit.

        Raises:
            DeadlineExceededError: The time ran out. `.missing` maps each absent task to the reason.
            InternalError: A participant died, failed or left. `.missing` names it.
            CancelledError: An agent called `cancel_barrier`.
        """
        await self._ask(requests.barrier(name, tasks, timeout))

    async def cancel_barrier(self, name: str) -> None:
        """Fail a barrier's current round with `CancelledError`, for waiting tasks and for those that arrive later.

        Args:
            name: Identifies the barrier. If the name has never been used, its first round is cancelled.

        Raises:
            FailedPreconditionError: The barrier has been used, and has no round in progress.
        """
        await self._ask(requests.cancel_barrier(name))

    async def wait_for_all(self, timeout: float | None = DEFAULT_WAIT_S) -> None:
        """Wait until every task of the declared jobs has registered.

        Args:
            timeout: Seconds to wait, or None for no limit.

        Raises:
            DeadlineExceededError: A task did not register in time.
            InternalError: A declared task has died or failed.
        """
        await self._ask(requests.wait_for_all(timeout))

    async def members(self) -> dict[str, Member]:
        """List the tasks that have registered in the run, including those that have since left, failed or died.

        Returns:
            A dict from each task's name to a record with its `task`, `state`, `incarnation`, `address`, `error`,
            `host` and `pid`.
        """
        return await self._ask(requests.members())

    def watch_members(self, *, timeout: float | None = None) -> AsyncWatch[Member]:
        """Iterate over the current members, and then over each member again whenever it changes.

        Args:
            timeout: Seconds to wait for each change, after which the iterator raises `DeadlineExceededError`. None
                means no limit.

        Returns:
            An asynchronous iterator of the records that `members` returns. Call its `close` method, or use it as a
            context manager, to end the watch.
        """
        return AsyncWatch(self._connection, requests.watch_members(), read_member, timeout)

    async def alive_tasks(self, timeout: float | None = DEFAULT_WAIT_S) -> builtins.list[str]:
        """Agree with the other members on which tasks are alive.

        The call returns once every live member has called `alive_tasks`.

        Args:
            timeout: Seconds to wait, or None for no limit.

        Returns:
            The names of the live tasks. Every caller gets the same list.

        Raises:
            DeadlineExceededError: A live member did not call `alive_tasks` in time.
        """
        return await self._ask(requests.alive_tasks(timeout))

    async def preempt(self) -> None:
        """Give a preemption notice, so that `should_stop` turns true at the same step in all members.

        The call does not wait for the members to agree on the step. A second notice does not change the step.

        Raises:
            FailedPreconditionError: The run has no live member that can call `should_stop`.
        """
        await self._ask(requests.preempt(self.task or ""))

    async def should_stop(self, step: int, *, timeout: float | None = DEFAULT_WAIT_S) -> bool:
        """Return whether this member must stop at this step because of a preemption notice.

        After a notice, the result turns true at the same step in all members, and stays true. Call this once in each
        step, from one loop. Only the first call, and a call while the members agree on the step, wait for the
        coordinator.

        ```python
        for step in range(first_step, last_step):
            if await agent.should_stop(step):
                save_checkpoint(step)
                break
            train(step)
        ```

        Args:
            step: The number of the step, from 0. It must count on across epochs, and may advance by more than one.
            timeout: Seconds to wait for the agreement, or None for no limit.

        Returns:
            Whether the step is later than every step that a member had passed when the notice reached it.

        Raises:
            DeadlineExceededError: A member did not report its step in time. `.missing` names it.
            FailedPreconditionError: This agent is not a member.
        """
        step = preemption.checked_step(step)
        while (answer := self._steps.try_answer(step)) is None:
            await self._ask(self._steps.request(step, timeout))
        return answer

    async def report_error(self, error: BaseException | str) -> None:
        """Mark this member as failed, so that tasks that wait for it get an error with the cause.

        This agent's later calls on keys and barriers raise the reported error. The agent keeps its locks and ephemeral
        keys until it closes.

        Args:
            error: The exception, or a message that describes the failure.
        """
        await self._ask(requests.report_error(error))

    async def close(self) -> None:
        """Leave the run, which releases this agent's locks and deletes its ephemeral keys.

        Calls that are in progress, and all later calls, raise `CancelledError`. Closing again has no effect.
        """
        await self._close(failure=None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._ask(requests.welcome())
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._close(error)

    async def _close(self, failure: BaseException | None) -> None:
        closed = asyncio.Event()
        self._connection.start_closing(failure, _threadsafe_callback(closed.set))
        await closed.wait()

    async def _ask(self, agent_request: requests.AgentRequest[T]) -> T:
        """Send a request and await its result. This is the asyncio counterpart of `Connection.ask`."""
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        call = PendingCall(agent_request.request, agent_request.deadline, _threadsafe_callback(outcome.set_result))
        try:
            self._connection.session.submit(call)
            wait_intervals = self._connection.wait_intervals(agent_request.description, agent_request.deadline)
            while not outcome.done():
                await asyncio.wait([outcome], timeout=next(wait_intervals))
        except BaseException:
            self._connection.session.withdraw(call)
            raise
        return agent_request.read(outcome.result())


class AsyncWatch(WatchBase[T]):
    """An asynchronous iterator over a snapshot and then every change. Iteration ends when the watch is closed."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        updated, wait_intervals = asyncio.Event(), self._buffer.wait_intervals()
        self._buffer.on_update = _threadsafe_callback(updated.set)
        while not self._buffer.is_closed:
            updated.clear()
            if (event := self._buffer.pop()) is not None:
                return self._read(event)
            interval_s = next(wait_intervals)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await updated.wait()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _threadsafe_callback(action: Callable[..., object]) -> Callable[..., None]:
    """Return a function that any thread can call to schedule `action` on the currently running event loop."""
    loop = asyncio.get_running_loop()

    def schedule(*arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(action, *arguments)

    return schedule
