"""AsyncAgent: the coordinator's client for asyncio. It works on whichever loop awaits it."""

import asyncio
import builtins
import contextlib
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from typing import Any, Self, TypeVar

from eagerly_coordination.agent import requests
from eagerly_coordination.agent.joining import DEFAULT_WAIT_S, AgentBase
from eagerly_coordination.agent.results import Event, Member, read_event, read_member
from eagerly_coordination.agent.session import Outcome, PendingCall
from eagerly_coordination.agent.watches import WatchBase

T = TypeVar("T")


class AsyncAgent(AgentBase):
    """Agent's methods as coroutines. `async with` it, or `await` it, to know that it has joined.

    Cancelling a call withdraws its wait at the coordinator.
    """

    async def insert(self, key: str, value: bytes | str, *, overwrite: bool = False, ephemeral: bool = False) -> None:
        await self._ask(requests.insert(key, value, overwrite, ephemeral))

    async def get(self, key: str, timeout: float | None = DEFAULT_WAIT_S) -> bytes:
        return await self._ask(requests.get(key, timeout))

    async def try_get(self, key: str) -> bytes | None:
        return await self._ask(requests.try_get(key))

    async def list(self, directory: str = "") -> dict[str, bytes]:
        return await self._ask(requests.list_keys(directory))

    async def delete(self, key: str) -> int:
        return await self._ask(requests.delete(key))

    async def increment(self, key: str, by: int = 1) -> int:
        return await self._ask(requests.increment(key, by))

    async def compare_and_swap(self, key: str, expected: bytes | str | None, value: bytes | str) -> bool:
        return await self._ask(requests.compare_and_swap(key, expected, value))

    def watch(self, directory: str = "", *, timeout: float | None = None) -> "AsyncWatch[Event]":
        return AsyncWatch(self._connection, requests.watch_keys(directory), read_event, timeout)

    @contextlib.asynccontextmanager
    async def lock(self, name: str, timeout: float | None = DEFAULT_WAIT_S) -> AsyncIterator[int]:
        lock_request = requests.lock(name, timeout)
        fence = await self._ask(lock_request)
        try:
            yield fence
        finally:
            await self._ask(requests.unlock(lock_request))

    async def barrier(
        self, name: str, *, tasks: Iterable[str] | None = None, timeout: float | None = DEFAULT_WAIT_S
    ) -> None:
        await self._ask(requests.barrier(name, tasks, timeout))

    async def cancel_barrier(self, name: str) -> None:
        await self._ask(requests.cancel_barrier(name))

    async def wait_for_all(self, timeout: float | None = DEFAULT_WAIT_S) -> None:
        await self._ask(requests.wait_for_all(timeout))

    async def members(self) -> dict[str, Member]:
        return await self._ask(requests.members())

    def watch_members(self, *, timeout: float | None = None) -> "AsyncWatch[Member]":
        return AsyncWatch(self._connection, requests.watch_members(), read_member, timeout)

    async def alive_tasks(self, timeout: float | None = DEFAULT_WAIT_S) -> builtins.list[str]:
        return await self._ask(requests.alive_tasks(timeout))

    async def report_error(self, error: BaseException | str) -> None:
        await self._ask(requests.report_error(error))

    async def close(self) -> None:
        await self._close(None)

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
    """An asynchronous iterator over a snapshot and then every change. It ends when it is closed."""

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
    """Wraps an action so that any thread can call it."""
    loop = asyncio.get_running_loop()

    def schedule(*arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(action, *arguments)

    return schedule
